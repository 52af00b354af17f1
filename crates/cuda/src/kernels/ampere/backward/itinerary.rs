//! Which of a tile's steps the maps of its masks leave.

use rapt_core::{BlockMap, Operand};
use rapt_ptx::*;

use super::tile::KeyTile;
use crate::kernels::sparsity::Sparsity;

const CELL_BITS: i32 = BlockMap::SIDE.ilog2() as i32;

/// Every warp reads the maps for itself, a step in each lane.
pub(super) struct Itinerary<'a> {
    tile: &'a KeyTile<'a>,
    /// The first of the 32 steps at hand, and a bit for each that is needed, and that the masks keep whole.
    first: I32,
    needed: U32,
    whole: U32,
}

/// A step to take, or one past the last.
#[derive(Clone, Copy)]
pub(super) struct Stop {
    pub index: I32,
    /// Whether its masks hide nothing.
    pub is_whole: Pred,
}

impl<'a> Itinerary<'a> {
    pub fn new(tile: &'a KeyTile<'a>) -> Self {
        Self { tile, first: var(-(WARP as i32)), needed: var(0), whole: var(0) }
    }

    /// The first step from `index` on, which never falls from call to call.
    pub fn from(&self, index: I32) -> Stop {
        let stop = Stop { index: var(index), is_whole: var(false) };
        let Some(sparsity) = &self.tile.cta.sparsity else { return stop };
        repeat(|exit| {
            exit.when(stop.index.ge(self.tile.steps));
            when((stop.index - self.first).ge(WARP as i32), || self.read(sparsity, stop.index));
            let passed = (stop.index - self.first).cast::<u32>();
            let ahead = self.needed >> passed;
            let skipped = ((ahead - 1) & (ahead ^ u32::MAX)).count_ones();
            stop.is_whole.set(((self.whole >> (passed + skipped)) & 1).eq(1));
            stop.index.set(self.first + (passed + skipped).min(WARP).cast::<i32>());
            exit.when(ahead.gt(0));
        });
        stop
    }

    fn read(&self, sparsity: &Sparsity, first: I32) {
        let KeyTile { cta, tile, first_key, steps, .. } = *self.tile;
        let step = self.tile.step((first + lane()).min(steps - 1));
        let blocks =
            sparsity.blocks(tile.sequence, tile.queries, tile.keys.len, step.head, step.first_query >> CELL_BITS);
        let (cell, cells) = (first_key >> CELL_BITS, (1 << cta.layout.keys().div_ceil(1 << CELL_BITS)) - 1);
        let [any, all] = blocks.words(cell >> 5).map(|word| (word >> (cell & 31).cast::<u32>()) & cells);
        // Tiles that add to dQ in order count on all those before them.
        let is_awaited = cta.keeps_order & cta.structure.has(Operand::DQ);
        self.needed.set((any.gt(0) | is_awaited).ballot());
        self.whole.set(all.eq(cells).ballot());
        self.first.set(first);
    }
}
