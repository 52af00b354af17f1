//! The kernel that zeroes the gradients of slots that may be in no sequence. Backward then writes all the others.

use rapt_core::{Operand, Sequences, Storage};
use rapt_ptx::*;

use super::addressing::Elements;
use super::lengths::Lengths;
use super::{Call, Structure};

/// Each warp zeroes one row at a time.
const WARPS: u32 = 16;

/// The gradients that have such slots.
pub fn gradients(structure: &Structure) -> impl Iterator<Item = (Operand, Sequences)> {
    let sides = [(Operand::DQ, structure.queries), (Operand::DK, structure.keys), (Operand::DV, structure.keys)];
    sides.into_iter().filter(|(operand, sequences)| structure.has(*operand) && !sequences.is_dense())
}

pub fn generate(structure: &Structure) -> Program<Call> {
    record("rapt_zero", WARPS * WARP, 1, |parameters: &mut Parameters<Call>, _| {
        let batch = parameters.scalar(|call| call.problem().batch as i32);
        admit_later_grids();
        await_earlier_grids();
        for (operand, sequences) in gradients(structure) {
            let lengths =
                if operand == Operand::DQ { Lengths::of_queries } else { Lengths::of_keys }(parameters, structure);
            let size = move |call: &Call, axis: usize| call.tensor(operand).1.shape[axis] as i32;
            let (tensor, width) =
                (Elements::declare(parameters, operand), parameters.scalar(move |call| size(call, 3)));
            let heads = parameters.divisor(move |call| size(call, 1));
            let matrices = parameters.divisor(move |call| size(call, 0) * size(call, 1));

            // Sequences that are packed without padding cover all the slots between the two gaps.
            let is_tight =
                matches!(sequences.storage, Storage::Packed(_)) && sequences.skipped.or(sequences.used).is_none();
            let [before, after] = [true, false]
                .map(|is_first| if is_tight { lengths.gap(var(is_first), batch).room } else { lengths.slots });
            let rows = (before + after.min(lengths.slots - before)) * matrices.value;
            let row = cta_index() * WARPS as i32 + warp_index();
            repeat(|exit| {
                exit.when(row.ge(rows));
                let (token, matrix) = matrices.divide(row);
                let (entry, head) = heads.divide(matrix);
                let slot = token.lt(before).select(token, lengths.slots - 1 - (token - before));
                // The copy engine can write this tensor, so its rows are whole vectors.
                when((lane() * 8).lt(width), || {
                    tensor.row(entry, head, slot).at(lane() * 8).store_all(&[var(0u32); 4])
                });
                row.set(row + cta_count() * WARPS as i32);
            });
        }
    })
}
