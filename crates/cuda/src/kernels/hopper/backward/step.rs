//! What a consumer does with one unit of queries.

use rapt_ptx::*;

use super::Cta;
use super::tiles::KeyTile;
use crate::kernels::dropout::{HeadDropout, Seeded};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::scores::{Patch, PatchRows, Slopes};
use crate::kernels::summary::Summary;

pub(super) const QUERIES: u32 = UNIT_ROWS as u32;

pub(super) struct Consumer<'a> {
    pub cta: &'a Cta<'a>,
    pub units: Receiver,
    /// Says when the summaries of a solo sweep are complete.
    pub ready: Option<Receiver>,
    pub ds: Option<(Sender, Receiver)>,
    pub dropout: Option<Seeded>,
    /// The first of the warp's keys in its tile.
    pub warp_row: I32,
}

/// A tile under way.
pub(super) struct Progress<'a> {
    pub tile: KeyTile<'a>,
    /// The steps that hide nothing by position; they come first.
    pub plain_steps: I32,
    /// Whether it is its stream's first.
    pub is_first: Pred,
    /// That of the first step, in a solo sweep.
    pub first_summary: Option<Summary>,
    /// The draws of the latest step's head.
    pub dropout: Option<HeadDropout>,
    pub k: Lhs<'a>,
    pub v: Option<Lhs<'a>>,
    pub dk: Option<Accumulator>,
    pub dv: Option<Accumulator>,
}

impl Consumer<'_> {
    /// Adds the share of a unit's first `queries` to dK and dV, and leaves the gradients of their scores for dQ.
    pub fn step(&self, progress: &mut Progress, index: I32, queries: u32) {
        let (cta, half, tile) = (self.cta, self.cta.structure.half, progress.tile);
        let place = || {
            let (step, first_key) = (tile.step(index), tile.first_key() + self.warp_row);
            let rows = PatchRows::Keys { head: step.head, first: first_key };
            Patch { sequence: tile.sequence(), extent: tile.extent(), rows, first_column: step.first_query }
        };
        let unit = self.units.wait();
        let q = cta.shapes.q.at(unit.data());
        let dout = q.followed_by(cta.shapes.dout);
        let mut keeps = self.dropout.zip(progress.dropout.as_ref()).map(|(seeded, dropout)| {
            rarely(cta.scheduler.group().gt(1), || dropout.set(&seeded.of_head(tile.sequence(), place().head(0))));
            dropout.keeps_transposed(tile.first_key() + self.warp_row, place().first_column)
        });

        let s = multiply_transposed(half, progress.k, q, queries);
        self.await_summary(progress.is_first);
        let summary = progress
            .first_summary
            .map_or_else(|| Summary::nth(cta.summaries, unit.index), |first| Summary::nth(first.0, index));
        let start_dp = || progress.v.map(|v| multiply_transposed(half, v, dout, queries));
        // A score expression's loads need the registers first, and so do dropout's draws beside wide sums.
        let is_early = !cta.structure.modifies_scores() && (self.dropout.is_none() || cta.sweep.has_assistant);
        let early = is_early.then(|| (Some(summary.offsets(queries)), summary.has_references(), start_dp()));
        let s = s.wait();
        let products = cta.structure.modifies_scores().then(|| s.map(|product, _, _| var(product)));
        let slopes = self.modify(&s, tile, place, index, progress.plain_steps);
        let (offsets, has_references, dp) = early.unwrap_or_else(|| (None, var(true), None));
        rarely(has_references, || {
            let references = summary.references(queries);
            s.update(|score, _, index| score - references[index]);
        });
        let offsets = offsets.unwrap_or_else(|| summary.offsets(queries));
        let weights = s.map(|score, _, index| score.mul_add(cta.scores.remaining_scale.binary, offsets[index]).exp2());
        let deltas = (is_early && dp.is_some()).then(|| summary.deltas(queries));
        let dp = dp.or_else(start_dp);
        // This wait also keeps the assembler from awaiting dP before the exponentials.
        let slot = self.ds.as_ref().map(|(sender, _)| sender.acquire());

        let dp = dp.map(Pending::wait);
        let kept = keeps.as_mut().map(|keeps| weights.map(|weight, row, index| keeps(row, index).select(weight, 0.0)));
        let p = kept.as_ref().unwrap_or(&weights).round(half);
        let ds = dp.map(|dp| {
            let deltas = deltas.unwrap_or_else(|| summary.deltas(queries));
            let ds = dp.map(|dp, row, index| match &kept {
                None => weights.get(row, index) * (dp - deltas[index]),
                Some(kept) => kept.get(row, index).mul_add(dp, -(weights.get(row, index) * deltas[index])),
            });
            if let Some(products) = &products {
                let (block, gradients) = (cta.scores.block(place(), queries), ds.map(|ds, _, _| ds * cta.gain));
                cta.dbias.iter().for_each(|dbias| dbias.add(&block.bias_gradients(products, &gradients), block.patch));
                cta.sweep.dbias.then(|| block.add_table_gradients(products, &gradients));
                ds.split(QUERIES / 2).zip(&slopes).for_each(|(part, slopes)| {
                    let scaled = slopes.apply(&part);
                    part.update(|_, row, index| scaled.get(row, index));
                });
            }
            ds.round(half)
        });
        slot.iter().zip(&ds).for_each(|(slot, ds)| self.write(slot, ds));

        let dv = progress.dv.as_mut().map(|dv| multiply_add(half, dv, &p, dout, true));
        let dk = progress.dk.as_mut().zip(ds.as_ref()).map(|(dk, ds)| multiply_add(half, dk, ds, q, true));
        slot.into_iter().for_each(hand_over);
        // Products finish in order.
        dk.or(dv).map(Pending::wait);
        sync_warp();
        unit.release();
    }

    /// Applies the score expression to the `index`th step's products, and hides those that position hides.
    fn modify(
        &self,
        s: &Accumulator,
        tile: KeyTile,
        place: impl Fn() -> Patch,
        index: I32,
        plain_steps: I32,
    ) -> Vec<Slopes> {
        let cta = self.cta;
        if !cta.structure.modifies_scores() {
            when(index.ge(plain_steps), || place().hide_early_queries(s));
            return Vec::new();
        }
        // Queries past the end have no weight, unless the expression makes NaN of them.
        let is_boundary =
            index.ge(tile.plain_steps_of(self.warp_row >> UNIT_ROWS.ilog2() as i32)) | index.lt(cta.scheduler.group());
        let is_boundary = is_boundary.any_in_warp();
        // There are registers for half of the expression's loads at a time.
        let parts = (0..).step_by(QUERIES as usize / 2).zip(s.split(QUERIES / 2));
        let modify = |(first, part): (i32, Accumulator)| {
            let block = cta.scores.block(place().shifted(first), QUERIES / 2);
            let slopes = block.modify_with_slopes(&part);
            block.mask(&part);
            when(is_boundary, || block.patch.hide(&part));
            slopes
        };
        parts.map(modify).collect()
    }

    /// Goes through a step whose queries see none of the warpgroup's keys.
    pub fn sit_out_step(&self, is_first: Pred) {
        self.await_summary(is_first);
        self.units.wait().release();
        if let Some((sender, _)) = &self.ds {
            let slot = sender.acquire();
            self.write(&slot, &Fragments::undefined(0));
            hand_over(slot);
        }
    }

    fn await_summary(&self, is_first_tile: Pred) {
        self.ready.iter().for_each(|ready| when(is_first_tile, || ready.wait().release()));
    }

    fn write(&self, slot: &Vacant, ds: &Fragments) {
        self.cta.shapes.ds.at(&slot.data).write_unpublished(self.warp_row, &ds.padded(QUERIES));
    }
}

fn hand_over(slot: Vacant) {
    publish_shared();
    slot.hand_over();
}
