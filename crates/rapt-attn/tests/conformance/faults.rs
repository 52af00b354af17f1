//! One test for each way in which attention kernels are known to fail.

use rapt_attn::Operand::{Bias, K, Mask, Q, V};
use rapt_attn::{Align, DType, Error, Options, bf16, f16};

use crate::buffer::Arrangement::*;
use crate::case::{Case, EXTREME, Form, PEAKED, Side, Table};
use crate::data::Data;
use crate::target::Target;

pub fn in_every_dtype(target: Target, case: Case) -> impl Iterator<Item = Case> {
    target.dtypes().iter().map(move |&dtype| Case { dtype, ..case.clone() })
}

pub fn full_and_causal(case: Case) -> [Case; 2] {
    [case.clone(), case.causal()]
}

pub fn packed(queries: &[usize], keys: &[usize]) -> Case {
    Case::of(Side::packed(queries), Side::packed(keys))
}

/// The simplest problem, and the first test to get right with a new kernel.
pub fn one_tile(target: Target) {
    target.verify([Case::dense(1, 64, 64).heads(1, 1)]);
}

pub fn unused_cache_slots_are_not_read(target: Target) {
    let cache = Side::padded(&[32, 64, 96, 48], 32);
    let sides = [
        Side { skipped: true, used: false, ..cache.clone() },
        Side { skipped: true, form: Form::Pooled, ..cache.clone() },
        cache,
    ];
    target
        .verify(sides.into_iter().flat_map(|keys| [1, 40].map(|n| Case::of(Side::dense(4, n), keys.clone()).causal())));
}

pub fn nan_stays_in_its_sequence(target: Target) {
    let cases = full_and_causal(packed(&[70, 45, 130], &[100, 33, 150])).into_iter().chain([Case::dense(3, 70, 100)]);
    target.each(cases, |trial| {
        let poison = |data: &mut Data| {
            for (operand, side) in [(Q, data.queries.clone()), (K, data.keys.clone()), (V, data.keys.clone())] {
                data.input(operand)
                    .update(|[entry, _, slot, _], x| if side.holds(1, entry, slot) { f64::NAN } else { x });
            }
        };
        trial.assert_rows_survive(poison, |data, entry, slot| !data.queries.holds(1, entry, slot));
    });
}

pub fn rows_in_no_sequence_are_zero(target: Target) {
    let tail = Side { spare: [0, 56], ..Side::packed(&[100, 100]) };
    let both_ends = Side { spare: [140, 300], ..tail.clone() };
    let none = Side { spare: [0, 9], ..Side::packed(&[]) };
    target.verify([tail, both_ends, none, Side::padded(&[100, 0, 7], 300)].map(|side| Case::of(side.clone(), side)));
}

pub fn empty_sequences(target: Target) {
    let shrink = if target == Target::Gpu { 2 } else { 8 };
    let [queries, keys] = [[0, 1208, 840, 0], [2538, 1742, 840, 3072]].map(|lengths| lengths.map(|n| n / shrink));
    let wide = packed(&queries, &keys).heads(4, 1).widths(256, 256).causal();
    target.verify([wide, packed(&[5, 130, 9], &[0, 0, 12]), packed(&[0, 0], &[3, 4]), packed(&[3, 4], &[0, 0])]);
}

pub fn empty_axes(target: Target) {
    let base = || Case::dense(2, 5, 7);
    target.verify([
        Case::dense(0, 5, 7),
        Case::dense(2, 0, 7),
        Case::dense(2, 5, 0),
        base().heads(0, 0),
        base().heads(0, 2),
    ]);
}

pub fn rows_that_see_no_key(target: Target) {
    target.verify([Case::dense(1, 300, 20).causal()]);
    target.each([Case { mask: Some(Table::full(DType::Bool)), ..Case::dense(1, 70, 300) }], |trial| {
        // Some rows see nothing at all, and some nothing until the last few keys.
        trial
            .data
            .input(Mask)
            .update(|[.., i, j], keep| if i % 3 == 0 || (i % 3 == 1 && j < 290) { 0.0 } else { keep });
        trial.verify();
        let out = &trial.data.out;
        assert!(out.indices().all(|index| index[2] % 3 != 0 || out.get(index) == 0.0), "a hidden row is not zero");
    });
}

pub fn any_strides_and_offsets(target: Target) {
    let base = Case { dtype: *target.dtypes().last().unwrap(), ..Case::dense(2, 70, 43).heads(4, 2) };
    let uniform = [Offset(1), Offset(2), Offset(3), PaddedRows(1), Transposed, Fused, Sparse, ColumnMajor, Reversed];
    let mixed = [[Contiguous, Expanded, Expanded, Contiguous], [Contiguous, Contiguous, Contiguous, Offset(1)]];
    let arranged = uniform.map(|arrangement| [arrangement; 4]).into_iter().chain(mixed);
    let odd_bias = Case { bias: Some(Table::full(base.dtype)), ..base.clone() };
    target.verify(arranged.map(|arrangements| Case { arrangements, ..base.clone() }).chain([odd_bias]));
}

/// A GPU may refuse these, but must not get them wrong.
pub fn widths_that_are_not_multiples_of_eight(target: Target) {
    let widths = [(1, 1), (20, 7), (100, 100), (0, 8), (8, 0), (300, 520)];
    target.each(widths.map(|(width, v_width)| Case::dense(1, 33, 70).widths(width, v_width)), |trial| {
        if target == Target::Cpu || !matches!(trial.plan(), Err(Error::Unsupported(_))) {
            trial.verify();
        }
    });
}

pub fn float32_bias_of_zero_and_minus_infinity(target: Target) {
    let case = Case { dtype: DType::F16, bias: Some(Table::full(DType::F32)), ..Case::dense(1, 150, 300) };
    target.each([case], |trial| {
        trial.data.input(Bias).update(|[.., i, j], _| if j >= 2 * i + 10 { 0.0 } else { f64::NEG_INFINITY });
        trial.verify();
    });
}

/// With equal scores every weight is exact, so nothing but the output's own type can lose precision.
pub fn float32_output_is_not_rounded(target: Target) {
    target.each([Case { float32_out: true, amplitude: 0.0, ..Case::dense(1, 20, 200) }], |trial| {
        let accuracy = trial.verify();
        assert!(accuracy.max_error < 1e-5, "{accuracy}");
    });
}

/// Unfused attention is useless here, so the rule would excuse anything. Each row is one value, to one rounding.
pub fn huge_scores(target: Target) {
    let cases = full_and_causal(Case { amplitude: EXTREME, ..Case::dense(1, 200, 300) });
    target.each(cases.into_iter().flat_map(|case| in_every_dtype(target, case)), |trial| {
        let accuracy = trial.verify();
        assert!(accuracy.max_error <= accuracy.rounding, "{accuracy:?}");
        assert!(accuracy.lse_error < 1e-3, "{accuracy:?}");
    });
}

pub fn very_negative_scores(target: Target) {
    target.each(in_every_dtype(target, Case::dense(1, 1, 128)), |trial| {
        lower_the_scores(&mut trial.data);
        trial.verify();
    });
}

/// The first column takes 128 from every scaled score.
pub fn lower_the_scores(data: &mut Data) {
    for (operand, first) in [(Q, 32.0), (K, -32.0)] {
        data.input(operand).update(|[.., column], x| if column == 0 { first } else { x });
    }
}

pub fn lowest_float_bias(target: Target) {
    target.each(biased_in_each_type(), |trial| {
        lower_the_bias(&mut trial.data);
        trial.verify();
    });
}

pub fn biased_in_each_type() -> [Case; 3] {
    let types = [(DType::BF16, DType::BF16), (DType::F16, DType::F16), (DType::F16, DType::F32)];
    types.map(|(dtype, bias)| Case { dtype, bias: Some(Table::full(bias)), ..Case::dense(1, 70, 300) })
}

/// Rows are filled with the bias's lowest value, start with it, or end with it.
pub fn lower_the_bias(data: &mut Data) {
    let bias = data.input(Bias);
    let lowest = match bias.dtype() {
        DType::F16 => f16::MIN.into(),
        DType::BF16 => bf16::MIN.into(),
        _ => f64::from(f32::MIN),
    };
    bias.update(|[.., i, j], _| if [true, j < 260, j > 20][i % 3] { lowest } else { 0.0 });
}

pub fn unusual_scales(target: Target) {
    target.verify(at_unusual_scales());
}

pub fn at_unusual_scales() -> impl Iterator<Item = Case> {
    let scaled = |scale, align| {
        let options = Options { scale: Some(scale), causal: true, align, ..Options::default() };
        Case { options, ..Case::dense(1, 100, 200).heads(1, 1) }
    };
    let scales = [0.0, -0.0, -0.125, 1e-30, 1e-42, 7.0, 1e6, -1e6, 1e30];
    scales.map(|scale| scaled(scale, Align::BottomRight)).into_iter().chain([scaled(0.0, Align::TopLeft)])
}

/// A kernel that lets its maximum go stale has weights above 1, which must not overflow the sum of values.
pub fn huge_values_under_a_rising_maximum(target: Target) {
    for (dtype, size) in [(DType::BF16, 1e30), (DType::F16, 1e4)] {
        let rises = [0.01, 0.04, 0.08, 0.15, 0.3, 1.0];
        let case = Case { dtype, amplitude: 0.25, ..Case::dense(1, rises.len(), 1000) };
        target.each([case], |trial| {
            // Each row's scores climb at its own rate from one key to the next.
            trial.data.input(Q).update(|[.., i, column], x| if column == 0 { 8.0 * rises[i] } else { x });
            trial.data.input(K).update(|[.., j, column], x| if column == 0 { j as f64 } else { x });
            trial.data.input(V).update(|_, x| size * (2.0 + x / 2.0));
            // The accuracy of the scores follows their size, which the amplitude no longer tells.
            trial.case.amplitude = 1.0;
            trial.verify();
        });
    }
}

pub fn rows_keep_their_bits(target: Target) {
    let (tokens, heads) = if target == Target::Gpu { (1024, 4) } else { (640, 1) };
    let case = Case::dense(1, tokens, tokens).heads(heads, heads).widths(128, 128).causal();
    target.each([case.clone(), Case { dtype: DType::F16, ..case }], |trial| {
        let amplify = |data: &mut Data, operand, is_changed: fn(usize) -> bool| {
            data.input(operand).update(|[.., slot, _], x| if is_changed(slot) { 8.0 * x } else { x });
        };
        trial.assert_rows_survive(|data| amplify(data, Q, |slot| slot % 16 == 0), |_, _, slot| slot % 16 != 0);
        let later_tokens = |data: &mut Data| [Q, K, V].into_iter().for_each(|x| amplify(data, x, |slot| slot >= 500));
        trial.assert_rows_survive(later_tokens, |_, _, slot| slot < 500);
    });
}

pub fn repeated_runs_give_the_same_bits(target: Target) {
    let (runs, lengths) = if target == Target::Gpu { (20, [900, 1, 1300, 257]) } else { (1, [90, 1, 200, 17]) };
    let case = Case { amplitude: PEAKED, ..packed(&lengths, &lengths).heads(4, 2).causal() };
    target.each(vec![case; runs], |trial| trial.assert_rows_survive(|_| (), |_, _, _| true));
}

pub fn more_entries_than_a_grid_axis_holds(target: Target) {
    target.verify(with_very_many_entries(target));
}

pub fn with_very_many_entries(target: Target) -> [Case; 3] {
    let many = 65_536 + 3;
    let width = if target == Target::Gpu { 64 } else { 8 };
    let lengths: Vec<_> = (0..many).map(|b| b % 3).collect();
    let padded = Side::padded(&lengths, 0);
    let cases = [
        Case::dense(many, 2, 2).heads(1, 1),
        Case::dense(1, 2, 2).heads(many, many),
        Case::of(padded.clone(), padded).heads(1, 1),
    ];
    cases.map(|case| case.widths(width, width))
}

/// Each case spreads one operand over 4 GiB.
pub fn offsets_past_32_bits(target: Target) {
    let (dense, ragged) = (Case::dense(3, 70, 70), packed(&[100, 150], &[100, 150]));
    let far_bias = Case { bias: Some(Table { arrangement: Far, ..Table::full(DType::BF16) }), ..dense.clone() };
    let far =
        [(&dense, 0), (&dense, 1), (&dense, 3), (&ragged, 0), (&ragged, 2), (&ragged, 3)].map(|(case, operand)| {
            let mut case = case.clone();
            case.arrangements[operand] = Far;
            case
        });
    target.verify(far.into_iter().chain([far_bias]));
}
