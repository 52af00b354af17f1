//! Turns products into the softmax's input, and finds the blocks in which that would all be −∞.

mod interpreter;
mod map;
mod read;

use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Simd;
use rapt_core::{Operand, Operands, Problem};

use crate::grid::Grid;
use crate::isa::{Isa, MAX_LANES, Vector, lanes_mut};
use crate::sequence::Sequence;
use crate::tensor::Tensor;
use crate::tile::{Position, Tile};
pub(crate) use interpreter::{Interpreter, Run};
use map::Map;
pub(crate) use map::survey;
pub(crate) use read::{Indices, index_of};

/// What the scores that [`Scorer`] leaves are still to be multiplied by.
pub(crate) fn pending_scale(problem: &Problem) -> f64 {
    if problem.folds_scale() { problem.scale } else { 1.0 }
}

/// A head's sink, unless it has none or that weighs nothing.
#[inline(always)]
pub(crate) fn sink(tensors: &Operands<Tensor>, head: usize) -> Option<f32> {
    Some(read::float(*tensors.get(Operand::Sinks)?, [0, head, 0, 0])).filter(|&sink| sink != f32::NEG_INFINITY)
}

/// A call's score program. Its methods need a row of `registers` for each step.
pub(crate) struct Scorer<'a> {
    /// None if the softmax can take the products as they are.
    score: Option<Interpreter<'a>>,
    mask: Option<Interpreter<'a>>,
    map: Option<Map<'a>>,
}

impl<'a> Scorer<'a> {
    pub fn new(problem: &'a Problem, tensors: &'a Operands<Tensor<'a>>) -> Self {
        let interpreter = |program| Interpreter::new(program, problem, tensors);
        Self {
            score: (!problem.folds_scale() || !problem.score.is_identity()).then(|| interpreter(problem.score.clone())),
            mask: problem.score.mask().map(interpreter),
            map: Map::given(problem, tensors),
        }
    }

    /// The keys of `block` that a band has to visit; none if position and the masks hide them all.
    #[inline(always)]
    pub fn keys<I: Isa>(
        &self,
        isa: I,
        tile: &Tile,
        band: Range<usize>,
        block: &Range<usize>,
        registers: &mut Grid<Vector<I>>,
    ) -> Option<Range<usize>> {
        let keys = Some(tile.keys(band.clone(), block)).filter(|keys| !keys.is_empty())?;
        let Some(mask) = &self.mask else { return Some(keys) };
        if self.map.is_some_and(|map| !tile.positions(band.clone()).any(|at| map.may_keep(tile.sequence, at, &keys))) {
            return None;
        }
        let mut shows = |position, keys: &Range<usize>| {
            mask.run(isa, Run::new::<I>(tile.sequence, position, keys), registers);
            let truths: &[f32] = bytemuck::cast_slice(&registers[mask.steps() - 1]);
            truths[tile.visible(position, keys)].iter().fold(false, |any, &truth| any | (truth != 0.0))
        };
        // Most masks show one of the first few scores, and then cost almost nothing here.
        let is_seen = shows(tile.position(band.start), &(keys.start..keys.end.min(keys.start + I::LANES)))
            || tile.positions(band).any(|position| shows(position, &keys));
        is_seen.then_some(keys)
    }

    /// Replaces the products of a band's rows with `keys` by their scores, which are −∞ for hidden keys.
    #[inline(always)]
    pub fn apply<I: Isa>(
        &self,
        isa: I,
        tile: &Tile,
        band: Range<usize>,
        keys: &Range<usize>,
        products: &mut Grid<Vector<I>>,
        registers: &mut Grid<Vector<I>>,
    ) {
        let vectors = keys.len().div_ceil(I::LANES);
        for (row, position) in tile.positions(band).enumerate() {
            let scores = &mut products[row][..vectors];
            if let Some(score) = &self.score {
                score.run(isa, Run { products: scores, ..Run::new::<I>(tile.sequence, position, keys) }, registers);
                scores.copy_from_slice(&registers[score.steps() - 1][..vectors]);
            }
            hide(isa, scores, tile.visible(position, keys));
        }
    }
}

impl<'a, V> Run<'a, V> {
    /// A row's scores with `keys`, without their products or gradients.
    #[inline(always)]
    pub fn new<I: Isa>(sequence: &'a Sequence, position: Position, keys: &Range<usize>) -> Self {
        let vectors = keys.len().div_ceil(I::LANES);
        Self { sequence, position, first_key: keys.start, vectors, products: &[], gradients: &[] }
    }
}

/// Sets all but the `visible` scores to −∞.
#[inline(always)]
fn hide<I: Isa>(isa: I, scores: &mut [Vector<I>], visible: Range<usize>) {
    const LANE_NUMBERS: [f32; MAX_LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let (simd, hidden) = (isa.simd(), isa.splat(f32::NEG_INFINITY));
    let mut numbers = Vector::<I>::zeroed();
    lanes_mut(&mut numbers).copy_from_slice(&LANE_NUMBERS[..I::LANES]);
    let lanes_before = |key: usize, index: usize| key.saturating_sub(index * I::LANES) as i32 as f32;
    for (index, vector) in scores.iter_mut().enumerate().take(visible.start.div_ceil(I::LANES)) {
        let is_early = simd.less_than_f32s(numbers, isa.splat(lanes_before(visible.start, index)));
        *vector = simd.select_f32s(is_early, hidden, *vector);
    }
    for (index, vector) in scores.iter_mut().enumerate().skip(visible.end / I::LANES) {
        let is_seen = simd.less_than_f32s(numbers, isa.splat(lanes_before(visible.end, index)));
        *vector = simd.select_f32s(is_seen, *vector, hidden);
    }
}
