//! Seeded random problems. Each structure, which may cost a compilation, is tried at several sizes.

use fastrand::Rng;
use rapt_attn::{Align, Attention, DType, Layout, Operand, Operands, Options, TensorSpec};

use crate::buffer::Arrangement::{self, *};
use crate::case::{Backward, Case, EXTREME, Form, NORMAL, PEAKED, Side, Table};
use crate::target::{PLANNING, Target, Trial, setting};

/// Keeps the time to make a case's data near a second.
const MOST_ELEMENTS: usize = 40_000_000;

/// Bounds on the size of a case.
#[derive(Clone, Copy)]
struct Limits {
    batch: usize,
    length: usize,
    /// Query-key pairs times the widths, which the reference's time follows.
    work: usize,
}

/// Every multiple of 8 up to 256, in dense problems.
pub fn every_width(target: Target) {
    let structures = (1..=32).map(|n| {
        let rng = &mut seeded(1, n);
        let options = Options { causal: rng.bool(), ..Options::default() };
        Case {
            seed: rng.u64(..),
            dtype: pick(rng, target.dtypes()),
            options,
            ..Case::dense(0, 0, 0).widths(8 * n, 8 * n)
        }
    });
    target.verify(at_random_sizes(target, structures));
}

pub fn every_option(target: Target) {
    let count = match target {
        Target::Cpu => 150,
        Target::Simulator | Target::Ampere => 80,
        Target::Gpu => 48,
    };
    target.verify(at_random_sizes(target, structures(target, 2, count)));
}

pub fn every_option_with_pages(target: Target) {
    let count = if target == Target::Cpu { 60 } else { 20 };
    target.verify(at_random_sizes(target, structures(target, 7, count).map(paged)));
}

pub fn every_option_in_training(target: Target) {
    let count = if target == Target::Gpu { 32 } else { 50 };
    target.verify_training(training_cases(target, structures(target, 6, count).map(trained)));
}

/// [`at_random_sizes`], for structures that have a backward pass.
pub fn training_cases(target: Target, structures: impl Iterator<Item = Case>) -> Vec<Case> {
    let mut cases = at_random_sizes(target, structures);
    // The LSE cannot stand in for the statistics of large scores.
    for case in cases.iter_mut().filter(|case| case.backward.as_ref().is_some_and(|backward| backward.from_lse)) {
        case.amplitude = NORMAL;
    }
    cases.retain(has_yardstick);
    cases
}

/// On only a few rows, unfused float32 attention is sometimes nearly exact by luck, and is then no yardstick.
pub fn has_yardstick(Case { dtype, heads, queries, keys, .. }: &Case) -> bool {
    let rows = queries.lengths.iter().zip(&keys.lengths).filter(|&(_, &keys)| keys > 1).map(|(rows, _)| rows * heads);
    *dtype != DType::F32 || rows.sum::<usize>() >= 64
}

/// Cases small enough for the reference would seldom get the tile classes that are meant for large ones.
pub fn every_tile_class(target: Target) {
    let common = common_structures().enumerate().map(|(n, case)| Case { seed: seeded(5, n).u64(..), ..case });
    let unusual = structures(target, 2, if target == Target::Gpu { 6 } else { 12 });
    target.each(at_random_sizes(target, common.chain(unusual)), Trial::verify_every_tile_class);
}

/// Sizes that give every multiprocessor several tiles are too slow for the reference.
pub fn large_problems_agree_with_the_cpu(target: Target) {
    let limits = Limits { batch: 24, length: 5000, work: 20_000_000_000 };
    let unmasked = structures(target, 2, 48).filter(|case| case.mask.is_none() && case.bias.is_none()).take(8);
    let cases = common_structures().chain(unmasked).enumerate().flat_map(|(n, structure)| {
        let rng = &mut seeded(3, n);
        [(); 3].map(|()| Case { amplitude: PEAKED, ..resized(&structure, rng, limits, 4) })
    });
    target.each(cases, |trial| {
        let mut cpu = Trial::new(Target::Cpu, &Case { float32_out: true, lse: true, ..trial.case.clone() });
        cpu.run();
        trial.run();
        // Each side may round the weights, and this one the result, of values that never pass 3.5.
        let rounding = 3.5 * if trial.case.dtype == DType::F16 { 2_f64.powi(-11) } else { 2_f64.powi(-8) };
        let tolerances = [("out", 3.0 * rounding, 0.0), ("lse", 2.0 * trial.lse_tolerance(), 1.0)];
        for ((name, tolerance, relative), (ours, theirs)) in
            tolerances.into_iter().zip(trial.data.outputs().zip(cpu.data.outputs()))
        {
            for index in ours.indices() {
                let (x, y) = (ours.get(index), theirs.get(index));
                let is_close = y.is_finite() && (x - y).abs() <= tolerance * (1.0 + relative * y.abs());
                assert!(x == y || is_close, "{name}{index:?} is {x}, but {y} on the CPU");
            }
        }
    });
}

/// The simulator reports any stray access; on a GPU, one shows as a fault or in an output's gaps.
pub fn garbage_lengths_stay_in_bounds(target: Target) {
    let ragged = structures(target, 2, 48).filter(|case| !case.keys.is_dense()).take(12).collect::<Vec<_>>();
    let single = ragged[..2].iter().map(|case| Case { dtype: DType::F32, ..case.clone() });
    target.each(at_random_sizes(target, ragged.iter().cloned().chain(single)), |trial| {
        let rng = &mut Rng::with_seed(trial.case.seed);
        let lengths = [Operand::CuSeqlensQ, Operand::CuSeqlensK, Operand::SequsedQ, Operand::SequsedK, Operand::KStart];
        for operand in lengths {
            let Some(buffer) = trial.data.inputs.get_mut(&operand) else { continue };
            buffer.update(|_, value| {
                let near = rng.i32(-50..400).into();
                pick(rng, &[value, value, near, near, -1.0, 2_f64.powi(32) + near, f64::MIN, f64::MAX])
            });
        }
        // Boundaries that fall make sequences share output rows, which several CTAs then write.
        let boundaries = trial.data.inputs.get(&Operand::CuSeqlensQ);
        let may_race = boundaries.is_some_and(|buffer| !buffer.indices().map(|index| buffer.get(index)).is_sorted());

        let (plan, data) = trial.plan().unwrap();
        let tensors = data.tensors();
        // SAFETY: the plan was made for these tensors, which outlive the staging.
        let mut staged = unsafe { plan.stage_raw(&tensors.addresses()) }.unwrap();
        if let Err(error) = staged.run().and_then(|()| staged.finish()) {
            assert!(may_race && error.to_string().contains("also wrote at global address"), "{error}");
        }
        trial.assert_gaps_are_intact();
    });
}

pub fn sizes_share_a_few_kernels(target: Target) {
    let (device, rng) = (target.device(0), &mut seeded(4, 0));
    let _alone = (target == Target::Gpu).then(|| PLANNING.write());
    let gpu = device.gpu().unwrap();
    let before = gpu.compiled_kernels();
    for _ in 0..1000 {
        let bits = [8, 5, 3, 15, 15].map(|most| rng.u32(0..=most));
        let [batch, kv_heads, group, queries, keys] = bits.map(|bits| rng.usize(1..=1 << bits));
        // No other test has these widths with these options, so none has compiled their kernels.
        let specs: Operands<_> = [
            (Operand::Q, [batch, queries, kv_heads * group, 88]),
            (Operand::K, [batch, keys, kv_heads, 88]),
            (Operand::V, [batch, keys, kv_heads, 80]),
            (Operand::Out, [batch, queries, kv_heads * group, 80]),
        ]
        .into_iter()
        .map(|(operand, shape)| (operand, TensorSpec::contiguous(operand, DType::F16, &shape).unwrap()))
        .collect();
        if let Err(error) = Attention::new().causal(true).plan_raw(&device, &specs) {
            panic!("{error}: {specs:?}");
        }
    }
    let compiled = gpu.compiled_kernels() - before;
    assert!((1..=20).contains(&compiled), "{compiled} kernels were compiled");
}

pub fn seeded(family: u64, n: usize) -> Rng {
    Rng::with_seed(setting("RAPT_SEED").unwrap_or(0) << 32 | family << 24 | n as u64).fork()
}

pub fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

pub fn one_in(rng: &mut Rng, n: u8) -> bool {
    rng.u8(..n) == 0
}

fn common_structures() -> impl Iterator<Item = Case> {
    let plain = [64, 128, 256].map(|width| Case::dense(0, 0, 0).widths(width, width));
    let packed = Case::of(Side::packed(&[]), Side::packed(&[]));
    plain.into_iter().chain([packed]).flat_map(|case| [case.clone().causal(), case])
}

pub fn structures(target: Target, family: u64, count: usize) -> impl Iterator<Item = Case> {
    // The families share most of their code, so the second takes a sample.
    let count = if target == Target::Ampere { count.div_ceil(7) } else { count };
    let count = count * setting("RAPT_CASES").unwrap_or(1) as usize;
    (0..count).map(move |n| structure(target, &mut seeded(family, n)))
}

/// The same options over pages, sometimes with `qv` or batch invariance.
pub fn paged(mut case: Case) -> Case {
    let rng = &mut Rng::with_seed(!case.seed);
    let form = Form::Paged { size: pick(rng, &[1, 2, 7, 16, 16, 48, 64, 128, 256, 300]), listed: one_in(rng, 3) };
    case.keys = Side { form, used: true, ..case.keys };
    (case.qv, case.options.batch_invariant) = (one_in(rng, 5), one_in(rng, 4));
    case
}

/// The same options with a backward pass, and sometimes dropout or determinism.
pub fn trained(mut case: Case) -> Case {
    let rng = &mut Rng::with_seed(!case.seed);
    case.options.deterministic = case.seed.is_multiple_of(3) && case.keys.form != Form::Pooled;
    let mut backward = Backward {
        float32_gradients: one_in(rng, 5),
        dout: pick(rng, &[Contiguous, Contiguous, Transposed, Scalar, Expanded, Offset(1), Sparse, Reversed]),
        dlse: one_in(rng, 3),
        from_lse: one_in(rng, 5),
        ..Backward::default()
    };
    if one_in(rng, 3) {
        backward.gradients.retain(|_| rng.bool());
    }
    Case { backward: Some(backward), ..case.dropout(pick(rng, &[0.0, 0.0, 0.1, 0.5])) }
}

/// A case's options, without its sizes.
fn structure(target: Target, rng: &mut Rng) -> Case {
    const ALIGNED: &[Arrangement] = &[Contiguous, Contiguous, Transposed, Fused, PaddedRows(8)];
    const AWKWARD: &[Arrangement] =
        &[Contiguous, Offset(1), Offset(2), Offset(4), PaddedRows(1), PaddedRows(4), Sparse, ColumnMajor, Reversed];

    let dtype = pick(rng, target.dtypes());
    let any_width = |rng: &mut Rng| if rng.bool() { pick(rng, &[64, 128]) } else { 8 * rng.usize(1..=32) };
    let width = any_width(rng);
    let v_width = if one_in(rng, 3) { any_width(rng) } else { width };

    let query_form = pick(rng, &[Form::Batched, Form::Batched, Form::Packed]);
    let key_form = pick(rng, &[query_form, query_form, query_form, Form::Batched, Form::Packed, Form::Pooled]);
    let [skipped, used] = [4, 3].map(|n| one_in(rng, n) || key_form == Form::Pooled);
    let queries = Side { form: query_form, used: one_in(rng, 4), ..Side::dense(0, 0) };
    let keys = Side { form: key_form, skipped, used, ..Side::dense(0, 0) };

    let choices = if one_in(rng, 4) { AWKWARD } else { ALIGNED };
    let mut arrangements = [(); 4].map(|()| pick(rng, choices));
    if one_in(rng, 8) {
        arrangements[1..3].fill(Expanded);
    }
    let bias_dtype = pick(rng, &[dtype, dtype, DType::F32, DType::F16, DType::BF16, DType::F64]);
    let [mask, bias] = [DType::Bool, bias_dtype].map(|dtype| {
        let varies = [2, 2, 4, 8].map(|n| !one_in(rng, n));
        let arrangement = pick(rng, &[Contiguous, Contiguous, Expanded, Offset(1), Sparse, ColumnMajor, Reversed]);
        one_in(rng, 4).then_some(Table { dtype, varies, arrangement })
    });
    let options = Options {
        layout: pick(rng, &[Layout::Bshd, Layout::Bhsd]),
        scale: one_in(rng, 4).then(|| pick(rng, &[0.37, 0.01, 1.0, -0.2])),
        causal: rng.bool(),
        align: pick(rng, &[Align::BottomRight, Align::TopLeft]),
        ..Options::default()
    };
    Case {
        seed: rng.u64(..),
        dtype,
        options,
        mask,
        bias,
        lse: !one_in(rng, 3),
        float32_out: one_in(rng, 5),
        arrangements,
        length_dtype: pick(rng, &[DType::I32, DType::I64]),
        minor_arrangement: pick(rng, &[Contiguous, Contiguous, Offset(1), Sparse, ColumnMajor]),
        ..Case::of(queries, keys).widths(width, v_width)
    }
}

pub fn at_random_sizes(target: Target, structures: impl Iterator<Item = Case>) -> Vec<Case> {
    let (sizes, limits) = match target {
        Target::Cpu => (3, Limits { batch: 5, length: 600, work: 12_000_000 }),
        Target::Simulator | Target::Ampere => (4, Limits { batch: 3, length: 450, work: 25_000_000 }),
        Target::Gpu => (12, Limits { batch: 8, length: 1500, work: 120_000_000 }),
    };
    let structures: Vec<_> = structures.collect();
    // Neighbours in the queue compile different kernels, instead of waiting for the same one.
    let pairs = (0..sizes).flat_map(|n| structures.iter().map(move |structure| (n, structure)));
    pairs.map(|(n, structure)| resized(structure, &mut Rng::with_seed(structure.seed ^ n), limits, 1)).collect()
}

/// `structure` with random sizes and scores; its number of key heads is a multiple of `head_step`, work permitting.
fn resized(structure: &Case, rng: &mut Rng, limits: Limits, head_step: usize) -> Case {
    let mut case = structure.clone();
    case.seed = rng.u32(..).into();
    case.amplitude = pick(rng, &[NORMAL, NORMAL, PEAKED, PEAKED, PEAKED, EXTREME]);

    let batch = rng.usize(1..=limits.batch);
    for side in [&mut case.queries, &mut case.keys] {
        side.lengths = (0..batch).map(|_| length(rng, limits.length)).collect();
        side.spare = [pick(rng, &[0, 0, 0, 5]), pick(rng, &[0, 1, 70])];
    }
    if one_in(rng, 3) {
        case.keys.lengths = case.queries.lengths.clone();
    }
    for side in [&mut case.queries, &mut case.keys] {
        if side.is_dense() {
            let length = side.lengths[0].max(1);
            side.lengths.fill(length);
        }
    }

    let (mut kv_heads, mut group) = (head_step * rng.usize(1..=3), pick(rng, &[1, 1, 1, 2, 3, 4, 8]));
    loop {
        case = case.heads(kv_heads * group, kv_heads);
        // The constants stand for what a row costs by itself, and a score apart from its products.
        let pairs: usize = case.queries.lengths.iter().zip(&case.keys.lengths).map(|(q, k)| (q + 16) * (k + 16)).sum();
        let rows = case.batch() * (case.queries.longest() * case.heads + case.keys.longest() * kv_heads);
        let widths = case.width + case.v_width;
        if pairs * case.heads * (widths + 32) <= limits.work && rows * widths <= MOST_ELEMENTS {
            return case;
        }
        let sides = [&mut case.queries, &mut case.keys];
        match rng.u8(..7) {
            0 | 1 => kv_heads = kv_heads.div_ceil(2),
            2 | 3 => group = group.div_ceil(2),
            4 | 5 => sides.into_iter().for_each(|side| side.lengths.truncate(side.lengths.len().div_ceil(2))),
            _ => sides.into_iter().flat_map(|side| &mut side.lengths).for_each(|length| *length -= *length / 4),
        }
    }
}

/// Favours the lengths where kernels go wrong: none, a few, and those next to a multiple of a tile.
fn length(rng: &mut Rng, longest: usize) -> usize {
    match rng.u8(..12) {
        0 => 0,
        1 => 1,
        2 => rng.usize(2..20),
        3..6 => 64 * rng.usize(1..=longest / 64) + rng.usize(0..=2) - 1,
        _ => rng.usize(1..=longest),
    }
}
