//! Float32 over its whole range, and the gradients of wide heads.

use fastrand::Rng;
use rapt_attn::Operand::{DOut, K, Mask, Q, V};
use rapt_attn::{DType, Operand, Options};

use crate::buffer::Arrangement::{ColumnMajor, Offset};
use crate::case::{Backward, Case, EXTREME, PEAKED, Side, Table};
use crate::data::Data;
use crate::inference::assert_is_reported;
use crate::random::{self, one_in, pick};
use crate::target::{Target, Trial};
use crate::variants;
use crate::variants::scale;

/// Both passes in float32. The LSE's gradient is left out, since it would not scale with the other inputs.
fn single(queries: usize, keys: usize) -> Case {
    let backward = Some(Backward { dlse: false, ..Backward::default() });
    Case { dtype: DType::F32, backward, ..Case::dense(1, queries, keys).heads(2, 1).widths(40, 24) }
}

/// Multiplies each element of an input, or of dO, by a factor that depends on its token and column.
fn amplify(data: &mut Data, operand: Operand, factor: impl Fn(usize, usize) -> f64) {
    let buffer = data.inputs.get_mut(&operand).or(data.incoming.get_mut(&operand)).expect("the case has it");
    buffer.update(|[.., token, column], x| x * factor(token, column));
}

pub fn float32_at_any_width(target: Target) {
    let widths = [(1, 1), (7, 20), (64, 64), (80, 80), (88, 88), (128, 128), (129, 65), (256, 256), (512, 512)];
    let cases = widths.map(|(width, v_width)| single(100, 130).widths(width, v_width).causal());
    let awkward = [Offset(1), Offset(3), ColumnMajor].map(|it| Case { arrangements: [it; 4], ..single(70, 43) });
    target.verify_training(cases.into_iter().chain(awkward));
    let latent = Case { backward: None, ..single(40, 100) };
    target.verify([Case { qv: true, ..latent.clone().widths(64, 512) }, latent.widths(72, 64).v_in_k()]);
}

pub fn wide_heads_in_training(target: Target) {
    let widths = [(257, 257), (320, 64), (64, 384), (512, 512), (576, 128)];
    let case = |(width, v_width)| Case::dense(1, 100, 130).heads(2, 1).widths(width, v_width).causal().trained();
    target.verify_training(widths.map(case).into_iter().chain([Case { dtype: DType::F16, ..case((512, 512)) }]));
}

/// The same options in float32, or with wide heads, or both.
fn deepened(mut case: Case) -> Case {
    let rng = &mut Rng::with_seed(case.seed.rotate_left(29));
    let is_single = case.backward.is_none() || !one_in(rng, 3);
    if !is_single || one_in(rng, 4) {
        case.width = rng.usize(257..=512);
        case.v_width = pick(rng, &[case.width, case.width, case.v_width]);
        // Both pieces of a latent query must fit 576 columns.
        case.qv = false;
    } else if one_in(rng, 3) {
        (case.width, case.v_width) = (rng.usize(8..=128), rng.usize(8..=128));
    }
    Case { dtype: if is_single { DType::F32 } else { pick(rng, &[DType::F16, DType::BF16]) }, ..case }
}

pub fn deep_rows_with_every_option(target: Target) {
    let structures = |family, count, more: fn(Case) -> Case| {
        random::structures(target, family, count).map(move |case| variants::varied(deepened(more(case))))
    };
    let paged = random::at_random_sizes(target, structures(20, 6, random::paged));
    target.verify(paged.into_iter().filter(random::has_yardstick));
    let mut cases = random::training_cases(target, structures(21, 12, random::trained));
    // A gradient of a few numbers has no yardstick in float32, for the reason that a few rows have none.
    for case in cases.iter_mut().filter(|case| case.dtype == DType::F32 && case.heads < 8) {
        case.backward.iter_mut().for_each(|backward| backward.gradients.retain(|&it| it != Operand::DSinks));
    }
    target.verify_training(cases);
}

pub fn deep_rows_in_empty_sequences(target: Target) {
    let ragged = Case::of(Side { spare: [3, 70], ..Side::packed(&[70, 0, 9, 5]) }, Side::packed(&[90, 7, 0, 12]));
    let dense = [[0, 5, 7], [2, 0, 7], [2, 5, 0]].map(|[batch, queries, keys]| Case::dense(batch, queries, keys));
    let headless = [0, 2].map(|kv_heads| Case::dense(2, 5, 7).heads(0, kv_heads));
    let cases = dense.into_iter().chain(headless).chain([ragged]).map(|case| case.widths(16, 16).trained());
    target.verify_training(cases.map(|case| Case { dtype: DType::F32, ..case }));
}

/// Zero times NaN is NaN, so a block that was multiplied would show.
pub fn deep_rows_skip_hidden_blocks(target: Target) {
    let window = Options { window: (Some(100), Some(20)), ..Options::default() };
    let narrow = single(70, 758).heads(2 * scale(target), scale(target));
    let wide = Case { dtype: DType::BF16, ..narrow.clone().widths(264, 24) };
    let cases = [narrow, wide].into_iter().flat_map(|case| {
        [Case { mask: Some(Table::full(DType::Bool)), ..case.clone() }, Case { options: window, ..case }]
    });
    target.each(cases, |trial| {
        if let Some(mask) = trial.data.inputs.get_mut(&Mask) {
            mask.update(|[.., key], x| [0.0, 0.0, 0.0, 0.0, 1.0, x][key / 128]);
        }
        [K, V]
            .into_iter()
            .for_each(|operand| amplify(&mut trial.data, operand, |key, _| if key < 512 { f64::NAN } else { 1.0 }));
        trial.verify_training();
    });
}

pub fn float32_reports_bad_entries(target: Target) {
    let case =
        Case { keys: Side::paged(&[90, 200, 70], 16, false), queries: Side::packed(&[1, 70, 5]), ..single(0, 0) };
    target.each([Case { backward: None, ..case.causal() }], |trial| {
        let index = trial.data.keys.table_index(1, 129);
        assert_is_reported(target, trial, Operand::PageTable, index, -1, 1);
        assert_is_reported(target, trial, Operand::SequsedK, [0, 0, 0, 2], 4000, 2);
    });
}

/// Whole tensors at either end of the range, where every product that unfused attention takes is still finite.
pub fn float32_of_any_size(target: Target) {
    let sizes = [
        [1e20, 1e-20, 1.0, 1.0],
        [1e-37, 1e37, 1e-3, 1.0],
        [1.0, 1.0, 1e36, 1e-36],
        [1.0, 1.0, 1e-37, 1e30],
        [1.0, 1.0, 1e-20, 1e-15],
        [1.0, 1.0, 1e-42, 1.0],
        [1e-30, 1e-30, 1.0, 1.0],
    ];
    target.each((0..sizes.len() as u64).map(|seed| Case { seed, ..single(70, 150) }), |trial| {
        for (operand, size) in [Q, K, V, DOut].into_iter().zip(sizes[trial.case.seed as usize]) {
            amplify(&mut trial.data, operand, |_, _| size);
        }
        trial.verify_training();
    });
    // A sum of these values overflows, but their mean does not.
    target.each([Case { backward: None, ..single(70, 300) }], |trial| {
        trial.data.input(V).update(|_, x| 3e38 + 1e37 * x);
        trial.verify();
    });
}

/// The rule alone would excuse anything beside a huge value, so rows that do not see it are held to a plain run's bits.
pub fn float32_rows_of_unlike_sizes(target: Target) {
    let size = |token: usize, _| 10_f64.powi(token as i32 * 37 % 41 - 20);
    target.each([V, DOut].map(|operand| Case { seed: operand as u64, ..single(70, 150) }), |trial| {
        amplify(&mut trial.data, if trial.case.seed == V as u64 { V } else { DOut }, size);
        trial.verify_training();
    });
    target.each([single(150, 150).causal()], |trial| {
        let later = |data: &mut Data| amplify(data, V, |token, _| if token >= 100 { 1e30 } else { 1.0 });
        trial.assert_rows_survive(later, |_, _, slot| slot < 100);
    });
}

/// Large columns of one operand meet small ones of the other, so that every term of a dot counts.
pub fn float32_columns_of_unlike_sizes(target: Target) {
    let ratios = [1e3, 1e4, 1e5, 1e6, 1e7, 1e9, 1e18];
    target.each((0..ratios.len() as u64).map(|seed| Case { seed, ..single(40, 70) }), |trial| {
        let ratio: f64 = ratios[trial.case.seed as usize];
        for (operand, power) in [(Q, 1), (K, -1), (V, 1), (DOut, -1)] {
            amplify(&mut trial.data, operand, |_, column| if column == 3 { ratio.powi(power) } else { 1.0 });
        }
        trial.verify_training();
    });
    // One huge element, in a column that dO ignores, must not disturb the other columns.
    target.each((0..ratios.len() as u64).map(|seed| Case { seed, ..single(40, 70) }), |trial| {
        trial.data.input(V).set([0, 0, 9, 3], ratios[trial.case.seed as usize]);
        amplify(&mut trial.data, DOut, |_, column| if column == 3 { 0.0 } else { 1.0 });
        trial.verify_training();
    });
}

/// An infinite key that gives a score of −∞ has no weight, and a value that is not finite spoils only its column.
pub fn float32_infinities_and_nan(target: Target) {
    target.each([Case { backward: None, ..single(70, 150) }], |trial| {
        trial.data.input(Q).update(|[.., column], x| if column == 5 { 1.0 + x.abs() } else { x });
        trial.data.input(K).set([0, 0, 77, 5], f64::NEG_INFINITY);
        trial.data.input(V).set([0, 0, 3, 1], f64::NAN);
        trial.data.input(V).set([0, 0, 99, 2], f64::INFINITY);
        trial.run();
        let (plan, data) = trial.plan().unwrap();
        let accuracy = plan.check(&data.tensors()).unwrap();
        assert!(accuracy.passes() && accuracy.undefined == 2 * 2 * 70, "{accuracy}");
        assert!(data.out.indices().all(|index| data.out.get(index).is_finite() != [1, 2].contains(&index[3])));
    });
}

pub fn a_lone_float32_value_keeps_its_bits(target: Target) {
    let cases = [single(70, 1), Case { amplitude: EXTREME, ..single(70, 150).widths(200, 200) }];
    target.each(cases, |trial| {
        let accuracy = trial.verify();
        assert_eq!(accuracy.max_error, 0.0, "{accuracy}");
    });
    // Each query sees one key, so dV is made of dO's rows: doubled, or dropped.
    let options = Options { chunk: Some(1), dropout: 0.5, ..Options::default() };
    target.each([Case { options, ..single(70, 70).heads(1, 1) }, single(1, 1).heads(1, 1)], |trial| {
        let accuracy = trial.verify_training()[Operand::DV];
        assert_eq!(accuracy.max_error, 0.0, "{accuracy}");
    });
}

/// Flat scores and values of one sign are where sums that truncate drift.
pub fn float32_error_does_not_grow_with_length(target: Target) {
    let keys = if target == Target::Gpu { 131_072 } else { 4096 };
    let case = Case { amplitude: 0.3, backward: None, ..single(32, keys).widths(16, 16) };
    target.each([case], |trial| {
        trial.data.input(V).update(|_, x| 1.0 + x / 4.0);
        let accuracy = trial.verify();
        assert!(accuracy.max_error <= accuracy.plain_error, "{accuracy}");
    });
}

/// Among other rows, and then alone over pages.
pub fn float32_rows_keep_their_bits(target: Target) {
    let options = Options { causal: true, batch_invariant: true, ..Options::default() };
    let case = Case { options, amplitude: PEAKED, backward: None, ..single(150, 300) };
    target.each([case.clone(), case.widths(160, 136)], |whole| {
        let others = |data: &mut Data| amplify(data, Q, |token, _| if token % 16 == 0 { 1e9 } else { 1.0 });
        whole.assert_rows_survive(others, |_, _, slot| slot % 16 != 0);
        let (queries, keys) = (Side::dense(1, 5), Side::paged(&[300], 7, false));
        let mut piece = Trial::new(target, &Case { queries, keys, ..whole.case.clone() });
        piece.data.copy_sequence(0, &whole.data, 0, 145);
        piece.run();
        for index @ [_, head, row, column] in piece.data.out.indices() {
            assert_eq!(piece.data.out.element(index), whole.data.out.element([0, head, 145 + row, column]));
        }
    });
}
