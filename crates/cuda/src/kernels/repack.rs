//! The kernel that copies between a tensor which the copy engine cannot reach, and aligned, contiguous rows.

use rapt_core::{DType, Operand};
use rapt_ptx::*;

use super::Call;
use super::addressing::Elements;
use super::tally::Tally;

/// Each warp copies one row.
pub const ROWS_PER_CTA: u32 = 8;

/// One copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Repack {
    pub operand: Operand,
    /// Whether it goes out of the workspace instead of into it.
    pub is_output: bool,
    /// The types of the source and of the destination.
    pub dtypes: [DType; 2],
    /// What the elements in the workspace are, if kernels add to them.
    pub tally: Tally,
}

pub fn generate(Repack { operand, is_output, dtypes, tally }: Repack) -> Program<Call> {
    record("rapt_repack", ROWS_PER_CTA * WARP, 1, |parameters, _| {
        let given = Elements::declare_at(parameters, move |call| call.given(operand));
        let copy = Elements::declare(parameters, operand);
        let (from, to) = if is_output { (copy, given) } else { (given, copy) };
        // An axis that the input only repeats has stride 0 in the copy too, and is written once.
        let size = move |call: &Call, axis: usize| {
            let (_, view) = call.tensor(operand);
            if view.strides[axis] == 0 { 1 } else { view.shape[axis] as i32 }
        };
        let [batch, width] = [0, 3].map(|axis| parameters.scalar(move |call| size(call, axis)));
        let [heads, tokens] = [1, 2].map(|axis| parameters.divisor(move |call| size(call, axis)));
        admit_later_grids();
        await_earlier_grids();

        let (matrix, token) = tokens.divide(cta_index() * ROWS_PER_CTA as i32 + warp_index());
        let (entry, head) = heads.divide(matrix);
        let (from, to) = (from.row(entry, head, token), to.row(entry, head, token));
        let column = lane();
        repeat(|exit| {
            exit.when(column.ge(width) | entry.ge(batch));
            let value = if tally == Tally::Exact { tally.read(from.at(column)) } else { from.read(column, dtypes[0]) };
            to.write(column, dtypes[1], value);
            column.set(column + WARP as i32);
        });
    })
}
