//! Matrices in shared memory and in registers.

use std::marker::PhantomData;
use std::ops::Range;

use crate::device::Swizzle;
use crate::ir::{Half, Op};
use crate::record::emit;
use crate::{F32, I32, Pred, Reg, Shared, U32, Value, lane, publish_shared, var};

/// The layout of a matrix of 16-bit elements in shared memory: panels of columns, one after another, each as wide as
/// the swizzle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TileShape {
    /// A multiple of 8.
    pub rows: u32,
    /// A multiple of 8.
    pub columns: u32,
    /// Sets the width of a panel.
    pub swizzle: Swizzle,
}

impl TileShape {
    /// The narrowest shape that holds rows of `width`.
    pub fn holding(rows: u32, width: u32, swizzle: Swizzle) -> Self {
        Self { rows, columns: width.next_multiple_of(8), swizzle }
    }

    /// The length of a panel's row.
    pub fn row_bytes(self) -> u32 {
        self.swizzle as u32
    }

    /// The columns in a panel.
    pub fn panel_columns(self) -> u32 {
        self.swizzle.columns()
    }

    /// The number of panels; the last may be partly unused.
    pub fn panels(self) -> u32 {
        self.columns.div_ceil(self.panel_columns())
    }

    /// The size of one panel.
    pub fn panel_bytes(self) -> u32 {
        self.rows * self.row_bytes()
    }

    /// The size of the matrix.
    pub fn bytes(self) -> u32 {
        self.panels() * self.panel_bytes()
    }

    /// The matrix of this shape that starts at `start`.
    pub fn at(self, start: &Shared) -> SharedTile<'_> {
        SharedTile { start: *start, shape: self, lease: PhantomData }
    }

    /// The offset of row 0's element in `column`, before swizzling.
    pub(crate) fn column_offset(self, column: u32) -> u32 {
        column / self.panel_columns() * self.panel_bytes() + column % self.panel_columns() * 2
    }
}

/// A matrix in shared memory.
#[derive(Clone, Copy)]
pub struct SharedTile<'a> {
    pub(crate) start: Shared,
    pub(crate) shape: TileShape,
    /// Keeps the slot that holds the matrix from being released.
    lease: PhantomData<&'a Shared>,
}

impl SharedTile<'_> {
    /// The rows from `first` on, which is a multiple of 8, as the left operand of a product or the target of a copy.
    pub fn rows_from(self, first: I32) -> Self {
        Self { start: self.start.plus(first * self.shape.row_bytes() as i32), ..self }
    }

    /// The matrix of the same shape that starts `bytes` further on.
    pub fn moved(self, bytes: impl Value<i32>) -> Self {
        Self { start: self.start.plus(bytes), ..self }
    }

    /// The matrix of this shape that starts where this one ends.
    pub fn followed_by(self, shape: TileShape) -> Self {
        Self { start: self.start.plus(self.shape.bytes() as i32), shape, ..self }
    }

    /// These columns, the first of which starts a panel.
    pub fn columns(self, columns: Range<u32>) -> Self {
        let start = self.start.plus(self.shape.column_offset(columns.start) as i32);
        Self { start, shape: TileShape { columns: columns.len() as u32, ..self.shape }, ..self }
    }

    /// The matrix's layout.
    pub fn shape(self) -> TileShape {
        self.shape
    }

    /// The `chunk`th 16 bytes of `row` in the first panel.
    pub fn chunk_address(self, row: I32, chunk: I32) -> Shared {
        let row_offset = row * self.shape.row_bytes() as i32;
        let swizzle = (row_offset >> 3) & (self.shape.row_bytes() as i32 - 16);
        self.start.plus(row_offset + ((chunk << 4) ^ swizzle))
    }

    /// The 16 bytes that this lane names when a warp moves the 16×16 block at `first_row` and `column`.
    fn block_address(self, first_row: I32, column: u32) -> Shared {
        let (lane, shape) = (lane(), self.shape);
        let row_offset = (lane & 15) * shape.row_bytes() as i32;
        let swizzle = (row_offset >> 3) & (shape.row_bytes() as i32 - 16);
        let within_row = (column % shape.panel_columns() * 2) as i32;
        let panel = (shape.column_offset(column) as i32) - within_row;
        let within_panel = (row_offset + ((lane & 16) ^ swizzle)) ^ within_row;
        self.start.plus(first_row * shape.row_bytes() as i32).plus(within_panel).plus(panel)
    }

    /// Reads the 16 rows from `first_row` into the warp's registers, with the columns rounded up to a multiple of 16.
    pub fn read(self, first_row: I32) -> Fragments {
        let fragments = Fragments::undefined(self.shape.columns.next_multiple_of(16));
        for (column, block) in (0..).step_by(16).zip(fragments.0.chunks(4)) {
            let from = self.block_address(first_row, column).address();
            emit(Op::LoadMatrix { dst: block.iter().map(|pair| pair.0).collect(), from, transposed: false });
        }
        fragments
    }

    /// Writes the warp's 16 rows from `first_row`, and makes them visible to the copy engine once the warp has met.
    pub fn write(self, first_row: I32, fragments: &Fragments) {
        self.write_unpublished(first_row, fragments);
        publish_shared();
    }

    /// Like [`SharedTile::write`], where [`publish_shared`] follows.
    pub fn write_unpublished(self, first_row: I32, fragments: &Fragments) {
        for (column, block) in (0..).step_by(16).zip(fragments.0.chunks(4)) {
            let to = self.block_address(first_row, column).address();
            emit(Op::StoreMatrix { to, values: block.iter().map(|pair| pair.0).collect(), transposed: false });
        }
    }
}

/// A warp's 16 rows of a float matrix, as the tensor cores lay them out.
///
/// A thread holds parts of two rows, [`Accumulator::row_in_warp`]: two neighbouring columns out of every eight.
#[derive(Clone)]
pub struct Accumulator(pub(crate) Vec<F32>);

impl Accumulator {
    /// A matrix that holds nothing yet.
    pub fn undefined(columns: u32) -> Self {
        Self((0..columns / 2).map(|_| Reg::undefined()).collect())
    }

    /// A matrix of zeros.
    pub fn zeros(columns: u32) -> Self {
        Self((0..columns / 2).map(|_| var(0.0)).collect())
    }

    /// Which of the warp's rows is the thread's first (0) or second (1).
    pub fn row_in_warp(row: usize) -> I32 {
        (lane() >> 2) + 8 * row as i32
    }

    /// The first column that the thread holds.
    pub fn first_column() -> I32 {
        (lane() & 3) * 2
    }

    /// How far past [`Accumulator::first_column`] the thread's `index`th element of a row lies.
    pub fn column_offset(index: usize) -> i32 {
        (index / 2 * 8 + index % 2) as i32
    }

    /// How many of the thread's elements of a row lie before `column`, if the row goes on for ever.
    pub fn elements_before(column: I32) -> I32 {
        let distance = (column - Self::first_column()).max(0);
        (distance >> 3) * 2 + (distance & 7).min(2)
    }

    /// The matrix held in these registers: four for each eight columns, as [`mma`](crate::warp::mma) takes them.
    pub fn from_registers(registers: Vec<F32>) -> Self {
        Self(registers)
    }

    /// Those registers.
    pub fn registers(&self) -> &[F32] {
        &self.0
    }

    /// The number of columns.
    pub fn columns(&self) -> u32 {
        self.0.len() as u32 * 2
    }

    /// The thread's elements of its first or second row.
    pub fn row(&self, row: usize) -> Vec<F32> {
        self.0.chunks(2).skip(row).step_by(2).flatten().copied().collect()
    }

    /// A new matrix of `f(element, row, index in the thread's part of the row)`.
    pub fn map(&self, mut f: impl FnMut(F32, usize, usize) -> F32) -> Self {
        Self(self.0.iter().enumerate().map(|(i, &element)| f(element, i / 2 % 2, i / 4 * 2 + i % 2)).collect())
    }

    /// Like [`Accumulator::map`], in place.
    pub fn update(&self, mut f: impl FnMut(F32, usize, usize) -> F32) {
        self.map(|element, row, index| {
            element.set(f(element, row, index));
            element
        });
    }

    /// Multiplies each of the thread's rows by its factor.
    pub fn scale_rows(&self, factors: [F32; 2]) {
        self.update(|element, row, _| element * factors[row]);
    }

    /// The same registers, as matrices of at most `columns` columns each.
    pub fn split(&self, columns: u32) -> impl Iterator<Item = Self> {
        self.0.chunks(columns as usize / 2).map(|part| Self(part.to_vec()))
    }

    /// Combines the thread's elements of each row, in two chains so that neither waits on the other.
    pub fn reduce_rows(&self, combine: impl Fn(F32, F32) -> F32) -> [F32; 2] {
        [0, 1].map(|row| {
            let pairs = self.row(row).as_chunks::<2>().0.to_vec();
            let chains = pairs.into_iter().reduce(|[a, b], [c, d]| [combine(a, c), combine(b, d)]);
            let [even, odd] = chains.expect("a matrix has columns");
            combine(even, odd)
        })
    }

    /// The thread's element of `row` that has this index.
    pub fn get(&self, row: usize, index: usize) -> F32 {
        self.0[index / 2 * 4 + row * 2 + index % 2]
    }

    /// Writes the warp's matrix as it lies in registers, 64 bytes a column, to be added to others of its shape.
    pub fn dump(&self, to: Shared) {
        self.vectors(to).for_each(|(at, values)| at.store_all(values));
        publish_shared();
    }

    /// Adds a matrix that [`Accumulator::dump`] wrote.
    pub fn add_dumped(&self, from: Shared) {
        for (at, values) in self.vectors(from) {
            values.iter().zip(at.load_all::<f32, 4>()).for_each(|(&sum, term)| sum.set(sum + term));
        }
    }

    fn vectors(&self, start: Shared) -> impl Iterator<Item = (Shared, &[F32])> {
        let first = start.plus(lane() * 16);
        (0..).step_by(32 * 16).map(move |offset| first.plus(offset)).zip(self.0.chunks(4))
    }

    /// The matrix rounded to 16 bits.
    pub fn round(&self, to: Half) -> Fragments {
        Fragments(self.0.as_chunks().0.iter().map(|&pair| U32::pack(to, pair)).collect())
    }
}

/// A warp's 16 rows of a 16-bit matrix: an [`Accumulator`] with each pair of columns in one register.
pub struct Fragments(pub(crate) Vec<U32>);

impl Fragments {
    /// A matrix that holds nothing yet.
    pub fn undefined(columns: u32) -> Self {
        Self((0..columns / 4).map(|_| Reg::undefined()).collect())
    }

    /// The number of columns.
    pub fn columns(&self) -> u32 {
        self.0.len() as u32 * 4
    }

    /// The matrix that has these [`Fragments::pairs`].
    pub fn from_pairs(pairs: Vec<U32>) -> Self {
        Self(pairs)
    }

    /// The registers of the first `columns` columns.
    pub fn first(&self, columns: u32) -> Self {
        Self(self.0[..columns as usize / 4].to_vec())
    }

    /// The registers, each of which holds two columns of a row.
    pub fn pairs(&self) -> &[U32] {
        &self.0
    }

    /// The matrix, with zeros after it up to `columns`.
    pub fn padded(&self, columns: u32) -> Self {
        Self(self.0.iter().copied().chain(std::iter::repeat_with(|| var(0))).take(columns as usize / 4).collect())
    }

    /// Overwrites the matrix.
    pub fn set(&self, other: &Self) {
        self.0.iter().zip(&other.0).for_each(|(pair, &value)| pair.set(value));
    }

    /// Zeroes the elements for which `keep(row, index)`, as in [`Accumulator::map`], is false.
    pub fn retain(&self, mut keep: impl FnMut(usize, usize) -> Pred) {
        for (i, &pair) in self.0.iter().enumerate() {
            for (half, others) in [0xFFFF_0000, 0xFFFF].into_iter().enumerate() {
                pair.set(keep(i % 2, i / 2 * 2 + half).select(pair, pair & others));
            }
        }
    }
}
