//! What one kernel computes, and how it lays out its buffers.
//!
//! Operands come in two *sides*. Side 0 is queries and keys, whose dots are the scores. Side 1 is values, and dO or
//! `qv`, whose dots are dP or a second part of the scores.

use std::fmt;
use std::ops::Range;

use rapt_core::{Operand, Pass};
use rapt_ptx::device::Swizzle;
use rapt_ptx::*;

use super::notes::Notes;
use super::relay::Relay;
use super::{Engine, split};
use crate::kernels::Structure;
use crate::kernels::schedule::UNIT_ROWS;

/// Which rows a CTA keeps, 64 to a unit, while the others stream past.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Owner {
    Queries,
    Keys,
}

/// Some columns of the output or of a gradient.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sum {
    pub operand: Operand,
    pub columns: Range<u32>,
}

/// A warpgroup's share of each block.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Role {
    /// Whether it takes each side's dots. Its partner relays the others that it needs.
    pub dots: [bool; 2],
    pub sums: Vec<Sum>,
    /// Whether it adds to the gradients of the bias and the tables.
    pub feeds_tables: bool,
}

/// One pass over all scores.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Sweep {
    pub engine: Engine,
    pub pass: Pass,
    pub owner: Owner,
    /// One role, which each unit's warpgroup has; or two, for a *pair* of warpgroups that share the only unit.
    pub roles: Vec<Role>,
    /// With the roles, they make at most two warpgroups.
    pub units: u32,
    /// The streamed rows in a block.
    pub block: u32,
    /// The most columns in a piece.
    pub piece: u32,
    /// In each ring.
    pub slots: u32,
    /// Whether own rows stay for the whole tile. Otherwise each piece brings its columns of them again.
    pub is_resident: bool,
    /// Whether a block comes once, as one piece for each side that is held for all its uses. Otherwise it comes again
    /// for each use, and each role has a ring of its own.
    pub holds: bool,
}

/// What one slot of a ring is filled with.
pub struct Piece {
    pub side: usize,
    pub columns: Range<u32>,
    /// Whether the same columns of the own rows follow the block's.
    pub has_own: bool,
}

impl Sum {
    /// The side whose streamed rows it blends. Side 1's take the softmax's weights, and side 0's take dS.
    pub fn side(&self) -> usize {
        usize::from(matches!(self.operand, Operand::Out | Operand::DV))
    }
}

impl Role {
    pub fn needs_ds(&self) -> bool {
        self.feeds_tables || self.sums.iter().any(|sum| sum.side() == 0)
    }

    /// How many products of a block read this side.
    pub fn uses(&self, side: usize) -> usize {
        usize::from(self.dots[side]) + self.sums.iter().filter(|sum| sum.side() == side).count()
    }
}

impl Sweep {
    pub fn warpgroups(&self) -> u32 {
        self.units * self.roles.len() as u32
    }

    pub fn threads(&self) -> u32 {
        (1 + self.warpgroups()) * WARPGROUP
    }

    /// The registers of the producer's threads and of the consumers', if they trade.
    pub(super) fn traded_registers(&self) -> Option<[u32; 2]> {
        let trades = self.engine == Engine::Warpgroup && self.warpgroups() > 1;
        trades.then_some([40, 232])
    }

    /// What each consumer's thread has.
    pub fn registers(&self) -> u32 {
        self.traded_registers().map_or((65536 / self.threads() / 8 * 8).min(255), |[_, consumer]| consumer)
    }

    pub fn shared_bytes(&self, structure: &Structure) -> u32 {
        let resident = if self.is_resident { self.resident_bytes(structure) } else { 0 };
        let rings = self.rings() * self.slots * self.slot_bytes(structure);
        let small = [Notes::bytes(structure, self), Relay::bytes(self)];
        SharedMemory::HEADER + resident + rings + small.map(|bytes| bytes.next_multiple_of(1024)).iter().sum::<u32>()
    }

    pub fn rings(&self) -> u32 {
        if self.holds { 1 } else { self.roles.len() as u32 }
    }

    /// What a ring carries for each block, in order.
    pub fn pieces(&self, structure: &Structure, ring: usize) -> Vec<Piece> {
        let cut = |side, columns, has_own| self.cut(columns).map(move |columns| Piece { side, columns, has_own });
        let whole = |side| cut(side, 0..depth(structure, side), !self.is_resident);
        if self.holds {
            return (0..2).filter(|&side| self.streams(side)).flat_map(whole).collect();
        }
        let role = &self.roles[ring];
        let blended = role.sums.iter().flat_map(|sum| cut(sum.side(), sum.columns.clone(), false));
        (0..2).filter(|&side| role.dots[side]).flat_map(whole).chain(blended).collect()
    }

    pub(super) fn cut(&self, columns: Range<u32>) -> impl Iterator<Item = Range<u32>> + use<> {
        let piece = self.piece;
        columns.clone().step_by(piece as usize).map(move |start| start..columns.end.min(start + piece))
    }

    pub(super) fn has_dots(&self, side: usize) -> bool {
        self.roles.iter().any(|role| role.dots[side])
    }

    pub(super) fn streams(&self, side: usize) -> bool {
        self.roles.iter().any(|role| role.uses(side) > 0)
    }

    /// The operand of a side that the CTA owns, or that streams past it.
    pub(super) fn operand(&self, side: usize, is_own: bool) -> Operand {
        let of_queries = [Operand::Q, if self.pass == Pass::Forward { Operand::Qv } else { Operand::DOut }];
        (if is_own == (self.owner == Owner::Queries) { of_queries } else { [Operand::K, Operand::V] })[side]
    }

    /// One term of so many columns of a unit's own rows, or of a block.
    pub fn shape(&self, structure: &Structure, is_own: bool, columns: u32) -> TileShape {
        let pads_alike = [0, 1].iter().all(|&side| depth(structure, side).next_multiple_of(32).is_multiple_of(64));
        let is_narrow = !pads_alike && (0..2).all(|side| depth(structure, side) <= 128);
        let swizzle = if is_narrow { Swizzle::B64 } else { Swizzle::B128 };
        TileShape::holding(if is_own { UNIT_ROWS as u32 } else { self.block }, columns, swizzle)
    }

    /// The size of all terms of such a tile.
    pub fn tile_bytes(&self, structure: &Structure, is_own: bool, columns: u32) -> u32 {
        split::terms(structure) * self.shape(structure, is_own, columns).bytes()
    }

    pub fn piece_bytes(&self, structure: &Structure, piece: &Piece) -> u32 {
        let [own, streamed] = [true, false].map(|own| self.tile_bytes(structure, own, piece.columns.len() as u32));
        streamed + u32::from(piece.has_own) * self.units * own
    }

    pub fn slot_bytes(&self, structure: &Structure) -> u32 {
        let pieces = (0..self.rings() as usize).flat_map(|ring| self.pieces(structure, ring));
        pieces.map(|piece| self.piece_bytes(structure, &piece)).max().unwrap_or(0)
    }

    /// Where all units' resident rows of `side` start; side 2 is the end.
    pub(super) fn resident_offset(&self, structure: &Structure, side: usize) -> u32 {
        let earlier = (0..side).filter(|&side| self.has_dots(side));
        earlier.map(|side| self.units * self.tile_bytes(structure, true, depth(structure, side))).sum()
    }

    pub(super) fn resident_bytes(&self, structure: &Structure) -> u32 {
        self.resident_offset(structure, 2)
    }
}

/// The true width of a side's rows.
pub fn width(structure: &Structure, side: usize) -> u32 {
    [structure.qk_width, structure.v_width][side]
}

/// The columns that a side's dots run over.
pub fn depth(structure: &Structure, side: usize) -> u32 {
    width(structure, side).next_multiple_of(16)
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (owned, streamed) = if self.owner == Owner::Queries { ("queries", "keys") } else { ("keys", "queries") };
        write!(f, "deep {} {owned} x {} {streamed}", self.units * UNIT_ROWS as u32, self.block)?;
        let mut sums = self.roles.iter().flat_map(|role| &role.sums);
        sums.try_for_each(|sum| write!(f, " {}[{:?}]", sum.operand.name(), sum.columns))?;
        let traits = [(self.roles.len() == 2, " by a pair"), (!self.is_resident, " reloading"), (self.holds, " held")];
        traits.into_iter().filter(|&(holds, _)| holds).try_for_each(|(_, words)| f.write_str(words))?;
        write!(f, " through {} slots of {} columns", self.slots, self.piece)
    }
}
