//! Turns products into the softmax's input, interpreting the score program one operation at a time over a run of them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use pulp::Simd;
use rapt_core::{DType, Operands, Problem, ScoreOp};

use crate::grid::Grid;
use crate::isa::{Isa, MAX_LANES, Vector, lanes_mut};
use crate::tensor::{Element, Row, Tensor};
use crate::tile::Tile;

/// How many queries ahead a mask or a bias is fetched: one of the forward pass's bands.
const PREFETCH_QUERIES: usize = 12;

/// What the scores that [`Scorer`] leaves are still to be multiplied by.
pub(crate) fn pending_scale(problem: &Problem) -> f64 {
    if problem.folds_scale() { problem.scale } else { 1.0 }
}

/// A score program and what it reads.
#[derive(Clone, Copy)]
pub(crate) struct Scorer<'a> {
    /// None if the softmax can take the products as they are.
    ops: &'a [ScoreOp],
    tensors: &'a Operands<Tensor<'a>>,
    scale: f64,
}

impl<'a> Scorer<'a> {
    pub fn new(problem: &'a Problem, tensors: &'a Operands<Tensor<'a>>) -> Self {
        Self { ops: if problem.folds_scale() { &[] } else { problem.score.ops() }, tensors, scale: problem.scale }
    }

    /// Replaces the products of a band's rows with the keys of `block` by their scores, which are −∞ for hidden keys.
    /// It goes as far as the band's last row sees.
    #[inline(always)]
    pub fn apply<I: Isa>(
        &self,
        isa: I,
        tile: &Tile,
        band: Range<usize>,
        block: &Range<usize>,
        products: &mut Grid<Vector<I>>,
        registers: &mut Grid<Vector<I>>,
    ) {
        let vectors = tile.visible(tile.position(band.end - 1), block).div_ceil(I::LANES);
        for (row, position) in tile.positions(band).enumerate() {
            let scores = &mut products[row][..vectors];
            if !self.ops.is_empty() {
                self.interpret(
                    isa,
                    [tile.sequence.index, position.head, position.query, block.start],
                    scores,
                    registers,
                );
            }
            hide(isa, scores, tile.visible(position, block));
        }
    }

    /// Replaces the products `q·k`, the first of which is at (sequence, head, query, key), with their scores.
    ///
    /// `registers` needs a row for each operation.
    #[inline(never)]
    fn interpret<I: Isa>(&self, isa: I, at: [usize; 4], products: &mut [Vector<I>], registers: &mut Grid<Vector<I>>) {
        isa.enter(
            #[inline(always)]
            || {
                let (simd, len, stride) = (isa.simd(), products.len(), registers.stride);
                for (step, &op) in self.ops.iter().enumerate() {
                    let (earlier, results) = registers.vectors.split_at_mut(step * stride);
                    let (register, results) = (|step: usize| &earlier[step * stride..][..len], &mut results[..len]);
                    match op {
                        ScoreOp::Score => {
                            let scale = isa.splat(saturate(self.scale));
                            for (result, &product) in results.iter_mut().zip(&*products) {
                                *result = simd.mul_f32s(product, scale);
                            }
                        }
                        ScoreOp::Load(operand) => load(isa, self.tensors[operand], at, results),
                        ScoreOp::Add(a, b) => {
                            for ((result, &a), &b) in results.iter_mut().zip(register(a)).zip(register(b)) {
                                *result = simd.add_f32s(a, b);
                            }
                        }
                        ScoreOp::Keep { keep, value } => {
                            for ((result, &keep), &value) in results.iter_mut().zip(register(keep)).zip(register(value))
                            {
                                let hidden = simd.equal_f32s(keep, isa.splat(0.0));
                                *result = simd.select_f32s(hidden, isa.splat(f32::NEG_INFINITY), value);
                            }
                        }
                    }
                }
                products.copy_from_slice(&registers[self.ops.len() - 1][..len]);
            },
        );
    }
}

/// Sets all but the first `visible` scores to −∞.
#[inline(always)]
fn hide<I: Isa>(isa: I, scores: &mut [Vector<I>], visible: usize) {
    const LANE_NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let simd = isa.simd();
    let mut numbers = Vector::<I>::zeroed();
    lanes_mut(&mut numbers).copy_from_slice(&LANE_NUMBERS[..I::LANES]);
    for (index, vector) in scores.iter_mut().enumerate().skip(visible / I::LANES) {
        let seen = simd.less_than_f32s(numbers, isa.splat(visible.saturating_sub(index * I::LANES) as i32 as f32));
        *vector = simd.select_f32s(seen, *vector, isa.splat(f32::NEG_INFINITY));
    }
}

#[inline(always)]
fn load<I: Isa>(isa: I, tensor: Tensor, at @ [.., key]: [usize; 4], results: &mut [Vector<I>]) {
    let floats = bytemuck::cast_slice_mut(results);
    let len = floats.len();
    match tensor.dtype() {
        DType::F16 => load_halves(isa, fetch(isa, tensor, at, len), key, results, f16::to_f32),
        DType::BF16 => load_halves(isa, fetch(isa, tensor, at, len), key, results, bf16::to_f32),
        DType::F32 => fetch(isa, tensor, at, len).convert(key, floats, |float: f32| float),
        DType::F64 => fetch(isa, tensor, at, len).convert(key, floats, saturate),
        DType::Bool => fetch(isa, tensor, at, len).convert(key, floats, |byte: u8| byte.into()),
        DType::I32 => fetch(isa, tensor, at, len).convert(key, floats, |integer: i32| integer as f32),
        DType::I64 => fetch(isa, tensor, at, len).convert(key, floats, |integer: i64| integer as f32),
    }
}

/// The query's row. Also starts fetching `len` keys of a row that the next band will want.
#[inline(always)]
fn fetch<T: Pod>(isa: impl Isa, tensor: Tensor, [sequence, head, query, key]: [usize; 4], len: usize) -> Row<T> {
    tensor.row::<T>([sequence, head, query + PREFETCH_QUERIES]).prefetch(isa, key..key + len);
    tensor.row([sequence, head, query])
}

#[inline(always)]
fn load_halves<I: Isa, E: Element>(
    isa: I,
    row: Row<E>,
    key: usize,
    results: &mut [Vector<I>],
    each: impl Fn(E) -> f32,
) {
    let whole = row.run_from(key).min(results.len() * I::LANES) / I::LANES;
    let (inside, rest) = results.split_at_mut(whole);
    for (index, result) in inside.iter_mut().enumerate() {
        *result = row.floats(isa, key + index * I::LANES);
    }
    row.convert(key + whole * I::LANES, bytemuck::cast_slice_mut(rest), each);
}

/// The nearest float32, which is finite if `x` is.
#[inline(always)]
fn saturate(x: f64) -> f32 {
    if x.is_finite() { (x as f32).clamp(f32::MIN, f32::MAX) } else { x as f32 }
}
