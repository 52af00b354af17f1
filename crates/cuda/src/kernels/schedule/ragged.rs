//! The order of tiles when lengths are read on the device, or tiles wait for each other.
//!
//! Tiles are numbered by walking the batch, 32 sequences at a time, once for each class of length: long sequences come
//! first without any sorting. A CTA's tickets only rise, so its walk never turns back.

use rapt_core::{Pass, Problem, Span};
use rapt_ptx::*;

use super::{Batch, Tile};
use crate::kernels::{Call, Structure};

/// Each class is a quarter as long as the one before; the last takes all the rest.
const CLASSES: i32 = 3;

pub struct Order {
    batch: I32,
    kv_heads: I32,
    /// Divides by the true key heads where equal sequences are walked as one, so that all their heads can take turns.
    merged: Option<Divisor>,
    /// The fewest keys in the first class.
    long: I32,
    /// About how many tiles the heads that take turns should have between them.
    interleaved_tiles: I32,
    /// Hands out tickets. Without one, CTAs take turns.
    counter: Global,
    pass: Pass,
}

impl Order {
    /// The order of the call's `index`th attention kernel.
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, index: usize) -> Self {
        let (pass, merges) = (Pass::of(&structure.dtypes), structure.is_dense());
        let sizes = move |problem: &Problem| {
            if merges { [1, problem.batch * problem.kv_heads()] } else { [problem.batch, problem.kv_heads()] }
        };
        let [batch, kv_heads] = [0, 1].map(|axis| parameters.scalar(move |call| sizes(call.problem())[axis] as i32));
        Self {
            batch,
            kv_heads,
            merged: merges.then(|| parameters.divisor(|call| call.problem().kv_heads() as i32)),
            long: parameters.scalar(move |call| call.grid(index).long_sequence),
            interleaved_tiles: parameters.scalar(move |call| call.grid(index).interleaved_tiles),
            counter: Global(parameters.scalar(move |call| call.counter(index))),
            pass,
        }
    }

    /// Runs `body` on this CTA's tiles. `tiles_per_stream` is given a sequence's queries and keys.
    pub fn each(
        &self,
        batch: &Batch,
        tiles_per_stream: impl FnOnce(Span<I32>, Span<I32>) -> I32,
        body: impl FnOnce(Tile),
    ) {
        await_earlier_grids();
        let entries = self.batch + self.gaps(batch);
        // `ticket` counts from the first tile of the 32 sequences at hand, and `passed` is the tiles before those.
        let (class, first, ticket, passed) = (var(0), var(0), cta_index(), var(0));
        if self.pass == Pass::Backward {
            self.draw(ticket, passed);
        }
        repeat(|exit| {
            let (queries, keys) = self.spans(batch, first + lane(), entries);
            let tiles_per_stream = tiles_per_stream(queries, keys);
            let is_due = self.class(keys.len).eq(class) & (first + lane()).lt(entries);
            let tiles = is_due.select(tiles_per_stream * self.kv_heads, 0);
            let tiles_so_far = tiles.prefix_sum();
            let position = ticket - (tiles_so_far - tiles);
            let holders = position.cast::<u32>().lt(tiles.cast::<u32>()).ballot();
            branch(
                holders.eq(0),
                || {
                    let skipped = tiles_so_far.in_lane(31);
                    ticket.set(ticket - skipped);
                    passed.set(passed + skipped);
                    let wraps = (first + WARP as i32).ge(entries);
                    first.set(wraps.select(0, first + WARP as i32));
                    class.set(class + wraps.select(1, 0));
                },
                || {
                    let holder: I32 = ((holders ^ (holders - 1)) >> 1).count_ones().cast();
                    let share = |span: Span<I32>| Span {
                        start: span.start.in_lane(holder),
                        len: span.len.in_lane(holder),
                        room: span.room.in_lane(holder),
                    };
                    let (kv_head, rank) = self.place(position.in_lane(holder), tiles_per_stream.in_lane(holder));
                    let (sequence, kv_head) =
                        self.merged.map_or((first + holder, kv_head), |heads| heads.divide(kv_head));
                    body(Tile { sequence, kv_head, rank, queries: share(queries), keys: share(keys) });
                    self.draw(ticket, passed);
                },
            );
            exit.when(class.eq(CLASSES));
        });
    }

    /// Forward zeroes the rows in no sequence as tiles without keys.
    fn gaps(&self, batch: &Batch) -> i32 {
        if self.pass == Pass::Forward { batch.queries.gaps() } else { 0 }
    }

    /// The queries and keys of a sequence, or of a gap, or none.
    fn spans(&self, batch: &Batch, entry: I32, entries: I32) -> (Span<I32>, Span<I32>) {
        let [queries, keys] = [(); 2].map(|()| Span { start: var(0), len: var(0), room: var(0) });
        let assign = |to: Span<I32>, from: Span<I32>| {
            to.start.set(from.start);
            to.len.set(from.len);
            to.room.set(from.room);
        };
        when(entry.lt(self.batch), || {
            assign(queries, batch.queries.span(entry));
            assign(keys, batch.keys.span(entry));
        });
        if self.gaps(batch) > 0 {
            let is_gap = entry.ge(self.batch) & entry.lt(entries);
            when(is_gap, || assign(queries, batch.queries.gap(entry.eq(self.batch), self.batch)));
        }
        (queries, keys)
    }

    fn class(&self, keys: I32) -> I32 {
        (0..CLASSES - 1).fold(var(0), |class, longer| class + keys.lt(self.long >> (2 * longer)).select(1, 0))
    }

    /// The key head and rank of a sequence's `position`th tile. Heads go in groups, longest tile first: few enough
    /// to share the cache, and enough to end with short tiles.
    fn place(&self, position: I32, tiles_per_stream: I32) -> (I32, I32) {
        let quotient = |a: I32, b: I32| (a.cast::<u32>() / b.cast::<u32>()).cast::<i32>();
        let heads = quotient(self.interleaved_tiles, tiles_per_stream).max(1);
        let first_head = quotient(position, heads * tiles_per_stream) * heads;
        let (position, heads) = (position - first_head * tiles_per_stream, heads.min(self.kv_heads - first_head));
        let rank = quotient(position, heads);
        (first_head + position - rank * heads, rank)
    }

    /// Forward's first tickets go by CTA index. Backward draws all, so that it waits only for CTAs that are running.
    fn draw(&self, ticket: I32, passed: I32) {
        when(self.counter.0.gt(0) & lane().eq(0), || ticket.set(self.counter.fetch_add(1) - passed));
        ticket.set(ticket.uniform() + if self.pass == Pass::Forward { cta_count() } else { var(0) });
    }
}
