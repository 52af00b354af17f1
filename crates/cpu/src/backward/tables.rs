//! The gradients of the tables that a `score_mod` reads.
//!
//! Any score may add to any element, so the call's tiles are dealt into parts, each with sums of its own. How many there
//! are follows from the shapes alone, and they are added in order.

use rapt_core::{Operand, Operands, Problem};

use crate::score::{Indices, index_of};
use crate::tensor::Tensor;

const MOST_PARTS: usize = 64;
/// Bounds the memory of all parts together, unless one part needs more.
const MOST_SUMS: usize = 1 << 22;

/// One part's terms so far, by table, contiguous along each view.
pub(super) struct TableSums {
    shapes: Operands<[usize; 4]>,
    sums: Operands<Vec<f64>>,
}

/// Each table whose gradient the call has, and its number of elements.
fn wanted(problem: &Problem) -> impl Iterator<Item = (Operand, usize)> {
    let given = Operand::TABLES.into_iter().filter(|&table| problem.has(table));
    given.filter_map(|table| Some((table, problem.views.get(table.gradient()?)?.shape.iter().product())))
}

/// How many parts the call has; none without such gradients.
pub(super) fn parts(problem: &Problem) -> usize {
    let elements: usize = wanted(problem).map(|(_, elements)| elements).sum();
    MOST_SUMS.checked_div(elements).map_or(0, |parts| parts.clamp(1, MOST_PARTS))
}

impl TableSums {
    pub fn new(problem: &Problem) -> Self {
        Self {
            shapes: problem.views.map(|_, view| view.shape),
            sums: wanted(problem).map(|(table, elements)| (table, vec![0.0; elements])).collect(),
        }
    }

    /// Adds each lane's term to the element that it read.
    #[inline(never)]
    pub fn add(&mut self, table: Operand, indices: Indices, terms: &[f32]) {
        let (Some(sums), shape) = (self.sums.get_mut(table), self.shapes[table]) else { return };
        for (lane, &term) in terms.iter().enumerate().filter(|&(_, &term)| term != 0.0) {
            let axes = indices.iter().zip(shape);
            let element =
                axes.fold(0, |element, (indices, size)| element * size + index_of(indices, lane).min(size - 1));
            sums[element] += f64::from(term);
        }
    }

    pub fn merge(mut self, other: Self) -> Self {
        for (table, others) in other.sums.iter() {
            self.sums.get_mut(table).into_iter().flatten().zip(others).for_each(|(sum, other)| *sum += other);
        }
        self
    }

    pub fn store(&self, tensors: &Operands<Tensor>) {
        for (table, sums) in self.sums.iter() {
            let (Some(gradient), [_, heads, rows, width]) = (table.gradient(), self.shapes[table]) else { continue };
            for (row, sums) in sums.chunks(width).enumerate() {
                tensors[gradient].store_sums([row / rows / heads, row / rows % heads, row % rows], 0, sums);
            }
        }
    }
}
