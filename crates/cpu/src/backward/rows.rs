//! Reads what the backward pass needs of a tile's query rows.

use bytemuck::Zeroable;
use pulp::Simd;
use rapt_core::Operand::{DLse, DOut, Lse, Out, Q, Stats};
use rapt_core::{Operands, Problem};

use crate::grid::Grid;
use crate::isa::{Isa, Vector};
use crate::pack;
use crate::tensor::{Element, Tensor};
use crate::tile::{Position, Tile};

/// What a row's scores have in common.
#[derive(Clone, Copy)]
pub(super) struct Query {
    pub position: Position,
    pub stats: [f32; 2],
    /// The mean gradient of its weights, less that of its LSE. A score's gradient is its weight times the excess.
    pub mean: f32,
    pub dlse: f32,
}

impl Query {
    /// Whether it saw no key.
    pub fn is_blind(&self) -> bool {
        self.stats[1].is_infinite()
    }
}

/// Leaves each row's query and output gradient as words. `out` is room for one row of the output.
#[inline(never)]
pub(super) fn load<I: Isa, E: Element>(
    isa: I,
    problem: &Problem,
    tensors: &Operands<Tensor>,
    tile: &Tile,
    [queries, douts]: [&mut Grid<Vector<I>>; 2],
    out: &mut [Vector<I>],
) -> Vec<Query> {
    let mut rows = Vec::with_capacity(tile.rows.len());
    isa.enter(
        #[inline(always)]
        || {
            for (row, position) in tile.positions(0..tile.rows.len()).enumerate() {
                let (index, dout) = (tile.index(position), &mut douts[row][..problem.v_width().div_ceil(I::LANES)]);
                for operand in [Q, DOut, Out] {
                    tensors[operand].prefetch(isa, index);
                }
                let dlse: f32 = tensors.get(DLse).map_or(0.0, |dlse| dlse.row(index).get(0));
                let query = Query { position, stats: read_stats(tensors, index), mean: 0.0, dlse };
                if query.is_blind() {
                    // Whatever the row holds, even NaN, must not reach the other gradients.
                    dout.fill(Zeroable::zeroed());
                    queries[row].fill(Zeroable::zeroed());
                    rows.push(Query { stats: [0.0, f32::INFINITY], ..query });
                    continue;
                }
                tensors[Q].row::<E>(index).copy_words(isa, &mut queries[row]);
                tensors[DOut].load::<I, E>(isa, index, dout);
                tensors[Out].load::<I, E>(isa, index, out);
                rows.push(Query { mean: dot(isa, dout, out) - dlse, ..query });
                pack::words(isa, dout);
            }
        },
    );
    rows
}

#[inline(always)]
fn read_stats(tensors: &Operands<Tensor>, index: [usize; 3]) -> [f32; 2] {
    match tensors.get(Stats) {
        Some(stats) => [stats.row(index).get(0), stats.row(index).get(1)],
        None => [0.0, tensors[Lse].row(index).get(0)],
    }
}

/// The gradients of the weights are compared with this, so it rounds `dout` as their product will.
#[inline(always)]
fn dot<I: Isa>(isa: I, dout: &[Vector<I>], out: &[Vector<I>]) -> f32 {
    let mut sum = Vector::<I>::zeroed();
    for (&dout, &out) in dout.iter().zip(out) {
        let dout = if I::PAIRS { isa.widen_bf16(isa.narrow_bf16([dout; 2])[0]) } else { dout };
        sum = isa.mul_add(dout, out, sum);
    }
    isa.simd().reduce_sum_f32s(sum)
}
