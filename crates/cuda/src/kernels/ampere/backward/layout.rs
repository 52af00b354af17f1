//! How a backward kernel divides its work.

use std::fmt;

use rapt_ptx::device::{Properties, Swizzle};
use rapt_ptx::*;

use crate::kernels::ampere::shared_bytes;
use crate::kernels::{Structure, summary};

/// The most registers that a thread's sums of dK or dV may take.
const MOST_SUMS: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// The warps that sum dV, and again dK: 2 or 4. A step has 16 queries for each.
    pub seats: u32,
    /// The blocks of 16 keys that a warp has: 1 or 2.
    pub key_blocks: u32,
    /// Steps whose queries shared memory holds: 1 or 2.
    pub stages: u32,
    pub swizzle: Swizzle,
}

#[derive(Clone, Copy)]
pub(super) struct Shapes {
    pub k: TileShape,
    pub v: TileShape,
    pub q: TileShape,
    pub dout: TileShape,
    pub weights: TileShape,
}

impl Layout {
    pub fn threads(self) -> u32 {
        2 * self.seats * WARP
    }

    /// The keys in a tile.
    pub fn keys(self) -> u32 {
        16 * self.key_blocks * self.seats
    }

    /// The queries in a step.
    pub fn queries(self) -> u32 {
        16 * self.seats
    }

    pub fn fits(self, structure: &Structure, device: &Properties) -> bool {
        self.key_blocks * structure.qk_width.max(structure.v_width).next_multiple_of(8) / 2 <= MOST_SUMS
            && shared_bytes(&self.buffers(structure)) <= device.shared_bytes_each(1)
    }

    pub(super) fn shapes(self, structure: &Structure) -> Shapes {
        let [[k, v], [q, dout]] = [self.keys(), self.queries()].map(|rows| {
            [structure.qk_width, structure.v_width].map(|width| TileShape::holding(rows, width, self.swizzle))
        });
        let swizzle = if self.queries() < Swizzle::B128.columns() { Swizzle::B64 } else { Swizzle::B128 };
        Shapes { k, v, q, dout, weights: TileShape::holding(self.keys(), self.queries(), swizzle) }
    }

    /// Keys, values, stages, summaries, weights and their gradients.
    pub(super) fn buffers(self, structure: &Structure) -> [u32; 6] {
        let shapes @ Shapes { k, v, weights, .. } = self.shapes(structure);
        let [stages, summaries] = [shapes.stage_bytes(), summary::BYTES].map(|bytes| self.stages * bytes);
        [k.bytes(), v.bytes(), stages, summaries, weights.bytes(), weights.bytes()]
    }
}

impl Shapes {
    pub fn stage_bytes(self) -> u32 {
        self.q.bytes() + self.dout.bytes()
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} keys by {} queries, {} stages", self.keys(), self.queries(), self.stages)
    }
}
