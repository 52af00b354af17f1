//! One test for each way in which backward passes and dropout are known to fail.

use rapt_attn::Operand::{DBias, DK, DLse, DOut, DQ, DTable0, DV, K, KStart, Mask, Out, Q, Seed, Stats, V};
use rapt_attn::{Align, Attention, DType, Operands, Options, Stream, TensorSpec, bf16};
use rapt_core::reference::draw;

use crate::buffer::Arrangement::*;
use crate::case::{Backward, Case, EXTREME, Form, PEAKED, Side, Table};
use crate::data::Data;
use crate::faults::{self, full_and_causal, in_every_dtype, packed};
use crate::modifiers::{MaskMod, Modifiers, ScoreMod};
use crate::target::{PLANNING, Target, Trial};

/// The simplest problem, and the first test to get right with a new kernel.
pub fn gradients_of_one_tile(target: Target) {
    target.verify_training([Case::dense(1, 64, 64).heads(1, 1).trained()]);
}

pub fn gradients_of_several_tiles(target: Target) {
    let case = Case { amplitude: PEAKED, ..Case::dense(1, 400, 530).heads(2, 1).widths(32, 40).trained() };
    target.verify_training([case.clone(), case.causal().dropout(0.2)]);
}

/// At this width all of a step's products have one shape, which an assembler has been known to mix up.
pub fn any_choice_of_gradients(target: Target) {
    let choice = |bits: u8| {
        [DQ, DK, DV].into_iter().zip(0..).filter(move |(_, bit)| bits >> bit & 1 == 1).map(|(gradient, _)| gradient)
    };
    let backward = |bits| Some(Backward { gradients: choice(bits).collect(), ..Backward::default() });
    target.verify_training((1..8).map(|bits| Case { backward: backward(bits), ..Case::dense(1, 130, 40).heads(1, 1) }));
}

/// Enough heads that each CTA takes several, whose summaries follow each other through shared memory.
pub fn short_sequences_take_one_launch(target: Target) {
    let batch = if target == Target::Gpu { 132 } else { 6 };
    let dense = |queries, keys, width| Case::dense(batch, queries, keys).widths(width, width).trained();
    let top_left = Options { causal: true, align: Align::TopLeft, ..Options::default() };
    let cases = [
        dense(133, 197, 64),
        dense(20, 82, 88).heads(6, 2).dropout(0.3),
        dense(200, 130, 16).causal(),
        Case { options: top_left, ..dense(70, 300, 40) },
        Case { amplitude: 12.0, ..dense(64, 64, 32) },
        Case { bias: Some(Table::full(DType::BF16)), ..dense(49, 56, 64) },
        dense(30, 17, 96).dropout(0.1),
        dense(70, 50, 16),
    ];
    target.each(cases, |trial| {
        trial.verify_training();
        let explanation = trial.run_backward().explain();
        assert!(!target.is_hopper() || explanation.contains("Launches: 1."), "{explanation}");
    });
}

/// Enough streams that their ranks take turns, more ranks than lanes, and so few streams that half of each tile is left empty.
pub fn gradients_in_every_order_of_tiles(target: Target) {
    let batch = if target == Target::Gpu { 66 } else { 5 };
    let many = Case::dense(batch, 70, 300).widths(104, 8).trained();
    let long =
        Case { options: Options { window: (Some(600), Some(0)), ..Options::default() }, ..Case::dense(1, 700, 4500) };
    target.verify_training([
        many.clone(),
        many.causal(),
        long.heads(1, 1).widths(8, 8).trained(),
        Case::dense(1, 800, 200).heads(2, 1).causal().trained(),
    ]);
}

/// Few streams are cut into stretches, which borrow the tiles before them.
pub fn narrow_bands_take_one_launch(target: Target) {
    let (batch, none) = (if target == Target::Gpu { 33 } else { 2 }, Options::default());
    let window = |left, right| Options { window: (Some(left), Some(right)), ..none };
    let bands = [
        (window(127, 0), 1024, 64, 1),
        (window(64, 64), 1001, 104, 1),
        (window(200, 31), 1100, 16, 1),
        (window(20, 0), 1024, 24, 2),
        (Options { chunk: Some(100), align: Align::TopLeft, ..none }, 930, 32, 1),
    ];
    let cases = bands.map(|(options, queries, width, group)| Case {
        options,
        ..Case::dense(batch, queries, queries.max(1024)).heads(group, 1).widths(width, width).trained()
    });
    // The reference is slow for a batch that fills a GPU.
    target.each(cases.into_iter().take(if target == Target::Gpu { 2 } else { bands.len() }), |trial| {
        trial.verify_training();
        let explanation = trial.run_backward().explain();
        assert!(!target.is_hopper() || explanation.contains("Launches: 1."), "{explanation}");
    });
}

/// A tile stops at more slabs than two pages list, with gaps between them; and some units see no key.
pub fn gradients_under_sparse_masks(target: Target) {
    let mask = Some(Table { varies: [false, true, true, true], ..Table::full(DType::Bool) });
    let long = Case { mask, ..Case::dense(1, 7500, 260).heads(1, 1).widths(8, 8).trained() };
    let grouped = Case { mask, ..packed(&[300, 0, 130], &[400, 9, 600]).heads(2, 1).widths(104, 16).trained() };
    let mut ordered = grouped.clone().causal();
    ordered.options.deterministic = true;
    ordered.modifiers = Modifiers { mask_mod: Some(MaskMod::Prefix), ..Modifiers::default() };
    target.each([long, grouped, ordered], |trial| {
        trial.data.input(Mask).update(|[_, head, i, j], keep| match draw(7, [0, head, i / 64, j / 64]) % 8 {
            _ if i / 64 % 9 == 3 => 0.0,
            0..4 => 0.0,
            4 => 1.0,
            _ => keep,
        });
        trial.verify_training();
    });
}

/// Enough heads to share the function's results, also where scores go through an expression in halves.
pub fn a_mask_function_serves_all_heads(target: Target) {
    let modifiers = Modifiers { mask_mod: Some(MaskMod::Neighbourhood), ..Modifiers::default() };
    let plain = Case { modifiers, ..Case::dense(1, 200, 330).heads(4, 1).widths(16, 16).trained() };
    let capped = Options { softcap: Some(5.0), ..Options::default() };
    let ragged = packed(&[130, 0, 70], &[150, 5, 260]).heads(4, 1).widths(128, 104).trained();
    target.verify_training([plain, Case { modifiers, options: capped, ..ragged }]);
}

pub fn the_workspace_is_linear_in_length(target: Target) {
    let bytes = |tokens| {
        let spec = |operand| TensorSpec::contiguous(operand, DType::BF16, &[1, tokens, 8, 128]).unwrap();
        let mut specs = Operands::from_iter([Q, K, V, Out, DOut, DQ, DK, DV].map(|operand| (operand, spec(operand))));
        specs.set(Stats, Options::default().stats_spec(&specs[Q]).unwrap());
        let _shared = PLANNING.read();
        Attention::new().plan_raw(&target.device(0), &specs).unwrap().workspace_bytes()
    };
    for tokens in [4096, 262_144] {
        // A float32 copy of dQ, and four floats for each row.
        assert!(bytes(tokens) <= tokens * 8 * (128 + 4) * 4 + 256, "{} bytes for {tokens} tokens", bytes(tokens));
    }
}

pub fn statistics_give_the_lse(target: Target) {
    let plain = Case::dense(1, 300, 200).causal().trained();
    let biased = Case { bias: Some(Table::full(DType::BF16)), ..plain.clone() };
    let negative = Case { options: Options { scale: Some(-0.125), ..plain.options }, ..plain.clone() };
    target.each([plain, biased, negative], |trial| {
        trial.run();
        let (plan, Data { lse: Some(lse), stats: Some(stats), .. }) = trial.plan().unwrap() else { unreachable!() };
        let factor = if plan.problem().folds_scale() { plan.problem().scale } else { 1.0 };
        for index @ [entry, head, slot, _] in lse.indices() {
            let [reference, log_sum] = [0, 1].map(|column| stats.get([entry, head, slot, column]));
            let (found, expected) = (reference * factor + log_sum, lse.get(index));
            assert!(
                found == expected || (found - expected).abs() < 1e-5,
                "row {index:?} gives {found}, not {expected}"
            );
        }
    });
}

pub fn unused_slots_get_gradient_zero(target: Target) {
    let tail = Side { spare: [0, 56], ..Side::packed(&[100, 100]) };
    let both_ends = Side { spare: [140, 300], ..tail.clone() };
    let cache = Side { skipped: true, ..Side::padded(&[32, 64, 0, 48], 32) };
    let pool = Side { form: Form::Pooled, ..cache.clone() };
    let alike = [tail, both_ends, Side { spare: [0, 9], ..Side::packed(&[]) }, Side::padded(&[100, 0, 7], 300)];
    let cases = alike.map(|side| Case::of(side.clone(), side)).into_iter();
    target
        .verify_training(cases.chain([cache, pool].map(|keys| Case::of(Side::dense(4, 40), keys))).map(Case::trained));
}

pub fn empty_sequences_and_axes_have_gradients(target: Target) {
    let cases = [
        packed(&[0, 75, 52, 0], &[158, 108, 52, 192]).heads(4, 1).widths(256, 256).causal(),
        packed(&[5, 130, 9], &[0, 0, 12]),
        packed(&[0, 0], &[3, 4]),
        Case::dense(0, 5, 7),
        Case::dense(2, 0, 7),
        Case::dense(2, 5, 0),
        Case::dense(2, 5, 7).heads(0, 0),
        Case::dense(2, 5, 7).heads(0, 2),
    ];
    target.verify_training(cases.map(Case::trained));
}

pub fn rows_that_see_no_key_get_gradient_zero(target: Target) {
    let case = Case { mask: Some(Table::full(DType::Bool)), ..Case::dense(1, 150, 100).causal() };
    let cases = [false, true].map(|from_lse| Backward { from_lse, ..Backward::default() });
    target.each(cases.map(|backward| Case { backward: Some(backward), ..case.clone() }), |trial| {
        let is_blind = |i| i < 50 || i % 3 == 0;
        trial.data.input(Mask).update(|[.., i, _], keep| if is_blind(i) { 0.0 } else { keep });
        // A loss that uses an LSE of −∞ easily gives it this gradient.
        trial.data.incoming.get_mut(&DLse).unwrap().update(|[.., i, _], x| if is_blind(i) { f64::NAN } else { x });
        trial.verify_training();
        let dq = &trial.data.gradients[&DQ];
        assert!(dq.indices().all(|index| !is_blind(index[2]) || dq.get(index) == 0.0), "a hidden row is not zero");
    });
}

pub fn nan_gradients_stay_in_their_sequence(target: Target) {
    target.each(full_and_causal(packed(&[70, 33, 130], &[100, 45, 150]).trained()), |trial| {
        let Data { inputs, incoming, queries, keys, .. } = &mut trial.data;
        for (operand, buffer) in inputs.iter_mut().chain(incoming).filter(|(x, _)| [Q, K, V, DOut, DLse].contains(x)) {
            let side = if [K, V].contains(operand) { &keys } else { &queries };
            buffer.update(|[entry, _, slot, _], x| if side.holds(1, entry, slot) { f64::NAN } else { x });
        }
        trial.run();
        let accuracies = trial.run_backward().check_gradients(&trial.data.backward_tensors()).unwrap();
        for (operand, rows) in [(DQ, 33), (DK, 45), (DV, 45)] {
            let accuracy = accuracies[operand];
            assert!(accuracy.passes() && accuracy.undefined <= rows * 2 * 64, "{operand}: {accuracy}");
        }
    });
}

/// As when several continuations attend to one prompt.
pub fn shared_keys_sum_their_gradients(target: Target) {
    let pool = Side { form: Form::Pooled, skipped: true, ..Side::padded(&[150, 70, 90, 20], 0) };
    target.each([Case::of(Side::dense(4, 30), pool).causal().dropout(0.2).trained()], |trial| {
        let starts = [0, 0, 101, 200];
        trial.data.input(KStart).update(|[.., b], _| starts[b] as f64);
        for operand in [K, V] {
            let value = |[_, head, slot, column]: [usize; 4]| draw(operand as u64, [0, head, slot, column]);
            trial.data.input(operand).update(|index, _| f64::from(value(index)) / 16384.0 - 2.0);
        }
        trial.run();
        let accuracies = trial.run_backward().check_gradients(&trial.data.backward_tensors()).unwrap();
        accuracies.iter().for_each(|(operand, accuracy)| assert!(accuracy.passes(), "{operand}: {accuracy}"));
    });
}

pub fn dout_may_have_any_strides(target: Target) {
    let arrangements = [Scalar, Expanded, Transposed, Fused, Offset(1), PaddedRows(1), Sparse, ColumnMajor, Reversed];
    let backward = |dout| Some(Backward { dout, ..Backward::default() });
    target.verify_training(arrangements.map(|dout| Case { backward: backward(dout), ..Case::dense(2, 70, 43) }));
}

pub fn a_packed_gradient_is_written_in_place(target: Target) {
    let (tokens, row) = (70, 2 * 64);
    target.each([Case::dense(1, tokens, tokens).trained()], |trial| {
        trial.verify_training();
        let expected = trial.data.gradients.clone();
        let tensors = trial.data.backward_tensors();
        let (mut specs, mut addresses) = (tensors.specs().unwrap(), tensors.addresses());
        let mut packed = vec![bf16::NAN; tokens * 3 * row];
        let first = packed.as_mut_ptr();
        for (third, operand) in [DQ, DK, DV].into_iter().enumerate() {
            let strides = [0, 3 * row as isize, 64, 1];
            addresses.set(operand, first.wrapping_add(third * row) as u64);
            let spec = TensorSpec::new(operand, DType::BF16, specs[operand].shape(), &strides, false).unwrap();
            specs.set(operand, spec.at(addresses[operand]));
        }
        let plan = Attention::new().plan_raw(&target.device(0), &specs).unwrap();
        // SAFETY: the inputs are borrowed by `tensors`, and the gradients lie inside `packed`.
        unsafe { plan.run_host(&addresses) }.unwrap();
        for (third, operand) in [DQ, DK, DV].into_iter().enumerate() {
            for index @ [_, head, token, column] in expected[&operand].indices() {
                let found = packed[(token * 3 + third) * row + head * 64 + column];
                assert_eq!(f64::from(found), expected[&operand].get(index), "{operand}{index:?}");
            }
        }

        addresses.set(DK, addresses[DK] - 16);
        // SAFETY: the overlap is refused before any memory is touched.
        let error = unsafe { plan.run_raw(&addresses, 0, Stream::default()) }.unwrap_err();
        assert!(error.to_string().starts_with("dq overlaps dk"), "{error}");
    });
}

pub fn bias_gradients_are_summed_along_any_axes(target: Target) {
    let base = packed(&[40, 0, 70], &[90, 5, 33]).heads(4, 2).widths(32, 32).causal().trained();
    let table = |bits: u8| Table { varies: [0, 1, 2, 3].map(|axis| bits >> axis & 1 == 1), ..Table::full(DType::F32) };
    let wide = Case { bias: Some(table(0b1100)), ..Case::dense(1, 800, 1100).heads(1, 1).widths(8, 8).trained() };
    target.verify_training((0..16).map(|bits| Case { bias: Some(table(bits)), ..base.clone() }).chain([wide]));
}

/// The copy engine writes the second to the fifth. It would overrun the first's rows, which end inside a vector.
pub fn a_bias_that_is_not_broadcast_has_no_temporary(target: Target) {
    let cases = [
        (DType::BF16, PaddedRows(3), Case::dense(2, 70, 197)),
        (DType::BF16, Contiguous, Case::dense(1, 200, 264).widths(128, 128).causal()),
        (DType::BF16, Contiguous, Case::dense(1, 70, 136).widths(256, 256)),
        (DType::BF16, Contiguous, Case::dense(2, 130, 264).widths(16, 16)),
        (DType::BF16, Contiguous, packed(&[40, 0, 70], &[136, 5, 33]).heads(4, 2).widths(104, 8)),
        (DType::BF16, Contiguous, Case::dense(2, 70, 197).causal()),
        (DType::F32, Offset(1), Case::dense(2, 49, 49).dropout(0.1)),
    ];
    let cases = cases.map(|(dtype, arrangement, case)| Case {
        bias: Some(Table { arrangement, ..Table::full(dtype) }),
        ..case.trained()
    });
    target.each(cases, |trial| {
        trial.verify_training();
        let plan = trial.run_backward().to_string();
        assert!(!plan.contains("dbias repacked"), "{plan}");
    });
}

/// Swin's windows, whose gradient stays in registers; and biases along each axis, in dense and packed batches.
pub fn a_broadcast_bias_keeps_its_bits(target: Target) {
    let (runs, scale) = if target == Target::Gpu { (8, 8) } else { (2, 1) };
    let table =
        |bits: u8, dtype| Some(Table { varies: [0, 1, 2, 3].map(|axis| bits >> axis & 1 == 1), ..Table::full(dtype) });
    let windows =
        Case { mask: table(0b1101, DType::Bool), ..Case::dense(9 * scale, 49, 49).heads(3, 3).widths(32, 32) };
    let long = Case::dense(2 * scale, 70, 270).heads(4, 2).widths(104, 8);
    let ragged = packed(&[40, 0, 70].repeat(scale), &[190, 5, 33].repeat(scale)).widths(16, 16).causal();
    let cases = [(0b1110, &windows), (0b1101, &windows), (0b1110, &long), (0b0101, &long), (0b1001, &ragged)];
    let cases = cases.map(|(bits, case)| Case {
        bias: table(bits, DType::BF16),
        options: Options { deterministic: true, ..case.options },
        ..case.clone().trained()
    });
    target.verify_training([Case { bias: table(0b1110, DType::F32), ..windows.trained() }]);
    target.each(cases, |trial| assert_gradients_repeat(trial, runs));
}

/// Every thread adds to these, in any order. Incoming gradients of all sizes reach all digits of an exact sum.
pub fn exact_sums_keep_their_bits(target: Target) {
    let (runs, batch) = if target == Target::Gpu { (20, 40) } else { (2, 2) };
    let case = Case {
        options: Options { deterministic: true, ..Options::default() },
        modifiers: Modifiers { score_mod: Some(ScoreMod::Relative), ..Modifiers::default() },
        bias: Some(Table { varies: [false, true, true, true], ..Table::full(DType::F32) }),
        backward: Some(Backward { gradients: vec![DBias, DTable0], dlse: false, ..Backward::default() }),
        ..Case::dense(batch, 40, 70).widths(16, 16)
    };
    let cases = [(DType::BF16, -90), (DType::F32, -40), (DType::BF16, 0), (DType::BF16, 100)];
    target.each(cases.map(|(dtype, power)| Case { dtype, seed: (power + 100) as u64, ..case.clone() }), |trial| {
        let factor = 2_f64.powi(trial.case.seed as i32 - 100);
        trial.data.incoming.get_mut(&DOut).unwrap().update(|_, x| x * factor);
        assert_gradients_repeat(trial, runs);
    });
}

/// Verifies both passes, and then that further runs of backward give the same bits.
fn assert_gradients_repeat(trial: &mut Trial, runs: usize) {
    trial.verify_training();
    assert_bits_repeat(trial, runs);
}

fn assert_bits_repeat(trial: &mut Trial, runs: usize) {
    let first = trial.data.gradients.clone();
    for _ in 1..runs {
        trial.run_backward();
        for (operand, old) in &first {
            assert!(*old == trial.data.gradients[operand], "{operand} changed");
        }
    }
}

/// Unfused attention is useless here, so the rule would excuse anything. Each row has one key, and so a weight of 1.
pub fn gradients_of_huge_scores(target: Target) {
    let cases = full_and_causal(Case { amplitude: EXTREME, ..Case::dense(1, 100, 200).trained() });
    target.each(cases.into_iter().flat_map(|case| in_every_dtype(target, case)), |trial| {
        let accuracies = trial.verify_training();
        assert!(accuracies[DV].max_error <= 3.0 * accuracies[DV].rounding, "{:?}", accuracies[DV]);
        for accuracy in [accuracies[DQ], accuracies[DK]] {
            assert!(accuracy.max_error <= 3.0 * (accuracy.inherited_error + accuracy.rounding), "{accuracy:?}");
        }
    });
}

/// Keys that only pad a block have a score of 0, whose weight would overflow.
pub fn gradients_of_very_negative_scores(target: Target) {
    target.each(
        [128, 77].into_iter().flat_map(|keys| in_every_dtype(target, Case::dense(1, 3, keys).trained())),
        |trial| {
            faults::lower_the_scores(&mut trial.data);
            trial.verify_training();
        },
    );
}

/// The LSE of a row filled with it rounds to that value, which would make every weight 1.
pub fn gradients_under_the_lowest_float_bias(target: Target) {
    target.each(faults::biased_in_each_type().map(Case::trained), |trial| {
        faults::lower_the_bias(&mut trial.data);
        trial.verify_training();
    });
}

pub fn gradients_at_unusual_scales(target: Target) {
    target.verify_training(faults::at_unusual_scales().map(Case::trained));
}

pub fn gradients_of_very_many_entries(target: Target) {
    target.verify_training(faults::with_very_many_entries(target).map(Case::trained));
}

pub fn deterministic_gradients_keep_their_bits(target: Target) {
    let (runs, tokens, heads) = if target == Target::Gpu { (200, 2048, 16) } else { (2, 200, 4) };
    let options = Options { causal: true, deterministic: true, ..Options::default() };
    let case = Case { options, ..Case::dense(1, tokens, tokens).heads(heads, 2).trained() };
    target.each([64, 128, 256].map(|width| case.clone().widths(width, width)), |trial| {
        trial.run();
        trial.run_backward();
        assert_bits_repeat(trial, runs);
    });
}

/// With equal scores, and one-hot rows of v and dout, the output shows forward's mask and dV shows backward's.
pub fn dropout_keeps_exactly_the_weights_that_core_does(target: Target) {
    let (queries, keys) = ([150, 37], [21, 200]);
    let case = Case { amplitude: 0.0, ..packed(&queries, &keys).heads(2, 2).widths(8, 200).dropout(0.3).trained() };
    target.each([case], |trial| {
        let place = |slot: usize, first: usize| if slot < first { (0, slot) } else { (1, slot - first) };
        let one_hot = |first| move |[.., slot, column]: [usize; 4], _| f64::from(place(slot, first).1 == column);
        trial.data.input(V).update(one_hot(keys[0]));
        trial.data.incoming.get_mut(&DOut).unwrap().update(one_hot(queries[0]));
        trial.verify_training();

        let seed = trial.data.inputs[&Seed].get([0; 4]) as i64 as u64;
        let is_kept = |index| draw(seed, index) >= 19661;
        let (out, dv) = (&trial.data.out, &trial.data.gradients[&DV]);
        for index @ [_, head, slot, j] in out.indices() {
            let (b, i) = place(slot, queries[0]);
            assert_eq!(out.get(index) != 0.0, j < keys[b] && is_kept([b, head, i, j]), "out{index:?}");
        }
        for index @ [_, head, slot, i] in dv.indices() {
            let (b, j) = place(slot, keys[0]);
            assert_eq!(dv.get(index) != 0.0, i < queries[b] && is_kept([b, head, i, j]), "dv{index:?}");
        }
    });
}

pub fn a_plan_reads_its_seed_afresh(target: Target) {
    target.each([Case::dense(1, 70, 70).dropout(0.5)], |trial| {
        for seed in [0.0, 1.0, 2_f64.powi(32)] {
            trial.data.input(Seed).set([0; 4], seed);
            trial.verify();
        }
    });
}
