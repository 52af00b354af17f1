//! The kernel that zeroes the parts of gradients that backward may not reach, and the gradients that it only adds to.

use rapt_core::{DType, Operand, Pass, Sequences, Storage};
use rapt_ptx::*;

use super::addressing::{ElementRow, Elements};
use super::lengths::Lengths;
use super::{Call, Structure};

/// Each warp zeroes one row at a time.
const WARPS: u32 = 16;

/// The gradients that need it.
pub fn gradients(structure: &Structure) -> impl Iterator<Item = Operand> {
    let is_reached = |operand| match operand {
        Operand::DSinks => true,
        Operand::DBias if !structure.broadcasts_bias => {
            structure.is_dense() && !structure.has_diagonal() && structure.maps.is_empty()
        }
        _ => sequences(structure, operand).is_some_and(|sequences| sequences.is_dense()),
    };
    Pass::Backward.outputs().iter().copied().filter(move |&operand| structure.has(operand) && !is_reached(operand))
}

fn sequences(structure: &Structure, gradient: Operand) -> Option<Sequences> {
    match gradient {
        Operand::DQ => Some(structure.queries),
        Operand::DK | Operand::DV => Some(structure.keys),
        _ => None,
    }
}

/// Whether the sequences cover all the slots between the two gaps.
fn is_tight(sequences: Sequences) -> bool {
    matches!(sequences.storage, Storage::Packed(_)) && sequences.skipped.or(sequences.used).is_none()
}

/// Zeroes a gradient's row, which is made of whole vectors, together with the rest of a run of `lanes`.
pub fn clear_row(row: ElementRow, dtype: DType, width: I32, lanes: i32) {
    let vector = 16 / dtype.bytes() as i32;
    for_each((lane() & (lanes - 1)) * vector, width, lanes * vector, |column| {
        row.at(column).store_all(&[var(0u32); 4])
    });
}

/// Likewise for a row of any stride, alignment and width, in a whole warp.
fn clear_any_row(row: ElementRow, dtype: DType, width: I32) {
    let (vector, (_, is_contiguous)) = (16 / dtype.bytes() as i32, row.assume_contiguous(var(0), dtype));
    let misalignment = row.start.0.halves()[0].cast::<i32>() >> dtype.bytes().ilog2() as i32;
    let head = is_contiguous.select((var(0) - misalignment) & (vector - 1), width).min(width);
    let middle = (width - head) & -vector;
    clear_row(row.from(head), dtype, middle, WARP as i32);
    for_each(lane(), width - middle, WARP as i32, |index| {
        row.write(index.lt(head).select(index, index + middle), dtype, var(0.0))
    });
}

pub fn generate(structure: &Structure) -> Program<Call> {
    record("rapt_zero", WARPS * WARP, 1, |parameters: &mut Parameters<Call>, _| {
        let batch = parameters.scalar(|call| call.problem().batch as i32);
        admit_later_grids();
        await_earlier_grids();
        for operand in gradients(structure) {
            let size = move |call: &Call, axis: usize| call.tensor(operand).1.shape[axis] as i32;
            let tensor = Elements::declare(parameters, operand);
            let [slots, width] = [2, 3].map(|axis| parameters.scalar(move |call| size(call, axis)));
            let heads = parameters.divisor(move |call| size(call, 1));
            let matrices = parameters.divisor(move |call| size(call, 0) * size(call, 1));
            let [before, after] = if sequences(structure, operand).is_some_and(is_tight) {
                let lengths =
                    if operand == Operand::DQ { Lengths::of_queries } else { Lengths::of_keys }(parameters, structure);
                [true, false].map(|is_first| lengths.gap(var(is_first), batch).room)
            } else {
                [slots, var(0)]
            };

            let rows = (before + after.min(slots - before)) * matrices.value;
            let row = cta_index() * WARPS as i32 + warp_index();
            repeat(|exit| {
                exit.when(row.ge(rows));
                let (token, matrix) = matrices.divide(row);
                let (entry, head) = heads.divide(matrix);
                let slot = token.lt(before).select(token, slots - 1 - (token - before));
                let (elements, dtype) = (tensor.row(entry, head, slot), structure.working_dtype(operand));
                match operand == Operand::DBias && !structure.broadcasts_bias {
                    true => clear_any_row(elements, dtype, width),
                    false => {
                        let (words, _) = elements.assume_contiguous(var(0), dtype);
                        clear_row(words, dtype, width * structure.tally(operand).words() as i32, WARP as i32)
                    }
                }
                row.set(row + cta_count() * WARPS as i32);
            });
        }
    })
}
