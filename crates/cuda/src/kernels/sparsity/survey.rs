//! The kernel that makes a mask's map. A CTA works out one pair of words at a time, and its warps share their bits.

use rapt_core::{BlockMap, Masking, Operand, Problem};
use rapt_ptx::*;

use super::{Map, bit_keys, declare_batch, locate};
use crate::kernels::ledger::Numbering;
use crate::kernels::lengths::{Extent, Lengths};
use crate::kernels::scores::{Captured, Patch, PatchRows, Scores};
use crate::kernels::{Call, Structure};

const WARPS: i32 = 16;
const SIDE: i32 = BlockMap::SIDE as i32;
/// With this many CTAs, more would fill no card better.
const ENOUGH_CTAS: usize = 4096;

/// The CTAs that share a row of the map, and the CTAs in all.
pub fn grid(problem: &Problem, masking: Masking) -> [usize; 2] {
    let map = problem.block_map(masking).unwrap_or_default();
    let rows = map.slabs * map.heads * problem.batch.min(1);
    let each = (ENOUGH_CTAS / rows.max(1)).max(1).min(map.words);
    [each, each * rows]
}

/// A block's place.
#[derive(Clone, Copy)]
struct Block {
    sequence: I32,
    head: I32,
    extent: Extent,
    first_query: I32,
    first_key: I32,
}

/// Whether a lane has met a score that the mask keeps, and one that it hides.
#[derive(Clone, Copy)]
struct Findings {
    kept: Pred,
    hidden: Pred,
}

impl Findings {
    fn note(self, kept: Pred, hidden: Pred) {
        self.kept.set(self.kept | kept);
        self.hidden.set(self.hidden | hidden);
    }

    fn in_warp(self) -> [Pred; 2] {
        [self.kept, self.hidden].map(Pred::any_in_warp)
    }

    /// Runs `body` on every `step`th index up to `end`, until there is nothing more to learn.
    fn until_mixed(self, start: I32, end: I32, step: i32, body: impl FnOnce(I32)) {
        let index = var(start);
        repeat(|exit| {
            let [kept, hidden] = self.in_warp();
            exit.when(index.ge(end) | kept & hidden);
            body(index);
            index.set(index + step);
        });
    }
}

pub fn generate(structure: &Structure, masking: Masking) -> Program<Call> {
    record("rapt_survey", WARPS as u32 * WARP, 1, |parameters, shared| {
        let (map, numbering) = (Map::declare(parameters, masking), Numbering::declare(parameters, structure));
        let (queries, keys) = (Lengths::of_queries(parameters, structure), Lengths::of_keys(parameters, structure));
        let sharers = parameters.divisor(move |call| grid(call.problem(), masking)[0] as i32);
        let batch = declare_batch(parameters, masking);
        let mask = structure.mask_mod.clone().filter(|_| masking == Masking::Function);
        let scores = Scores::declare(parameters, &Structure { score: None, mask, ..structure.clone() });
        let tensor = (masking == Masking::Tensor).then(|| Captured::declare(parameters, structure, Operand::Mask));
        let shares = shared.reserve(8 * WARPS as u32);
        admit_later_grids();
        await_earlier_grids();

        let (row, first_word) = sharers.divide(cta_index());
        let (slab, head) = map.heads.divide(row);
        let (sequence, span, first_query) = locate(&numbering, slab, &queries, batch);
        let extent = scores.sight.over(span.len, keys.span(sequence).len);
        let seen = extent.keys_of(first_query).start..extent.unit_key_end(first_query);
        let (shift, warp, word) = (bit_keys(extent.keys), warp_index(), var(first_word));
        repeat(|exit| {
            let is_outside = first_query.cast::<u32>().ge(span.len.cast::<u32>());
            exit.when(is_outside | word.gt((extent.keys - 1) >> (shift + 5)));
            let bits = [var(0), var(0)];
            for_each(warp, 32, WARPS, |bit| {
                let (start, findings) = ((word * 32 + bit) << shift, Findings { kept: var(false), hidden: var(false) });
                let end = (start + (var(1) << shift)).min(seen.end);
                findings.until_mixed(start.max(seen.start & -SIDE), end, SIDE, |first_key| {
                    let block = Block { sequence, head, extent, first_query, first_key };
                    match &tensor {
                        Some(tensor) => block.read(tensor, findings),
                        None => block.evaluate(&scores, findings),
                    }
                });
                let [kept, hidden] = findings.in_warp();
                for (bits, holds) in bits.into_iter().zip([kept, kept & !hidden]) {
                    bits.set(bits | holds.select(1, 0) << bit);
                }
            });
            when(lane().eq(0), || shares.plus(warp * 8).store_all(&bits));
            sync_cta(WARPS as u32 * WARP);
            when(warp.eq(0), || {
                let share = shares.plus((lane() & (WARPS - 1)) * 8).load_all::<i32, 2>();
                let words = share.map(|share| share.reduce_warp(|a, b| a | b));
                when(lane().eq(0), || map.row(row).plus((word * 8).widen()).store_all(&words));
            });
            sync_cta(WARPS as u32 * WARP);
            word.set(word + sharers.value);
        });
    })
}

impl Block {
    fn query_end(self) -> I32 {
        (self.first_query + SIDE).min(self.extent.queries)
    }

    fn evaluate(self, scores: &Scores, findings: Findings) {
        let Self { sequence, head, extent, first_key, .. } = self;
        let columns =
            (var(1u32) << Accumulator::elements_before((extent.keys - first_key).min(SIDE)).cast::<u32>()) - 1;
        findings.until_mixed(self.first_query, self.query_end(), 16, |first| {
            let patch = Patch { sequence, extent, rows: PatchRows::Queries { head, first }, first_column: first_key };
            let truths = [var(0u32), var(0u32)];
            scores.block(patch, SIDE as u32).each_truth(|keep, (row, index)| {
                truths[row].set(keep.select(truths[row] | (1 << index), truths[row]));
            });
            for (row, truths) in truths.into_iter().enumerate() {
                let inside = patch.row(row).lt(extent.queries).select(columns, 0);
                findings.note((truths & inside).gt(0), (truths & inside).lt(inside));
            }
        });
    }

    /// Reads the block 16 entries a lane if it can, and otherwise one. A place outside it repeats one inside.
    fn read(self, mask: &Captured, findings: Findings) {
        let [last_query, last_key] =
            [(self.query_end() - 1, 2), (self.extent.keys - 1, 3)].map(|(last, axis)| last.min(mask.last[axis]));
        let row = |query: I32| mask.elements.row(self.sequence, self.head, query.min(last_query));
        // A mask that is broadcast over queries has one row.
        let end = mask.elements.stride(2).eq(0).select(self.first_query + 1, self.query_end());
        let (start, is_contiguous) = row(self.first_query).assume_contiguous(self.first_key, mask.dtype);
        let is_aligned = ((start.start.0.halves()[0] | mask.elements.stride(2).cast::<u64>().halves()[0]) & 15).eq(0);
        let by_vectors = || {
            for first in (0..SIDE).step_by(8) {
                let vector = row(self.first_query + first + (lane() >> 2)).at(self.first_key + (lane() & 3) * 16);
                for word in vector.load_all::<u32, 4>() {
                    // Subtracting sets the top bit of the lowest byte that is zero.
                    findings.note(word.gt(0), ((word - 0x0101_0101) & (word ^ u32::MAX) & 0x8080_8080).gt(0));
                }
            }
        };
        let by_entries = || {
            findings.until_mixed(self.first_query, end, 8, |first| {
                for (query, key) in (0..8).flat_map(|query| [(query, 0), (query, 32)]) {
                    let entry = row(first + query).fetch((self.first_key + lane() + key).min(last_key), mask.dtype);
                    findings.note(entry.gt(0), entry.eq(0));
                }
            });
        };
        branch(is_contiguous & is_aligned & (self.first_key + (SIDE - 1)).le(last_key), by_vectors, by_entries);
    }
}
