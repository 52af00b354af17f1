//! Which rows each warpgroup computes, and when.
//!
//! A *unit* is 64 queries of one head. A *stream* is one key head of one sequence, and a *tile* is a few units of one
//! stream, which share its keys and values. A stream's units are listed last rows first with its query heads side by
//! side, so that a tile's units see about the same keys and tile 0, its first in *rank*, is the longest.

mod dense;
mod ragged;
mod unit;

use rapt_core::{Span, Visibility};
use rapt_ptx::*;

pub use dense::Pairing;
pub use unit::Unit;

use super::lengths::{Lengths, key_end};
use super::{Call, Structure};

/// Queries in a unit.
pub const UNIT_ROWS: i32 = 64;

/// How a tile's units are spread over the hardware.
#[derive(Clone, Copy)]
pub struct Crew {
    /// Units in each CTA.
    pub consumers: u32,
    /// CTAs that share a tile.
    pub cluster: u32,
}

impl Crew {
    fn units(self) -> i32 {
        (self.consumers * self.cluster) as i32
    }
}

/// A tile, as the same values in every lane.
struct Tile {
    sequence: I32,
    kv_head: I32,
    rank: I32,
    queries: Span<I32>,
    keys: Span<I32>,
}

enum Order {
    Dense(dense::Order),
    Ragged(ragged::Order),
}

/// The warp that works out a CTA's tiles and tells the other warps.
pub struct Scheduler {
    order: Order,
    queries: Lengths,
    keys: Lengths,
    /// Query heads for each key head.
    group: Divisor,
    visibility: Visibility,
    crew: Crew,
    ring: Ring,
}

impl Scheduler {
    /// A scheduler that runs at most `depth` tiles ahead of its `readers`, which are warps.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        crew: Crew,
        depth: u32,
        readers: u32,
    ) -> Self {
        Self {
            order: match structure.is_dense() {
                true => Order::Dense(dense::Order::declare(parameters, structure.visibility.causal)),
                false => Order::Ragged(ragged::Order::declare(parameters)),
            },
            queries: Lengths::of_queries(parameters, structure),
            keys: Lengths::of_keys(parameters, structure),
            group: parameters.divisor(|call| (call.problem().heads() / call.problem().kv_heads()) as i32),
            visibility: structure.visibility,
            crew,
            ring: Ring::new(shared, depth, crew.consumers * Unit::BYTES, readers),
        }
    }

    /// The scheduling warp's whole job.
    pub fn run(&self) {
        let sender = self.ring.sender();
        let round = var(0);
        let announce = |tile: Tile| {
            self.announce(&sender, &tile, round);
            round.set(round + 1);
        };
        match &self.order {
            Order::Dense(order) => order.each(self, round, announce),
            Order::Ragged(order) => order.each(self, announce),
        }
        let slot = sender.acquire();
        when(elect(), || {
            Unit::write_end(slot.data);
            slot.full.arrive();
        });
    }

    /// Runs `body` on each of the CTA's tiles, in a whole warp. The tile's units are `Unit::nth` of its argument.
    pub fn each_tile(&self, body: impl FnOnce(&Shared)) {
        self.follow(Reg::uniform, body, |slot| {
            sync_warp();
            slot.release();
            // Without this the assembler takes the whole loop for divergent, and gives up its uniform registers.
            sync_warp();
        });
    }

    /// Like [`Scheduler::each_tile`], in a warp where only one thread runs.
    pub fn each_tile_alone(&self, body: impl FnOnce(&Shared)) {
        self.follow(|value| value, body, Filled::release_alone);
    }

    fn follow(&self, agree: impl Fn(I32) -> I32, body: impl FnOnce(&Shared), release: impl FnOnce(Filled)) {
        let receiver = self.ring.receiver();
        repeat(|exit| {
            let slot = receiver.wait();
            exit.when(agree(Unit::nth(slot.data(), 0).tile_key_end()).lt(0));
            body(slot.data());
            release(slot);
        });
    }

    /// How many units a stream with these queries has.
    fn units(&self, queries: Span<I32>) -> I32 {
        ((queries.room + (UNIT_ROWS - 1)) >> UNIT_ROWS.ilog2() as i32) * self.group.value
    }

    /// Each lane works out one of the tile's units.
    fn announce(&self, sender: &Sender, tile: &Tile, round: I32) {
        let (crew, queries) = (self.crew, tile.queries);
        let place = lane().min(crew.units() - 1);
        let index = self.units(queries) - 1 - (tile.rank * crew.units() + place);
        let (slab, member) = self.group.divide(index.max(0));
        // A tile may have more places than the stream has units left. Those lie past every row.
        let first_row = index.lt(0).select(queries.room, slab * UNIT_ROWS);
        let last_row = (first_row + UNIT_ROWS).min(queries.len) - 1;
        let end = first_row.lt(queries.len).select(key_end(self.visibility, last_row, queries.len, tile.keys.len), 0);
        let tile_ends = [I32::min, I32::max].map(|extreme| end.reduce_quad(extreme).uniform());

        // Consumers take the longest unit in turn, so that none falls ever further behind.
        let consumers = crew.consumers as i32;
        let seat = lane() - (cta_index() & (crew.cluster as i32 - 1)) * consumers;
        let flip = std::env::var("FLIP").unwrap_or_default();
        let seat = if flip == "0" {
            seat
        } else if flip == "1" {
            var(consumers - 1) - seat
        } else {
            (round & 1).eq(0).select(seat, var(consumers - 1) - seat)
        };
        let slot = sender.acquire();
        when(seat.cast::<u32>().lt(crew.consumers), || {
            Unit::nth(&slot.data, seat).write(
                tile,
                tile.kv_head * self.group.value + member,
                first_row,
                end,
                tile_ends,
            );
        });
        sync_warp();
        when(elect(), || slot.full.arrive());
    }
}
