//! Windows, chunks, softcap, ALiBi, sinks and users' functions.

use fastrand::Rng;
use rapt_attn::Operand::{DK, DSinks, DTable0, DTable1, K, Mask, Sinks, V};
use rapt_attn::{Align, DType, Expr, Options, Place};

use crate::buffer::Arrangement::*;
use crate::case::{Backward, Case, PEAKED, Side, Table};
use crate::modifiers::{MaskMod, Modifiers, ScoreMod};
use crate::random::{self, one_in, pick};
use crate::target::{Target, Trial};

type TurnOn = fn(&mut Case, &mut Rng);

/// How to turn each option on with a random value.
const VARIANTS: [TurnOn; 7] = [
    |case, rng| {
        let sizes = [Some(0), Some(1), Some(17), Some(63), Some(128), Some(300), Some(usize::MAX), None];
        case.options.window =
            if one_in(rng, 4) { (Some(40), None) } else { (pick(rng, &sizes), pick(rng, &sizes[..7])) };
    },
    |case, rng| case.options.chunk = Some(pick(rng, &[1, 5, 32, 64, 100, 257, usize::MAX])),
    |case, rng| case.options.softcap = Some(pick(rng, &[0.5, 5.0, 30.0, 50.0])),
    |case, rng| case.modifiers.slopes = Some(rng.bool()),
    |case, _| case.modifiers.sinks = true,
    |case, rng| {
        use ScoreMod::*;
        case.modifiers.score_mod = Some(pick(rng, &[Relative, Relative, Tempered, Smooth, Replaced]));
    },
    |case, rng| {
        use MaskMod::*;
        case.modifiers.mask_mod = Some(pick(rng, &[Prefix, Document, Neighbourhood, Dilated]));
    },
];

/// Turns on about a third of the variants.
pub fn varied(mut case: Case) -> Case {
    let rng = &mut Rng::with_seed(case.seed.rotate_left(17));
    for turn_on in VARIANTS {
        if one_in(rng, 3) {
            turn_on(&mut case, rng);
        }
    }
    case.modifiers.dtype = pick(rng, &[case.dtype, DType::F32, DType::F32, DType::F64]);
    case.modifiers.arrangement = pick(rng, &[Contiguous, Contiguous, Offset(1), Sparse, ColumnMajor, Reversed]);
    if let Some(backward) = &mut case.backward {
        backward.gradients.extend([DSinks, DTable0, DTable1].into_iter().filter(|_| !one_in(rng, 5)));
    }
    case
}

pub fn every_variant_with_every_option(target: Target) {
    let (unpaged, paged) = (random::structures(target, 8, 70), random::structures(target, 9, 30).map(random::paged));
    let cases = random::at_random_sizes(target, unpaged.chain(paged).map(varied));
    target.verify(cases.into_iter().filter(random::has_yardstick));
}

pub fn every_variant_in_training(target: Target) {
    let structures = random::structures(target, 10, 60).map(|case| varied(random::trained(case)));
    target.verify_training(random::training_cases(target, structures));
}

/// Units that start at different keys, each way in which a table reaches shared memory, and stencils.
pub fn bands_and_tables_in_every_tile_class(target: Target) {
    let window = |left, right| Options { window: (Some(left), right), ..Options::default() };
    let table = |dtype, varies, arrangement| Some(Table { dtype, varies, arrangement });
    let masked = |mask_mod| Modifiers { mask_mod: Some(mask_mod), ..Modifiers::default() };
    let (all, shared, by_key) = ([true; 4], [false, true, true, true], [true, false, false, true]);
    let base = |queries, keys| Case::dense(2, queries, keys).heads(2, 1).widths(16, 16);
    let ragged = Case::of(Side::packed(&[300, 0, 70]), Side::packed(&[130, 9, 400])).heads(2, 1).widths(16, 16);
    let cases = [
        Case { options: window(100, Some(30)), ..Case::dense(1, 520, 600).heads(1, 1).dropout(0.1).trained() },
        Case { options: Options { chunk: Some(150), ..Options::default() }, ..ragged.clone() },
        Case {
            bias: table(DType::BF16, shared, Contiguous),
            mask: table(DType::Bool, all, Contiguous),
            ..Case::dense(36 * scale(target), 49, 49).widths(8, 8)
        },
        Case { bias: table(DType::F16, all, PaddedRows(3)), options: window(70, None), ..base(197, 197) },
        Case {
            bias: table(DType::F32, all, Contiguous),
            mask: table(DType::Bool, shared, Contiguous),
            ..base(70, 144)
        },
        Case {
            bias: table(DType::F32, all, Offset(1)),
            mask: table(DType::Bool, by_key, Offset(3)),
            ..ragged.clone().causal()
        },
        Case { modifiers: masked(MaskMod::Document), ..ragged.heads(4, 1) },
        Case { modifiers: masked(MaskMod::Neighbourhood), ..Case::dense(2, 330, 330).heads(2, 1).widths(8, 8) },
        Case { modifiers: masked(MaskMod::Prefix), ..Case::dense(1, 5, 2300).heads(4, 1).widths(8, 8) },
        Case { modifiers: masked(MaskMod::Document), ..Case::dense(1, 3, 2200).heads(4, 1).widths(8, 8) },
    ];
    let scaled = |case: Case| {
        let factor = if case.modifiers.mask_mod.is_some() { scale(target) } else { 1 };
        Case { heads: factor * case.heads, kv_heads: factor * case.kv_heads, ..case }
    };
    target.each((0..).zip(cases).map(|(seed, case)| Case { seed, ..scaled(case) }), |trial| {
        let tilings = trial.tilings();
        for tiling in tilings.into_iter().filter(|tiling| tiling.split == rapt_cuda::Split::Never) {
            trial.retile(tiling);
            trial.verify();
        }
    });
}

/// Tables that many sequences share are first copied into aligned rows.
pub fn shared_tables_of_any_layout(target: Target) {
    let shared = |dtype, arrangement| Some(Table { dtype, varies: [false, true, true, true], arrangement });
    let base = Case::dense(32, 2, 3).heads(64, 1).widths(8, 8);
    let cases = [(DType::F64, ColumnMajor), (DType::F16, Sparse)].map(|(dtype, arrangement)| Case {
        bias: shared(dtype, arrangement),
        mask: shared(DType::Bool, arrangement),
        ..base.clone()
    });
    target.each(cases, |trial| {
        trial.verify();
        assert!(trial.plan().unwrap().0.to_string().contains("mask repacked, bias repacked"));
    });
}

/// Beyond 2¹⁷ keys, a tile's record has one bit for several blocks.
pub fn masks_skip_blocks_in_long_sequences(target: Target) {
    let mask = Some(Table { dtype: DType::Bool, varies: [false, false, false, true], arrangement: Contiguous });
    target.each([Case { mask, ..Case::dense(1, 2, 140_000).heads(1, 1).widths(8, 8) }], |trial| {
        let kept = [0..300, 2100..2110, 131_072..131_200, 133_120..133_500];
        trial.data.input(Mask).update(|[.., key], _| kept.iter().any(|keys| keys.contains(&key)).into());
        trial.data.input(V).update(|[.., key, _], x| if (4096..131_072).contains(&key) { f64::NAN } else { x });
        let tilings = trial.tilings();
        let data = trial.data.clone();
        for tiling in tilings {
            trial.retile(tiling);
            trial.data = data.clone();
            trial.verify();
        }
    });
}

/// How many times larger a call must be to fill the target. A brief one does not map its masks.
pub fn scale(target: Target) -> usize {
    if target == Target::Gpu { 32 } else { 1 }
}

/// Zero times NaN is NaN, so a block that was multiplied would show.
pub fn hidden_blocks_are_skipped(target: Target) {
    let heads = scale(target);
    let base = |queries| Case::dense(1, queries, 1024 + queries).heads(heads, heads).widths(32, 32).trained();
    let with = |options, queries| Case { options, ..base(queries) };
    let cases = [1, 100].into_iter().flat_map(|queries| {
        [
            with(Options { window: (Some(200), None), ..Options::default() }, queries),
            with(Options { chunk: Some(256), ..Options::default() }, queries),
            Case { mask: Some(Table::full(DType::Bool)), ..base(queries) },
        ]
    });
    let modifiers = Modifiers { mask_mod: Some(MaskMod::Neighbourhood), ..Modifiers::default() };
    target.each(cases.chain([Case { modifiers, ..base(100) }]), |trial| {
        let hidden = if trial.case.modifiers.mask_mod.is_some() { 256..1024 } else { 0..768 };
        if let Some(mask) = trial.data.inputs.get_mut(&Mask) {
            mask.update(|[.., key], x| if hidden.contains(&key) { 0.0 } else { x });
        }
        for operand in [K, V] {
            trial.data.input(operand).update(|[.., key, _], x| if hidden.contains(&key) { f64::NAN } else { x });
        }
        trial.verify_training();
    });
}

/// Also rows that see no key, whose LSE is the sink, and sinks that take all of the weight or none.
pub fn sinks_of_any_size(target: Target) {
    let backward = Some(Backward { gradients: vec![DK, DSinks], ..Backward::default() });
    let modifiers = Modifiers { sinks: true, ..Modifiers::default() };
    let sides = Case::of(Side::padded(&[90, 70], 3), Side::packed(&[0, 50]));
    let case = Case { modifiers, backward, ..sides.heads(6, 2).causal() };
    target.each([case], |trial| {
        let sinks = [f64::NEG_INFINITY, f32::MIN.into(), -1e9, 0.0, 100.0, 1e9];
        trial.data.input(Sinks).update(|[_, head, ..], _| sinks[head]);
        trial.verify_training();
        let lse = trial.data.lse.as_ref().unwrap();
        assert_eq!([0, 1, 2, 3, 4, 5].map(|head| lse.get([0, head, 0, 0])), sinks);
    });
}

/// The last rows of a prompt, with the others and alone over pages.
pub fn windowed_rows_have_the_same_bits_in_any_call(target: Target) {
    let options = Options { window: (Some(333), None), softcap: Some(20.0), ..Options::default() };
    let modifiers = Modifiers { slopes: Some(false), sinks: true, ..Modifiers::default() };
    let case = Case { options, modifiers, amplitude: PEAKED, float32_out: true, ..Case::dense(1, 150, 900) };
    target.each([case.causal().batch_invariant()], |whole| {
        whole.run();
        for rows in [1, 37] {
            let keys = Side::paged(&[900], 48, false);
            let mut piece = Trial::new(target, &Case { queries: Side::dense(1, rows), keys, ..whole.case.clone() });
            piece.data.copy_sequence(0, &whole.data, 0, 150 - rows);
            for (operand, _) in modifiers.inputs(&whole.case, &mut Rng::with_seed(0)) {
                *piece.data.input(operand) = whole.data.inputs[&operand].clone();
            }
            piece.run();
            for index @ [_, head, row, column] in piece.data.out.indices() {
                assert_eq!(piece.data.out.element(index), whole.data.out.element([0, head, 150 - rows + row, column]));
            }
        }
    });
}

/// The reference shares the tracer, so this compares with plain Rust. With one key, a row's LSE is its score.
pub fn traced_operations_match_rust(target: Target) {
    type Traced = for<'t> fn(Expr<'t, f32>, Expr<'t, i32>, Place<'t>) -> Expr<'t, f32>;
    type Plain = fn(f32, i32) -> f32;
    macro_rules! alike {
        ($(|$x:pat_param, $n:pat_param| $body:expr),+) => {
            [$((stringify!($body), (|$x, $n, _| $body) as Traced, (|$x, $n| $body) as Plain)),+]
        };
    }
    trait ToFloat {
        fn to_float(self) -> f32;
    }
    impl ToFloat for i32 {
        fn to_float(self) -> f32 {
            self as f32
        }
    }
    let alike = alike![
        |x, _| (1.0 - x) * (x + 0.5) / (3.0 + x * x) - -x,
        |x, _| x.exp() + x.tanh() + x.sin() - x.cos() + x.floor(),
        |x, _| (x.abs() + 1.0).ln() + x.abs().sqrt(),
        |x, _| x.min(0.3) + 2.0 * x.max(-0.7) + 4.0 * x.clamp(-1.0, 0.5),
        |_, n| (n / 3 + 10 * (n % 4) + 100 * n.rem_euclid(-5) - (7 - n)).to_float(),
        |_, n| (n.abs() + 20 * n.min(2) + 400 * (-n).max(-3) + n.clamp(-2, 5)).to_float()
    ];
    let unlike: [(_, Traced, Plain); 5] = [
        ("sigmoid", |x, _, _| x.sigmoid(), |x, _| 1.0 / (1.0 + (-x).exp())),
        ("to_int", |x, n, _| (x.to_int() + n / 0).to_float(), |x, _| x.trunc()),
        ("lengths", |_, _, at| (at.queries * 10 + at.keys + at.value(100)).to_float(), |_, _| 311.0),
        (
            "integer comparisons",
            |_, n, _| (n.lt(-8) | n.ge(9) | (n.gt(0) & n.le(4) & n.ne(2)) | n.eq(-3)).select(1.0, 0.0),
            |_, n| [-10, -9, -3, 1, 3, 4, 9, 10].contains(&n).into(),
        ),
        (
            "float comparisons",
            |x, _, _| (x.lt(-2.0) | x.ge(2.25) | (x.gt(0.0) & x.le(1.0) & !x.eq(0.5) & true)).select(1.0, 0.0),
            |_, n| [-10, -9, 1, 3, 4, 9, 10].contains(&n).into(),
        ),
    ];
    for (name, traced, plain) in alike.into_iter().chain(unlike) {
        let case = Case::dense(1, 21, 1);
        let attention = case.attention().score_mod(|_, at| traced((at.query - 10).to_float() / 4.0, at.query - 10, at));
        let data = &mut Trial::new(target, &case).data;
        let plan = attention.plan(&target.device(0), &data.tensors()).unwrap();
        plan.run(&mut data.tensors()).unwrap();
        assert!(plan.check(&data.tensors()).unwrap().lse_error < 1e-6, "the reference disagrees on {name}");
        for n in -10..=10 {
            let (found, expected) =
                (data.lse.as_ref().unwrap().get([0, 0, (n + 10) as usize, 0]), plain(n as f32 / 4.0, n));
            assert!((found - f64::from(expected)).abs() < 1e-5, "{name} is {found} at {n}, not {expected}");
        }
    }
}

/// With equal scores and the keys' numbers as values, a row's output is the middle of the keys that it sees.
pub fn windows_and_chunks_lie_where_documented(target: Target) {
    let none = Options::default();
    let expectations = [
        (Options { window: (Some(1), Some(2)), ..none }, [3.5, 4.0, 4.5]),
        (Options { window: (Some(2), None), causal: true, ..none }, [2.0, 3.0, 4.0]),
        (Options { window: (None, Some(1)), align: Align::TopLeft, ..none }, [0.5, 1.0, 1.5]),
        (Options { chunk: Some(4), ..none }, [1.5, 4.5, 4.5]),
    ];
    for (options, middles) in expectations {
        let mut trial = Trial::new(target, &Case { options, amplitude: 0.0, ..Case::dense(1, 3, 6) });
        trial.data.input(V).update(|[.., key, _], _| key as f64);
        trial.verify();
        assert_eq!([0, 1, 2].map(|row| trial.data.out.get([0, 0, row, 0])), middles, "{options:?}");
    }
}
