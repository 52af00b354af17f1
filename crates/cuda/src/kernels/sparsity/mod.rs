//! Which blocks of 64 by 64 scores a call's masks hide, and which they keep whole. [`BlockMap`] has the layout.

pub mod stencils;
pub mod survey;

use std::ops::Range;

use rapt_core::{BlockMap, Masking, Operand, Problem, Span};
use rapt_ptx::*;

use super::ledger::Numbering;
use super::lengths::Lengths;
use super::{Call, Structure};

/// The binary logarithm of the keys that a word stands for, unless the sequence is too long for that.
const WORD_KEYS: i32 = (32 * BlockMap::SIDE).ilog2() as i32;
/// With no more keys, there is too little to skip.
const FEWEST_MAPPED_KEYS: usize = 129;

/// The masks that are worth a map.
pub fn worth_mapping(problem: &Problem) -> Vec<Masking> {
    let is_worth = |&masking: &Masking| {
        problem.block_map(masking).is_some_and(|map| map.slabs * map.heads <= Problem::MAX_AXIS)
            && (problem.only_maps || problem.key_slots() >= FEWEST_MAPPED_KEYS)
    };
    [Masking::Tensor, Masking::Function].into_iter().filter(is_worth).collect()
}

/// Whether a mask's map is the caller's tensor, and not in the workspace.
pub fn is_given(structure: &Structure, masking: Masking) -> bool {
    masking == Masking::Function && structure.has(Operand::BlockMask)
}

fn layout(call: &Call, masking: Masking) -> BlockMap {
    call.problem().block_map(masking).expect("only masks that are present are mapped")
}

/// The binary logarithm of the keys that each bit stands for, in a sequence of this length.
fn bit_keys(keys: I32) -> I32 {
    keys.gt(1 << 23).select(18, keys.gt(1 << 18).select(WORD_KEYS, WORD_KEYS - 5))
}

/// The lowest `count` bits of a word, whatever the count.
pub fn bits_below(count: I32) -> U32 {
    (var(1u32) << count.max(0).cast::<u32>()) - 1
}

/// One mask's map.
struct Map {
    start: Global,
    /// 1, or 0 if all sequences share their slabs.
    by_sequence: I32,
    heads: Divisor,
    words: I32,
}

impl Map {
    fn declare(parameters: &mut Parameters<Call>, masking: Masking) -> Self {
        let start = move |call: &Call| match call.plan.workspace.maps[masking as usize] {
            Some(offset) => call.workspace + offset as u64,
            None => call.addresses[Operand::BlockMask],
        };
        Self {
            start: Global(parameters.scalar(start)),
            by_sequence: parameters.scalar(move |call| i32::from(layout(call, masking).by_sequence)),
            heads: parameters.divisor(move |call| layout(call, masking).heads as i32),
            words: parameters.scalar(move |call| layout(call, masking).words as i32),
        }
    }

    fn row(&self, index: I32) -> Global {
        self.start.plus(index.widen() * (self.words * 8).widen())
    }
}

/// The maps of a call's masks.
pub struct Sparsity {
    maps: Vec<Map>,
    numbering: Numbering,
    /// Whether every mask has a map.
    is_complete: bool,
}

/// The blocks of one unit of queries.
#[derive(Clone)]
pub struct Blocks {
    rows: Vec<Global>,
    keys: I32,
    is_complete: bool,
}

impl Sparsity {
    /// Absent if the call has no map. A kernel reads maps only after it has awaited earlier grids.
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Option<Self> {
        let masks = usize::from(structure.has(Operand::Mask)) + usize::from(structure.mask_mod.is_some());
        (!structure.maps.is_empty()).then(|| Self {
            maps: structure.maps.iter().map(|&masking| Map::declare(parameters, masking)).collect(),
            numbering: Numbering::declare(parameters, structure),
            is_complete: structure.maps.len() == masks,
        })
    }

    /// The words that have the blocks of these keys.
    pub fn words_of(keys: &Range<I32>) -> Range<I32> {
        keys.start >> WORD_KEYS..(keys.end + ((1 << WORD_KEYS) - 1)) >> WORD_KEYS
    }

    /// Their bits in the `index`th word.
    pub fn bits_of(keys: &Range<I32>, index: I32) -> U32 {
        let before = |key: I32| bits_below((key >> BlockMap::SIDE.ilog2() as i32) - index * 32);
        keys.start.lt(keys.end).select(before(keys.end + (BlockMap::SIDE as i32 - 1)) ^ before(keys.start), 0)
    }

    /// Whether heads may differ in their blocks.
    pub fn is_by_head(&self) -> Pred {
        self.maps.iter().fold(var(false), |any, map| any | map.heads.value.gt(1))
    }

    /// The blocks of a head's `slab`th 64 queries, of which the sequence has at least one. It has this many `keys`.
    pub fn blocks(&self, sequence: I32, queries: Span<I32>, keys: I32, head: I32, slab: I32) -> Blocks {
        let first = self.numbering.first_slab(sequence, queries);
        let row =
            |map: &Map| map.row((first * map.by_sequence + slab) * map.heads.value + head.min(map.heads.value - 1));
        Blocks { rows: self.maps.iter().map(row).collect(), keys, is_complete: self.is_complete }
    }
}

impl Blocks {
    /// For the 32 blocks from key `2048 · index` on: a bit for each that the masks may keep any of, and one for each
    /// that they keep all of. Both are clear past the sequence's end; where position hides a block, they mean nothing.
    pub fn words(&self, index: I32) -> [U32; 2] {
        let blocks = (self.keys + (BlockMap::SIDE as i32 - 1)) >> BlockMap::SIDE.ilog2() as i32;
        let inside = bits_below(blocks - index * 32);
        let words = [var(inside), inside & if self.is_complete { u32::MAX } else { 0 }];
        when(inside.gt(0), || {
            let shift = bit_keys(self.keys) - WORD_KEYS;
            let (is_coarse, bit) = (shift.ge(0), index >> shift);
            for row in &self.rows {
                let found = row.plus((is_coarse.select(bit >> 5, index) * 8).widen()).load_all::<i32, 2>();
                for (word, found) in words.into_iter().zip(found) {
                    word.set(word & is_coarse.select((found << (var(31) - (bit & 31))) >> 31, found).cast::<u32>());
                }
            }
        });
        words
    }
}

/// The sequence that has a map's `slab`, among the first `batch`; its queries; and the slab's first, if it is inside.
fn locate(numbering: &Numbering, slab: I32, queries: &Lengths, batch: I32) -> (I32, Span<I32>, I32) {
    let sequence = numbering.sequence_at(slab, queries, batch);
    let span = queries.span(sequence);
    (sequence, span, (slab - numbering.first_slab(sequence, span)) * BlockMap::SIDE as i32)
}

/// How many sequences have slabs of their own in a map.
fn declare_batch(parameters: &mut Parameters<Call>, masking: Masking) -> I32 {
    parameters.scalar(move |call| if layout(call, masking).by_sequence { call.problem().batch as i32 } else { 1 })
}
