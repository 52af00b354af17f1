//! The warpgroups that compute. Each has 64 of the tile's keys, and without an assistant they share dQ.

use rapt_ptx::*;

use super::Cta;
use super::dq::Dq;
use super::outbox::Packer;
use super::record::{Field, Flag, KeyTile};
use super::scoring::Scoring;
use super::solo::Summaries;
use super::step::{Consumer, Progress, QUERIES};
use crate::kernels::hopper::seat;
use crate::kernels::schedule::UNIT_ROWS;

/// A head's last unit is computed this narrow if that covers it.
const NARROW_QUERIES: u32 = 32;

impl Cta<'_> {
    /// The whole job of the `warp`th computing warp.
    pub(super) fn consume(&self, warp: I32) {
        let ((group, row), sweep) = (seat(warp), self.sweep);
        await_earlier_grids();
        let (own, half) = (|ring| sweep.own_slots(ring, group), if sweep.takes_turns { var(0) } else { group });
        let consumer = Consumer {
            cta: self,
            keys: own(self.k.ring).receiver(),
            values: self.v.as_ref().map(|v| own(v.ring).receiver()),
            units: own(self.q.ring).receiver(),
            tables: self.tables.readers(sweep, group),
            ready: self.solo.as_ref().map(|solo| own(solo.ready).receiver()),
            writer: self
                .solo
                .as_ref()
                .filter(|_| sweep.consumer_summarises())
                .map(|solo| solo.writer(self, group, row)),
            ds: self.ds.map(|ring| (own(ring).sender(), ring.receiver())),
            dropout: self.dropout.as_ref().map(|dropout| dropout.seeded()),
            carried: sweep.carries_bias.then(|| Accumulator::zeros(QUERIES)),
            half,
            warp_row: half * UNIT_ROWS + row,
        };
        let packer = self.outbox.packer(self.outbox.staging.unwrap_or(self.outbox.ring), group, row);

        self.scheduler.each_tile(|tile| {
            match sweep.takes_turns {
                true => when(tile.is_taken_by(group).any_in_warp(), || consumer.take_tile(tile, &packer)),
                false => consumer.take_tile(tile, &packer),
            }
            if let Some(carried) = &consumer.carried {
                rarely(tile.is(Flag::EndsRun).any_in_warp(), || {
                    Scoring { consumer: &consumer, tile, index: var(0) }.add_to_bias(carried);
                    carried.update(|_, _, _| var(0.0));
                });
            }
        });
    }
}

impl Consumer<'_> {
    fn take_tile(&self, tile: KeyTile, packer: &Packer) {
        let (cta, sweep, shapes) = (self.cta, self.cta.sweep, self.cta.shapes);
        let dk = sweep.dk.then(|| Accumulator::zeros(shapes.k.columns));
        let dv = sweep.dv.then(|| Accumulator::zeros(shapes.v.columns));
        let plain_steps = tile.plain_steps(self.half);
        let plain_steps = plain_steps.start.uniform()..plain_steps.end.uniform();
        self.writer.iter().for_each(|writer| writer.start_tile(tile));
        let (k, mut v) = (self.keys.wait(), self.values.as_ref().map(Receiver::wait));
        let dq = Dq { cta, tile, k: shapes.k.at(k.data()), packer };
        let held_k = sweep.holds[0].then(|| dq.k.read(self.warp_row));
        let held_v = v.take_if(|_| sweep.holds[1]).map(|slot| {
            let held = shapes.v.at(slot.data()).read(self.warp_row);
            sync_warp();
            slot.release();
            held
        });
        let own_rows = |tile| Lhs::Shared(SharedTile::rows_from(tile, self.half * UNIT_ROWS));
        let mut progress = Progress {
            tile,
            plain_steps,
            solo: sweep.is_solo.then(|| Summaries::of(tile)),
            dropout: self
                .dropout
                .map(|dropout| dropout.of_head(tile.sequence(), tile.get(Field::KvHead) * cta.scheduler.group())),
            k: held_k.as_ref().map_or_else(|| own_rows(dq.k), Lhs::Registers),
            v: held_v.as_ref().map(Lhs::Registers).or(v.as_ref().map(|v| own_rows(shapes.v.at(v.data())))),
            dk: dk.clone(),
            dv: dv.clone(),
        };
        let own_end = self.take_own_steps(&mut progress, &dq);
        sync_warp();
        // This never runs. If only products read held operands, assemblers up to CUDA 13.0 may write over them.
        rarely(own_end.lt(0), || {
            let vectors = held_k.iter().chain(&held_v).flat_map(|held| held.pairs().chunks(4));
            vectors.zip((0..).step_by(16)).for_each(|(vector, offset)| k.data().plus(offset).store_all(vector));
        });
        let solo = progress.solo;
        v.into_iter().for_each(Filled::release);

        let steps = tile.steps().uniform();
        for_each(own_end, steps + self.lag(), 1, |index| {
            when(index.lt(steps), || self.sit_out_step(tile, solo, index));
            self.finish_step(&dq, index);
        });
        k.release();
        self.writer.iter().for_each(|writer| writer.end_tile(tile));

        let scaled = [(dk, Some(cta.scores.scale * cta.gain)), (dv, cta.dropout.as_ref().map(|_| cta.gain))];
        let gradients = scaled.into_iter().filter_map(|(sums, factor)| {
            sums.inspect(|sums| factor.into_iter().for_each(|factor| sums.scale_rows([factor; 2])))
        });
        packer.pack_keys(gradients, tile, tile.first_key() + self.warp_row);
    }

    /// Goes through the steps up to the last that may see the warpgroup's keys, and returns their number.
    fn take_own_steps(&self, progress: &mut Progress, dq: &Dq) -> I32 {
        let (scheduler, tile) = (&self.cta.scheduler, progress.tile);
        let own = tile.own_steps(self.half);
        let end = if scheduler.itinerary.is_some() { tile.steps() } else { own.end }.uniform();
        if scheduler.itinerary.is_some() || scheduler.sight.has_first_key() {
            let (index, start) = (var(0), own.start.uniform());
            let is_own =
                || tile.stop(index).map_or_else(|| index.ge(start), |stop| stop.is_seen_by(self.half).any_in_warp());
            // A product that lies in only one side of a branch would be serialised.
            repeat(|exit| {
                repeat(|exit| {
                    exit.when(index.ge(end));
                    exit.when(is_own());
                    self.sit_out_step(tile, progress.solo, index);
                    self.finish_step(dq, index);
                    index.set(index + 1);
                });
                exit.when(index.ge(end));
                self.step(progress, index, QUERIES);
                self.finish_step(dq, index);
                index.set(index + 1);
            });
            return end;
        }
        let mut run = |start: I32, end: I32, queries| {
            for_each(start, end, 1, |index| {
                self.step(progress, index, queries);
                self.finish_step(dq, index);
            })
        };
        let narrow_steps = var(0);
        // Without an assistant, registers are too scarce for a second form of the step.
        if self.cta.sweep.has_assistant {
            let is_narrow = ((tile.extent().queries - 1) & (UNIT_ROWS - 1)).lt(NARROW_QUERIES as i32);
            narrow_steps.set(is_narrow.select(scheduler.group().min(end), 0).uniform());
            run(var(0), narrow_steps, NARROW_QUERIES);
        }
        run(narrow_steps, end, QUERIES);
        end
    }

    /// With two slots dQ lags a step behind, so that no consumer waits for the other's part of dS.
    fn lag(&self) -> i32 {
        let sweep = self.cta.sweep;
        if sweep.dq && !sweep.has_assistant { sweep.ds_slots as i32 - 1 } else { 0 }
    }

    /// Computes the warpgroup's part of the dQ that is due after the `index`th step, if it has one.
    fn finish_step(&self, dq: &Dq, index: I32) {
        let Some((_, receiver)) = self.ds.as_ref().filter(|_| !self.cta.sweep.has_assistant) else { return };
        let index = index - self.lag();
        let compute = |chunks: &[_]| dq.compute(index, receiver.wait(), chunks, |_| self.half);
        when(index.ge(0), || self.cta.outbox.with_chunks(self.half, dq.tile.turn(index), compute, || receiver.skip()));
    }
}
