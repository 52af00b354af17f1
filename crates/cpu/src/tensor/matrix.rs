//! Several rows at a time: a block of keys or values, and the right-hand factor of a product.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use super::{CACHE_LINE, Element, PREFETCH_ROWS, Row, Tensor};
use crate::grid::Grid;
use crate::isa::{Isa, MAX_LANES, Vector};

/// The shape of a grid that has room, in each of two rows, to list a [`Matrix`] of this height.
pub(crate) fn lists_shape<I: Isa>(height: usize) -> [usize; 2] {
    [2, ((height + PREFETCH_ROWS) * size_of::<usize>()).div_ceil(size_of::<Vector<I>>())]
}

/// Rows of a tensor. Each is listed by its address, since pages may lie anywhere.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a, T> {
    /// The rows, and then the few that follow them, to be fetched ahead.
    firsts: &'a [usize],
    height: usize,
    width: usize,
    step: isize,
    element: PhantomData<T>,
}

impl<'a, T: Pod> Matrix<'a, T> {
    /// The first `height` of a head's rows in `runs`, each of which is a batch entry or a page, and slots in it.
    #[inline(always)]
    pub fn new(
        tensor: Tensor,
        head: usize,
        height: usize,
        runs: impl Iterator<Item = (usize, Range<usize>)>,
        firsts: &'a mut [usize],
    ) -> Self {
        let Row { width, step, .. } = tensor.row::<T>([0; 3]);
        let (mut listed, wanted) = (0, height + PREFETCH_ROWS);
        for (entry, slots) in runs {
            assert!(slots.end <= tensor.view.shape[2]);
            let (top, end) = (tensor.row::<T>([entry, head, slots.start]).first, wanted.min(listed + slots.len()));
            for (row, first) in firsts[listed..end].iter_mut().enumerate() {
                *first = top.wrapping_offset(row as isize * tensor.view.strides[2]) as usize;
            }
            listed = end;
            if listed == wanted {
                break;
            }
        }
        assert!(listed >= height);
        // Fetching ahead from a stale address might walk the page tables.
        let last = firsts[listed.saturating_sub(1)];
        firsts[listed..wanted].fill(last);
        Self { firsts, height, width, step, element: PhantomData }
    }

    #[inline(always)]
    pub fn height(self) -> usize {
        self.height
    }

    #[inline(always)]
    pub fn width(self) -> usize {
        self.width
    }

    /// Row `index`, which is empty past the matrix's end.
    #[inline(always)]
    pub fn row(self, index: usize) -> Row<T> {
        let width = if index < self.height { self.width } else { 0 };
        Row { first: self.firsts[index] as *mut T, width, step: self.step }
    }

    /// Starts fetching the row that lies a few below row `index`.
    #[inline(always)]
    pub fn prefetch(self, isa: impl Isa, index: usize) {
        if index < self.height {
            self.row(index + PREFETCH_ROWS).prefetch(isa, 0..self.width);
        }
    }
}

impl<E: Element> Matrix<'_, E> {
    /// [`Row::words`] of as many rows from `first` on as a vector has lanes.
    #[inline(always)]
    pub fn square<I: Isa>(self, isa: I, first: usize, index: usize) -> [Vector<I>; MAX_LANES] {
        let (mut square, width) = ([Zeroable::zeroed(); MAX_LANES], I::LANES * I::PER_WORD);
        if first + I::LANES <= self.height && self.row(first).has_run(index * width..(index + 1) * width) {
            // One check has covered every row, and a constant shape lets the compiler drop theirs.
            for (words, &start) in square.iter_mut().zip(&self.firsts[first..][..I::LANES]) {
                *words = Row { first: (start as *mut E).wrapping_add(index * width), width, step: 1 }.words(isa, 0);
            }
        } else {
            for (row, words) in square[..I::LANES].iter_mut().enumerate() {
                *words = self.row(first + row).words(isa, index);
            }
        }
        square
    }
}

/// Rows of whole vectors, which inner loops read without checks.
pub(crate) trait Factors<I: Isa>: Copy {
    fn height(self) -> usize;

    fn vectors(self) -> usize;

    /// # Safety
    ///
    /// `row` must be less than the height, and `index` than the number of vectors.
    unsafe fn get(self, isa: I, row: usize, index: usize) -> Vector<I>;
}

/// Rows of a grid, which are in cache.
#[derive(Clone, Copy)]
pub(crate) struct Dense<'a, I: Isa> {
    first: *const Vector<I>,
    stride: usize,
    height: usize,
    vectors: usize,
    memory: PhantomData<&'a I>,
}

impl<'a, I: Isa> Dense<'a, I> {
    #[inline(always)]
    pub fn of_grid(grid: &'a Grid<Vector<I>>, height: usize, vectors: usize) -> Self {
        Self::part_of(grid, 0..height, 0..vectors)
    }

    /// These packed keys, counted from the first that [`crate::pack::keys`] was given. Each has `words` words.
    #[inline(always)]
    pub fn of_keys(grid: &'a Grid<Vector<I>>, words: usize, keys: &Range<usize>) -> Self {
        Self::part_of(grid, 0..words, keys.start / I::LANES..keys.end.div_ceil(I::LANES))
    }

    /// The same for [`crate::pack::values`], whose rows are `vectors` wide.
    #[inline(always)]
    pub fn of_values(grid: &'a Grid<Vector<I>>, vectors: usize, keys: &Range<usize>) -> Self {
        Self::part_of(grid, keys.start / I::PER_WORD..keys.end.div_ceil(I::PER_WORD), 0..vectors)
    }

    #[inline(always)]
    fn part_of(grid: &'a Grid<Vector<I>>, rows: Range<usize>, vectors: Range<usize>) -> Self {
        assert!(rows.end * grid.stride <= grid.vectors.len() && vectors.end <= grid.stride);
        let first = grid.vectors.as_ptr().wrapping_add(rows.start * grid.stride + vectors.start);
        Self { first, stride: grid.stride, height: rows.len(), vectors: vectors.len(), memory: PhantomData }
    }
}

impl<I: Isa> Factors<I> for Dense<'_, I> {
    #[inline(always)]
    fn height(self) -> usize {
        self.height
    }

    #[inline(always)]
    fn vectors(self) -> usize {
        self.vectors
    }

    #[inline(always)]
    unsafe fn get(self, _: I, row: usize, index: usize) -> Vector<I> {
        // SAFETY: the vector is inside the grid.
        unsafe { self.first.add(row * self.stride + index).read() }
    }
}

/// Rows in the caller's memory. Reading one starts fetching the one that lies a few below.
#[derive(Clone, Copy)]
pub(crate) struct InPlace<'a, I, E>(Matrix<'a, E>, PhantomData<I>);

impl<'a, I: Isa, E: Element> InPlace<'a, I, E> {
    /// The matrix, if its rows are contiguous and fill their last vector.
    #[inline(always)]
    pub fn new(matrix: Matrix<'a, E>) -> Option<Self> {
        (matrix.step == 1 && matrix.width.is_multiple_of(I::LANES)).then_some(Self(matrix, PhantomData))
    }
}

impl<I: Isa, E: Element> Factors<I> for InPlace<'_, I, E> {
    #[inline(always)]
    fn height(self) -> usize {
        self.0.height
    }

    #[inline(always)]
    fn vectors(self) -> usize {
        self.0.width / I::LANES
    }

    #[inline(always)]
    unsafe fn get(self, isa: I, row: usize, index: usize) -> Vector<I> {
        // SAFETY: the list has room for the rows that are fetched ahead.
        let at = |row: usize| (unsafe { *self.0.firsts.get_unchecked(row) } as *const E::Lanes<I>).wrapping_add(index);
        if (index * size_of::<E::Lanes<I>>()).is_multiple_of(CACHE_LINE) {
            isa.prefetch(at(row + PREFETCH_ROWS).cast());
        }
        // SAFETY: the vector is inside the matrix.
        E::widen(isa, unsafe { at(row).read_unaligned() })
    }
}
