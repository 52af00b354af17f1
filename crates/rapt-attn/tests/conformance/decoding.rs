//! The GPU's kernel for streams of at most 16 rows.

use rapt_attn::{DType, Options};
use rapt_cuda::{Decoding, Sharing};

use crate::buffer::Arrangement;
use crate::case::{Case, EXTREME, PEAKED, Side, Table};
use crate::modifiers::{Modifiers, ScoreMod};
use crate::splits::{assert_two_faults_spoil_their_sequences, verify_with_a_hard_bias};
use crate::target::{Target, Trial};

/// Runs `test` with each of these ways to share keys. Classes take turns.
fn each_sharing(trial: &mut Trial, sharings: &[Sharing], test: impl Fn(&mut Trial)) {
    for (turn, &sharing) in (trial.case.seed as usize..).zip(sharings) {
        let (warps, block_keys) = [(4, 32), (4, 16), (8, 16)][turn % 3];
        trial.replan(|plan| plan.with_decoding(Decoding { warps, block_keys, residents: 1, sharing }));
        test(trial);
    }
}

pub fn decoding_shares_keys_in_every_way(target: Target) {
    let uneven = Case::of(Side::dense(4, 1), Side::padded(&[900, 0, 3, 129], 0)).heads(6, 2);
    let many: Vec<_> = (0..70).map(|sequence| sequence * 37 % 90).collect();
    let modifiers =
        Modifiers { sinks: true, slopes: Some(true), score_mod: Some(ScoreMod::Relative), ..Modifiers::default() };
    let cases = [
        uneven.clone().widths(128, 128),
        Case { float32_out: true, arrangements: [Arrangement::Offset(1); 4], ..uneven.clone().widths(36, 21) },
        Case { bias: Some(Table::full(DType::F32)), amplitude: PEAKED, ..uneven.clone() },
        Case { modifiers, options: Options { window: (Some(333), None), ..Options::default() }, ..uneven },
        Case { amplitude: EXTREME, ..Case::dense(1, 1, 2700).heads(16, 1).widths(16, 16) },
        Case::of(Side::padded(&[4, 0, 2], 0), Side::paged(&[700, 50, 1], 5, true)).heads(4, 1).causal(),
        Case::of(Side::dense(70, 2), Side::paged(&many, 16, false)).heads(1, 1).widths(16, 16).causal(),
    ];
    let sharings = [[1, 2, 16].map(Sharing::Cluster), [1, 7, 200].map(Sharing::Runs)].concat();
    target.each((0..).zip(cases).map(|(seed, case)| Case { seed, ..case }), |trial| {
        assert!(trial.plan().unwrap().0.to_string().contains("decoding"));
        let is_large = trial.case.batch() > 16;
        each_sharing(trial, &sharings[if is_large { 3..5 } else { 0..6 }], |trial| _ = trial.verify());
    });
}

/// Usually each sequence has one query, but any may have more than a tile holds.
pub fn decoding_takes_packed_queries(target: Target) {
    let (mut queries, mut keys) = (vec![0; 24], vec![40; 24]);
    (queries[1], queries[2], queries[9], queries[23]) = (1, 11, 1, 2);
    (keys[1], keys[2], keys[9]) = (600, 300, 0);
    let cases = [Side::packed(&queries), Side { spare: [5, 2], ..Side::packed(&queries) }]
        .map(|queries| Case::of(queries, Side::paged(&keys, 16, false)).heads(6, 2).widths(32, 32).causal());
    target.each(cases, |trial| each_sharing(trial, &[1, 9, 60].map(Sharing::Runs), |trial| _ = trial.verify()));
}

pub fn decoding_survives_hard_scores(target: Target) {
    target.each([Case { bias: Some(Table::full(DType::F32)), ..Case::dense(1, 3, 700).heads(4, 1) }], |trial| {
        each_sharing(trial, &[Sharing::Cluster(4), Sharing::Runs(5)], verify_with_a_hard_bias);
    });
}

pub fn a_decoded_sequence_is_faulty_as_a_whole(target: Target) {
    target.each([Case::of(Side::dense(3, 1), Side::paged(&[900; 3], 16, false)).heads(4, 1)], |trial| {
        each_sharing(trial, &[Sharing::Cluster(4), Sharing::Runs(11)], assert_two_faults_spoil_their_sequences);
    });
}
