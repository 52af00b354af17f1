//! The choices that shape a Hopper kernel, and whether they fit the hardware.

use std::fmt;

use rapt_ptx::TileShape;
use rapt_ptx::device::Swizzle;

use crate::kernels::Structure;
use crate::kernels::hopper::{Crew, WARPS_PER_GROUP, fits_shared};
use crate::kernels::schedule::UNIT_ROWS;

/// How a forward kernel divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Warpgroups that compute, 64 queries each: 1 to 4.
    pub consumers: u32,
    /// Keys in a block: a multiple of 16, up to 256.
    pub block_keys: u32,
    /// A unit's last block is computed this narrow if that covers it: a smaller multiple of 16, or 0.
    pub narrow_keys: u32,
    /// Blocks of keys, and of values, that shared memory holds.
    pub stages: u32,
    /// Units of queries that it holds for each consumer.
    pub q_slots: u32,
    /// Whether consumers take turns at the tensor cores.
    pub takes_turns: bool,
    /// Whether a block's softmax runs while the same warpgroup's product with values is in flight.
    pub overlap: bool,
    /// Panels of output that pass through shared memory at a time; with 0, it goes straight from registers.
    pub staged_panels: u32,
    /// The layout of tiles in shared memory. Narrower ones waste less of it on odd widths.
    pub swizzle: Swizzle,
}

/// The tiles of each tensor.
pub(super) struct Shapes {
    pub q: TileShape,
    pub k: TileShape,
    pub v: TileShape,
    pub out: TileShape,
}

impl Tiling {
    /// Whether a kernel can be generated with this tiling.
    pub(crate) fn fits(self, structure: &Structure) -> bool {
        (1..=4).contains(&self.consumers)
            && (16..=256).contains(&self.block_keys)
            && self.block_keys.is_multiple_of(16)
            && self.narrow_keys < self.block_keys
            && self.narrow_keys.is_multiple_of(16)
            && (self.consumers > 1 || !self.takes_turns)
            && (1..=4).contains(&self.stages)
            && (1..=2).contains(&self.q_slots)
            && (self.staged_panels == 0 || structure.can_stage_out())
            && fits_shared(&self.buffers(structure))
    }

    /// The registers that a consumer has left after its matrices.
    pub(crate) fn spare_registers(self, structure: &Structure) -> i32 {
        let Shapes { v, .. } = self.shapes(structure);
        let weights = self.block_keys / 4 * (1 + u32::from(self.overlap));
        let matrices = self.block_keys / 2 + weights + v.columns / 2;
        self.crew().consumer_registers() as i32 - matrices as i32
    }

    pub(super) fn crew(self) -> Crew {
        Crew {
            consumers: self.consumers,
            producer_registers: if self.consumers == 2 { 24 } else { 32 },
            assistant_registers: None,
        }
    }

    pub(super) fn shapes(self, structure: &Structure) -> Shapes {
        let shape = |rows, width| TileShape::holding(rows, width, self.swizzle);
        Shapes {
            q: shape(UNIT_ROWS as u32, structure.qk_width),
            k: shape(self.block_keys, structure.qk_width),
            v: shape(self.block_keys, structure.v_width),
            out: shape(
                UNIT_ROWS as u32 / WARPS_PER_GROUP,
                structure.v_width.min(self.staged_panels * self.swizzle.columns()),
            ),
        }
    }

    fn buffers(self, structure: &Structure) -> [u32; 3] {
        let Shapes { q, k, v, out } = self.shapes(structure);
        let staging = WARPS_PER_GROUP * out.bytes();
        [self.stages * k.bytes(), self.stages * v.bytes(), self.consumers * (self.q_slots * q.bytes() + staging)]
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{} tiles, {} stages", self.consumers * UNIT_ROWS as u32, self.block_keys, self.stages)
    }
}
