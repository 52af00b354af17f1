//! Turns a warp's products into the softmax's input.

use rapt_ptx::*;

use crate::kernels::schedule::Unit;
use crate::kernels::scores::{ScoreBlock, Scores};

/// A warp's 16 rows of a unit.
pub struct WarpScores<'a> {
    scores: &'a Scores,
    unit: Unit,
    warp_row: I32,
}

impl<'a> WarpScores<'a> {
    pub fn new(scores: &'a Scores, unit: Unit, warp_row: I32) -> Self {
        Self { scores, unit, warp_row }
    }

    /// Every row of the warp sees every key before this one.
    pub fn shared_end(&self) -> I32 {
        self.unit.extent(self.scores.sight).key_end(self.unit.query_of(self.warp_row)).uniform()
    }

    /// Starts reading what the block at `first_key` needs, before its products are ready.
    pub fn fetch(&self, first_key: I32, columns: u32) -> ScoreBlock<'a> {
        self.scores.block(self.unit.patch(self.scores.sight, self.warp_row, first_key), columns).fetch(true)
    }

    pub fn modify(&self, products: &Accumulator, block: &ScoreBlock, shared_end: I32) {
        let first_key = block.patch.first_column;
        block.modify(products);
        block.mask(products);
        when((first_key + products.columns() as i32).gt(shared_end), || {
            self.unit.patch(self.scores.sight, self.warp_row, first_key).hide(products)
        });
    }
}
