//! Runs core's generator along a row of scores.

use rapt_core::{Draws, Operand, Operands, Problem};

use crate::isa::{Isa, Vector};
use crate::tensor::Tensor;
use crate::tile::{Position, Tile};

const SPACING: usize = Draws::<u32>::SPACING as usize;
/// The keys that neighbouring calls of the generator cover without a gap.
const STRETCH: usize = 2 * SPACING;
/// How many stretches are drawn at once, for their rounds to overlap.
const BATCH: usize = 4;

/// Decides which of a tile's weights are kept.
pub(crate) struct Dropper {
    threshold: u32,
    first_head: usize,
    heads: Vec<Draws<u32>>,
}

impl Dropper {
    /// None if the call has no dropout.
    pub fn new(problem: &Problem, tensors: &Operands<Tensor>, tile: &Tile) -> Option<Self> {
        let threshold = problem.dropout?.threshold;
        let seed = tensors[Operand::Seed].integer(0);
        let draws = |head| Draws::new([seed as u32, (seed >> 32) as u32], tile.sequence.index as u32, head as u32);
        Some(Self { threshold, first_head: tile.heads.start, heads: tile.heads.clone().map(draws).collect() })
    }

    /// How many vectors [`Self::decide`] writes for this many keys.
    pub fn vectors<I: Isa>(keys: usize) -> usize {
        keys.next_multiple_of(STRETCH) / I::LANES
    }

    /// Writes 1 for each weight that is kept and 0 for the others, for `keys` keys from `first`, a multiple of 16.
    #[inline(never)]
    pub fn decide<I: Isa>(&self, isa: I, position: Position, first: usize, keys: usize, kept: &mut [Vector<I>]) {
        debug_assert!(first.is_multiple_of(STRETCH));
        isa.enter(
            #[inline(always)]
            || {
                let (draws, threshold) = (self.heads[position.head - self.first_head], self.threshold);
                let (query, is_lower) = ((position.query & !SPACING) as u32, position.query & SPACING != 0);
                let stretches: &mut [[f32; STRETCH]] = bytemuck::cast_slice_mut(&mut kept[..Self::vectors::<I>(keys)]);
                // Loops over plain words, which the compiler vectorises.
                for (part, stretches) in stretches.chunks_mut(BATCH).enumerate() {
                    let mut words = [0; BATCH * SPACING];
                    for (n, word) in (0..).zip(&mut words) {
                        let key = (first + part * BATCH * STRETCH) as u32 + n + (n & !(SPACING as u32 - 1));
                        let [upper, lower] = draws.square(query, key);
                        *word = if is_lower { lower } else { upper };
                    }
                    for (stretch, words) in stretches.iter_mut().zip(words.as_chunks::<SPACING>().0) {
                        for (n, word) in words.iter().enumerate() {
                            stretch[n] = if word & 0xffff < threshold { 0.0 } else { 1.0 };
                            stretch[n + SPACING] = if word >> 16 < threshold { 0.0 } else { 1.0 };
                        }
                    }
                }
            },
        );
    }
}
