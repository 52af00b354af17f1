//! Batch invariance in a tile that is not split: it sums its segments exactly as the kernel that combines pieces would.

use rapt_ptx::*;

use super::partial::{Fold, VECTOR_BYTES, masses};
use super::schedule::pieces::segment_end;
use super::schedule::{UNIT_ROWS, Unit, Walk};
use super::softmax::{Scale, Totals};
use super::tiling::Tiling;
use super::{Call, Structure};

/// The part of the workspace where each thread keeps its sums between segments: its folds, and then its columns.
pub struct Segments {
    start: Global,
    cta_bytes: i64,
    warp_bytes: i32,
}

const WARP_VECTOR_BYTES: i32 = WARP as i32 * VECTOR_BYTES;

fn warp_bytes(structure: &Structure, tiling: Tiling) -> i32 {
    (1 + tiling.columns(structure)[0].end as i32 / 8) * WARP_VECTOR_BYTES
}

impl Segments {
    pub fn cta_bytes(structure: &Structure, tiling: Tiling) -> usize {
        let warps = tiling.consumers as usize * tiling.columns(structure).len() * (UNIT_ROWS as usize / 16);
        warps * warp_bytes(structure, tiling) as usize
    }

    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, tiling: Tiling) -> Self {
        let offset = |call: &Call| call.plan.workspace.ledger + call.grid(0).pieces.partial_bytes;
        Self {
            start: Global(parameters.scalar(move |call| call.workspace + offset(call) as u64)),
            cta_bytes: Self::cta_bytes(structure, tiling) as i64,
            warp_bytes: warp_bytes(structure, tiling),
        }
    }

    /// Like `attend`, which is given the first key and the end of each segment. A piece is one, and is left as it is.
    pub fn attend(
        &self,
        scale: Scale,
        unit: Unit,
        walk: Walk,
        warp: I32,
        out: &Accumulator,
        attend: impl FnOnce(I32, I32) -> Totals,
    ) -> Totals {
        let (totals, first_key) = (Totals::blank(), unit.uniform_key_start());
        repeat(|exit| {
            totals.set(attend(first_key, unit.key_end().uniform().min(segment_end(first_key))));
            exit.when(unit.pieces().uniform().gt(1));
            let is_last = segment_end(first_key).ge(unit.key_end().uniform());
            self.fold(scale, warp, out, totals, first_key.eq(unit.uniform_key_start()), is_last);
            exit.when(is_last);
            first_key.set(walk.from(segment_end(first_key), unit.key_end().uniform()));
        });
        totals
    }

    /// Makes `out` and `totals` those of all segments so far.
    fn fold(&self, scale: Scale, warp: I32, out: &Accumulator, totals: Totals, is_first: Pred, is_last: Pred) {
        let own = (warp * self.warp_bytes + lane() * VECTOR_BYTES).widen();
        let saved = self.start.plus(cta_index().widen() * self.cta_bytes + own);
        let vectors = || (1..).map(|index| saved.plus(i64::from(index * WARP_VECTOR_BYTES))).zip(out.split(8));
        let elements = |part: &Accumulator| [(0, 0), (0, 1), (1, 0), (1, 1)].map(|(row, index)| part.get(row, index));

        totals.clear_blank_rows(out, [var(false); 2], || var(0.0));
        out.scale_rows(totals.factors);
        let folds = [(); 2].map(|()| Fold::empty(scale));
        let state = [folds[0].reference, folds[0].total, folds[1].reference, folds[1].total];
        when(!is_first, || state.into_iter().zip(saved.load_all::<f32, 4>()).for_each(|(own, value)| own.set(value)));
        let masses = masses(totals);
        let adders = [0, 1].map(|row| folds[row].take(masses[row]));
        let add_saved = || {
            for (at, part) in vectors() {
                let sums = at.load_all::<f32, 4>();
                part.update(|value, row, index| adders[row](sums[2 * row + index], value));
            }
        };
        branch(is_first, || out.update(|value, row, _| adders[row](var(0.0), value)), add_saved);
        when(!is_last, || {
            saved.store_all(&state);
            vectors().for_each(|(at, part)| at.store_all(&elements(&part)));
        });
        let statistics = folds.map(Fold::statistics);
        let [lse, reference, log_sum] = [0, 1, 2].map(|index| Totals::own_row(statistics.map(|row| row[index])));
        totals.set(Totals { factors: folds.map(|fold| fold.total.recip()), lse, reference, log_sum });
    }
}
