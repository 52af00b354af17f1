//! The caller's memory. Every access but [`Factors::get`] is checked against the tensor's view.

mod matrix;

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use rapt_core::{Addresses, DType, Operands, View};

use crate::isa::{Isa, Vector, lanes, lanes_mut};
pub(crate) use matrix::{Dense, Factors, InPlace, Matrix, lists_shape};

const CACHE_LINE: usize = 64;
/// How far ahead rows are fetched. The hardware does not follow rows that lie pages apart.
const PREFETCH_ROWS: usize = 16;

/// A type of q, k, v or the output.
pub(crate) trait Element: Pod {
    /// An element for each lane.
    type Lanes<I: Isa>: Pod;

    fn widen<I: Isa>(isa: I, elements: Self::Lanes<I>) -> Vector<I>;
    fn narrow<I: Isa>(isa: I, floats: Vector<I>) -> Self::Lanes<I>;
}

impl Element for f32 {
    type Lanes<I: Isa> = Vector<I>;

    #[inline(always)]
    fn widen<I: Isa>(_: I, elements: Vector<I>) -> Vector<I> {
        elements
    }

    #[inline(always)]
    fn narrow<I: Isa>(_: I, floats: Vector<I>) -> Vector<I> {
        floats
    }
}

impl Element for f16 {
    type Lanes<I: Isa> = I::Half;

    #[inline(always)]
    fn widen<I: Isa>(isa: I, elements: I::Half) -> Vector<I> {
        isa.widen_f16(elements)
    }

    #[inline(always)]
    fn narrow<I: Isa>(isa: I, floats: Vector<I>) -> I::Half {
        isa.narrow_f16(floats)
    }
}

impl Element for bf16 {
    type Lanes<I: Isa> = I::Half;

    #[inline(always)]
    fn widen<I: Isa>(isa: I, elements: I::Half) -> Vector<I> {
        isa.widen_bf16(elements)
    }

    #[inline(always)]
    fn narrow<I: Isa>(isa: I, floats: Vector<I>) -> I::Half {
        isa.narrow_bf16([floats; 2])[0]
    }
}

/// An operand in host memory.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    view: &'a View,
    address: u64,
}

impl<'a> Tensor<'a> {
    /// A call's tensors. One that only maps has no addresses for q, k, v and out.
    ///
    /// # Safety
    ///
    /// While a tensor or anything taken from it is in use, its elements must be readable at its address. Those that
    /// are stored to must be writable, and touched by nothing else.
    pub unsafe fn all(views: &'a Operands<View>, addresses: &Addresses) -> Operands<Self> {
        views
            .iter()
            .filter_map(|(operand, view)| Some((operand, Self { view, address: *addresses.get(operand)? })))
            .collect()
    }

    pub fn dtype(self) -> DType {
        self.view.dtype
    }

    /// The length of a row.
    pub fn width(self) -> usize {
        self.view.shape[3]
    }

    /// The length of the token axis.
    pub fn tokens(self) -> usize {
        self.view.shape[2]
    }

    /// The row at (batch entry, head, token), with each index clamped to its axis.
    #[inline(always)]
    pub fn row<T: Pod>(self, index: [usize; 3]) -> Row<T> {
        assert_eq!(size_of::<T>(), self.view.dtype.bytes());
        let View { shape, strides, .. } = *self.view;
        let (mut first, mut width) = (self.address as *mut T, shape[3]);
        for axis in 0..3 {
            first = first.wrapping_offset(index[axis].min(shape[axis].saturating_sub(1)) as isize * strides[axis]);
            width = if shape[axis] == 0 { 0 } else { width };
        }
        Row { first, width, step: if width > 1 { strides[3] } else { 1 } }
    }

    /// Starts fetching the row a few tokens past `index`, which need not exist.
    #[inline(always)]
    pub fn prefetch(self, isa: impl Isa, [entry, head, token]: [usize; 3]) {
        let bytes = self.view.dtype.bytes();
        let offset = self.view.offset([entry, head, token + PREFETCH_ROWS, 0]).wrapping_mul(bytes as isize);
        let first = (self.address as *mut u8).wrapping_offset(offset);
        Row { first, width: 0, step: 1 }.prefetch(isa, 0..self.view.shape[3] * bytes);
    }

    /// Reads a row that holds `E` or float32 into the first vectors of `floats`, with zeros past its end.
    #[inline(always)]
    pub fn load<I: Isa, E: Element>(self, isa: I, index: [usize; 3], floats: &mut [Vector<I>]) {
        match self.dtype() {
            DType::F32 => self.row::<f32>(index).copy_floats(isa, floats),
            _ => self.row::<E>(index).copy_floats(isa, floats),
        }
    }

    /// Fills a row that holds `E` or float32 with the finished `sums`, and with zeros where those run out.
    #[inline(always)]
    pub fn store<I: Isa, E: Element>(
        self,
        isa: I,
        index: [usize; 3],
        sums: &[Vector<I>],
        finish: impl Fn(Vector<I>) -> Vector<I>,
    ) {
        match self.dtype() {
            DType::F32 => self.row::<f32>(index).fill(isa, sums, finish),
            _ => self.row::<E>(index).fill(isa, sums, finish),
        }
    }

    /// Rounds `sums` into a row of any float type, from column `first` on.
    pub fn store_sums(self, index: [usize; 3], first: usize, sums: &[f64]) {
        let columns = (first..).zip(sums.iter().copied());
        match self.dtype() {
            DType::F16 => self.row(index).set_each(columns, f16::from_f64),
            DType::BF16 => self.row(index).set_each(columns, bf16::from_f64),
            DType::F32 => self.row(index).set_each(columns, |sum| sum as f32),
            _ => self.row(index).set_each(columns, |sum| sum),
        }
    }

    /// One entry of a length operand, or the seed.
    pub fn integer(self, index: usize) -> i64 {
        self.integer_at(0, index)
    }

    /// One entry of a table with a row for each sequence.
    pub fn integer_at(self, row: usize, index: usize) -> i64 {
        match self.dtype() {
            DType::I32 => self.row::<i32>([0, 0, row]).get(index).into(),
            _ => self.row::<i64>([0, 0, row]).get(index),
        }
    }
}

/// One row of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct Row<T> {
    first: *mut T,
    width: usize,
    step: isize,
}

impl<T: Pod> Row<T> {
    /// The element at `column`, clamped to the row; zero if the row is empty.
    #[inline(always)]
    pub fn get(self, column: usize) -> T {
        let Some(last) = self.width.checked_sub(1) else { return T::zeroed() };
        // SAFETY: the column is inside the row.
        unsafe { self.at(column.min(last)).read_unaligned() }
    }

    /// Sets the element at `column`.
    #[inline(always)]
    pub fn set(self, column: usize, value: T) {
        assert!(column < self.width);
        // SAFETY: the column is inside the row.
        unsafe { self.at(column).write_unaligned(value) }
    }

    fn set_each(self, columns: impl Iterator<Item = (usize, f64)>, round: impl Fn(f64) -> T) {
        columns.for_each(|(column, value)| self.set(column, round(value)));
    }

    /// Starts fetching these columns, which need not exist.
    #[inline(always)]
    pub fn prefetch(self, isa: impl Isa, columns: Range<usize>) {
        let first = self.at(columns.start).cast::<u8>();
        for line in 0..(columns.len() * size_of::<T>()).div_ceil(CACHE_LINE) {
            isa.prefetch(first.wrapping_add(line * CACHE_LINE));
        }
    }

    /// Whether these columns lie inside the row, side by side.
    #[inline(always)]
    fn has_run(self, columns: Range<usize>) -> bool {
        self.step == 1 && columns.end <= self.width
    }

    /// How many elements lie side by side from column `start` on.
    #[inline(always)]
    pub fn run_from(self, start: usize) -> usize {
        if self.step == 1 { self.width.saturating_sub(start) } else { 0 }
    }

    /// Fills `floats` with the converted elements from `start` on, with each column clamped to the row.
    #[inline(always)]
    pub fn convert(self, start: usize, floats: &mut [f32], each: impl Fn(T) -> f32) {
        let (run, rest) = floats.split_at_mut(self.run_from(start).min(floats.len()));
        for (offset, float) in run.iter_mut().enumerate() {
            // SAFETY: the run is inside the row.
            *float = each(unsafe { self.first.add(start + offset).read_unaligned() });
        }
        if self.step == 1 {
            rest.fill(each(self.get(start + run.len())));
        } else {
            for (offset, float) in rest.iter_mut().enumerate() {
                *float = each(self.get(start + offset));
            }
        }
    }

    /// As many elements from `start` on as fill a `Run`, which is a vector or half of one; zeros past the row's end.
    #[inline(always)]
    fn load<I: Isa, Run: Pod>(self, isa: I, start: usize) -> Run {
        let count = size_of::<Run>() / size_of::<T>();
        let from = self.first.wrapping_add(start);
        if self.has_run(start..start + count) {
            // SAFETY: the run is inside the row.
            return unsafe { from.cast::<Run>().read_unaligned() };
        }
        let present = count.min(self.width.saturating_sub(start));
        if present == 0 {
            Run::zeroed()
        } else if self.step == 1 {
            assert!(size_of::<Run>() <= size_of::<Vector<I>>());
            // SAFETY: the elements that are present lie side by side inside the row, and fit a vector.
            lanes(&unsafe { isa.load_part(from.cast(), present * size_of::<T>()) })[0]
        } else {
            self.gather(start, present)
        }
    }

    #[cold]
    fn gather<V: Pod>(self, start: usize, count: usize) -> V {
        let mut bits = V::zeroed();
        for (offset, element) in lanes_mut(&mut bits)[..count].iter_mut().enumerate() {
            *element = self.get(start + offset);
        }
        bits
    }

    #[inline(always)]
    fn at(self, column: usize) -> *mut T {
        self.first.wrapping_offset(column as isize * self.step)
    }
}

impl<E: Element> Row<E> {
    /// A vector of floats from column `start` on, with zeros past the row's end.
    #[inline(always)]
    pub fn floats<I: Isa>(self, isa: I, start: usize) -> Vector<I> {
        E::widen(isa, self.load(isa, start))
    }

    /// The row's `index`th vector of words for [`Isa::dot_words`], with zeros past its end.
    #[inline(always)]
    pub fn words<I: Isa>(self, isa: I, index: usize) -> Vector<I> {
        if I::PAIRS { self.load(isa, 2 * index * I::LANES) } else { self.floats(isa, index * I::LANES) }
    }

    /// Copies the whole row into the first vectors of `words`.
    #[inline(always)]
    pub fn copy_words<I: Isa>(self, isa: I, words: &mut [Vector<I>]) {
        for (index, vector) in words[..self.width.div_ceil(I::LANES * I::PER_WORD)].iter_mut().enumerate() {
            *vector = self.words(isa, index);
        }
    }

    #[inline(always)]
    fn copy_floats<I: Isa>(self, isa: I, floats: &mut [Vector<I>]) {
        for (index, vector) in floats[..self.width.div_ceil(I::LANES)].iter_mut().enumerate() {
            *vector = self.floats(isa, index * I::LANES);
        }
    }

    #[inline(always)]
    fn fill<I: Isa>(self, isa: I, sums: &[Vector<I>], finish: impl Fn(Vector<I>) -> Vector<I>) {
        for index in 0..self.width.div_ceil(I::LANES) {
            let floats = match sums.get(index) {
                Some(&sum) => finish(sum),
                None => Zeroable::zeroed(),
            };
            self.store(isa, index * I::LANES, floats);
        }
    }

    /// Rounds `floats` and stores them from column `start` on, as far as the row goes.
    #[inline(always)]
    fn store<I: Isa>(self, isa: I, start: usize, floats: Vector<I>) {
        let elements = E::narrow(isa, floats);
        if self.has_run(start..start + I::LANES) {
            // SAFETY: the run is inside the row.
            unsafe { self.at(start).cast::<E::Lanes<I>>().write_unaligned(elements) }
        } else {
            for (column, &element) in (start..self.width).zip(lanes(&{ elements })) {
                self.set(column, element);
            }
        }
    }
}
