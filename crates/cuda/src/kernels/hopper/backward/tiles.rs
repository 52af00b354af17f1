//! Which keys each CTA holds, and which units of queries it visits with them.
//!
//! A stream's tiles rank by their keys, so under a causal mask the first is the longest. Each goes through its *steps*
//! from the last rows upwards, query heads side by side. All therefore meet the units in the same order, and the tile
//! that starts first stays ahead.

use rapt_core::{Sequences, Span, Visibility};
use rapt_ptx::*;

use super::Sweep;
use crate::kernels::addressing::Rows;
use crate::kernels::hopper::LOOKAHEAD;
use crate::kernels::lengths::{Extent, partition_point};
use crate::kernels::schedule::{Batch, Board, Tile, UNIT_ROWS, ragged, slabs};
use crate::kernels::summary::Numbering;
use crate::kernels::{Call, Structure};

const RECORD_BYTES: u32 = 48;

pub struct Scheduler {
    order: ragged::Order,
    batch: Batch,
    numbering: Numbering,
    visibility: Visibility,
    sweep: Sweep,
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
    /// Its place in the ledger.
    pub slab: I32,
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
        Self {
            order: ragged::Order::declare(parameters, structure, index),
            batch: Batch::declare(parameters, structure),
            numbering: Numbering::declare(parameters, structure),
            visibility: structure.visibility,
            sweep,
            board: Board::new(shared, LOOKAHEAD, RECORD_BYTES, readers),
        }
    }

    /// The scheduling warp's job. It runs `announced` on each tile before it claims the next.
    pub fn run(&self, announced: impl FnOnce(KeyTile)) {
        let tiles = |_, keys: Span<I32>| Divisor::constant(self.sweep.tile_keys() as i32).divide_up(keys.len);
        self.board.fill(|poster| {
            self.order.each(&self.batch, tiles, |tile| {
                let record = poster.post(|record| self.write(record, &tile));
                announced(KeyTile { scheduler: self, record });
            });
        });
    }

    /// Runs `body` on each of the CTA's tiles, in a whole warp.
    pub fn each_tile(&self, body: impl FnOnce(KeyTile)) {
        self.board.each_tile(|&record| body(KeyTile { scheduler: self, record }));
    }

    /// Likewise, in a warp where only one thread runs.
    pub fn each_tile_alone(&self, body: impl FnOnce(KeyTile)) {
        self.board.each_tile_alone(|&record| body(KeyTile { scheduler: self, record }));
    }

    /// Lanes 0 and 1 each count one consumer's steps.
    fn write(&self, record: &Shared, tile: &Tile) {
        let (queries, keys, group) = (tile.queries, tile.keys, self.batch.group.value);
        let extent = Extent { visibility: self.visibility, queries: queries.len, keys: keys.len };
        let first_key = tile.rank * self.sweep.tile_keys() as i32 + (lane() & 1) * UNIT_ROWS;
        let slabs = slabs(queries.len);
        let blind = match self.visibility.causal {
            true => partition_point(slabs, |slab| extent.unit_key_end(slab * UNIT_ROWS).le(first_key)),
            false => first_key.lt(keys.len).select(0, slabs),
        };
        let [first, second] = [0, 1].map(|lane| ((slabs - blind) * group).in_lane(lane));

        when(elect(), || {
            record.store_all(&[first, second, tile.rank, tile.rank * self.sweep.tile_keys() as i32]);
            record.plus(16).store_all(&[queries.start, queries.len, keys.start, keys.len]);
            let first_slab = self.numbering.first_slab(tile.sequence, queries);
            record.plus(32).store_all(&[tile.sequence, tile.kv_head, slabs - 1, first_slab]);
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

    pub fn rank(self) -> I32 {
        self.word(2)
    }

    pub fn sequence(self) -> I32 {
        self.word(8)
    }

    pub fn first_key(self) -> I32 {
        self.word(3)
    }

    pub fn extent(self) -> Extent {
        Extent { visibility: self.scheduler.visibility, queries: self.word(5), keys: self.word(7) }
    }

    pub fn step(self, index: I32) -> Step {
        let group = self.scheduler.batch.group;
        let (from_end, member) = group.divide(index);
        let slab = self.word(10) - from_end;
        Step { head: self.word(9) * group.value + member, first_query: slab * UNIT_ROWS, slab: self.word(11) + slab }
    }

    /// Whether no later tile visits the unit.
    pub fn is_last_at(self, step: Step) -> Pred {
        self.extent().unit_key_end(step.first_query).le(self.first_key() + self.scheduler.sweep.tile_keys() as i32)
    }

    /// Where the step's sequence and head lie in q, and in the tensors shaped like it.
    pub fn query_rows(self, step: Step) -> Rows {
        self.rows(self.scheduler.batch.queries.sequences, step.head, 4)
    }

    /// Where the stream lies in k, and in the tensors shaped like it.
    pub fn key_rows(self) -> Rows {
        self.rows(self.scheduler.batch.keys.sequences, self.word(9), 6)
    }

    fn rows(self, sequences: Sequences, head: I32, word: i32) -> Rows {
        let (start, len) = (self.word(word), self.word(word + 1));
        Rows::of(sequences, self.sequence(), head, Span { start, len, room: len })
    }

    fn word(self, index: i32) -> I32 {
        self.record.plus(4 * index).load()
    }
}
