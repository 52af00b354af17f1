//! Runs of neighbouring columns, which a thread moves with as few accesses as their alignment allows.

use rapt_core::{DType, TensorSpec, View};
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::Float;
use crate::kernels::addressing::{ElementRow, Elements};

const VECTOR_BYTES: usize = TensorSpec::ALIGNMENT as usize;

/// The longest run that divides the rows of every view, with each run contiguous and aligned.
pub fn longest<'a>(views: impl Iterator<Item = &'a View> + Clone) -> i32 {
    let fits = |run: usize, view: &View| {
        let access = run.min(VECTOR_BYTES / view.dtype.bytes()) as isize;
        let [outer @ .., column] = view.strides;
        view.aligned
            && column == 1
            && view.shape[3].is_multiple_of(run)
            && outer.iter().all(|stride| stride % access == 0)
    };
    [8, 4, 2].into_iter().find(|&run| views.clone().all(|view| fits(run, view))).unwrap_or(1) as i32
}

/// An operand of a kernel.
pub struct Tensor {
    pub elements: Elements,
    pub dtype: DType,
}

/// One row of a [`Tensor`].
#[derive(Clone, Copy)]
pub struct Row {
    elements: ElementRow,
    dtype: DType,
}

impl Tensor {
    pub fn row(&self, [entry, head, token]: [I32; 3]) -> Row {
        Row { elements: self.elements.row(entry, head, token), dtype: self.dtype }
    }

    /// An entry of a table of integers, or with any `row` of a vector.
    pub fn integer(&self, row: I32, column: I32) -> I32 {
        self.elements.row(var(0), var(0), row).integer(column, self.dtype)
    }
}

impl Row {
    /// The `run` elements from `column` on.
    pub fn read(self, column: I32, run: i32) -> Vec<Float> {
        let words = self.load(column, run).into_iter();
        let floats: Vec<_> = match self.half() {
            Some(half) => words.flat_map(|word| word.unpack(half)).collect(),
            None => words.map(|word| word.cast()).collect(),
        };
        floats.into_iter().take(run as usize).map(Float).collect()
    }

    /// Rounds a run of values, and stores them from `column` on.
    pub fn write(self, column: I32, values: &[Float]) {
        let words: Vec<_> = match self.half() {
            Some(half) => values.chunks(2).map(|pair| U32::pack(half, [pair[0].0, pair[pair.len() - 1].0])).collect(),
            None => values.iter().map(|value| value.0.cast()).collect(),
        };
        self.store(column, values.len() as i32, &words);
    }

    /// Copies a run's bits from a row of the same type.
    pub fn copy(self, from: Self, column: I32, run: i32) {
        self.store(column, run, &from.load(column, run));
    }

    fn load(self, column: I32, run: i32) -> Vec<U32> {
        let first = self.elements.at(column);
        match run as usize * self.dtype.bytes() {
            2 => vec![first.load_bytes(2)],
            4 => vec![first.load()],
            8 => first.load_all::<u32, 2>().into(),
            bytes => {
                (0..bytes as i64).step_by(VECTOR_BYTES).flat_map(|at| first.plus(at).load_all::<u32, 4>()).collect()
            }
        }
    }

    fn store(self, column: I32, run: i32, words: &[U32]) {
        let first = self.elements.at(column);
        if run as usize * self.dtype.bytes() == 2 {
            return first.store_bytes(2, words[0]);
        }
        for (at, vector) in (0_i64..).step_by(VECTOR_BYTES).zip(words.chunks(VECTOR_BYTES / 4)) {
            first.plus(at).store_all(vector);
        }
    }

    fn half(self) -> Option<Half> {
        match self.dtype {
            DType::F16 => Some(Half::F16),
            DType::BF16 => Some(Half::BF16),
            _ => None,
        }
    }
}
