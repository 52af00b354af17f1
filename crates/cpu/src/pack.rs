//! Copies matrices into the layouts that [`crate::product`] reads, whatever their strides and type.

use bytemuck::{Zeroable, cast, cast_slice};
use pulp::Simd;

use crate::grid::Grid;
use crate::isa::{Isa, MAX_LANES, Vector};
use crate::tensor::{Element, Matrix};

/// Transposes `keys`: each row of `packed` gets one word of every key. Rows are written a vector's lanes at a time.
#[inline(never)]
pub(crate) fn keys<I: Isa, E: Element>(isa: I, keys: Matrix<E>, packed: &mut Grid<Vector<I>>) {
    isa.enter(
        #[inline(always)]
        || {
            for column in 0..keys.height().div_ceil(I::LANES) {
                let first = column * I::LANES;
                for key in first..first + I::LANES {
                    keys.prefetch(isa, key);
                }
                for index in 0..keys.width().div_ceil(I::LANES * I::PER_WORD) {
                    let square = keys.square(isa, first, index);
                    for (word, &vector) in transpose(isa, square)[..I::LANES].iter().enumerate() {
                        packed[index * I::LANES + word][column] = vector;
                    }
                }
            }
        },
    );
}

/// Copies `values`: each row of `packed` gets one value or, where words hold pairs, two interleaved.
#[inline(never)]
pub(crate) fn values<I: Isa, E: Element>(isa: I, values: Matrix<E>, packed: &mut Grid<Vector<I>>) {
    isa.enter(
        #[inline(always)]
        || {
            for word in 0..values.height().div_ceil(I::PER_WORD) {
                let key = word * I::PER_WORD;
                for key in key..key + I::PER_WORD {
                    values.prefetch(isa, key);
                }
                for (index, vector) in packed[word][..values.width().div_ceil(I::LANES)].iter_mut().enumerate() {
                    *vector = values.row(key).floats(isa, index * I::LANES);
                    if I::PAIRS {
                        *vector = pair(isa, *vector, values.row(key + 1).floats(isa, index * I::LANES));
                    }
                }
            }
        },
    );
}

/// Turns floats into words for [`Isa::dot_words`], where they lie.
#[inline(always)]
pub(crate) fn words<I: Isa>(isa: I, floats: &mut [Vector<I>]) {
    for index in 0..if I::PAIRS { floats.len().div_ceil(2) } else { 0 } {
        let second = floats.get(2 * index + 1).copied().unwrap_or(Zeroable::zeroed());
        floats[index] = cast(isa.narrow_bf16([floats[2 * index], second]));
    }
}

/// Rows of words, laid out as [`values`] would. Where words hold pairs that takes a copy, which goes in `spare`.
#[inline(always)]
pub(crate) fn columnwise<'a, I: Isa>(
    isa: I,
    words: Grid<'a, Vector<I>>,
    [rows, vectors]: [usize; 2],
    mut spare: Grid<'a, Vector<I>>,
) -> Grid<'a, Vector<I>> {
    if !I::PAIRS {
        return words;
    }
    for row in (0..rows).step_by(2) {
        for (index, vector) in spare[row / 2][..vectors].iter_mut().enumerate() {
            let upper = isa.widen_bf16(cast_slice(&words[row])[index]);
            let lower = if row + 1 < rows { cast_slice(&words[row + 1])[index] } else { Zeroable::zeroed() };
            *vector = pair(isa, upper, isa.widen_bf16(lower));
        }
    }
    spare
}

/// Joins floats that were widened from bfloat16 into words.
#[inline(always)]
fn pair<I: Isa>(isa: I, first: Vector<I>, second: Vector<I>) -> Vector<I> {
    let simd = isa.simd();
    cast(simd.or_u32s(simd.wrapping_dyn_shr_u32s(cast(first), simd.splat_u32s(16)), cast(second)))
}

/// Transposes the first `I::LANES` vectors, by perfect shuffles.
#[inline(always)]
fn transpose<I: Isa>(isa: I, mut square: [Vector<I>; MAX_LANES]) -> [Vector<I>; MAX_LANES] {
    for _ in 0..I::LANES.ilog2() {
        let before = square;
        for row in 0..I::LANES / 2 {
            [square[2 * row], square[2 * row + 1]] = isa.zip(before[row], before[row + I::LANES / 2]);
        }
    }
    square
}
