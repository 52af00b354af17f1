//! What the maps of a call's masks say of a tile, copied into its record.
//!
//! A record has a bit for each *cell* of 64 keys that any of the tile's units needs, and for each unit, a bit for each
//! that the masks keep whole. Cells that lie a multiple of [`WORDS`] words apart share a bit, which errs on the safe side.

use std::ops::Range;

use rapt_core::BlockMap;
use rapt_ptx::*;

use crate::kernels::sparsity::{Blocks, Sparsity};

const WORDS: i32 = 64;
const CELL_KEYS: i32 = BlockMap::SIDE as i32;
const WORD_KEYS: i32 = 32 * CELL_KEYS;

/// One set of bits.
#[derive(Clone, Copy)]
pub struct Marks(pub Shared);

impl Marks {
    pub const BYTES: u32 = 4 * WORDS as u32;
    /// Up to this many keys, no two cells share a bit.
    pub const EXACT_KEYS: usize = (WORDS * WORD_KEYS) as usize;

    /// Whether a block of this many keys is part of a cell, or lies in one word.
    pub fn suit(block_keys: u32) -> bool {
        block_keys.is_power_of_two()
    }

    /// The bits from that of `key` to the end of its word.
    pub fn from(self, key: I32) -> U32 {
        self.word(word_of(key)).load::<u32>() >> (cell_of(key) & 31).cast::<u32>()
    }

    /// Whether all cells of the block at `key` are marked.
    pub fn cover(self, key: I32, block_keys: u32) -> Pred {
        let cells = (1 << block_keys.div_ceil(CELL_KEYS as u32)) - 1;
        (self.from(key).uniform() & cells).eq(cells)
    }

    /// The first key of the first cell among `bits`, which [`Marks::from`] gave for `key`; or else of the next word.
    pub fn first_key(key: I32, bits: U32) -> I32 {
        ((cell_of(key) + trailing_zeros(bits)).min((cell_of(key) | 31) + 1)) * CELL_KEYS
    }

    fn word(self, index: I32) -> Shared {
        self.0.plus((index & (WORDS - 1)) * 4)
    }
}

/// Reads the maps for a tile. Each quad of lanes takes a word at a time, and each of its lanes a unit.
pub struct Sieve<'a> {
    /// The blocks of each of the unit's heads, and how many of those differ.
    pub blocks: &'a dyn Fn(I32) -> Blocks,
    pub heads: I32,
}

/// Where a tile's marks go, and those of the lane's unit, if it has one.
pub struct Sheet {
    pub needed: Marks,
    pub whole: Marks,
    pub has_unit: Pred,
}

impl Sieve<'_> {
    /// The unit's `keys` from its first needed cell to its last. `hull` holds those of all units.
    pub fn trim(&self, keys: Range<I32>, hull: Range<I32>, sheet: Option<Sheet>) -> Range<I32> {
        let (first, end, words) = (var(keys.end), var(0), Sparsity::words_of(&hull));
        for_each(words.start, words.end, WARP as i32 / 4, |lowest| {
            let word = lowest + (lane() >> 2);
            let [needed, whole] = self.words(&keys, word);
            let smeared = [1, 2, 4, 8, 16].into_iter().fold(needed, |bits, distance| bits | (bits >> distance));
            let [from, to] =
                [trailing_zeros(needed), smeared.count_ones().cast()].map(|cell| (word * 32 + cell) * CELL_KEYS);
            first.set(needed.gt(0).select(first.min(from), first));
            end.set(needed.gt(0).select(to, end));
            if let Some(sheet) = sheet {
                sheet.write(word, needed.reduce_quad(|a, b| a | b), whole, lowest.ge(words.start + WORDS));
            }
        });
        let among_quads = |own: I32, combine: fn(I32, I32) -> I32| {
            [4, 8, 16].into_iter().fold(own, |value, distance| combine(value, value.in_lane(lane() ^ distance)))
        };
        among_quads(first, I32::min).max(keys.start)..among_quads(end, I32::max).min(keys.end)
    }

    /// A word's cells that the unit needs, and those where its masks have nothing to hide that position does not.
    fn words(&self, keys: &Range<I32>, word: I32) -> [U32; 2] {
        let seen = Sparsity::bits_of(keys, word);
        let (any, all) = (var(0), var(u32::MAX));
        for_each(0, seen.gt(0).select(self.heads, 0), 1, |member| {
            let found = (self.blocks)(member).words(word);
            any.set(any | found[0]);
            all.set(all & found[1]);
        });
        sync_warp();
        [any & seen, all | (seen ^ u32::MAX)]
    }
}

impl Sheet {
    fn write(self, word: I32, needed: U32, whole: U32, is_shared: Pred) {
        let merge = |marks: Marks, bits: U32, combine: fn(U32, U32) -> U32| {
            rarely(is_shared, || bits.set(combine(bits, marks.word(word).load())));
            marks.word(word).store_all(&[bits]);
        };
        when((lane() & 3).eq(0), || merge(self.needed, needed, |a, b| a | b));
        when(self.has_unit, || merge(self.whole, whole, |a, b| a & b));
        sync_warp();
    }
}

fn cell_of(key: I32) -> I32 {
    key >> CELL_KEYS.ilog2() as i32
}

fn word_of(key: I32) -> I32 {
    key >> WORD_KEYS.ilog2() as i32
}

/// 32 if no bit is set.
fn trailing_zeros(bits: U32) -> I32 {
    ((bits - 1) & (bits ^ u32::MAX)).count_ones().cast()
}
