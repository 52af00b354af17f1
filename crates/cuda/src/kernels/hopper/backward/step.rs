//! What a consumer does with one unit of queries.

use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::warp::Window;
use rapt_ptx::*;

use super::Cta;
use super::record::{Field, KeyTile};
use super::solo::{Summaries, Writer};
use super::sweep::Timing;
use super::tables::{Entries, Readers};
use crate::kernels::dropout::{HeadDropout, Seeded};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::scores::{Patch, PatchRows, ScoreBlock, Slopes};
use crate::kernels::summary::Summary;

pub(super) const QUERIES: u32 = UNIT_ROWS as u32;

pub(super) struct Consumer<'a> {
    pub cta: &'a Cta<'a>,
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
    pub group: I32,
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
        if cta.sweep.summariser() == Some(0) {
            self.prepare_summary(tile, index);
        }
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
        let firsts = (0..queries as i32).step_by(columns as usize);
        let blocks: Vec<_> = firsts
            .map(|first| {
                (first, self.block(Operand::Bias, &entries, tile, index, first..first + columns as i32).fetch(false))
            })
            .collect();
        let s = s.wait();
        let products = cta.sweep.dbias.then(|| s.map(|product, _, _| var(product)));
        // Slopes are best applied to the weights, unless something needs the gradients without them.
        let slopes_weights = !cta.sweep.is_additive && !cta.sweep.dbias && keeps.is_none();
        let (mut weights, mut slopes, mut rounded) = (Vec::new(), Vec::new(), Vec::new());
        for ((first, block), part) in blocks.into_iter().zip(s.split(columns)) {
            let part_slopes = block.modify_with_slopes(&part);
            self.hide(progress, &entries, index, first, &part);
            dp = dp.or_else(|| start_dp(Timing::Middle));
            let summary = summary.columns_from(first);
            rarely(has_references, || {
                let references = summary.references(columns);
                part.update(|score, _, index| score - references[index]);
            });
            let offsets = early_offsets.clone().unwrap_or_else(|| summary.offsets(columns));
            let part =
                part.map(|score, _, index| score.mul_add(cta.scores.remaining_scale.binary, offsets[index]).exp2());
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
            products.iter().for_each(|products| self.feed_tables(tile, index, products, &ds));
            ds.split(columns).zip(&slopes).for_each(|(part, slopes): (_, &Slopes)| {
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

    /// Where the warp's scores of the `index`th step lie.
    pub fn patch(&self, tile: KeyTile, index: I32) -> Patch {
        let step = tile.step(index);
        let rows = PatchRows::Keys { head: step.head, first: tile.first_key() + self.warp_row };
        Patch { sequence: tile.sequence(), extent: tile.extent(), rows, first_column: step.first_query }
    }

    /// Hands the gradients of a block of the bias's entries on.
    pub fn add_to_bias(&self, tile: KeyTile, index: I32, block: &Accumulator) {
        let part = if self.cta.sweep.has_runs { tile.get(Field::Part) } else { var(0) };
        self.cta.dbias.iter().for_each(|dbias| dbias.add_to_part(block, self.patch(tile, index), part));
    }

    /// These columns of the `index`th step, which read `table` from shared memory if it is there.
    fn block<'b>(
        &'b self,
        table: Operand,
        entries: &'b Entries,
        tile: KeyTile<'b>,
        index: I32,
        columns: Range<i32>,
    ) -> ScoreBlock<'b> {
        let block = self.cta.scores.block(self.patch(tile, index).shifted(columns.start), columns.len() as u32);
        match entries.supply(table, tile, index, [var(columns.start), self.warp_row]) {
            Some(read) => block.supplied(table, read),
            None => block,
        }
    }

    /// Hides what the masks and position do, in the part of the `index`th step's scores from column `first` on.
    fn hide(&self, progress: &Progress, entries: &Entries, index: I32, first: i32, part: &Accumulator) {
        let (structure, tile, plain) = (self.cta.structure, progress.tile, &progress.plain_steps);
        let stop = tile.stop(index);
        if structure.mask.is_some() {
            let columns = first..first + part.columns() as i32;
            let mask = || self.block(Operand::Mask, entries, tile, index, columns).mask(part);
            match stop {
                Some(stop) => when(stop.is_masked_for(self.group).any_in_warp(), mask),
                None => mask(),
            }
        }
        let has_two_edges = structure.score.is_some() || self.cta.scheduler.sight.has_first_key();
        let is_boundary = match stop {
            Some(stop) => stop.is_boundary_for(self.group).any_in_warp(),
            None if has_two_edges => index.lt(plain.start) | index.ge(plain.end),
            None => index.ge(plain.end),
        };
        when(is_boundary, || {
            let patch = self.patch(tile, index).shifted(first);
            if has_two_edges { patch.hide(part) } else { patch.hide_early_queries(part) }
        });
    }

    /// Takes the gradients of the softmax's inputs back to the bias and to the tables that functions read.
    fn feed_tables(&self, tile: KeyTile, index: I32, products: &Accumulator, ds: &Accumulator) {
        let (cta, block) = (self.cta, self.cta.scores.block(self.patch(tile, index), ds.columns()));
        let gradients = if self.dropout.is_some() { ds.map(|ds, _, _| ds * cta.gain) } else { ds.clone() };
        if cta.dbias.is_some() {
            let of_bias = block.bias_gradients(products, &gradients);
            match &self.carried {
                Some(carried) => {
                    carried.registers().iter().zip(of_bias.registers()).for_each(|(&sum, &term)| sum.set(sum + term))
                }
                None => self.add_to_bias(tile, index, &of_bias),
            }
        }
        block.add_table_gradients(products, &gradients);
    }

    fn prepare_summary(&self, tile: KeyTile, index: I32) {
        for (writer, group) in self.writer.iter().zip(self.cta.sweep.summariser()) {
            when(self.group.eq(group), || writer.prepare(tile, index));
        }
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
