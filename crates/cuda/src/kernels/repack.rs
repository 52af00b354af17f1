//! The kernel that copies between a tensor which the copy engine cannot reach, and aligned, contiguous rows.

use rapt_core::{DType, Operand};
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::Call;
use super::addressing::Elements;

/// Each warp copies one row.
pub const ROWS_PER_CTA: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Into the workspace.
    In,
    /// Likewise, from float32.
    Rounding(Half),
    /// Out of the workspace.
    Out,
}

pub fn generate(operand: Operand, direction: Direction) -> Program<Call> {
    record("rapt_repack", ROWS_PER_CTA * WARP, 1, |parameters, _| {
        let given = Elements::declare_at(parameters, move |call| call.given(operand));
        let copy = Elements::declare(parameters, operand);
        let (from, to) = if direction == Direction::Out { (copy, given) } else { (given, copy) };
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
            let bits = match direction {
                Direction::Rounding(half) => U32::pack(half, [from.read(column, DType::F32); 2]),
                _ => from.at(column).load_bytes(2),
            };
            to.at(column).store_bytes(2, bits);
            column.set(column + WARP as i32);
        });
    })
}
