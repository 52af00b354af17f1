//! What a consumer does with one unit of queries.

use std::ops::Range;

use rapt_ptx::warp::Window;
use rapt_ptx::*;

use super::Cta;
use super::record::KeyTile;
use super::scoring::Scoring;
use super::solo::{Summaries, Writer};
use super::sweep::Timing;
use super::tables::Readers;
use crate::kernels::dropout::{HeadDropout, Seeded};
use crate::kernels::schedule::UNIT_ROWS;

use crate::kernels::summary::Summary;

pub(super) const QUERIES: u32 = UNIT_ROWS as u32;

pub(super) struct Consumer<'a> {
    pub cta: &'a Cta<'a>,
    pub keys: Receiver,
    pub values: Option<Receiver>,
    pub units: Receiver,
    pub tables: Readers<'a>,
    /// Says when the summaries of a solo sweep are complete.
    pub ready: Option<Receiver>,
    /// Completes them, unless the assistant does.
    pub writer: Option<Writer<'a>>,
    pub ds: Option<(Sender, Receiver)>,
    pub dropout: Option<Seeded>,
    /// The gradient of the bias over the run so far, if it stays in registers.
    pub carried: Option<Accumulator>,
    /// Which half of a tile's keys it has.
    pub half: I32,
    /// The first of the warp's keys in its tile.
    pub warp_row: I32,
}

/// A tile under way.
pub(super) struct Progress<'a> {
    pub tile: KeyTile<'a>,
    /// The steps that hide nothing by position.
    pub plain_steps: Range<I32>,
    pub solo: Option<Summaries>,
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
        let (cta, half, tile, timing) = (self.cta, self.cta.structure.half, progress.tile, self.cta.sweep.timing);
        self.prepare_summary(tile, index);
        let scoring = Scoring { consumer: self, tile, index };
        let hiding = scoring.hiding(&progress.plain_steps);
        let unit = self.units.wait();
        let q = cta.shapes.q.at(unit.data());
        let dout = q.followed_by(cta.shapes.dout);
        let mut keeps = self.dropout.zip(progress.dropout.as_ref()).map(|(seeded, dropout)| {
            rarely(cta.scheduler.group().gt(1), || {
                dropout.set(&seeded.of_head(tile.sequence(), tile.step(index).head))
            });
            dropout.keeps_transposed(tile.first_key() + self.warp_row, tile.step(index).first_query)
        });

        let s = multiply_transposed(half, progress.k, q, queries);
        self.await_summary(progress.solo, index);
        let summary = progress
            .solo
            .map_or_else(|| Summary::nth(cta.summaries, unit.index), |solo| cta.summary_of(solo.origin + index));
        let start_dp =
            |now: Timing| progress.v.filter(|_| timing == now).map(|v| multiply_transposed(half, v, dout, queries));
        let early_offsets = (timing == Timing::Early).then(|| summary.offsets(queries));
        let has_references = summary.has_references();
        let mut dp = start_dp(Timing::Early);

        // What an expression keeps of each score leaves registers for half a block at a time.
        let columns = if timing == Timing::Late && cta.structure.score.is_some() { QUERIES / 2 } else { queries };
        let entries = self.tables.wait();
        let parts = scoring.parts(&entries, queries, columns);
        let s = s.wait();
        let products = cta.sweep.dbias.then(|| s.map(|product, _, _| var(product)));
        // Slopes are best applied to the weights, unless something needs the gradients without them.
        let slopes_weights = !cta.sweep.is_additive && !cta.sweep.dbias && keeps.is_none();
        let (mut weights, mut slopes, mut rounded) = (Vec::new(), Vec::new(), Vec::new());
        for (part, s) in parts.into_iter().zip(s.split(columns)) {
            let part_slopes = scoring.modify(&part, &s, &entries, &hiding);
            dp = dp.or_else(|| start_dp(Timing::Middle));
            let summary = summary.columns_from(part.first);
            rarely(has_references, || {
                let references = summary.references(columns);
                s.update(|score, _, index| score - references[index]);
            });
            let offsets = early_offsets.clone().unwrap_or_else(|| summary.offsets(columns));
            let part = s.map(|score, _, index| score.mul_add(cta.scores.remaining_scale.binary, offsets[index]).exp2());
            if slopes_weights {
                rounded.extend_from_slice(part.round(half).pairs());
                weights.extend_from_slice(part_slopes.apply(&part).registers());
            } else {
                weights.extend_from_slice(part.registers());
                slopes.push(part_slopes);
            }
        }
        entries.release();
        let weights = Accumulator::from_registers(weights);
        let deltas = (timing == Timing::Early && dp.is_some()).then(|| summary.deltas(queries));
        let dp = dp.or_else(|| start_dp(Timing::Late));
        // This wait also keeps the assembler from awaiting dP before the exponentials.
        let slot = self.ds.as_ref().map(|(sender, _)| sender.acquire());

        let dp = dp.map(Pending::wait);
        let kept = keeps.as_mut().map(|keeps| weights.map(|weight, row, index| keeps(row, index).select(weight, 0.0)));
        let p =
            if slopes_weights { Fragments::from_pairs(rounded) } else { kept.as_ref().unwrap_or(&weights).round(half) };
        let ds = dp.map(|dp| {
            let deltas = deltas.unwrap_or_else(|| summary.deltas(queries));
            let ds = dp.map(|dp, row, index| match &kept {
                None => weights.get(row, index) * (dp - deltas[index]),
                Some(kept) => kept.get(row, index).mul_add(dp, -(weights.get(row, index) * deltas[index])),
            });
            products.iter().for_each(|products| scoring.feed_tables(products, &ds));
            ds.split(columns).zip(&slopes).for_each(|(part, slopes)| {
                let sloped = slopes.apply(&part);
                part.update(|_, row, index| sloped.get(row, index));
            });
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

    /// Goes through a step whose queries see none of the warpgroup's keys.
    pub fn sit_out_step(&self, tile: KeyTile, solo: Option<Summaries>, index: I32) {
        self.prepare_summary(tile, index);
        self.await_summary(solo, index);
        self.units.wait().release();
        self.tables.wait().release();
        if let Some((sender, _)) = &self.ds {
            let slot = sender.acquire();
            self.write(&slot, &Fragments::undefined(0));
            hand_over(slot);
        }
    }

    fn prepare_summary(&self, tile: KeyTile, index: I32) {
        self.writer.iter().for_each(|writer| when(self.half.eq(0), || writer.prepare(tile, index)));
    }

    fn await_summary(&self, solo: Option<Summaries>, index: I32) {
        for (ready, solo) in self.ready.iter().zip(solo) {
            when(index.lt(solo.fresh_steps), || ready.wait().release());
        }
    }

    fn write(&self, slot: &Vacant, ds: &Fragments) {
        let (tile, ds) = (self.cta.shapes.ds.at(&slot.data), ds.padded(QUERIES));
        match self.cta.sweep.mirrors_bias {
            true => Window::from(tile).columns(self.warp_row, 16).write_transposed(&ds),
            false => tile.write_unpublished(self.warp_row, &ds),
        }
    }
}

fn hand_over(slot: Vacant) {
    publish_shared();
    slot.hand_over();
}
