//! The warpgroups that compute. While one runs its softmax, the others have the tensor cores.

use rapt_ptx::*;

use super::Cta;
use crate::kernels::dropout::{HeadDropout, Seeded};
use crate::kernels::hopper::seat;
use crate::kernels::schedule::Unit;
use crate::kernels::scores::WarpScores;
use crate::kernels::softmax::{Softmax, Totals};

struct Consumer<'a> {
    cta: &'a Cta<'a>,
    q: Receiver,
    k: Receiver,
    v: Receiver,
    /// Keeps the warpgroups staggered. Left alone they fall into step, and all want the same unit at once.
    tensor_cores: Option<Turnstile>,
    dropout: Option<Seeded>,
    /// The first of the warp's 16 rows in its unit.
    warp_row: I32,
}

/// A unit under way: the weights of its latest block are yet to be multiplied by their values.
struct Progress<'a> {
    q: SharedTile<'a>,
    scores: WarpScores<'a>,
    softmax: Softmax,
    dropout: Option<HeadDropout>,
    /// The warp's first query.
    first_query: I32,
    out: Accumulator,
    /// Whether `out` holds anything yet.
    started: Pred,
    /// Every unit of the tile has the blocks before this key.
    common_end: I32,
}

impl Progress<'_> {
    fn drop_weights(&self, weights: &Fragments, first_key: I32) {
        if let Some(dropout) = &self.dropout {
            weights.retain(dropout.keeps(self.first_query, first_key));
        }
    }
}

impl Cta<'_> {
    /// The whole job of the `warp`th computing warp.
    pub(super) fn consume(&self, warp: I32) {
        let (group, warp_row) = seat(warp);
        await_earlier_grids();
        let consumer = Consumer {
            cta: self,
            q: self.q.ring.nth(group).receiver(),
            k: self.k.ring.receiver(),
            v: self.v.ring.receiver(),
            tensor_cores: self.tiling.takes_turns.then(|| Turnstile::join(group, self.tiling.consumers)),
            dropout: self.dropout.as_ref().map(|dropout| dropout.seeded()),
            warp_row,
        };
        // No product reads these zeros, but without them CUDA 12's assemblers serialise all products.
        let mut out = Accumulator::zeros(self.v.tiles.shape.columns);
        self.scheduler.board.each_tile(|tile| {
            let unit = Unit::nth(tile, group);
            let key_end = unit.key_end().uniform();
            let totals = Totals::blank();
            when(key_end.gt(0), || totals.set(consumer.attend(unit, key_end, &mut out)));
            self.output.store(unit, warp, consumer.warp_row, &out, totals);
            consumer.skip_blocks(key_end, unit.tile_key_end().uniform());
        });
        if let Some(turnstile) = consumer.tensor_cores {
            turnstile.leave();
        }
        self.output.finish();
    }
}

impl Consumer<'_> {
    /// Leaves the unit's output, not yet normalised, in `out`.
    fn attend(&self, unit: Unit, key_end: I32, out: &mut Accumulator) -> Totals {
        let (cta, block_keys) = (self.cta, self.cta.tiling.block_keys);
        let (queries, k) = (self.q.wait(), self.k.wait());
        let q = cta.q.tiles.shape.at(queries.data());
        let s = self.multiply_keys(q, &k, block_keys);
        let (scores, common_end) =
            (cta.scores.of_warp(unit, self.warp_row), unit.common_key_end().uniform() - cta.tiling.narrow_keys as i32);
        let s = s.wait();
        k.release();
        scores.modify(&s, var(0));
        let p = Fragments::undefined(block_keys);
        let softmax = Softmax::start(cta.structure.half, cta.scores.remaining_scale, &s, &p);
        let dropout = self.dropout.map(|dropout| dropout.of_head(unit.sequence(), unit.head()));
        let first_query = unit.first_row() + self.warp_row;
        let mut progress =
            Progress { q, scores, softmax, dropout, first_query, out: out.clone(), started: var(false), common_end };
        progress.drop_weights(&p, var(0));

        // A last block that is mostly hidden is computed at the narrow width.
        let narrow = cta.tiling.narrow_keys;
        let next_key = var(block_keys as i32);
        cta.each_block(next_key, key_end - narrow as i32, |first_key| {
            self.step(&mut progress, &p, first_key, &p);
            next_key.set(first_key + block_keys as i32);
        });
        let ends_narrow = next_key.lt(key_end);
        if narrow > 0 {
            when(ends_narrow, || self.step(&mut progress, &p, next_key, &p.first(narrow)));
        }
        let Progress { softmax, started, .. } = progress;
        queries.release();

        let (v, totals) = (self.v.wait(), Totals::blank());
        let finish = |p: &Fragments| {
            let mut out = out.clone();
            let product = self.multiply_values(&mut out, p, &v, started);
            totals.set(softmax.totals());
            product.wait();
        };
        if narrow > 0 {
            branch(ends_narrow, || finish(&p.first(narrow)), || finish(&p))
        } else {
            finish(&p)
        }
        v.release();
        totals
    }

    /// Multiplies one block's keys and the previous block's values, then leaves the new block's weights in `next`.
    fn step(&self, progress: &mut Progress, p: &Fragments, first_key: I32, next: &Fragments) {
        let (k, v) = (self.k.wait(), self.v.wait());
        let (q, out, started) = (progress.q, &mut progress.out, progress.started);
        let turn = self.tensor_cores.as_ref().map(|turnstile| turnstile.take(first_key.lt(progress.common_end)));
        let s = self.multiply_keys(q, &k, next.columns());
        let out = self.multiply_values(out, p, &v, started);
        if let Some(turn) = turn {
            turn.pass();
        }
        started.set(true);

        let s = s.wait();
        k.release();
        progress.scores.modify(&s, first_key);
        if self.cta.tiling.overlap {
            let spare = Fragments::undefined(next.columns());
            let (moved, factors) = (var(false), [Reg::undefined(), Reg::undefined()]);
            progress.softmax.step(&s, &spare, |found: [F32; 2]| {
                moved.set(true);
                (0..2).for_each(|row| factors[row].set(found[row]));
            });
            let out = out.wait();
            v.release();
            rarely(moved, || out.scale_rows(factors));
            next.set(&spare);
        } else {
            let out = out.wait();
            v.release();
            progress.softmax.step(&s, next, |factors| out.scale_rows(factors));
        }
        progress.drop_weights(next, first_key);
    }

    /// Lets go of the blocks that only the tile's other units need.
    fn skip_blocks(&self, key_end: I32, tile_key_end: I32) {
        let block_keys = Divisor::constant(self.cta.tiling.block_keys as i32);
        self.cta.each_block(block_keys.divide_up(key_end) * block_keys.value, tile_key_end, |_| {
            self.k.wait().release();
            self.v.wait().release();
        });
    }

    fn multiply_keys<'a>(&self, q: SharedTile<'a>, k: &'a Filled, width: u32) -> Pending<'a> {
        multiply_transposed(self.cta.structure.half, Lhs::Shared(q), self.cta.k.tiles.shape.at(k.data()), width)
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
