//! The tensors that a score expression reads, and their gradients.

use rapt_core::{DType, Operand};
use rapt_ptx::*;

use super::Patch;
use crate::kernels::addressing::{ElementRow, Elements};
use crate::kernels::tally::Tally;
use crate::kernels::{Call, Structure};

/// A tensor whose indices are clamped. Blocks overhang sequences, and a function may compute any index.
pub struct Captured {
    pub elements: Elements,
    pub dtype: DType,
    tally: Tally,
    /// The last index along each axis.
    pub last: [I32; 4],
}

impl Captured {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, operand: Operand) -> Self {
        let elements = Elements::declare(parameters, operand);
        let last =
            [0, 1, 2, 3].map(|axis| parameters.scalar(move |call| call.tensor(operand).1.shape[axis] as i32 - 1));
        Self { elements, dtype: structure.working_dtype(operand), tally: structure.tally(operand), last }
    }

    /// How many bytes along `axis` an index lies.
    pub fn offset(&self, axis: usize, index: I32) -> I64 {
        let index = index.min(self.last[axis]).max(0);
        U64::join([index.cast(), var(0)]).cast::<i64>() * self.elements.stride(axis)
    }

    /// Adds to an element of a gradient.
    pub fn add(&self, element: Global, value: F32) {
        when(!value.eq(0.0), || self.tally.add(element, value));
    }

    /// Starts reading one score's entry.
    pub fn fetch_one(&self, patch: Patch, row: usize, index: usize) -> U32 {
        let (entries, last) = self.row(patch, row);
        entries.fetch(patch.column(index).min(last), self.dtype)
    }

    /// Starts reading the thread's entries of a block. Inside contiguous rows, each is a single instruction.
    pub fn fetch(&self, patch: Patch, columns: u32) -> [Vec<U32>; 2] {
        let fetched = [(); 2].map(|()| (0..columns / 4).map(|_| U32::undefined()).collect::<Vec<_>>());
        let fetch = |rows: [ElementRow; 2], column: &dyn Fn(i32) -> I32| {
            for (row, entries) in rows.into_iter().zip(&fetched) {
                for (index, entry) in entries.iter().enumerate() {
                    entry.set(row.fetch(column(Accumulator::column_offset(index)), self.dtype));
                }
            }
        };
        let ([(first, last), (second, _)], own) = ([0, 1].map(|row| self.row(patch, row)), patch.column(0));
        let [(inner_first, is_contiguous), (inner_second, _)] =
            [first, second].map(|row| row.assume_contiguous(own, self.dtype));
        branch(
            is_contiguous & (patch.first_column + (columns as i32 - 1)).le(last),
            || fetch([inner_first, inner_second], &var),
            || fetch([first, second], &|offset| (own + offset).min(last)),
        );
        fetched
    }

    /// The entries of one of the thread's rows, and the index of the last.
    fn row(&self, patch: Patch, row: usize) -> (ElementRow, I32) {
        let (sequence, head, own) = (patch.sequence, patch.head(row), patch.row(row));
        match patch.is_transposed() {
            true => (self.elements.column(sequence, head, own.min(self.last[3])), self.last[2]),
            false => (self.elements.row(sequence, head, own.min(self.last[2])), self.last[3]),
        }
    }
}
