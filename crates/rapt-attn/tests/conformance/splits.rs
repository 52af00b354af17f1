//! The GPU's plans for inference: packed heads, and keys split over clusters or through the workspace.

use rapt_attn::{DType, Operand, Options};
use rapt_cuda::{Split, Tiling};

use crate::buffer::Arrangement;
use crate::case::{Case, EXTREME, PEAKED, Side, Table};
use crate::modifiers::{MaskMod, Modifiers};
use crate::target::{Target, Trial};

/// Each of the case's classes that can split keys in one of these ways, with each such way.
fn tilings(trial: &mut Trial, splits: &[Split]) -> Vec<Tiling> {
    let classes = trial.tilings();
    let forms = |class: Tiling| {
        let is_alike = move |split: &&Split| std::mem::discriminant(*split) == std::mem::discriminant(&class.split);
        splits.iter().filter(is_alike).map(move |&split| Tiling { split, ..class })
    };
    let tilings: Vec<_> = classes.into_iter().flat_map(forms).collect();
    assert!(!tilings.is_empty(), "no class splits keys");
    tilings
}

/// Verifies every `step`th of those tilings, from one that the seed picks.
fn verify(target: Target, cases: impl IntoIterator<Item = Case>, splits: &[Split], step: usize) {
    target.each((0..).zip(cases).map(|(seed, case)| Case { seed, ..case }), |trial| {
        let tilings = tilings(trial, splits);
        for &tiling in tilings.iter().skip(trial.case.seed as usize % step.min(tilings.len())).step_by(step) {
            trial.retile(tiling);
            trial.verify();
        }
    });
}

pub fn packed_heads_of_any_group(target: Target) {
    let cases = [(2, 33), (3, 1), (6, 11), (7, 8), (8, 16), (71, 2)].into_iter().flat_map(|(group, queries)| {
        let dense = Case::dense(1, queries, 90).heads(2 * group, 2).causal();
        let mixed = Case::of(Side::packed(&[1, queries, 0, 61]), Side::padded(&[70, 40, 9, 61], 3)).heads(group, 1);
        [Case { bias: Some(Table::full(DType::F32)), ..dense }, mixed.causal()]
    });
    verify(target, cases, &[Split::Cluster(1), Split::Cluster(2), Split::Workspace(0)], 4);
}

pub fn keys_split_in_every_way(target: Target) {
    let decode = Case::of(Side::dense(2, 1), Side::padded(&[1500, 3], 0)).heads(4, 1);
    let cases = [
        decode.clone().widths(128, 128),
        Case { float32_out: true, arrangements: [Arrangement::Offset(1); 4], ..decode.clone().widths(40, 21) },
        Case { mask: Some(Table::full(DType::Bool)), ..decode.clone() },
        decode.clone().dropout(0.2).trained(),
        decode.heads(8, 1).widths(576, 512).v_in_k(),
        Case::of(Side::packed(&[1, 100, 0, 3]), Side::paged(&[1200, 300, 50, 0], 16, true)).heads(2, 1).causal(),
        Case::of(Side::padded(&[70, 5], 2), Side::dense(2, 400)).heads(1, 1).widths(72, 72).causal(),
    ];
    let splits = [2, 3, 4, 6, 8, 16].map(Split::Cluster).into_iter().chain([1, 8].map(Split::Workspace));
    verify(target, cases, &splits.collect::<Vec<_>>(), if target == Target::Gpu { 1 } else { 3 });
}

pub fn hard_scores_survive_splitting(target: Target) {
    let base = Case::dense(1, 3, 700).heads(4, 1);
    let cases = [PEAKED, EXTREME].map(|amplitude| Case { amplitude, ..base.clone() });
    let splits = [Split::Cluster(4), Split::Workspace(4)];
    verify(target, cases, &splits, 1);

    target.each([Case { bias: Some(Table::full(DType::F32)), ..base }], |trial| {
        for tiling in tilings(trial, &splits) {
            trial.retile(tiling);
            verify_with_a_hard_bias(trial);
        }
    });
}

/// Pieces cut only the keys that are visible, and a sink counts once.
pub fn variants_survive_splitting(target: Target) {
    let modifiers = Modifiers { sinks: true, ..Modifiers::default() };
    let mixed = Case::of(Side::packed(&[1, 100, 2, 3]), Side::paged(&[1200, 500, 0, 90], 16, false)).heads(4, 1);
    let decode = Case::of(Side::padded(&[2, 1], 1), Side::dense(2, 1100)).heads(4, 1);
    let cases = [
        Case { modifiers, options: Options { window: (Some(300), Some(0)), ..Options::default() }, ..mixed },
        Case { modifiers, options: Options { chunk: Some(700), ..Options::default() }, ..decode.clone() },
        Case { modifiers: Modifiers { mask_mod: Some(MaskMod::Dilated), ..modifiers }, ..decode },
        Case {
            modifiers: Modifiers { mask_mod: Some(MaskMod::Prefix), ..modifiers },
            ..Case::dense(1, 130, 700).heads(1, 1)
        },
    ];
    verify(target, cases, &[Split::Cluster(2), Split::Cluster(8), Split::Workspace(8)], 2);
}

/// Whole tiles sum their segments themselves, and split ones leave that to another kernel.
pub fn invariant_rows_do_not_depend_on_the_tiling(target: Target) {
    let keys = Side::padded(&[4200, 2049, 100], 0);
    let base = Case { amplitude: PEAKED, ..Case::of(Side::packed(&[3, 40, 1]), keys).causal().batch_invariant() };
    let latent = Case { queries: Side::dense(3, 1), ..base.clone().heads(2, 1).widths(272, 264).v_in_k() };
    let modifiers = Modifiers { mask_mod: Some(MaskMod::Prefix), ..Modifiers::default() };
    let prefixed = Case { modifiers, options: Options { causal: false, ..base.options }, ..base.clone().heads(1, 1) };
    let options = Options { window: (Some(170), None), ..base.options };
    let windowed =
        Case { options, modifiers: Modifiers { sinks: true, ..Modifiers::default() }, ..base.clone().heads(2, 1) };
    target.each(
        [
            Case { float32_out: true, ..base.heads(2, 1) },
            Case { float32_out: true, ..windowed },
            Case { float32_out: true, ..prefixed },
            latent,
        ],
        |trial| {
            trial.verify();
            let expected = trial.data.clone();
            for tiling in tilings(trial, &[Split::Workspace(0), Split::Workspace(8)]) {
                trial.retile(tiling);
                trial.run();
                for (expected, found) in expected.outputs().zip(trial.data.outputs()) {
                    let differs = expected.indices().find(|&index| expected.element(index) != found.element(index));
                    assert_eq!(differs, None, "with {tiling:?}");
                }
            }
        },
    );
}

pub fn a_split_sequence_is_faulty_as_a_whole(target: Target) {
    let case = Case::of(Side::dense(3, 1), Side::paged(&[900; 3], 16, false)).heads(4, 1);
    target.each([case], |trial| {
        for tiling in tilings(trial, &[Split::Cluster(4), Split::Workspace(8)]) {
            trial.retile(tiling);
            assert_two_faults_spoil_their_sequences(trial);
        }
    });
}

/// Gives the first sequence a bad page, and the second a bad length.
pub fn assert_two_faults_spoil_their_sequences(trial: &mut Trial) {
    trial.data.input(Operand::PageTable).set([0, 0, 0, 40], -1.0);
    trial.data.input(Operand::SequsedK).set([0, 0, 0, 1], 1e6);
    let (plan, data) = trial.plan().unwrap();
    let (tensors, plan_text) = (data.tensors(), plan.to_string());
    // SAFETY: the plan was made for these tensors, which outlive the staging.
    let mut staged = unsafe { plan.stage_raw(&tensors.addresses()) }.unwrap();
    staged.run().and_then(|()| staged.finish()).unwrap();
    for output in trial.data.outputs() {
        assert!(output.indices().all(|index| output.get(index).is_nan() == (index[0] < 2)), "with {plan_text}");
    }
}

/// One row sees only the last piece, one none, and one only the lowest float; and values are near the largest.
pub fn verify_with_a_hard_bias(trial: &mut Trial) {
    trial.data.input(Operand::Bias).update(|[_, _, query, key], bias| match query {
        0 if key > 690 => bias,
        0 | 1 => f64::NEG_INFINITY,
        _ => f32::MIN.into(),
    });
    trial.data.input(Operand::V).update(|_, value| value.abs() * 1e37);
    trial.verify();
}
