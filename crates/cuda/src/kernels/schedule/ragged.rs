//! The order of tiles when lengths are read on the device, or tiles wait for each other.
//!
//! Tiles are numbered by walking the batch, 32 sequences at a time, once for each class of length: long sequences come
//! first without any sorting. A CTA's tickets only rise, so its walk never turns back.

use rapt_core::{Pass, Problem, Span};
use rapt_ptx::*;

use super::pieces::{Cut, Cutter, Piece, Survey, quotient};
use super::{Batch, Lockstep, Tile};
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
    lockstep: Option<Lockstep>,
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
            lockstep: None,
        }
    }

    /// The same order, for all of a CTA's warps to follow together.
    pub fn in_step(self, lockstep: Lockstep) -> Self {
        Self { lockstep: Some(lockstep), ..self }
    }

    /// Runs `body` on this CTA's tiles. `tiles_per_stream` is given a sequence's queries and keys.
    pub fn each(
        &self,
        batch: &Batch,
        tiles_per_stream: impl FnOnce(Span<I32>, Span<I32>) -> I32,
        body: impl FnOnce(Tile),
    ) {
        await_earlier_grids();
        self.walk(batch, None, None, tiles_per_stream, |tile, _| body(tile));
    }

    /// Runs `body` on one tile, if the batch has that many.
    pub fn nth(
        &self,
        batch: &Batch,
        index: I32,
        tiles_per_stream: impl FnOnce(Span<I32>, Span<I32>) -> I32,
        body: impl FnOnce(Tile),
    ) {
        await_earlier_grids();
        self.walk(batch, Some(index), None, tiles_per_stream, |tile, _| body(tile));
    }

    /// Runs `body` on this CTA's pieces, and returns the number of slots that all CTAs use. If the host knows the
    /// lengths, it is for `body` to wait for earlier grids.
    pub fn each_piece(
        &self,
        batch: &Batch,
        cutter: &Cutter,
        tiles_per_stream: impl Fn(Span<I32>, Span<I32>) -> I32,
        body: impl FnOnce(Tile, Piece),
    ) -> I32 {
        batch.await_lengths();
        let survey = Survey::empty();
        for_each(0, self.batch, WARP as i32, |first| {
            let (queries, keys) = self.spans(batch, first + lane(), self.batch);
            cutter.count(survey, tiles_per_stream(queries, keys) * self.kv_heads, keys.len);
        });
        let cut = cutter.cut(survey);
        self.walk(batch, None, Some(&cut), tiles_per_stream, body);
        cut.used
    }

    /// Finds the tile of each of this CTA's tickets, or of the `only` one.
    fn walk(
        &self,
        batch: &Batch,
        only: Option<I32>,
        cut: Option<&Cut>,
        tiles_per_stream: impl FnOnce(Span<I32>, Span<I32>) -> I32,
        body: impl FnOnce(Tile, Piece),
    ) {
        let entries = self.batch + self.gaps(batch);
        // `ticket` counts from the first tile of the 32 sequences at hand, and `passed` is the tiles before those.
        let (class, first, ticket, passed) = (var(0), var(0), only.map_or_else(cta_index, var), var(0));
        if self.pass == Pass::Backward {
            self.draw(ticket, passed);
        }
        repeat(|exit| {
            let (queries, keys) = self.spans(batch, first + lane(), entries);
            let tiles_per_stream = tiles_per_stream(queries, keys);
            // Tiles that all start at once need no order.
            let own_class =
                only.map_or_else(|| class_of(keys.len, cut.map_or(self.long, |cut| cut.long_sequence)), |_| var(0));
            let is_due = own_class.eq(class) & (first + lane()).lt(entries);
            let tiles = is_due.select(tiles_per_stream * self.kv_heads, 0);
            let allotment = cut.map(|cut| cut.allot(tiles, keys.len));
            let tiles = allotment.map_or(tiles, |allotment| tiles * allotment.pieces);
            let tiles_so_far = tiles.prefix_sum();
            let position = ticket - (tiles_so_far - tiles);
            let holders = position.cast::<u32>().lt(tiles.cast::<u32>()).ballot();
            branch(
                holders.eq(0),
                || {
                    let skipped = tiles_so_far.in_lane(31);
                    ticket.set(ticket - skipped);
                    passed.set(passed + skipped);
                    cut.into_iter().zip(allotment).for_each(|(cut, allotment)| cut.pass(allotment));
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
                    let (position, ranks) = (position.in_lane(holder), tiles_per_stream.in_lane(holder));
                    let count = allotment.map_or(var(1), |allotment| allotment.pieces.in_lane(holder));
                    let (kv_head, place) = self.place(position, ranks, count);
                    let (rank, piece) = allotment.map_or((place, Piece::whole()), |allotment| {
                        let (rank, first_slot) = (quotient(place, count), allotment.first_slot.in_lane(holder));
                        (
                            rank,
                            Piece {
                                index: place - rank * count,
                                count,
                                slot: first_slot + kv_head * ranks * count + place,
                            },
                        )
                    });
                    let (sequence, kv_head) =
                        self.merged.map_or((first + holder, kv_head), |heads| heads.divide(kv_head));
                    body(Tile { sequence, kv_head, rank, queries: share(queries), keys: share(keys) }, piece);
                    if only.is_some() { class.set(CLASSES) } else { self.draw(ticket, passed) }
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
            let spans = batch.spans(entry);
            assign(queries, spans.0);
            assign(keys, spans.1);
        });
        if self.gaps(batch) > 0 {
            let is_gap = entry.ge(self.batch) & entry.lt(entries);
            when(is_gap, || assign(queries, batch.queries.gap(entry.eq(self.batch), self.batch)));
        }
        (queries, keys)
    }

    /// The key head of a sequence's `position`th piece, and the piece's place in that stream. Heads go in groups,
    /// longest tile first: few enough to share the cache, and enough to end with short tiles.
    fn place(&self, position: I32, ranks: I32, pieces: I32) -> (I32, I32) {
        let (heads, tiles_per_stream) = (quotient(self.interleaved_tiles, ranks).max(1), ranks * pieces);
        let first_head = quotient(position, heads * tiles_per_stream) * heads;
        let (position, heads) = (position - first_head * tiles_per_stream, heads.min(self.kv_heads - first_head));
        let rank = quotient(position, heads);
        (first_head + position - rank * heads, rank)
    }

    /// Forward's first tickets go by CTA index. Backward draws all, so that it waits only for CTAs that are running.
    fn draw(&self, ticket: I32, passed: I32) {
        let (has_counter, draw) = (self.counter.0.gt(0), || self.counter.fetch_add(1) - passed);
        match self.lockstep {
            None => when(has_counter & lane().eq(0), || ticket.set(draw())),
            Some(lockstep) => when(has_counter, || ticket.set(lockstep.share(draw))),
        }
        ticket.set(ticket.uniform() + if self.pass == Pass::Forward { cta_count() } else { var(0) });
    }
}

/// The first class starts at `long` keys.
fn class_of(keys: I32, long: I32) -> I32 {
    (0..CLASSES - 1).fold(var(0), |class, longer| class + keys.lt(long >> (2 * longer)).select(1, 0))
}
