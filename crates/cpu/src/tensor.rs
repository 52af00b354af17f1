//! The caller's memory. Every access is checked against its view here, so the rest of the crate is safe code.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use rapt_core::{DType, View};

use crate::isa::{Isa, Vector, lanes, lanes_mut, read_bytes};

const CACHE_LINE: usize = 64;

/// A type of q, k, v or the output.
pub(crate) trait Element: Pod {
    /// Converts the elements at the start of `bits`.
    fn widen<I: Isa>(isa: I, bits: Vector<I>) -> Vector<I>;
    /// Rounds `floats` into the start of the result.
    fn narrow<I: Isa>(isa: I, floats: Vector<I>) -> Vector<I>;
}

impl Element for f32 {
    #[inline(always)]
    fn widen<I: Isa>(_: I, bits: Vector<I>) -> Vector<I> {
        bits
    }

    #[inline(always)]
    fn narrow<I: Isa>(_: I, floats: Vector<I>) -> Vector<I> {
        floats
    }
}

impl Element for f16 {
    #[inline(always)]
    fn widen<I: Isa>(isa: I, bits: Vector<I>) -> Vector<I> {
        isa.widen_f16(bits)
    }

    #[inline(always)]
    fn narrow<I: Isa>(isa: I, floats: Vector<I>) -> Vector<I> {
        isa.narrow_f16(floats)
    }
}

impl Element for bf16 {
    #[inline(always)]
    fn widen<I: Isa>(isa: I, bits: Vector<I>) -> Vector<I> {
        isa.widen_bf16(bits)
    }

    #[inline(always)]
    fn narrow<I: Isa>(isa: I, floats: Vector<I>) -> Vector<I> {
        isa.narrow_bf16(floats, floats)
    }
}

/// An operand in host memory.
#[derive(Clone, Copy)]
pub(crate) struct Tensor<'a> {
    view: &'a View,
    address: u64,
}

impl<'a> Tensor<'a> {
    /// # Safety
    ///
    /// While the tensor or anything taken from it is in use, its elements must be readable at `address`. Those that
    /// are stored to must be writable, and touched by nothing else.
    pub unsafe fn new(view: &'a View, address: u64) -> Self {
        Self { view, address }
    }

    pub fn dtype(self) -> DType {
        self.view.dtype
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

    /// The rows of one head that lie in `tokens`.
    #[inline(always)]
    pub fn matrix<T: Pod>(self, entry: usize, head: usize, tokens: Range<usize>) -> Matrix<T> {
        assert!(tokens.end <= self.view.shape[2]);
        Matrix { top: self.row([entry, head, tokens.start]), height: tokens.len(), step: self.view.strides[2] }
    }

    /// One entry of a length operand.
    pub fn integer(self, index: usize) -> i64 {
        match self.dtype() {
            DType::I32 => self.row::<i32>([0; 3]).get(index).into(),
            _ => self.row::<i64>([0; 3]).get(index),
        }
    }
}

/// Evenly spaced rows of a tensor.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<T> {
    top: Row<T>,
    height: usize,
    step: isize,
}

impl<T: Pod> Matrix<T> {
    #[inline(always)]
    pub fn height(self) -> usize {
        self.height
    }

    #[inline(always)]
    pub fn width(self) -> usize {
        self.top.width
    }

    /// Row `index`, which is empty past the matrix's end.
    #[inline(always)]
    pub fn row(self, index: usize) -> Row<T> {
        let width = if index < self.height { self.top.width } else { 0 };
        Row { first: self.top.first.wrapping_offset(index as isize * self.step), width, ..self.top }
    }

    /// Starts fetching row `index`, which may lie past the matrix's end.
    #[inline(always)]
    pub fn prefetch(self, isa: impl Isa, index: usize) {
        let first = self.row(index).first.cast::<u8>();
        for line in 0..(self.top.width * size_of::<T>()).div_ceil(CACHE_LINE) {
            isa.prefetch(first.wrapping_add(line * CACHE_LINE));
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

    /// Whether these columns lie inside the row, side by side.
    #[inline(always)]
    pub fn has_run(self, columns: Range<usize>) -> bool {
        self.step == 1 && columns.end <= self.width
    }

    /// Fills `floats` with the converted elements from `start` on, with each column clamped to the row.
    #[inline(always)]
    pub fn convert(self, start: usize, floats: &mut [f32], each: impl Fn(T) -> f32) {
        if self.has_run(start..start + floats.len()) {
            for (offset, float) in floats.iter_mut().enumerate() {
                // SAFETY: the run is inside the row.
                *float = each(unsafe { self.first.add(start + offset).read_unaligned() });
            }
        } else {
            for (offset, float) in floats.iter_mut().enumerate() {
                *float = each(self.get(start + offset));
            }
        }
    }

    /// The bits of `count` elements from `start` on, with zeros past the row's end.
    #[inline(always)]
    fn load_bits<I: Isa>(self, isa: I, start: usize, count: usize) -> Vector<I> {
        assert!(count * size_of::<T>() <= size_of::<Vector<I>>());
        let present = count.min(self.width.saturating_sub(start));
        let from = self.first.wrapping_add(start).cast();
        if self.has_run(start..start + count) {
            // SAFETY: the run is inside the row, and fits a vector.
            unsafe { read_bytes(from, count * size_of::<T>()) }
        } else if present == 0 {
            Zeroable::zeroed()
        } else if self.step == 1 {
            // SAFETY: the elements that are present lie side by side inside the row, and fit a vector.
            unsafe { isa.load_part(from, present * size_of::<T>()) }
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
        E::widen(isa, self.load_bits(isa, start, I::LANES))
    }

    /// The row's `index`th vector of words for [`Isa::dot_words`], with zeros past its end.
    #[inline(always)]
    pub fn words<I: Isa>(self, isa: I, index: usize) -> Vector<I> {
        let count = I::LANES * I::PER_WORD;
        let bits = self.load_bits(isa, index * count, count);
        if I::PAIRS { bits } else { E::widen(isa, bits) }
    }

    /// Rounds `floats` and stores them from column `start` on, as far as the row goes.
    #[inline(always)]
    pub fn store<I: Isa>(self, isa: I, start: usize, floats: Vector<I>) {
        let (bits, count) = (E::narrow(isa, floats), I::LANES.min(self.width.saturating_sub(start)));
        let to = self.at(start).cast();
        if self.has_run(start..start + I::LANES) {
            // SAFETY: the run is inside the row, and no element is wider than a lane.
            unsafe { std::ptr::copy_nonoverlapping(lanes::<u8>(&bits).as_ptr(), to, I::LANES * size_of::<E>()) }
        } else if self.step == 1 {
            // SAFETY: `count` elements lie side by side inside the row, and fit a vector.
            unsafe { isa.store_part(to, count * size_of::<E>(), bits) }
        } else {
            for (offset, &element) in lanes(&bits)[..count].iter().enumerate() {
                self.set(start + offset, element);
            }
        }
    }
}
