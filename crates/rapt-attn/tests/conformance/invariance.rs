//! With `batch_invariant`, a row's bits do not depend on the call that it is part of.

use std::ops::Range;

use rapt_attn::DType;

use crate::case::{Case, PEAKED, Side};
use crate::data::Data;
use crate::target::{Target, Trial};

/// The end of one prompt, in one piece and then as a server would meet it.
pub fn rows_have_the_same_bits_in_any_call(target: Target) {
    let (queries, keys, others) = match target {
        Target::Cpu => (150, 3000, 3),
        Target::Simulator | Target::Ampere => (150, 700, 2),
        Target::Gpu => (700, 9000, 40),
    };
    let base = Case { amplitude: PEAKED, ..Case::dense(1, queries, keys).causal().batch_invariant() };
    let wide = Case { dtype: DType::F16, float32_out: true, ..base.clone().heads(2, 2).widths(128, 128) };
    target.each([base.heads(4, 1), wide], |whole| {
        whole.run();
        let piece = |rows: Range<usize>, neighbours: &[[usize; 2]], store: fn(&[usize]) -> Side| {
            // The piece is the batch's last sequence, and has the keys that its last query sees.
            let own = [rows.len(), keys - queries + rows.end];
            let [counts, lengths] =
                [0, 1].map(|side| neighbours.iter().chain([&own]).map(|n| n[side]).collect::<Vec<_>>());
            let form = if neighbours.is_empty() { Side::dense(1, own[0]) } else { Side::packed(&counts) };
            let mut trial = Trial::new(target, &Case { queries: form, keys: store(&lengths), ..whole.case.clone() });
            trial.data.copy_sequence(neighbours.len(), &whole.data, 0, rows.start);
            trial.run();
            assert_same_rows(&whole.data, rows, &trial.data, neighbours.len());
        };
        let decoding: Vec<_> = (0..others).map(|n| [1, 1 + n * 613 % keys]).collect();
        piece(queries - 1..queries, &[], |lengths| Side::dense(1, lengths[0]));
        piece(7..8, &[], |lengths| Side::paged(lengths, 16, false));
        piece(99..100, &decoding, |lengths| Side::paged(lengths, 1, true));
        piece(40..44, &decoding, |lengths| Side { skipped: true, ..Side::padded(lengths, 30) });
        piece(0..37, &[[130, 200]], Side::packed);
        piece(37..queries, &[[1, 300], [0, 5]], |lengths| Side::paged(lengths, 256, false));
    });
}

fn assert_same_rows(whole: &Data, rows: Range<usize>, piece: &Data, b: usize) {
    for (expected, found) in whole.outputs().zip(piece.outputs()) {
        let [_, heads, _, width] = expected.shape();
        let sources = whole.queries.elements(0, heads, width).skip(rows.start * heads * width);
        for (at, source) in piece.queries.elements(b, heads, width).zip(sources) {
            let (was, is) = (expected.get(source), found.get(at));
            let is_same = !was.is_nan() && expected.element(source) == found.element(at);
            assert!(is_same, "{source:?} is {was} in one piece, but {is} among queries {rows:?}");
        }
    }
}
