//! The register-tiled matrix product behind every product of both passes.

use bytemuck::Zeroable;
use pulp::Simd;

use crate::grid::Grid;
use crate::isa::{Isa, MAX_LANES, Vector};
use crate::tensor::{Dense, Element, Factors};

/// The height of a register tile.
pub(crate) const TILE_ROWS: usize = 6;

/// What becomes of the values that a product's output already holds.
#[derive(Clone, Copy)]
pub(crate) enum Earlier<'a> {
    Discarded,
    Kept,
    /// Multiplied by one factor for each row.
    Scaled(&'a [f32]),
}

/// Adds `left·right` to `out`, or `leftᵀ·right` if `TRANSPOSED`.
pub(crate) struct Product<'a, I: Isa, R, const TRANSPOSED: bool = false> {
    /// `rows` rows, with a word for each row of `right`; or the other way round.
    pub left: Grid<'a, Vector<I>>,
    pub right: R,
    /// `rows` rows, as wide as those of `right`.
    pub out: Grid<'a, Vector<I>>,
    pub earlier: Earlier<'a>,
    pub rows: usize,
    /// How many terms are summed apart before they join `out`. Shorter runs round less.
    pub run: usize,
}

impl<I: Isa, R: Factors<I>, const TRANSPOSED: bool> Product<'_, I, R, TRANSPOSED> {
    #[inline(never)]
    pub fn compute(mut self, isa: I) {
        let (height, words) =
            if TRANSPOSED { (self.right.height(), self.rows) } else { (self.rows, self.right.height()) };
        assert!(height * self.left.stride <= self.left.vectors.len() && words <= self.left.stride * I::LANES);
        assert!(self.rows * self.out.stride <= self.out.vectors.len() && self.right.vectors() <= self.out.stride);
        isa.enter(
            #[inline(always)]
            || {
                let mut column = 0;
                while column < self.right.vectors() {
                    let width = next_piece(self.right.vectors() - column, I::TILE_VECTORS);
                    match width {
                        4 if I::TILE_VECTORS >= 4 => self.panel::<4>(isa, column),
                        3 if I::TILE_VECTORS >= 3 => self.panel::<3>(isa, column),
                        2 => self.panel::<2>(isa, column),
                        _ => self.panel::<1>(isa, column),
                    }
                    column += width;
                }
            },
        );
    }

    #[inline(always)]
    fn panel<const WIDTH: usize>(&mut self, isa: I, column: usize) {
        let mut row = 0;
        while row < self.rows {
            let height = next_piece(self.rows - row, TILE_ROWS);
            match height {
                6 => self.tile::<6, WIDTH>(isa, row, column),
                5 => self.tile::<5, WIDTH>(isa, row, column),
                4 => self.tile::<4, WIDTH>(isa, row, column),
                3 => self.tile::<3, WIDTH>(isa, row, column),
                2 => self.tile::<2, WIDTH>(isa, row, column),
                _ => self.tile::<1, WIDTH>(isa, row, column),
            }
            row += height;
        }
    }

    #[inline(always)]
    fn tile<const HEIGHT: usize, const WIDTH: usize>(&mut self, isa: I, top: usize, column: usize) {
        let (left_stride, right) = (self.left.stride * I::LANES, self.right);
        let (per_row, per_step) = if TRANSPOSED { (1, left_stride) } else { (left_stride, 1) };
        let left = self.left.vectors.as_ptr().cast::<f32>().wrapping_add(top * per_row);
        let mut steps = 0..self.run.min(right.height());
        loop {
            let mut sums = [[Vector::<I>::zeroed(); WIDTH]; HEIGHT];
            for step in steps.clone() {
                let mut factors = [Zeroable::zeroed(); WIDTH];
                for (index, factor) in factors.iter_mut().enumerate() {
                    // SAFETY: `compute` hands out only columns that `right` has.
                    *factor = unsafe { right.get(isa, step, column + index) };
                }
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: `compute` checked that `left` has that many rows and words, and the tile lies within.
                    let word = isa.splat(unsafe { left.add(row * per_row + step * per_step).read() });
                    for index in 0..WIDTH {
                        sums[index] = isa.dot_words(word, factors[index], sums[index]);
                    }
                }
            }
            let (first, stride) = (self.out.vectors.as_mut_ptr().wrapping_add(column), self.out.stride);
            // SAFETY: `compute` checked that `out` has that many rows and vectors, and the tile lies within. Each row
            // is borrowed only for its own turn of a loop.
            let out = |row: usize| unsafe { &mut *first.add((top + row) * stride).cast::<[Vector<I>; WIDTH]>() };
            // Choosing outside the loops lets them unroll, which keeps the sums in registers.
            match if steps.start == 0 { self.earlier } else { Earlier::Kept } {
                Earlier::Discarded => (0..HEIGHT).for_each(|row| *out(row) = sums[row]),
                Earlier::Kept => {
                    for (row, sums) in sums.into_iter().enumerate() {
                        for (out, sum) in out(row).iter_mut().zip(sums) {
                            *out = isa.simd().add_f32s(*out, sum);
                        }
                    }
                }
                Earlier::Scaled(carries) => {
                    let carries = &carries[top..top + HEIGHT];
                    for (row, sums) in sums.into_iter().enumerate() {
                        for (out, sum) in out(row).iter_mut().zip(sums) {
                            *out = isa.mul_add(*out, isa.splat(carries[row]), sum);
                        }
                    }
                }
            }
            if steps.end == right.height() {
                return;
            }
            steps = steps.end..steps.end.saturating_add(self.run).min(right.height());
        }
    }
}

/// The dot products of `rows` rows of type `E` with the columns that [`crate::pack::keys`] left in `right`.
/// They are added to `out` if `adds`.
#[inline(always)]
pub(crate) fn dot_packed<'a, I: Isa, E: Element>(
    isa: I,
    left: Grid<'a, Vector<I>>,
    rows: usize,
    right: Dense<'a, I>,
    out: Grid<'a, Vector<I>>,
    adds: bool,
) {
    // Their rounding is most of float32 attention's error, so those sums are kept short.
    let run = if size_of::<E>() == 4 { I::SHORT_RUN } else { usize::MAX };
    let earlier = if adds { Earlier::Kept } else { Earlier::Discarded };
    Product::<_, _> { left, right, out, earlier, rows, run }.compute(isa);
}

/// `left·rightᵀ`, reading `right` in place; it is added to `out` if `adds`. For a few rows this beats transposing it first.
#[inline(never)]
pub(crate) fn dot_rows<I: Isa>(
    isa: I,
    left: &Grid<Vector<I>>,
    rows: usize,
    right: impl Factors<I>,
    out: &mut Grid<Vector<I>>,
    adds: bool,
) {
    isa.enter(
        #[inline(always)]
        || {
            for column in 0..right.height().div_ceil(I::LANES) {
                let mut top = 0;
                while top < rows {
                    let height = next_piece(rows - top, 4);
                    match height {
                        4 => dot_tile::<I, 4>(isa, left, right, out, [top, column], adds),
                        3 => dot_tile::<I, 3>(isa, left, right, out, [top, column], adds),
                        2 => dot_tile::<I, 2>(isa, left, right, out, [top, column], adds),
                        _ => dot_tile::<I, 1>(isa, left, right, out, [top, column], adds),
                    }
                    top += height;
                }
            }
        },
    );
}

/// Fills one vector in each of `HEIGHT` rows of `out`. Lanes past the last row of `right` repeat that row's.
#[inline(always)]
fn dot_tile<I: Isa, const HEIGHT: usize>(
    isa: I,
    left: &Grid<Vector<I>>,
    right: impl Factors<I>,
    out: &mut Grid<Vector<I>>,
    [top, column]: [usize; 2],
    adds: bool,
) {
    let left = Dense::<I>::of_grid(left, top + HEIGHT, right.vectors());
    let mut unreduced = [[Vector::<I>::zeroed(); MAX_LANES]; HEIGHT];
    for lane in 0..I::LANES {
        let other = (column * I::LANES + lane).min(right.height() - 1);
        let mut sums = [Vector::<I>::zeroed(); HEIGHT];
        for index in 0..right.vectors() {
            // SAFETY: `other` is clamped to `right`, which is not empty if it has this column.
            let factor = unsafe { right.get(isa, other, index) };
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: `left` was made with these rows, and as wide as `right`.
                *sum = isa.mul_add(unsafe { left.get(isa, top + row, index) }, factor, *sum);
            }
        }
        for (unreduced, sum) in unreduced.iter_mut().zip(sums) {
            unreduced[lane] = sum;
        }
    }
    for (row, &vectors) in unreduced.iter().enumerate() {
        let (out, sums) = (&mut out[top + row][column], sum_each(isa, vectors));
        *out = if adds { isa.simd().add_f32s(*out, sums) } else { sums };
    }
}

/// A vector whose lane `n` is the sum of the lanes of `vectors[n]`.
#[inline(always)]
fn sum_each<I: Isa>(isa: I, mut vectors: [Vector<I>; MAX_LANES]) -> Vector<I> {
    for round in 0..I::LANES.ilog2() {
        let half = I::LANES >> (round + 1);
        for index in 0..half {
            let [low, high] = isa.zip(vectors[index], vectors[index + half]);
            vectors[index] = isa.simd().add_f32s(low, high);
        }
    }
    vectors[0]
}

/// How much of `remaining` to take next. The last two pieces are evened out, as a thin tile cannot hide latency.
#[inline(always)]
fn next_piece(remaining: usize, most: usize) -> usize {
    if remaining > most && remaining < 2 * most { remaining.div_ceil(2) } else { remaining.min(most) }
}
