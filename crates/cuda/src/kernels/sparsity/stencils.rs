//! *Stencils*: a bit for each score of the blocks that `mask_mod` keeps in part, worked out once for all heads.
//!
//! So that memory stays linear, a slab has a fixed number of slots, and blocks that lie that many apart share one. A
//! slot that several blocks would need stays unused, and kernels evaluate the function there.

use rapt_core::{BlockMap, Masking, Operand, Pass, Problem, Span};
use rapt_ptx::*;

use super::{Sparsity, declare_batch, locate};
use crate::kernels::lengths::Lengths;
use crate::kernels::schedule::Marks;
use crate::kernels::scores::{Patch, PatchRows, Scores};
use crate::kernels::{Call, Structure};

const SIDE: i32 = BlockMap::SIDE as i32;
/// One for each bit of a map's word.
const SLOTS: i32 = 32;
/// A word for each thread, and then the tag, which is the index of the slot's block or one of the following.
const SLOT_BYTES: i32 = TAG_OFFSET + 32;
const TAG_OFFSET: i32 = 4 * WARPGROUP as i32;
const NO_BLOCK: i32 = -1;
const SEVERAL_BLOCKS: i32 = -2;
/// The CTAs that share a slab's slots.
const SHARERS: i32 = 8;
/// A stencil is worth its kernel from this many steps of the function, and this many units that it serves.
const FEWEST_STEPS: usize = 8;
const FEWEST_USES: usize = 4;

/// Whether stencils can serve the problem, and would save time.
pub fn are_worthwhile(problem: &Problem, structure: &Structure) -> bool {
    let Some((map, function)) = problem.block_map(Masking::Function).zip(structure.mask_mod.as_ref()) else {
        return false;
    };
    structure.maps == [Masking::Function]
        && !problem.has(Operand::Mask)
        && map.heads == 1
        && map.slabs <= Problem::MAX_AXIS / SLOTS as usize
        && problem.key_slots() <= Marks::EXACT_KEYS
        && function.ops().len() >= FEWEST_STEPS
        && problem.slabs() * problem.heads() >= FEWEST_USES * map.slabs
}

/// The bytes that a problem's stencils take, and the CTAs that make them.
pub fn size(problem: &Problem) -> (usize, u32) {
    let slabs = problem.block_map(Masking::Function).unwrap_or_default().slabs * problem.batch.min(1);
    (slabs * (SLOTS * SLOT_BYTES) as usize, (slabs * SHARERS as usize) as u32)
}

pub struct Stencils {
    start: Global,
    sparsity: Sparsity,
}

/// A thread's share of a slot, which may still be on its way.
#[derive(Clone, Copy)]
pub struct Stencil {
    tag: I32,
    bits: U32,
}

impl Stencils {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Option<Self> {
        structure.has_stencils.then_some(())?;
        let start = Global(parameters.scalar(|call| call.workspace + call.plan.workspace.stencils as u64));
        Some(Self { start, sparsity: Sparsity::declare(parameters, structure)? })
    }

    /// The slab that starts at a sequence's `first_query`.
    pub fn slab(&self, sequence: I32, queries: Span<I32>, first_query: I32) -> I32 {
        self.sparsity.numbering.first_slab(sequence, queries) * self.sparsity.maps[0].by_sequence
            + (first_query >> SIDE.ilog2() as i32)
    }

    /// Starts reading the slot of the block at `key` into `stencil`, in a warpgroup that has that block: in backward, transposed.
    pub fn fetch(&self, slab: I32, key: I32, stencil: Stencil) {
        let slot = self.slot(slab, block_of(key));
        stencil.tag.set(slot.plus(i64::from(TAG_OFFSET)).load());
        stencil.bits.set(own_word(slot).load());
    }

    fn slot(&self, slab: I32, block: I32) -> Global {
        self.start.plus((slab * SLOTS + (block & (SLOTS - 1))).widen() * i64::from(SLOT_BYTES))
    }
}

impl Stencil {
    pub fn undefined() -> Self {
        Self { tag: Reg::undefined(), bits: Reg::undefined() }
    }

    /// The stencil of the block's columns from a multiple of 8 on.
    pub fn columns_from(self, first: i32) -> Self {
        Self { bits: self.bits >> (first as u32 / 4), ..self }
    }

    pub fn is_usable(self) -> Pred {
        !self.tag.eq(SEVERAL_BLOCKS)
    }

    /// Sets to −∞ the scores that the function hides in the block at `key`. One without a stencil is whole or hidden.
    pub fn apply(self, scores: &Accumulator, key: I32, is_whole: Pred) {
        let bits = is_whole.select(u32::MAX, self.tag.eq(block_of(key)).select(self.bits, 0));
        scores.update(|score, row, index| (bits & bit_of(row, index)).eq(0).select(f32::NEG_INFINITY, score));
    }
}

pub fn generate(structure: &Structure) -> Program<Call> {
    record("rapt_stencil", WARPGROUP, 4, |parameters, _| {
        let stencils = Stencils::declare(parameters, structure).expect("the plan has stencils");
        let (queries, keys) = (Lengths::of_queries(parameters, structure), Lengths::of_keys(parameters, structure));
        let batch = declare_batch(parameters, Masking::Function);
        let scores = Scores::declare(parameters, &Structure { score: None, ..structure.clone() });
        admit_later_grids();
        await_earlier_grids();

        let (slab, sharer) = Divisor::constant(SHARERS).divide(cta_index());
        let (sequence, span, first_query) = locate(&stencils.sparsity.numbering, slab, &queries, batch);
        let extent = scores.sight.over(span.len, keys.span(sequence).len);
        when(first_query.cast::<u32>().lt(span.len.cast::<u32>()), || {
            let blocks = stencils.sparsity.blocks(sequence, span, extent.keys, var(0), block_of(first_query));
            let words =
                (0..Marks::EXACT_KEYS as i32 / (SLOTS * SIDE)).step_by(WARP as usize).map(|first| lane() + first);
            let partial: Vec<_> = words.map(|word| (word, blocks.words(word))).collect();
            for_each(sharer, SLOTS, SHARERS, |index| {
                let (count, last) =
                    partial.iter().fold((var(0), var(NO_BLOCK)), |(count, last), &(word, [any, all])| {
                        let needs = ((any & (all ^ u32::MAX)).cast::<i32>() >> index) & 1;
                        (count + needs, needs.eq(1).select(word * SLOTS + index, last))
                    });
                let tag = count.reduce_warp(|a, b| a + b).gt(1).select(SEVERAL_BLOCKS, last.reduce_warp(I32::max));
                let (slot, bits) = (stencils.slot(slab, index), var(0));
                when(tag.ge(0), || {
                    let (head, warp_row) = (var(0), warp_index() * 16);
                    let (rows, first_column) = match Pass::of(&structure.dtypes) {
                        Pass::Forward => (PatchRows::Queries { head, first: first_query + warp_row }, tag * SIDE),
                        Pass::Backward => (PatchRows::Keys { head, first: tag * SIDE + warp_row }, first_query),
                    };
                    let patch = Patch { sequence, extent, rows, first_column };
                    scores
                        .block(patch, SIDE as u32)
                        .each_truth(|keep, (row, index)| bits.set(keep.select(bits | bit_of(row, index), bits)));
                });
                own_word(slot).store(bits);
                when(thread_index().eq(0), || slot.plus(i64::from(TAG_OFFSET)).store(tag));
                sync_warp();
            });
        });
    })
}

fn block_of(token: I32) -> I32 {
    token >> SIDE.ilog2() as i32
}

fn own_word(slot: Global) -> Global {
    slot.plus(((thread_index() & (WARPGROUP as i32 - 1)) * 4).widen())
}

fn bit_of(row: usize, index: usize) -> u32 {
    1 << (16 * row + index)
}
