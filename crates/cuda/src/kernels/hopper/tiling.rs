//! The choices that shape a Hopper kernel, and whether they fit the hardware.

use std::fmt;

use rapt_ptx::device::Swizzle;
use rapt_ptx::{SharedMemory, TileShape, WARPGROUP};

use super::WARPS_PER_GROUP;
use crate::kernels::Structure;
use crate::kernels::schedule::{Crew, UNIT_ROWS};

const SHARED_LIMIT: u32 = 227 * 1024;

/// How a Hopper kernel divides its work.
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
    /// CTAs that share each load of keys and values: 1 or 2.
    pub cluster: u32,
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

/// Registers for each thread, once the warpgroups have traded them.
#[derive(Clone, Copy)]
pub(super) struct Registers {
    pub producer: u32,
    pub consumer: u32,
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
            && (self.cluster == 1 || self.cluster == 2 && structure.is_dense())
            && (self.staged_panels == 0 || structure.can_stage_out())
            && self.shared_bytes(structure) <= SHARED_LIMIT
    }

    /// The registers that a consumer has left after its matrices.
    pub(crate) fn spare_registers(self, structure: &Structure) -> i32 {
        let Shapes { v, .. } = self.shapes(structure);
        let weights = self.block_keys / 4 * (1 + u32::from(self.overlap));
        let matrices = self.block_keys / 2 + weights + v.columns / 2;
        self.registers().map_or(255, |registers| registers.consumer) as i32 - matrices as i32
    }

    pub(crate) fn crew(self) -> Crew {
        Crew { consumers: self.consumers, cluster: self.cluster }
    }

    pub(super) fn threads(self) -> u32 {
        (1 + self.consumers) * WARPGROUP
    }

    /// A lone consumer has all that a thread can have without trading.
    pub(super) fn registers(self) -> Option<Registers> {
        let (producer, consumer) =
            [None, Some((24, 240)), Some((32, 160)), Some((32, 112))][self.consumers as usize - 1]?;
        Some(Registers { producer, consumer })
    }

    pub(super) fn shapes(self, structure: &Structure) -> Shapes {
        let shape = |rows, width: u32| TileShape { rows, columns: width.next_multiple_of(8), swizzle: self.swizzle };
        Shapes {
            q: shape(UNIT_ROWS as u32, structure.qk_width),
            k: shape(self.block_keys, structure.qk_width),
            v: shape(self.block_keys, structure.v_width),
            out: shape(
                UNIT_ROWS as u32 / WARPS_PER_GROUP,
                structure.v_width.min(self.staged_panels * self.swizzle as u32 / 2),
            ),
        }
    }

    fn shared_bytes(self, structure: &Structure) -> u32 {
        let Shapes { q, k, v, out } = self.shapes(structure);
        let staging = WARPS_PER_GROUP * out.bytes();
        let buffers =
            [self.stages * k.bytes(), self.stages * v.bytes(), self.consumers * (self.q_slots * q.bytes() + staging)];
        SharedMemory::HEADER + buffers.map(|bytes| bytes.next_multiple_of(SharedMemory::ALIGNMENT)).iter().sum::<u32>()
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}x{} tiles, {} stages", self.consumers * UNIT_ROWS as u32, self.block_keys, self.stages)?;
        if self.cluster > 1 {
            write!(f, ", clusters of {}", self.cluster)?;
        }
        Ok(())
    }
}
