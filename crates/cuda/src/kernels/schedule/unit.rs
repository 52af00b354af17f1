//! The record through which the scheduler describes a unit.

use rapt_core::{Span, Visibility};
use rapt_ptx::*;

use super::Tile;
use crate::kernels::lengths::Extent;

/// A unit's record in shared memory. Fields are read where they are needed, so that they hold no register between.
#[derive(Clone, Copy)]
pub struct Unit(Shared);

impl Unit {
    pub(super) const BYTES: u32 = 48;

    /// One of the units of the tile announced at `tile`.
    pub fn nth(tile: &Shared, index: impl Value<i32>) -> Self {
        Self(tile.plus(var(index) * Self::BYTES as i32))
    }

    pub(super) fn write(self, tile: &Tile, head: I32, first_row: I32, key_end: I32, tile_key_ends: [I32; 2]) {
        let [common_key_end, tile_key_end] = tile_key_ends;
        let (queries, keys) = (tile.queries, tile.keys);
        self.0.store_all(&[tile_key_end, key_end, first_row, head]);
        self.0.plus(16).store_all(&[queries.start, queries.len, queries.room, tile.sequence]);
        self.0.plus(32).store_all(&[keys.start, keys.len, common_key_end, tile.kv_head]);
    }

    /// One past the last key that any unit of the tile sees.
    pub fn tile_key_end(self) -> I32 {
        self.word(0)
    }

    /// Every unit of the tile sees some keys up to here.
    pub fn common_key_end(self) -> I32 {
        self.word(10)
    }

    /// One past the last key that any of this unit's rows sees.
    pub fn key_end(self) -> I32 {
        self.word(1)
    }

    /// Counted from the sequence's first query.
    pub fn first_row(self) -> I32 {
        self.word(2)
    }

    pub fn head(self) -> I32 {
        self.word(3)
    }

    pub fn queries(self) -> Span<I32> {
        Span { start: self.word(4), len: self.word(5), room: self.word(6) }
    }

    pub fn sequence(self) -> I32 {
        self.word(7)
    }

    pub fn keys(self) -> Span<I32> {
        Span { start: self.word(8), len: self.word(9), room: self.word(9) }
    }

    pub fn extent(self, visibility: Visibility) -> Extent {
        Extent { visibility, queries: self.queries().len, keys: self.keys().len }
    }

    pub fn kv_head(self) -> I32 {
        self.word(11)
    }

    fn word(self, index: i32) -> I32 {
        self.0.plus(4 * index).load()
    }
}
