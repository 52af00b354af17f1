//! What a [`Tiling`] means for these kernels: how warps share a tile, and what they keep where.

use std::ops::Range;

use rapt_ptx::device::Properties;
use rapt_ptx::*;

use crate::Tiling;
use crate::kernels::Structure;
use crate::kernels::ampere::shared_bytes;
use crate::kernels::schedule::pieces::SEGMENT_KEYS;
use crate::kernels::schedule::{Marks, Split, UNIT_ROWS};

/// The widest values of which a warp can sum 32 rows.
const WIDEST_DOUBLED: u32 = 128;

#[derive(Clone, Copy)]
pub struct Layout<'a> {
    pub structure: &'a Structure,
    pub tiling: Tiling,
}

impl Layout<'_> {
    /// Whether a kernel can be generated with this tiling, and `device` has room for it.
    pub fn fits(self, device: &Properties) -> bool {
        let Self { structure, tiling } = self;
        let splits_soundly = match tiling.split {
            Split::Never => !structure.batch_invariant,
            Split::Cluster(_) => false,
            Split::Workspace(_) if structure.batch_invariant => {
                tiling.consumers == 1 && (SEGMENT_KEYS as u32).is_multiple_of(tiling.block_keys)
            }
            Split::Workspace(_) => true,
        };
        let buffers = || [self.q().bytes(), tiling.stages * self.stage_bytes()];
        (1..=2).contains(&tiling.consumers)
            && (16..=128).contains(&tiling.block_keys)
            && tiling.block_keys.is_multiple_of(16)
            && (1..=2).contains(&tiling.stages)
            && (1..=4).contains(&tiling.residents)
            && self.threads() <= 256
            && splits_soundly
            && (structure.maps.is_empty() || Marks::suit(tiling.block_keys))
            && shared_bytes(&buffers()) <= device.shared_bytes_each(tiling.residents)
    }

    /// The registers that a thread has left after its sums, scores and weights.
    pub fn spare_registers(self) -> i32 {
        let all = (65536 / (self.threads() * self.tiling.residents) / 8 * 8).min(255);
        let matrices = self.row_blocks() * (self.columns()[0].end + self.tiling.block_keys) / 2;
        all as i32 - (matrices + self.tiling.block_keys / 4) as i32
    }

    /// The blocks of 16 rows that a warp has. With two, each read of keys or values serves twice the products.
    pub fn row_blocks(self) -> u32 {
        if self.tiling.consumers > 1 && self.structure.v_width <= WIDEST_DOUBLED { 2 } else { 1 }
    }

    /// The output columns of each warp that shares a block of rows. All of those compute its weights.
    pub fn columns(self) -> Vec<Range<u32>> {
        self.tiling.columns(self.structure)
    }

    /// The warps that have each range of columns.
    pub fn seats(self) -> u32 {
        self.rows() / (16 * self.row_blocks())
    }

    pub fn threads(self) -> u32 {
        self.seats() * self.columns().len() as u32 * WARP
    }

    pub fn q(self) -> TileShape {
        TileShape { rows: self.rows(), ..self.tiling.inputs(self.structure)[0] }
    }

    pub fn k(self) -> TileShape {
        self.tiling.inputs(self.structure)[1]
    }

    pub fn v(self) -> TileShape {
        self.tiling.inputs(self.structure)[2]
    }

    /// Where a stage's values start. Its keys come first.
    pub fn v_offset(self) -> u32 {
        if self.structure.is_latent() { 0 } else { self.k().bytes() }
    }

    pub fn stage_bytes(self) -> u32 {
        self.k().bytes().max(self.v_offset() + self.v().bytes())
    }

    fn rows(self) -> u32 {
        self.tiling.consumers * UNIT_ROWS as u32
    }
}
