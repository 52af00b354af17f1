//! The warpgroups that compute. Each has 64 of the tile's keys, and without an assistant they share dQ.

use rapt_ptx::*;

use super::Cta;
use super::dq::Dq;
use super::step::{Consumer, Progress, QUERIES};
use crate::kernels::hopper::seat;
use crate::kernels::schedule::UNIT_ROWS;

/// A head's last unit is computed this narrow if that covers it.
const NARROW_QUERIES: u32 = 32;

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
    /// Computes the warpgroup's part of the `index`th step's dQ, if there is such a step and it has one.
    fn finish_step(&self, dq: &Dq, index: I32) {
        let Some((_, receiver)) = self.ds.as_ref().filter(|_| !self.cta.sweep.has_assistant) else { return };
        let group = dq.packer.group;
        let compute = |chunks: &[_]| dq.compute(index, receiver.wait(), chunks, |_| group);
        when(index.ge(0), || self.cta.outbox.with_chunks(group, index, compute, || receiver.skip()));
    }
}
