//! Which rows each warpgroup computes, and when.
//!
//! A *unit* is 64 queries of one head. A *stream* is one key head of one sequence, and a *tile* is a few units of one
//! stream, which share its keys and values. A stream's units are listed last rows first with its query heads side by
//! side, so that a tile's units see about the same keys and tile 0, its first in *rank*, is the longest.

mod board;
mod dense;
pub mod ragged;
mod unit;

use rapt_core::{Span, Visibility};
use rapt_ptx::*;

pub use board::{Board, Poster};
pub use dense::Pairing;
pub use unit::Unit;

use super::lengths::{Extent, Lengths};
use super::{Call, Structure};

/// Queries in a unit.
pub const UNIT_ROWS: i32 = 64;

/// How many units it takes to hold `rows`.
pub fn slabs(rows: I32) -> I32 {
    (rows + (UNIT_ROWS - 1)) >> UNIT_ROWS.ilog2() as i32
}

/// A tile, as the same values in every lane.
pub struct Tile {
    pub sequence: I32,
    pub kv_head: I32,
    pub rank: I32,
    pub queries: Span<I32>,
    pub keys: Span<I32>,
}

/// The sequences and heads that tiles are cut from.
pub struct Batch {
    pub queries: Lengths,
    pub keys: Lengths,
    /// Query heads for each key head.
    pub group: Divisor,
}

impl Batch {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self {
            queries: Lengths::of_queries(parameters, structure),
            keys: Lengths::of_keys(parameters, structure),
            group: parameters.divisor(|call| call.problem().group() as i32),
        }
    }
}

enum Order {
    Dense(dense::Order),
    Ragged(ragged::Order),
}

/// The warp that works out a forward CTA's tiles. A tile's units are `Unit::nth` of its record on the board.
pub struct Scheduler {
    order: Order,
    batch: Batch,
    visibility: Visibility,
    /// Units in a tile.
    consumers: i32,
    pub board: Board,
}

impl Scheduler {
    /// A scheduler that runs at most `depth` tiles ahead of its `readers`, which are warps.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        consumers: u32,
        depth: u32,
        readers: u32,
    ) -> Self {
        Self {
            order: match structure.is_dense() {
                true => Order::Dense(dense::Order::declare(parameters, structure.visibility.causal)),
                false => Order::Ragged(ragged::Order::declare(parameters, structure, 0)),
            },
            batch: Batch::declare(parameters, structure),
            visibility: structure.visibility,
            consumers: consumers as i32,
            board: Board::new(shared, depth, consumers * Unit::BYTES, readers),
        }
    }

    /// The scheduling warp's whole job.
    pub fn run(&self) {
        self.board.fill(|poster| {
            let round = var(0);
            let announce = |tile: Tile| {
                self.announce(poster, &tile, round);
                round.set(round + 1);
            };
            let tiles_per_stream = |queries, _| Divisor::constant(self.consumers).divide_up(self.units(queries));
            match &self.order {
                Order::Dense(order) => order.each(&self.batch, round, announce),
                Order::Ragged(order) => order.each(&self.batch, tiles_per_stream, announce),
            }
        });
    }

    /// How many units a stream with these queries has.
    fn units(&self, queries: Span<I32>) -> I32 {
        slabs(queries.room) * self.batch.group.value
    }

    /// Each lane works out one of the tile's units.
    fn announce(&self, poster: &Poster, tile: &Tile, round: I32) {
        let (group, queries) = (self.batch.group, tile.queries);
        let index = self.units(queries) - 1 - (tile.rank * self.consumers + lane().min(self.consumers - 1));
        let (slab, member) = group.divide(index.max(0));
        // A tile may have more places than the stream has units left. Those lie past every row.
        let first_row = index.lt(0).select(queries.room, slab * UNIT_ROWS);
        let end =
            Extent { visibility: self.visibility, queries: queries.len, keys: tile.keys.len }.unit_key_end(first_row);
        let tile_ends = [I32::min, I32::max].map(|extreme| end.reduce_quad(extreme).uniform());

        // Consumers take the longest unit in turn, so that none falls ever further behind.
        let seat = (round & 1).eq(0).select(lane(), var(self.consumers - 1) - lane());
        poster.post(|record| {
            when(lane().lt(self.consumers), || {
                Unit::nth(record, seat).write(tile, tile.kv_head * group.value + member, first_row, end, tile_ends);
            });
        });
    }
}
