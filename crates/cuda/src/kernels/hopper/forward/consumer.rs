//! The warpgroups that compute. While one runs its softmax, the others have the tensor cores.

use std::ops::Range;

use rapt_ptx::*;

use super::Cta;
use super::blocks::Blocks;
use super::relay::{Follower, Leader};
use super::scoring::WarpScores;
use crate::kernels::delivery::Seat;
use crate::kernels::dropout::{HeadDropout, Seeded};
use crate::kernels::hopper::seat;
use crate::kernels::schedule::{Split, Unit, Walk};
use crate::kernels::softmax::{Softmax, Totals};

/// A warp's end of a ring of blocks.
struct Reader<'a>(&'a Blocks, Receiver);

impl<'a> Reader<'a> {
    fn of(blocks: &'a Blocks) -> Self {
        Self(blocks, blocks.ring.receiver())
    }

    fn wait(&self) -> Filled {
        let block = self.1.wait();
        self.0.admit();
        block
    }
}

struct Consumer<'a> {
    cta: &'a Cta<'a>,
    seat: Seat,
    q: Receiver,
    k: Reader<'a>,
    /// If values are in the keys' buffers, it follows `k` through the same ring.
    v: Reader<'a>,
    tables: Vec<Receiver>,
    /// Keeps the warpgroups staggered. Left alone they fall into step, and all want the same unit at once.
    tensor_cores: Option<Turnstile>,
    dropout: Option<Seeded>,
    leader: Option<Leader>,
}

/// A unit under way: the weights of its latest block are yet to be multiplied by their values.
struct Progress<'a> {
    q: SharedTile<'a>,
    scores: WarpScores<'a>,
    shared_keys: Range<I32>,
    softmax: Softmax,
    dropout: Option<HeadDropout>,
    /// The warp's first query.
    first_query: I32,
    out: Accumulator,
    /// Whether `out` holds anything yet.
    started: Pred,
    /// Every unit of the tile takes a step for each block between these keys.
    common: (Option<I32>, I32),
    walk: Walk,
    key_end: I32,
    /// The first key of the block after the latest.
    next_key: I32,
}

impl Progress<'_> {
    /// Moves on to the next block, and returns its first key.
    fn advance(&self) -> I32 {
        let first_key = var(self.next_key);
        self.next_key.set(self.walk.after(first_key, self.key_end));
        first_key
    }

    fn next_is_common(&self) -> Pred {
        let (start, end) = self.common;
        start.into_iter().fold(self.next_key.lt(end), |is_before_end, start| is_before_end & self.next_key.gt(start))
    }
    fn drop_weights(&self, weights: &Fragments, first_key: I32) {
        if let Some(dropout) = &self.dropout {
            weights.retain(dropout.keeps(self.first_query, first_key));
        }
    }
}

impl Cta<'_> {
    /// The whole job of the `warp`th computing warp.
    pub(super) fn consume(&self, warp: I32) {
        let ((group, first_row), columns) = (seat(warp), self.tiling.columns(self.structure));
        await_earlier_grids();
        // Any sooner, and the CTAs of successive calls would crowd the same multiprocessors.
        admit_later_grids();
        let consumer = |unit: I32, half: usize| Consumer {
            cta: self,
            seat: Seat { warp, unit, first_row, columns: columns[half].clone() },
            q: self.q.ring.nth(unit).receiver(),
            k: Reader::of(&self.k),
            v: Reader::of(self.v.as_ref().unwrap_or(&self.k)),
            tables: self.tables.iter().map(|table| table.ring.nth(unit).receiver()).collect(),
            tensor_cores: self.tiling.takes_turns.then(|| Turnstile::join(unit, self.tiling.consumers)),
            dropout: self.dropout.as_ref().map(|dropout| dropout.seeded()),
            leader: self.relay.as_ref().map(|relay| relay.leader()),
        };
        match &self.relay {
            None => consumer(group, 0).run(Consumer::attend),
            Some(relay) => branch(
                group.eq(0),
                || consumer(var(0), 0).run(Consumer::attend),
                || {
                    let follower = relay.follower();
                    consumer(var(0), 1).run(|consumer, _, walk, keys, out| consumer.follow(&follower, walk, keys, out));
                },
            ),
        }
        self.output.finish();
    }
}

impl Consumer<'_> {
    /// Works through the CTA's tiles. `attend` is given a unit and some of its keys, as [`Consumer::attend`] is.
    fn run(self, attend: impl FnOnce(&Self, Unit, Walk, Range<I32>, &mut Accumulator) -> Totals) {
        let (cta, seat) = (self.cta, &self.seat);
        // No product reads these zeros, but without them CUDA 12's assemblers serialise all products.
        let out = Accumulator::zeros(seat.columns.len() as u32);
        cta.scheduler.board.each_tile(|tile| {
            let (unit, walk) = (cta.scheduler.unit(tile, seat.unit), cta.scheduler.walk(tile));
            let (first_key, key_end) = (unit.uniform_key_start(), unit.key_end().uniform());
            if unit.common_key_start().is_some() {
                self.skip_blocks(walk, || unit.uniform_first_key()..first_key);
            }
            let attend = |first_key, key_end| attend(&self, unit, walk, first_key..key_end, &mut out.clone());
            let totals = Totals::blank();
            when(key_end.gt(first_key), || {
                totals.set(match &cta.segments {
                    None => attend(first_key, key_end),
                    Some(segments) => segments.attend(cta.scores.remaining_scale, unit, walk, seat.warp, &out, attend),
                });
            });
            let later_keys = || {
                let (block_keys, end) =
                    (Divisor::constant(cta.tiling.block_keys as i32), unit.tile_key_end().uniform());
                walk.from(block_keys.divide_up(key_end) * block_keys.value, end)..end
            };
            // A cluster's partials take the place of the rings.
            let skips_first = matches!(cta.tiling.split, Split::Cluster(_));
            skips_first.then(|| self.skip_blocks(walk, later_keys));
            cta.output.deliver(unit, seat, &out, totals);
            (!skips_first).then(|| self.skip_blocks(walk, later_keys));
        });
        if let Some(turnstile) = self.tensor_cores {
            turnstile.leave();
        }
    }

    /// Leaves the output for these keys, not yet normalised, in `out`.
    fn attend(
        &self,
        unit: Unit,
        walk: Walk,
        Range { start, end: key_end }: Range<I32>,
        out: &mut Accumulator,
    ) -> Totals {
        let (cta, block_keys) = (self.cta, self.cta.tiling.block_keys);
        let scores = WarpScores::new(cta, &self.tables, unit, self.seat.first_row);
        let block = scores.fetch(start, block_keys);
        let (queries, k) = (self.q.wait(), self.k.wait());
        let q = cta.q.shape.at(queries.data());
        let s = self.multiply_keys(q, &k, block_keys);
        let (shared_keys, next_key) = (scores.shared_keys(), walk.after(start, key_end));
        let common_end = unit.common_key_end().uniform() - cta.tiling.narrow_keys as i32;
        let s = s.wait();
        self.release_keys(k);
        scores.modify(&s, block, &shared_keys);
        let p = Fragments::undefined(block_keys);
        let softmax = Softmax::start(cta.structure.half, cta.scores.remaining_scale, &s, &p);
        let dropout = self.dropout.map(|dropout| dropout.of_head(unit.sequence(), unit.head()));
        let first_query = unit.first_row() + self.seat.first_row;
        let mut progress = Progress {
            q,
            scores,
            shared_keys,
            softmax,
            dropout,
            first_query,
            out: out.clone(),
            started: var(false),
            common: (unit.common_key_start().map(I32::uniform), common_end),
            walk,
            key_end,
            next_key,
        };
        progress.drop_weights(&p, start);
        self.leader.iter().for_each(|leader| leader.send_block([var(1.0); 2], &p));

        // A last block that is mostly hidden is computed at the narrow width.
        let narrow = cta.tiling.narrow_keys;
        let is_wide = || next_key.lt(key_end - narrow as i32);
        when(is_wide(), || {
            repeat(|exit| {
                self.step(&mut progress, &p, &p);
                exit.when(!is_wide());
            });
        });
        let ends_narrow = next_key.lt(key_end);
        if narrow > 0 {
            when(ends_narrow, || self.step(&mut progress, &p, &p.first(narrow)));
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
        self.leader.iter().for_each(|leader| leader.send_totals(totals));
        totals
    }

    /// Like [`Consumer::attend`], for the warpgroup that is sent its weights.
    fn follow(&self, follower: &Follower, walk: Walk, keys: Range<I32>, out: &mut Accumulator) -> Totals {
        let p = Fragments::undefined(self.cta.tiling.block_keys);
        walk.each(keys.clone(), |first_key, _| {
            let (factors, v) = (follower.receive_block(&p), self.v.wait());
            rarely((!(factors[0].eq(1.0) & factors[1].eq(1.0))).any_in_warp(), || out.scale_rows(factors));
            self.multiply_values(out, &p, &v, first_key.gt(keys.start)).wait();
            v.release();
        });
        follower.receive_totals()
    }

    /// Multiplies one block's keys and the previous block's values, then leaves the new block's weights in `next`.
    fn step(&self, progress: &mut Progress, p: &Fragments, next: &Fragments) {
        if self.cta.tiling.is_serial(self.cta.structure) {
            return self.step_serially(progress, p, next);
        }
        let (k, v) = (self.k.wait(), self.v.wait());
        let (q, mut out, started) = (progress.q, progress.out.clone(), progress.started);
        let turn = self.tensor_cores.as_ref().map(|turnstile| turnstile.take(progress.next_is_common()));
        let s = self.multiply_keys(q, &k, next.columns());
        let out = self.multiply_values(&mut out, p, &v, started);
        if let Some(turn) = turn {
            turn.pass();
        }
        started.set(true);
        let first_key = progress.advance();
        let block = progress.scores.fetch(first_key, next.columns());

        let s = s.wait();
        self.release_keys(k);
        progress.scores.modify(&s, block, &progress.shared_keys);
        if self.cta.tiling.overlap {
            let spare = Fragments::undefined(next.columns());
            let (moved, factors) = (var(false), [Reg::undefined(), Reg::undefined()]);
            self.weigh(&progress.softmax, &s, &spare, |found: [F32; 2]| {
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
            self.weigh(&progress.softmax, &s, next, |factors| out.scale_rows(factors));
        }
        progress.drop_weights(next, first_key);
    }

    /// Like [`Consumer::step`], but lets go of the previous block before it waits for the next.
    fn step_serially(&self, progress: &mut Progress, p: &Fragments, next: &Fragments) {
        let v = self.v.wait();
        let out = self.multiply_values(&mut progress.out, p, &v, progress.started).wait();
        v.release();
        progress.started.set(true);
        let k = self.k.wait();
        let s = self.multiply_keys(progress.q, &k, next.columns());
        let first_key = progress.advance();
        let block = progress.scores.fetch(first_key, next.columns());
        let s = s.wait();
        self.release_keys(k);
        progress.scores.modify(&s, block, &progress.shared_keys);
        let factors = [var(1.0), var(1.0)];
        self.weigh(&progress.softmax, &s, next, |found| {
            out.scale_rows(found);
            (0..2).for_each(|row| factors[row].set(found[row]));
        });
        progress.drop_weights(next, first_key);
        self.leader.iter().for_each(|leader| leader.send_block(factors, next));
    }

    fn weigh(&self, softmax: &Softmax, scores: &Accumulator, weights: &Fragments, rescale: impl FnOnce([F32; 2])) {
        if self.cta.tiling.is_eager {
            softmax.step_eagerly(scores, weights, rescale)
        } else {
            softmax.step(scores, weights, rescale)
        }
    }

    /// Lets go of blocks that only the tile's other units need.
    fn skip_blocks(&self, walk: Walk, keys: impl FnOnce() -> Range<I32>) {
        if self.cta.tiling.consumers > 1 {
            walk.each(keys(), |_, _| {
                self.release_keys(self.k.wait());
                self.v.wait().release();
            });
        }
    }

    /// A buffer that also holds values is released with those.
    fn release_keys(&self, k: Filled) {
        if self.cta.v.is_some() {
            k.release();
        }
    }

    fn multiply_keys<'a>(&self, q: SharedTile<'a>, k: &'a Filled, width: u32) -> Pending<'a> {
        multiply_transposed(self.cta.structure.half, Lhs::Shared(q), self.cta.k.shape.at(k.data()), width)
    }

    fn multiply_values<'a>(
        &self,
        out: &'a mut Accumulator,
        p: &'a Fragments,
        v: &'a Filled,
        accumulate: Pred,
    ) -> Pending<'a> {
        let values = self.v.0.shape.at(v.data()).columns(self.seat.columns.clone());
        multiply_add(self.cta.structure.half, out, p, values, accumulate)
    }
}
