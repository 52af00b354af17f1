//! Which keys each CTA holds, and which units of queries it visits with them.
//!
//! A stream's tiles rank by their keys, so under a causal mask the first is the longest. Each goes through its *steps*
//! from the last rows upwards, query heads side by side. All therefore meet the units in the same order, and the tile
//! that starts first stays ahead.

use rapt_core::{Sequences, Span};
use rapt_ptx::*;

use super::{Sweep, order};
use crate::kernels::addressing::Rows;
use crate::kernels::ledger::Numbering;
use crate::kernels::lengths::{Extent, Sight};
use crate::kernels::schedule::{Batch, Board, Tile, UNIT_ROWS, ragged, slabs};
use crate::kernels::{Call, Structure};

/// A ring whose length is a power of two takes fewer registers to follow.
const RECORDS: u32 = 4;
const RECORD_BYTES: u32 = 80;

enum Order {
    Dense(order::Order),
    Ragged(ragged::Order),
    /// CTAs take this many whole streams in turn.
    Solo(I32),
}

pub struct Scheduler {
    order: Order,
    /// Absent in a solo sweep.
    numbering: Option<Numbering>,
    kv_heads: Divisor,
    /// All the keys that a tile has room for, or only the first consumer's.
    tile_keys: Divisor,
    batch: Batch,
    sight: Sight,
    board: Board,
}

/// A tile's record in shared memory. Fields are read where they are needed, so that they hold no register between.
#[derive(Clone, Copy)]
pub struct KeyTile<'a> {
    scheduler: &'a Scheduler,
    record: Shared,
}

/// The unit that a tile visits in one step.
#[derive(Clone, Copy)]
pub struct Step {
    pub head: I32,
    pub first_query: I32,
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
            _ if sweep.is_solo => Order::Solo(parameters.scalar(move |call| call.grid(index).streams)),
            true => Order::Dense(order::Order::declare(parameters, index)),
            false => Order::Ragged(ragged::Order::declare(parameters, structure, index)),
        };
        Self {
            order,
            numbering: (!sweep.is_solo).then(|| Numbering::declare(parameters, structure)),
            kv_heads: parameters.divisor(|call| call.problem().kv_heads() as i32),
            tile_keys: parameters.divisor(move |call| call.grid(index).tile_keys),
            batch: Batch::declare(parameters, structure),
            sight: Sight::declare(parameters, structure),
            board: Board::new(shared, RECORDS, RECORD_BYTES, readers),
        }
    }

    /// The scheduling warp's job. It runs `announced` on each tile before it claims the next.
    pub fn run(&self, announced: impl FnOnce(KeyTile)) {
        let tiles = |_, keys: Span<I32>| self.tile_keys.divide_up(keys.len);
        self.board.fill(|poster| {
            let table = var(0);
            let announce = |tile: Tile| {
                let record = poster.post(|record| self.write(record, &tile, table));
                announced(KeyTile { scheduler: self, record });
            };
            let dense_tile = |stream, rank| {
                let (sequence, kv_head) = self.kv_heads.divide(stream);
                Tile {
                    sequence,
                    kv_head,
                    rank,
                    queries: self.batch.queries.span(sequence),
                    keys: self.batch.keys.span(sequence),
                }
            };
            match &self.order {
                Order::Dense(order) => order.each(|stream, rank| announce(dense_tile(stream, rank))),
                Order::Ragged(order) => order.each(&self.batch, tiles, announce),
                Order::Solo(streams) => {
                    let stream = cta_index();
                    repeat(|exit| {
                        let tile = dense_tile(stream, var(0));
                        for_each(0, tiles(tile.queries, tile.keys), 1, |rank| announce(Tile { rank, ..tile }));
                        stream.set(stream + cta_count());
                        table.set(table ^ 1);
                        exit.when(stream.ge(*streams));
                    });
                }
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

    /// Lanes 0 to 2 count the steps that see any key of the first consumer, of the second and of the next tile. Lanes 4
    /// and 5 count those whose every query sees all of a consumer's.
    fn write(&self, record: &Shared, tile: &Tile, table: I32) {
        let (queries, keys, group) = (tile.queries, tile.keys, self.group());
        let (first_key, slabs) = (tile.rank * self.tile_keys.value, slabs(queries.len));
        let key_end = (first_key + self.tile_keys.value).min(keys.len);
        let (is_next, inset) = ((lane() & 2).gt(0), (lane() & 4).eq(0).select(0, UNIT_ROWS - 1));
        let key = is_next.select(key_end, first_key + (lane() & 1) * UNIT_ROWS + inset);
        let first_query = self.sight.over(queries.len, keys.len).first_query(key);
        let is_seen = first_query.lt(queries.len) & (is_next | key.lt(key_end));
        let seen_slabs = is_seen.select(slabs - ((first_query + inset) >> UNIT_ROWS.ilog2() as i32), 0);
        when(lane().lt(8), || record.plus(lane() * 4).store_all(&[seen_slabs * group]));

        let first_entry = match &self.numbering {
            Some(numbering) => numbering.first_entry(tile.sequence, queries, tile.kv_head * group),
            None => cta_index() * slabs * group,
        };
        when(elect(), || {
            record.plus(32).store_all(&[queries.start, queries.len, keys.start, keys.len]);
            record.plus(48).store_all(&[tile.sequence, tile.kv_head, slabs - 1, first_entry]);
            record.plus(64).store_all(&[tile.rank, first_key, table, key_end]);
        });
    }
}

impl KeyTile<'_> {
    /// The first consumer's keys come first, so it has them all.
    pub fn steps(self) -> I32 {
        self.word(0)
    }

    /// How many steps, from the first on, have queries that see this consumer's keys.
    pub fn steps_of(self, consumer: I32) -> I32 {
        self.record.plus(consumer * 4).load()
    }

    /// How many steps, from the first on, hide none of this consumer's keys by position.
    pub fn plain_steps_of(self, consumer: I32) -> I32 {
        self.steps_of(consumer + 4)
    }

    /// How many steps, from the first on, visit a unit that a later tile will visit too.
    pub fn shared_steps(self) -> I32 {
        self.word(2)
    }

    /// How many units the stream has; the steps visit the first of them.
    pub fn units(self) -> I32 {
        (self.word(14) + 1) * self.scheduler.group()
    }

    /// Whether it is its stream's last.
    pub fn is_last(self) -> Pred {
        self.word(19).eq(self.word(11))
    }

    /// Which of a solo sweep's two tables of summaries its stream has.
    pub fn table(self) -> I32 {
        self.word(18)
    }

    pub fn rank(self) -> I32 {
        self.word(16)
    }

    pub fn sequence(self) -> I32 {
        self.word(12)
    }

    pub fn first_key(self) -> I32 {
        self.word(17)
    }

    pub fn extent(self) -> Extent {
        self.scheduler.sight.over(self.word(9), self.word(11))
    }

    pub fn step(self, index: I32) -> Step {
        let (slab, member) = self.unit(index);
        Step { head: self.word(13) * self.scheduler.group() + member, first_query: slab * UNIT_ROWS }
    }

    /// The place in the ledger of the `index`th step's unit. A solo CTA keeps to the same few, which stay in the cache.
    pub fn entry(self, index: I32) -> I32 {
        let Some(numbering) = &self.scheduler.numbering else { return self.word(15) + index };
        let (slab, member) = self.unit(index);
        self.word(15) + slab * numbering.heads.value + member
    }

    /// Where the step's sequence and head lie in q, and in the tensors shaped like it.
    pub fn query_rows(self, step: Step) -> Rows {
        self.rows(self.scheduler.batch.queries.sequences, step.head, 8)
    }

    /// Where the stream lies, up to the tile's end, in k and in the tensors shaped like it.
    pub fn key_rows(self) -> Rows {
        Rows { count: self.word(19), ..self.rows(self.scheduler.batch.keys.sequences, self.word(13), 10) }
    }

    /// The slab of the `index`th step's unit, and which of the stream's query heads it has.
    fn unit(self, index: I32) -> (I32, I32) {
        let (from_end, member) = self.scheduler.batch.group.divide(index);
        (self.word(14) - from_end, member)
    }

    fn rows(self, sequences: Sequences, head: I32, word: i32) -> Rows {
        let (start, len) = (self.word(word), self.word(word + 1));
        Rows::of(sequences, self.sequence(), head, Span { start, len, room: len })
    }

    fn word(self, index: i32) -> I32 {
        self.record.plus(4 * index).load()
    }
}
