//! The register-tiled matrix product behind both `Q·Kᵀ` and `P·V`.

use bytemuck::Zeroable;

use crate::grid::Grid;
use crate::isa::{Isa, Vector};

/// The height of a register tile.
pub(crate) const TILE_ROWS: usize = 6;

/// `out = carry·out + left·right`, where `carry` has one factor for each row.
pub(crate) struct Product<'a, I: Isa> {
    /// `rows` rows of `depth` words.
    pub left: Grid<'a, Vector<I>>,
    /// `depth` rows of `vectors` vectors.
    pub right: Grid<'a, Vector<I>>,
    /// `rows` rows of `vectors` vectors.
    pub out: Grid<'a, Vector<I>>,
    /// If absent, `out` is overwritten.
    pub carry: Option<&'a [Vector<I>]>,
    pub rows: usize,
    pub depth: usize,
    pub vectors: usize,
}

impl<I: Isa> Product<'_, I> {
    #[inline(never)]
    pub fn compute(mut self, isa: I) {
        assert!(self.rows * self.left.stride <= self.left.vectors.len() && self.depth <= self.left.stride * I::LANES);
        assert!(self.depth * self.right.stride <= self.right.vectors.len() && self.vectors <= self.right.stride);
        isa.enter(
            #[inline(always)]
            || {
                let mut column = 0;
                while column < self.vectors {
                    let width = next_piece(self.vectors - column, I::TILE_VECTORS);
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
        let left = self.left.vectors[top * self.left.stride..].as_ptr().cast::<f32>();
        let (left_stride, right) = (self.left.stride * I::LANES, self.right.vectors.as_ptr());
        let mut sums = [[Vector::<I>::zeroed(); WIDTH]; HEIGHT];
        for step in 0..self.depth {
            // SAFETY: `compute` checked that `right` has `depth` rows of `vectors` vectors, and the tile lies within.
            let factors = unsafe { right.add(step * self.right.stride + column).cast::<[Vector<I>; WIDTH]>().read() };
            for (row, sums) in sums.iter_mut().enumerate() {
                // SAFETY: `compute` checked that `left` has `rows` rows of `depth` words, and the tile lies within.
                let word = isa.splat(unsafe { left.add(row * left_stride + step).read() });
                for index in 0..WIDTH {
                    sums[index] = isa.dot_words(word, factors[index], sums[index]);
                }
            }
        }
        // Summing each block afresh and then adding it keeps rounding errors from growing with the sequence.
        for (row, sums) in sums.iter().enumerate() {
            let out = &mut self.out[top + row][column..][..WIDTH];
            let carry = self.carry.map(|carry| carry[top + row]);
            for index in 0..WIDTH {
                out[index] = match carry {
                    Some(carry) => isa.mul_add(out[index], carry, sums[index]),
                    None => sums[index],
                };
            }
        }
    }
}

/// How much of `remaining` to take next. The last two pieces are evened out, as a thin tile cannot hide latency.
#[inline(always)]
fn next_piece(remaining: usize, most: usize) -> usize {
    if remaining > most && remaining < 2 * most { remaining.div_ceil(2) } else { remaining.min(most) }
}
