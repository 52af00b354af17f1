//! Putting several heads of a few queries into one unit.
//!
//! With a *packing* of `p`, a unit holds `64 >> p` queries, each with `1 << p` neighbouring heads in consecutive rows.

use rapt_core::Storage;
use rapt_ptx::*;

use super::{UNIT_ROWS, slabs};
use crate::kernels::{Call, Structure};

/// Packed units are stored without the copy engine, so a sequence packs only if that leaves this share of its units.
const WORTHWHILE: [i32; 2] = [3, 4];

/// The units of a stream that has these queries, and this many heads to a key head.
pub fn units(queries: usize, group: usize, packing: u32) -> usize {
    queries.div_ceil(UNIT_ROWS as usize >> packing) * group.div_ceil(1 << packing)
}

/// The lightest packing up to `most` that gives the fewest units, or 0 if that is not worthwhile.
pub fn best(queries: usize, group: usize, most: u32) -> u32 {
    let fewest = (0..=most.min(UNIT_ROWS.ilog2())).min_by_key(|&packing| units(queries, group, packing));
    if_worthwhile(queries, group, fewest.unwrap_or(0))
}

/// What the host knows of [`Packer::arrange`].
pub fn if_worthwhile(queries: usize, group: usize, packing: u32) -> u32 {
    let [packed, plain] = [packing, 0].map(|packing| units(queries, group, packing));
    if packed * WORTHWHILE[1] as usize <= plain * WORTHWHILE[0] as usize { packing } else { 0 }
}

pub struct Packer {
    packing: I32,
    /// The units that a query's heads then take.
    packs: Divisor,
    /// Whether each sequence decides for itself; otherwise the host has.
    is_optional: bool,
}

/// How one sequence is cut into units.
#[derive(Clone, Copy)]
pub struct Arrangement {
    pub packing: I32,
    /// The units that a query's heads take.
    pub packs: Divisor,
    /// The units of a stream.
    pub units: I32,
}

impl Arrangement {
    /// One head in each unit.
    pub fn plain(queries: I32, group: Divisor) -> Self {
        Self { packing: var(0), packs: group, units: slabs(queries) * group.value }
    }
}

impl Packer {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self {
            packing: parameters.scalar(|call| call.grid(0).packing as i32),
            packs: parameters.divisor(|call| call.problem().group().div_ceil(1 << call.grid(0).packing) as i32),
            is_optional: structure.queries.storage != Storage::Batched,
        }
    }

    pub fn arrange(&self, queries: I32, group: Divisor) -> Arrangement {
        let shift = var(UNIT_ROWS.ilog2() as i32) - self.packing;
        let slabs = (queries + ((var(1) << shift) - 1)) >> shift;
        if !self.is_optional {
            return Arrangement { packing: self.packing, packs: self.packs, units: slabs * self.packs.value };
        }
        let (plain, units) = (Arrangement::plain(queries, group), slabs.widen() * self.packs.value.widen());
        let packs = (units * i64::from(WORTHWHILE[1])).le(plain.units.widen() * i64::from(WORTHWHILE[0]));
        Arrangement {
            packing: packs.select(self.packing, 0),
            packs: self.packs.or(packs, group),
            units: packs.select(slabs * self.packs.value, plain.units),
        }
    }
}
