//! The warpgroups that compute. Each has 64 of the tile's keys, and without an assistant they alternate at dQ.

use rapt_ptx::*;

use super::Cta;
use super::outbox::{Packer, Rota};
use super::tiles::KeyTile;
use crate::kernels::dropout::Seeded;
use crate::kernels::hopper::seat;
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::scores::Transposed;
use crate::kernels::summary::Summary;

const QUERIES: u32 = UNIT_ROWS as u32;

struct Consumer<'a> {
    cta: &'a Cta<'a>,
    units: Receiver,
    ds: Option<(Sender, Receiver)>,
    rota: Rota,
    packer: Packer<'a>,
    dropout: Option<Seeded>,
    /// The first of the warpgroup's keys in its tile, and of the warp's.
    group_row: I32,
    warp_row: I32,
}

/// A tile under way.
struct Progress<'a> {
    tile: KeyTile<'a>,
    /// The first of the warp's keys in its sequence.
    first_key: I32,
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
            ds: self.ds.map(|ring| (ring.sender(), ring.receiver())),
            rota: Rota::new(group, sweep.consumers),
            packer: self.outbox.packer(self.outbox.ring.nth(group), row),
            dropout: self.dropout.as_ref().map(|dropout| dropout.seeded()),
            group_row: group * UNIT_ROWS,
            warp_row: group * UNIT_ROWS + row,
        };
        let (keys, values) = (self.k.ring.receiver(), self.v.as_ref().map(|v| v.ring.receiver()));
        self.scheduler.each_tile(|tile| {
            let dk = sweep.dk.then(|| Accumulator::zeros(shapes.k.columns));
            let dv = sweep.dv.then(|| Accumulator::zeros(shapes.v.columns));
            let (k, v) = (keys.wait(), values.as_ref().map(Receiver::wait));
            let k_tile = shapes.k.at(k.data());
            let tiles = [Some(k_tile), v.as_ref().map(|v| shapes.v.at(v.data()))];
            let held = [0, 1].map(|i| tiles[i].filter(|_| sweep.holds[i]).map(|tile| tile.read(consumer.warp_row)));
            let lhs = |i: usize| {
                tiles[i].map(|tile| {
                    held[i].as_ref().map_or(Lhs::Shared(tile.rows_from(consumer.group_row)), Lhs::Registers)
                })
            };
            let mut progress = Progress {
                tile,
                first_key: (tile.first_key() + consumer.warp_row).uniform(),
                k: lhs(0).expect("there are always keys"),
                v: lhs(1),
                dk: dk.clone(),
                dv: dv.clone(),
            };
            let (own_steps, steps) = (tile.steps_of(group).uniform(), tile.steps().uniform());
            for_each(0, own_steps, 1, |index| {
                consumer.step(&mut progress, index);
                consumer.finish_step_before(tile, index, k_tile);
            });
            sync_warp();
            v.into_iter().for_each(Filled::release);
            for_each(own_steps, steps + 1, 1, |index| {
                when(index.lt(steps), || consumer.sit_out_step());
                consumer.finish_step_before(tile, index, k_tile);
            });
            k.release();

            let scaled = [(dk, self.scores.scale), (dv, self.gain)];
            let gradients =
                scaled.into_iter().filter_map(|(sums, factor)| sums.inspect(|sums| sums.scale_rows([factor; 2])));
            consumer.packer.pack_keys(gradients, tile, consumer.group_row);
        });
        await_store_sources();
    }
}

impl Consumer<'_> {
    /// Adds one unit's share to dK and dV, and leaves the gradients of its scores for dQ.
    fn step(&self, progress: &mut Progress, index: I32) {
        let (cta, half, tile) = (self.cta, self.cta.structure.half, progress.tile);
        let unit = self.units.wait();
        let q = cta.shapes.q.at(unit.data());
        let dout = q.followed_by(cta.shapes.dout);
        let (summary, step) = (Summary(cta.summary_of(unit.index)), tile.step(index));
        let place = Transposed {
            sequence: tile.sequence(),
            head: step.head,
            first_key: progress.first_key,
            first_query: step.first_query,
        };
        let is_boundary = cta.scores.is_boundary(place, tile.extent());
        let s = multiply_transposed(half, progress.k, q, QUERIES);
        let start_dp = || progress.v.map(|v| multiply_transposed(half, v, dout, QUERIES));
        // A score expression's loads need dP's registers first.
        let early_dp = cta.structure.score.is_none().then(start_dp);

        let s = s.wait();
        cta.scores.evaluate_transposed(&s, place);
        when(is_boundary, || place.hide(&s, tile.extent()));
        let weights = summary.weights(&s, cta.scores.remaining_scale);
        let dp = early_dp.unwrap_or_else(start_dp).map(Pending::wait);
        let (p, dp) = match self.dropout {
            None => (weights.round(half), dp),
            Some(dropout) => {
                let dropout = dropout.of_head(place.sequence, place.head);
                let mut keeps = dropout.keeps_transposed(place.first_key, place.first_query);
                let mut drop = |block: &Accumulator| block.map(|x, row, index| keeps(row, index).select(x, 0.0));
                (drop(&weights).round(half), dp.map(|dp| drop(&dp.map(|x, _, _| x * cta.gain))))
            }
        };
        let ds = dp.map(|dp| {
            let ds = summary.score_gradients(&weights, &dp);
            cta.dbias.iter().for_each(|dbias| dbias.add(&ds, place));
            ds.round(half)
        });

        let dv = progress.dv.as_mut().map(|dv| multiply_add(half, dv, &p, dout, true));
        let dk = progress.dk.as_mut().zip(ds.as_ref()).map(|(dk, ds)| multiply_add(half, dk, ds, q, true));
        ds.iter().for_each(|ds| self.share(ds));
        // Products finish in order.
        dk.or(dv).map(Pending::wait);
        sync_warp();
        unit.release();
    }

    /// Goes through a step whose queries see none of the warpgroup's keys.
    fn sit_out_step(&self) {
        self.units.wait().release();
        self.share(&Accumulator::zeros(QUERIES).round(self.cta.structure.half));
    }

    fn share(&self, ds: &Fragments) {
        if let Some((sender, _)) = &self.ds {
            let slot = sender.acquire();
            self.cta.shapes.ds.at(&slot.data).write(self.warp_row, ds);
            slot.hand_over();
        }
    }

    /// Computes the tile's share of dQ for the step before `index`, if there is one and it is this warpgroup's job.
    fn finish_step_before(&self, tile: KeyTile, index: I32, k: SharedTile) {
        let Some((_, receiver)) = self.ds.as_ref().filter(|_| !self.cta.sweep.has_assistant) else { return };
        let finish = || self.cta.compute_dq(tile, index - 1, receiver.wait(), k, &self.packer);
        when(index.gt(0), || branch(self.rota.is_mine(), finish, || receiver.skip()));
    }
}
