//! Maps that say, of each block of scores, whether a mask keeps any of them and whether it keeps all.

use crate::{Coordinate, Function, Operand, Problem, ScoreOp, Storage};

/// One of a call's two masks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Masking {
    /// [`Operand::Mask`].
    Tensor,
    /// `mask_mod`.
    Function,
}

/// The layout of a map: contiguous 32-bit words of shape `[slabs, heads, words, 2]`, the last axis being *any* and *all*.
///
/// A *slab* is 64 queries of a sequence, and bit `i` of word `w` stands for its keys from `64 · (32 · w + i)` on. Bits and
/// words past a sequence's end mean nothing. The map grows linearly: in a sequence of more than 2¹⁸ keys each bit
/// stands for 2048, and beyond 2²³ for 2¹⁸.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct BlockMap {
    /// Whether each sequence has slabs of its own, as [`Problem::slabs`] counts them.
    pub by_sequence: bool,
    /// The slabs.
    pub slabs: usize,
    /// 1 if all heads have the same mask.
    pub heads: usize,
    /// The pairs of words in a row.
    pub words: usize,
}

impl BlockMap {
    /// The queries in a block, and the keys.
    pub const SIDE: usize = 64;
    /// The most pairs of words in a row.
    pub const MOST_WORDS: usize = 128;

    /// The binary logarithm of the keys that a bit stands for, in a sequence of this length.
    pub fn bit_keys(keys: usize) -> u32 {
        match keys {
            ..=0x4_0000 => Self::SIDE.ilog2(),
            0x4_0001..=0x80_0000 => 11,
            _ => 18,
        }
    }

    /// The shape of the tensor that holds it.
    pub fn shape(&self) -> [usize; 4] {
        [self.slabs, self.heads, self.words, 2]
    }
}

impl Problem {
    /// How many runs of 64 queries leave every sequence its own. A packed sequence's first is its start over 64, plus
    /// its index.
    pub fn slabs(&self) -> usize {
        match self.queries.storage {
            Storage::Batched => self.batch * self.query_slots().div_ceil(BlockMap::SIDE),
            _ if self.batch == 0 => 0,
            _ => self.query_slots() / BlockMap::SIDE + self.batch,
        }
    }

    /// The first of those slabs that belongs to a sequence, whose queries start at this slot.
    pub fn first_slab(&self, sequence: usize, start: usize) -> usize {
        match self.queries.storage {
            Storage::Batched => sequence * self.query_slots().div_ceil(BlockMap::SIDE),
            _ => start / BlockMap::SIDE + sequence,
        }
    }

    /// The layout of a mask's map, if the call has that mask.
    pub fn block_map(&self, masking: Masking) -> Option<BlockMap> {
        let [by_sequence, by_head] = match masking {
            Masking::Tensor => self.views.get(Operand::Mask).map(|mask| [0, 1].map(|axis| mask.strides[axis] != 0))?,
            Masking::Function => {
                let ops = self.functions.mask_mod.as_ref()?.program.ops();
                [Coordinate::Sequence, Coordinate::Head].map(|it| ops.contains(&ScoreOp::Coordinate(it)))
            }
        };
        let by_sequence = by_sequence || !(self.queries.is_dense() && self.keys.is_dense());
        Some(BlockMap {
            by_sequence,
            slabs: if by_sequence { self.slabs() } else { self.query_slots().div_ceil(BlockMap::SIDE) },
            heads: if by_head { self.heads() } else { 1 },
            words: self.key_slots().div_ceil(32 * BlockMap::SIDE).min(BlockMap::MOST_WORDS),
        })
    }
}

impl Operand {
    /// Whether the map of this `mask_mod` depends on the operand's values.
    pub fn is_mapped_by(self, mask_mod: &Function) -> bool {
        use Operand::*;
        matches!(self, CuSeqlensQ | CuSeqlensK | SequsedQ | SequsedK | KStart | PageTable | PageIndptr)
            || mask_mod.program.lookups().any(|(_, lookup)| lookup.table == self)
    }
}
