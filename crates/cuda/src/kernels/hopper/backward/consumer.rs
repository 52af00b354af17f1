//! The warpgroups that compute. Each has 64 of the tile's keys, and without an assistant they share dQ.

use rapt_ptx::*;

use super::Cta;
use super::dq::Dq;
use super::tiles::KeyTile;
use crate::kernels::dropout::{HeadDropout, Seeded};
use crate::kernels::hopper::seat;
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::scores::Transposed;
use crate::kernels::summary::Summary;

const QUERIES: u32 = UNIT_ROWS as u32;
/// A head's last unit is computed this narrow if that covers it.
const NARROW_QUERIES: u32 = 32;

struct Consumer<'a> {
    cta: &'a Cta<'a>,
    units: Receiver,
    /// Says when the summaries of a solo sweep are complete.
    ready: Option<Receiver>,
    ds: Option<(Sender, Receiver)>,
    dropout: Option<Seeded>,
    /// The first of the warp's keys in its tile.
    warp_row: I32,
}

/// A tile under way.
struct Progress<'a> {
    tile: KeyTile<'a>,

    plain_steps: I32,
    /// Whether it is its stream's first.
    is_first: Pred,
    /// That of the first step, in a solo sweep.
    first_summary: Option<Summary>,

    /// The draws of the latest step's head.
    dropout: Option<HeadDropout>,
    k: Lhs<'a>,
    v: Option<Lhs<'a>>,
    dk: Option<Accumulator>,
    dv: Option<Accumulator>,
}

impl Cta<'_> {
    /// The whole job of the `warp`th computing warp.
    pub(super) fn consume(&self, warp: I32) {
        let ((group, row), sweep, shapes) = (seat(warp), self.sweep, self.shapes);
        await_earlier_grids();
        let consumer = Consumer {
            cta: self,
            units: self.q.ring.receiver(),
            ready: self.solo.as_ref().map(|solo| solo.ready.receiver()),
            ds: self.ds.map(|ring| (ring.sender(), ring.receiver())),
            dropout: self.dropout.as_ref().map(|dropout| dropout.seeded()),
            warp_row: group * UNIT_ROWS + row,
        };
        let packer = self.outbox.packer(self.outbox.staging.unwrap_or(self.outbox.ring), group, row);
        let (keys, values) = (self.k.ring.receiver(), self.v.as_ref().map(|v| v.ring.receiver()));

        // With two slots dQ lags a step behind, so that no consumer waits for the other's part of dS.
        let lag = if sweep.dq && !sweep.has_assistant { sweep.ds_slots as i32 - 1 } else { 0 };
        self.scheduler.each_tile(|tile| {
            let dk = sweep.dk.then(|| Accumulator::zeros(shapes.k.columns));
            let dv = sweep.dv.then(|| Accumulator::zeros(shapes.v.columns));
            let own_steps = tile.steps_of(group).uniform();
            let plain_steps = tile.plain_steps_of(group).uniform();
            let is_first = tile.rank().uniform().eq(0);
            let (k, mut v) = (keys.wait(), values.as_ref().map(Receiver::wait));
            let dq = Dq { cta: self, tile, k: shapes.k.at(k.data()), packer: &packer };
            let held_k = sweep.holds[0].then(|| dq.k.read(consumer.warp_row));
            let held_v = v.take_if(|_| sweep.holds[1]).map(|slot| {
                let held = shapes.v.at(slot.data()).read(consumer.warp_row);
                sync_warp();
                slot.release();
                held
            });
            let own_rows = |tile| Lhs::Shared(SharedTile::rows_from(tile, group * UNIT_ROWS));
            let mut progress = Progress {
                tile,
                plain_steps,
                is_first,
                first_summary: sweep.is_solo.then(|| self.summary_of(tile, var(0))),
                dropout: consumer.dropout.map(|dropout| dropout.of_head(tile.sequence(), tile.step(var(0)).head)),
                k: held_k.as_ref().map_or_else(|| own_rows(dq.k), Lhs::Registers),
                v: held_v.as_ref().map(Lhs::Registers).or(v.as_ref().map(|v| own_rows(shapes.v.at(v.data())))),
                dk: dk.clone(),
                dv: dv.clone(),
            };
            let mut run = |start: I32, end: I32, queries| {
                for_each(start, end, 1, |index| {
                    consumer.step(&mut progress, index, queries);
                    consumer.finish_step(&dq, index - lag);
                })
            };
            let narrow_steps = var(0);
            // Without an assistant, registers are too scarce for a second form of the step.
            if sweep.has_assistant {
                let is_narrow = ((tile.extent().queries - 1) & (UNIT_ROWS - 1)).lt(NARROW_QUERIES as i32);
                narrow_steps.set(is_narrow.select(self.scheduler.group().min(own_steps), 0).uniform());
                run(var(0), narrow_steps, NARROW_QUERIES);
            }
            run(narrow_steps, own_steps, QUERIES);
            sync_warp();
            v.into_iter().for_each(Filled::release);

            let steps = tile.steps().uniform();
            for_each(own_steps, steps + lag, 1, |index| {
                when(index.lt(steps), || consumer.sit_out_step(is_first));
                consumer.finish_step(&dq, index - lag);
            });
            k.release();

            let scaled = [(dk, Some(self.scores.scale * self.gain)), (dv, self.dropout.as_ref().map(|_| self.gain))];
            let gradients = scaled.into_iter().filter_map(|(sums, factor)| {
                sums.inspect(|sums| factor.into_iter().for_each(|factor| sums.scale_rows([factor; 2])))
            });
            packer.pack_keys(gradients, tile, tile.first_key() + consumer.warp_row);
        });
    }
}

impl Consumer<'_> {
    /// Adds the share of a unit's first `queries` to dK and dV, and leaves the gradients of their scores for dQ.
    fn step(&self, progress: &mut Progress, index: I32, queries: u32) {
        let (cta, half, tile) = (self.cta, self.cta.structure.half, progress.tile);

        let place = || {
            let (step, first_key) = (tile.step(index), tile.first_key() + self.warp_row);
            Transposed { sequence: tile.sequence(), head: step.head, first_key, first_query: step.first_query }
        };
        let unit = self.units.wait();
        let q = cta.shapes.q.at(unit.data());
        let dout = q.followed_by(cta.shapes.dout);
        let mut keeps = self.dropout.zip(progress.dropout.as_ref()).map(|(seeded, dropout)| {
            rarely(cta.scheduler.group().gt(1), || dropout.set(&seeded.of_head(tile.sequence(), place().head)));
            let Transposed { first_key, first_query, .. } = place();
            dropout.keeps_transposed(first_key, first_query)
        });

        let s = multiply_transposed(half, progress.k, q, queries);
        self.await_summary(progress.is_first);
        let summary = progress
            .first_summary
            .map_or_else(|| Summary::nth(cta.summaries, unit.index), |first| Summary::nth(first.0, index));
        let start_dp = || progress.v.map(|v| multiply_transposed(half, v, dout, queries));
        // A score expression's loads need the registers first, and so do dropout's draws beside wide sums.
        let is_early = cta.structure.score.is_none() && (self.dropout.is_none() || cta.sweep.has_assistant);
        let early = is_early.then(|| (Some(summary.offsets(queries)), summary.has_references(), start_dp()));
        let s = s.wait();
        self.modify(&s, tile, place, index, progress.plain_steps);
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
            cta.dbias.iter().for_each(|dbias| dbias.add(&ds.map(|ds, _, _| ds * cta.gain), place()));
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
    fn modify(&self, s: &Accumulator, tile: KeyTile, place: impl Fn() -> Transposed, index: I32, plain_steps: I32) {
        let cta = self.cta;
        if cta.structure.score.is_none() {
            return when(index.ge(plain_steps), || place().hide(s, tile.extent(), false));
        }
        // Queries past the end have no weight, unless the expression makes NaN of them.
        let is_boundary =
            index.ge(tile.plain_steps_of(self.warp_row >> UNIT_ROWS.ilog2() as i32)) | index.lt(cta.scheduler.group());
        let is_boundary = is_boundary.any_in_warp();
        // There are registers for half of the expression's loads at a time.
        for (first, part) in (0..).step_by(QUERIES as usize / 2).zip(s.split(QUERIES / 2)) {
            let place = place();
            let place = Transposed { first_query: place.first_query + first, ..place };
            cta.scores.evaluate_transposed(&part, place);
            when(is_boundary, || place.hide(&part, tile.extent(), true));
        }
    }

    /// Goes through a step whose queries see none of the warpgroup's keys.
    fn sit_out_step(&self, is_first: Pred) {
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

    /// Computes the warpgroup's part of the `index`th step's dQ, if there is such a step and it has one.
    fn finish_step(&self, dq: &Dq, index: I32) {
        let Some((_, receiver)) = self.ds.as_ref().filter(|_| !self.cta.sweep.has_assistant) else { return };
        let group = dq.packer.group;
        let compute = |chunks: &[_]| dq.compute(index, receiver.wait(), chunks, |_| group);
        when(index.ge(0), || self.cta.outbox.with_chunks(group, index, compute, || receiver.skip()));
    }
}

fn hand_over(slot: Vacant) {
    publish_shared();
    slot.hand_over();
}
