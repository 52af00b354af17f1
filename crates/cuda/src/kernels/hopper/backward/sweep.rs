//! The choices that shape a backward kernel, and whether they fit the hardware.

use std::fmt;

use rapt_ptx::TileShape;
use rapt_ptx::device::Swizzle;

use crate::kernels::hopper::{Crew, WARPS_PER_GROUP, fits_shared};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Structure, summary};

/// One pass over all scores: which gradients it computes, and how it divides the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    pub dq: bool,
    pub dk: bool,
    pub dv: bool,
    pub dbias: bool,
    /// Warpgroups that compute, 64 keys each: 1 or 2.
    pub consumers: u32,
    /// Whether a third warpgroup computes dQ, so that the consumers never stop for it. They then store dK and dV
    /// themselves.
    pub has_assistant: bool,
    /// Units of queries that shared memory holds.
    pub stages: u32,
    /// Panels of 16 rows in each warp's part of an outbox; an even number.
    pub outbox_panels: u32,
    /// Whether a consumer keeps its keys, and its values, in registers, which spares shared memory's bandwidth.
    pub holds: [bool; 2],
    pub swizzle: Swizzle,
}

/// The tiles of each matrix.
#[derive(Clone, Copy)]
pub(super) struct Shapes {
    pub q: TileShape,
    pub dout: TileShape,
    pub k: TileShape,
    pub v: TileShape,
    pub ds: TileShape,
    /// One panel of one warp's rows of a gradient.
    pub panel: TileShape,
}

impl Sweep {
    /// dQ lags a step behind, so that no consumer waits for another's part of dS.
    pub(super) const DS_SLOTS: u32 = 2;

    pub fn fits(self, structure: &Structure) -> bool {
        let Shapes { q, dout, k, v, ds, panel } = self.shapes(structure);
        fits_shared(&[
            k.bytes(),
            v.bytes() * u32::from(self.needs_ds()),
            self.stages * (q.bytes() + dout.bytes()),
            self.stages * summary::BYTES,
            Self::DS_SLOTS * ds.bytes() * u32::from(self.dq),
            self.consumers * WARPS_PER_GROUP * self.outbox_panels * panel.bytes() * (1 + u32::from(self.has_assistant)),
        ])
    }

    /// The keys in a tile.
    pub fn tile_keys(self) -> u32 {
        self.consumers * UNIT_ROWS as u32
    }

    /// The first warpgroup has more to do than forward's, so it gives up only the registers that wide sums need.
    pub(super) fn crew(self, structure: &Structure) -> Crew {
        let columns = u32::from(self.dk) * structure.qk_width + u32::from(self.dv) * structure.v_width;
        let is_tight = columns > if structure.score.is_some() { 128 } else { 192 };
        let (producer_registers, assistant_registers) =
            if self.has_assistant { (24, Some(88)) } else { (if is_tight { 24 } else { 40 }, None) };
        Crew { consumers: self.consumers, producer_registers, assistant_registers }
    }

    /// Whether the gradients of the scores are needed.
    pub(super) fn needs_ds(self) -> bool {
        self.dq || self.dk || self.dbias
    }

    pub(super) fn shapes(self, structure: &Structure) -> Shapes {
        let shape = |rows, width| TileShape::holding(rows, width, self.swizzle);
        let unit = UNIT_ROWS as u32;
        Shapes {
            q: shape(unit, structure.qk_width),
            dout: shape(unit, structure.v_width),
            k: shape(self.tile_keys(), structure.qk_width),
            v: shape(self.tile_keys(), structure.v_width),
            ds: TileShape { rows: self.tile_keys(), columns: unit, swizzle: Swizzle::B128 },
            panel: shape(unit / WARPS_PER_GROUP, self.swizzle.columns()),
        }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let wanted = [(self.dq, "dq "), (self.dk, "dk "), (self.dv, "dv "), (self.dbias, "dbias ")];
        wanted.into_iter().filter(|(is_wanted, _)| *is_wanted).try_for_each(|(_, name)| f.write_str(name))?;
        write!(f, "in {UNIT_ROWS}x{} tiles, {} stages", self.tile_keys(), self.stages)
    }
}
