//! Which keys each CTA holds, and which units of queries it visits with them.
//!
//! A stream's tiles rank by their keys, so under a causal mask the first is the longest. Each goes through its *steps*
//! from the last rows that see it upwards, query heads side by side. All therefore meet the units in the same order,
//! and the tile that starts first stays ahead.

use std::ops::Range;

use rapt_core::Span;
use rapt_ptx::*;

use super::itinerary::Itinerary;
use super::record::{Field, Flag, KeyTile};
use super::runs::{self, Stretch};
use super::{Sweep, order};
use crate::kernels::ledger::Numbering;
use crate::kernels::lengths::{Extent, Sight};
use crate::kernels::schedule::{Batch, Board, Tile, UNIT_ROWS, ragged, slabs};
use crate::kernels::{Call, Structure};

enum Order {
    Dense(order::Order),
    Ragged(ragged::Order),
    Runs(runs::Order),
}

pub struct Scheduler {
    order: Order,
    /// Absent in a solo sweep.
    pub numbering: Option<Numbering>,
    /// In a solo sweep along a band, one less than the number of sums that a CTA takes in turn.
    pub sum_mask: Option<I32>,
    pub takes_turns: bool,
    kv_heads: Divisor,
    /// All the keys that a tile has room for, or only the first consumer's.
    pub tile_keys: Divisor,
    pub batch: Batch,
    pub sight: Sight,
    /// Whether queries past the end must be hidden. They have no weight, unless an expression makes NaN of them.
    hides_absent_queries: bool,
    pub itinerary: Option<Itinerary>,
    board: Board,
}

/// What a run adds to a tile's record.
struct Walk {
    flags: I32,
    part: I32,
    /// The tile leaves out the units before this query's.
    first_query: I32,
}

impl Scheduler {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        sweep: Sweep,
        index: usize,
        readers: u32,
    ) -> Self {
        let order = match structure.is_dense() {
            _ if sweep.has_runs => Order::Runs(runs::Order::declare(parameters, index, sweep.is_solo)),
            true => Order::Dense(order::Order::declare(parameters, index)),
            false => Order::Ragged(ragged::Order::declare(parameters, structure, index)),
        };
        let sight = Sight::declare(parameters, structure);
        Self {
            order,
            numbering: (!sweep.is_solo).then(|| Numbering::declare(parameters, structure)),
            sum_mask: (sweep.is_solo && sight.has_first_key())
                .then(|| parameters.scalar(move |call| call.grid(index).runs.sums - 1)),
            takes_turns: sweep.takes_turns,
            kv_heads: parameters.divisor(|call| call.problem().kv_heads() as i32),
            tile_keys: parameters.divisor(move |call| call.grid(index).tile_keys),
            batch: Batch::declare(parameters, structure),
            sight,
            hides_absent_queries: structure.score.is_some(),
            itinerary: Itinerary::declare(parameters, shared, structure, sweep),
            board: Board::new(shared, sweep.records(structure), sweep.record_bytes(), readers),
        }
    }

    /// The scheduling warp's job. It runs `announced` on each tile before it claims the next.
    pub fn run(&self, announced: impl FnOnce(KeyTile)) {
        let tiles = |_, keys: Span<I32>| self.tile_keys.divide_up(keys.len);
        self.board.fill(|poster| {
            let (origin, guide) = (var(0), self.itinerary.as_ref().map(Itinerary::guide));
            let announce = |tile: Tile, walk: Option<Walk>| {
                let record = poster.post(|&record| {
                    let record = KeyTile { scheduler: self, record };
                    self.write(record, &tile, walk, origin);
                    guide.iter().for_each(|guide| guide.start(record));
                });
                let record = KeyTile { scheduler: self, record };
                guide.iter().for_each(|guide| guide.finish(record));
                announced(record);
            };
            let tile_of = |stream, rank| {
                let (sequence, kv_head) = self.kv_heads.divide(stream);
                let (queries, keys) = (self.batch.queries.span(sequence), self.batch.keys.span(sequence));
                Tile { sequence, kv_head, rank, queries, keys }
            };
            match &self.order {
                Order::Dense(order) => order.each(|stream, rank| announce(tile_of(stream, rank), None)),
                Order::Ragged(order) => order.each(&self.batch, tiles, |tile| announce(tile, None)),
                Order::Runs(order) => order.each(|stretch| {
                    let tile = tile_of(stretch.stream, var(0));
                    self.walk(&tile, stretch, |rank, walk| announce(Tile { rank, ..tile }, Some(walk)));
                }),
            }
        });
    }

    /// How many query heads a stream has.
    pub fn group(&self) -> I32 {
        self.batch.group.value
    }

    /// Runs `body` on each of the CTA's tiles, in a whole warp.
    pub fn each_tile(&self, body: impl FnOnce(KeyTile)) {
        self.board.each_tile(|&record| body(KeyTile { scheduler: self, record }));
    }

    /// Likewise, in a warp where only one thread runs.
    pub fn each_tile_alone(&self, body: impl FnOnce(KeyTile)) {
        self.board.each_tile_alone(|&record| body(KeyTile { scheduler: self, record }));
    }

    /// Gives `visit` the ranks of a stretch. A solo CTA finishes the units that its own tiles are the last to visit, so
    /// it first borrows the earlier tiles that those see.
    fn walk(&self, stream: &Tile, Stretch { ranks, part, ends_run, .. }: Stretch, visit: impl FnOnce(I32, Walk)) {
        let end = ranks.end.min(self.tile_keys.divide_up(stream.keys.len));
        let (first, first_query) = (var(ranks.start), var(0));
        if self.sum_mask.is_some() {
            let extent = self.sight.over(stream.queries.len, stream.keys.len);
            let seeing = extent.queries_of(ranks.start * self.tile_keys.value);
            when(seeing.start.lt(seeing.end), || {
                first_query.set(seeing.start & -UNIT_ROWS);
                first.set(self.tile_keys.divide(extent.keys_of(first_query).start).0);
            });
        }
        for_each(first, end, 1, |rank| {
            let is_last = rank.eq(end - 1);
            let flags = [
                (Flag::Borrowed, rank.lt(ranks.start)),
                (Flag::EndsStretch, is_last),
                (Flag::EndsRun, is_last & ends_run),
            ];
            let flags = flags.into_iter().fold(var(0), |flags, (flag, is_set)| flags | is_set.select(flag as i32, 0));
            visit(rank, Walk { flags, part, first_query });
        });
    }

    fn write(&self, record: KeyTile, tile: &Tile, walk: Option<Walk>, origin: I32) {
        let (queries, keys, group) = (tile.queries, tile.keys, self.group());
        let first_key = tile.rank * self.tile_keys.value;
        let key_end = (first_key + self.tile_keys.value).min(keys.len);
        let first_entry = match (&self.numbering, self.sum_mask) {
            (Some(numbering), _) => numbering.first_entry(tile.sequence, queries, tile.kv_head * group),
            (None, Some(mask)) => cta_index() * (mask + 1),
            (None, None) => cta_index() * slabs(queries.len) * group,
        };
        let fields = [
            (Field::QueryStart, queries.start),
            (Field::Queries, queries.len),
            (Field::KeyStart, keys.start),
            (Field::Keys, keys.len),
            (Field::Sequence, tile.sequence),
            (Field::KvHead, tile.kv_head),
            (Field::FirstEntry, first_entry),
            (Field::Rank, tile.rank),
            (Field::FirstKey, first_key),
            (Field::KeyEnd, key_end),
        ];
        let walked = walk.iter().flat_map(|walk| [(Field::Flags, walk.flags), (Field::Part, walk.part)]);
        fields.into_iter().chain(walked).for_each(|(field, value)| record.set(field, value));

        let extent = self.sight.over(queries.len, keys.len);
        let fresh = self.write_steps(record, extent, first_key..key_end, walk.map_or(var(0), |walk| walk.first_query));
        if self.numbering.is_none() {
            origin.set(origin - fresh);
            record.set(Field::Origin, origin);
        }
    }

    /// Writes the fields that count steps, and returns the number of fresh ones.
    fn write_steps(&self, record: KeyTile, extent: Extent, keys: Range<I32>, first_query: I32) -> I32 {
        // Both ends of a key's queries rise with it, and the queries of neighbouring keys leave no gap.
        let seeing = |keys: Range<I32>| {
            let [first, last] = [keys.start, keys.end - 1].map(|key| extent.queries_of(key));
            let any = first.start.max(first_query)..last.end;
            (keys.start.lt(keys.end) & any.start.lt(any.end), any, last.start..first.end)
        };
        let (is_seen, any, _) = seeing(keys.clone());
        let end_slab = slabs(any.end);
        // The steps up to and including a query's unit, and those before any unit that has an earlier query.
        let through = |query: I32| (end_slab - (query >> UNIT_ROWS.ilog2() as i32)) * self.group();
        let above = |query: I32| (end_slab - slabs(query)) * self.group();
        let steps = is_seen.select(through(any.start), 0);
        let (is_shared, next, _) = seeing(keys.end..keys.end + 1);
        let fresh = if self.sight.has_first_key() {
            let previous = extent.queries_of((keys.start - 1).max(0));
            (keys.start.gt(0) & previous.start.lt(previous.end)).select(above(previous.end).min(steps), steps)
        } else {
            keys.start.eq(0).select(through(var(0)), 0)
        };
        record.set(Field::Steps, steps);
        record.set(Field::SharedSteps, is_shared.select(through(next.start), 0));
        record.set(Field::FreshSteps, fresh);
        record.set(Field::TopSlab, end_slab - 1);

        for consumer in 0..Sweep::CONSUMERS as i32 {
            let first_key = keys.start + consumer * UNIT_ROWS;
            let (is_seen, any, all) = seeing(first_key..keys.end.min(first_key + UNIT_ROWS));
            let is_whole = (first_key + UNIT_ROWS).le(keys.end) & all.start.lt(all.end);
            let reaches_end = all.end.eq(extent.queries) & !self.hides_absent_queries;
            record.set_for(Field::OwnStart, consumer, is_seen.select(above(any.end), 0));
            record.set_for(Field::OwnEnd, consumer, is_seen.select(through(any.start), 0));
            record.set_for(Field::PlainStart, consumer, reaches_end.select(0, through(all.end)));
            record.set_for(Field::PlainEnd, consumer, is_whole.select(above(all.start), 0));
        }
        fresh
    }
}
