//! The warpgroups that compute. While one runs its softmax, the others have the tensor cores.

use rapt_ptx::*;

use super::{Cta, WARPS_PER_GROUP};
use crate::kernels::schedule::Unit;
use crate::kernels::scores::WarpScores;
use crate::kernels::softmax::{Softmax, Total};

struct Consumer<'a> {
    cta: &'a Cta<'a>,
    q: Receiver,
    k: Receiver,
    v: Receiver,
    /// The first of the warp's 16 rows in its unit.
    warp_row: I32,
}

/// A unit under way: the weights of its latest block are yet to be multiplied by their values.
struct Progress<'a> {
    scores: WarpScores<'a>,
    softmax: Softmax,
    out: &'a mut Accumulator,
    /// Whether `out` holds anything yet.
    started: Pred,
}

impl Cta<'_> {
    /// The whole job of the `warp`th computing warp.
    pub(super) fn consume(&self, warp: I32) {
        let group = warp >> WARPS_PER_GROUP.ilog2() as i32;
        let consumer = Consumer {
            cta: self,
            q: self.q.ring.nth(group).receiver(),
            k: self.k.ring.receiver(),
            v: self.v.ring.receiver(),
            warp_row: (warp & (WARPS_PER_GROUP as i32 - 1)) * 16,
        };
        await_earlier_grids();
        self.scheduler.each_tile(|tile| {
            let unit = Unit::nth(tile, group);
            let key_end = unit.key_end().uniform();
            let mut out = Accumulator::undefined(self.v.tiles.shape.columns);
            let totals = [(); 2].map(|()| Total { factor: var(f32::INFINITY), lse: var(f32::NEG_INFINITY) });
            when(key_end.gt(0), || {
                for (total, found) in totals.iter().zip(consumer.attend(unit, key_end, &mut out)) {
                    total.factor.set(found.factor);
                    total.lse.set(found.lse);
                }
            });
            self.output.store(unit, warp, consumer.warp_row, &out, totals);
            consumer.skip_blocks(key_end, unit.tile_key_end().uniform());
        });
        self.output.finish();
    }
}

impl Consumer<'_> {
    /// Leaves the unit's output, not yet normalised, in `out`.
    fn attend(&self, unit: Unit, key_end: I32, out: &mut Accumulator) -> [Total; 2] {
        let (cta, block_keys) = (self.cta, self.cta.tiling.block_keys);
        let scores = cta.scores.of_warp(unit, self.warp_row);
        self.with_queries(|q| {
            let k = self.k.wait();
            let s = self.multiply_keys(q, &k, block_keys).wait();
            k.release();
            scores.modify(&s, var(0));
            let (softmax, p) = Softmax::start(cta.structure.half, cta.scores.remaining_scale, &s);
            softmax.arm();
            let mut progress = Progress { scores, softmax, out, started: var(false) };

            // A last block that is mostly hidden is computed at the least of these widths that covers it.
            let widths = cta.tiling.narrow_widths();
            let widest = widths.last().map_or(0, |&width| width as i32);
            let next_key = var(block_keys as i32);
            cta.each_block(next_key, key_end - widest, |first_key| {
                self.step(&mut progress, q, &p, first_key, &p);
                next_key.set(first_key + block_keys as i32);
            });
            self.finish(&mut progress, q, &p, next_key, key_end - next_key, &widths);
            progress.softmax.totals()
        })
    }

    fn with_queries<T>(&self, body: impl FnOnce(Lhs) -> T) -> T {
        let slot = self.q.wait();
        let tile = self.cta.q.tiles.shape.at(slot.data());
        if self.cta.tiling.q_in_registers {
            let fragments = tile.read(self.warp_row);
            sync_warp();
            slot.release();
            return body(Lhs::Registers(&fragments));
        }
        let result = body(Lhs::Shared(tile));
        slot.release();
        result
    }

    /// Multiplies one block's keys and the previous block's values, then leaves the new block's weights in `next`.
    fn step(&self, progress: &mut Progress, q: Lhs, p: &Fragments, first_key: I32, next: &Fragments) {
        let k = self.k.wait();
        let s = self.multiply_keys(q, &k, next.columns());
        let v = self.v.wait();
        let out = self.multiply_values(progress.out, p, &v, progress.started);
        progress.started.set(true);

        let s = s.wait();
        k.release();
        progress.scores.modify(&s, first_key);
        if self.cta.tiling.overlap {
            let spare = Fragments::undefined(next.columns());
            let correction = progress.softmax.step(&s, &spare);
            correction.apply(&out.wait());
            v.release();
            next.set(&spare);
        } else {
            let out = out.wait();
            v.release();
            progress.softmax.step(&s, next).apply(&out);
        }
    }

    /// Takes in the `remaining` keys, if any, and the last values.
    fn finish(&self, progress: &mut Progress, q: Lhs, p: &Fragments, first_key: I32, remaining: I32, widths: &[u32]) {
        let last_values = |progress: &mut Progress, p: &Fragments| {
            let v = self.v.wait();
            self.multiply_values(progress.out, p, &v, progress.started).wait();
            v.release();
        };
        let mut covered = 0;
        if widths.is_empty() {
            return last_values(progress, p);
        }
        when(remaining.le(0), || last_values(progress, p));
        for &width in widths {
            when(remaining.gt(covered) & remaining.le(width as i32), || {
                let narrow = Fragments::undefined(width);
                self.step(progress, q, p, first_key, &narrow);
                last_values(progress, &narrow);
            });
            covered = width as i32;
        }
    }

    /// Lets go of the blocks that only the tile's other units need.
    fn skip_blocks(&self, key_end: I32, tile_key_end: I32) {
        let block_keys = Divisor::constant(self.cta.tiling.block_keys as i32);
        self.cta.each_block(block_keys.divide_up(key_end) * block_keys.value, tile_key_end, |_| {
            self.k.wait().release();
            self.v.wait().release();
        });
    }

    fn multiply_keys<'a>(&self, q: Lhs<'a>, k: &'a Filled, width: u32) -> Pending<'a> {
        multiply_transposed(self.cta.structure.half, q, self.cta.k.tiles.shape.at(k.data()), width)
    }

    fn multiply_values<'a>(
        &self,
        out: &'a mut Accumulator,
        p: &'a Fragments,
        v: &'a Filled,
        accumulate: Pred,
    ) -> Pending<'a> {
        multiply_add(self.cta.structure.half, out, p, self.cta.v.tiles.shape.at(v.data()), accumulate)
    }
}
