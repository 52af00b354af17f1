//! Copies a block of keys or values into the layout that [`crate::product`] reads, whatever their strides and type.

use bytemuck::{Zeroable, cast};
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
                    let mut square = [Zeroable::zeroed(); MAX_LANES];
                    for (key, words) in square[..I::LANES].iter_mut().enumerate() {
                        *words = keys.row(first + key).words(isa, index);
                    }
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
            let simd = isa.simd();
            for word in 0..values.height().div_ceil(I::PER_WORD) {
                let key = word * I::PER_WORD;
                for key in key..key + I::PER_WORD {
                    values.prefetch(isa, key);
                }
                for (index, vector) in packed[word][..values.width().div_ceil(I::LANES)].iter_mut().enumerate() {
                    *vector = values.row(key).floats(isa, index * I::LANES);
                    if I::PAIRS {
                        let low = simd.wrapping_dyn_shr_u32s(cast(*vector), simd.splat_u32s(16));
                        *vector = cast(simd.or_u32s(low, cast(values.row(key + 1).floats(isa, index * I::LANES))));
                    }
                }
            }
        },
    );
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
