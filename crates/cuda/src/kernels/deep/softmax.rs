//! The online softmax at float32's precision: with each row's true maximum, which is subtracted before any rounding.

use std::f32::consts::LN_2;

use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::split::UNSCALE;
use crate::kernels::softmax::{Scale, Totals};

/// The state of a thread's two rows.
pub(super) struct Softmax {
    scale: Scale,
    max: [F32; 2],
    /// The thread's share of the sum of weights.
    sum: [F32; 2],
    /// Whether its weights of the latest block came to exactly 1, and the latest key that was found to be all of such a sum.
    may_be_lone: Pred,
    lone_key: [I32; 2],
}

impl Softmax {
    pub fn new(scale: Scale) -> Self {
        let both = |value: f32| [var(value), var(value)];
        Self {
            scale,
            max: both(f32::NEG_INFINITY),
            sum: both(0.0),
            may_be_lone: var(false),
            lone_key: [var(-1), var(-1)],
        }
    }

    /// The weights of a block, and what earlier ones shrink by.
    pub fn step(&self, scores: &Accumulator) -> (Accumulator, [F32; 2]) {
        let own_max = scores.reduce_rows(F32::max);
        let max = [0, 1].map(|row| own_max[row].reduce_quad(F32::max).max(self.max[row]));
        let references = max.map(|max| max.eq(f32::NEG_INFINITY).select(0.0, max));
        let weigh = |score: F32, row: usize| ((score - references[row]) * self.scale.binary).exp2();
        let (weights, decays) =
            (scores.map(|score, row, _| weigh(score, row)), [0, 1].map(|row| weigh(self.max[row], row)));
        let sums = weights.reduce_rows(|a, b| a + b);
        for row in 0..2 {
            self.max[row].set(max[row]);
            self.sum[row].set(self.sum[row].mul_add(decays[row], sums[row]));
        }
        self.may_be_lone.set(sums[0].eq(1.0) | sums[1].eq(1.0));
        (weights, decays)
    }

    /// Looks at the `leading` terms of the latest block's scaled weights, where a lone key's is exactly the unit.
    pub fn find_lone_keys(&self, leading: &Fragments, first_key: I32) {
        rarely(self.may_be_lone.any_in_warp(), || {
            let own_key = first_key + Accumulator::first_column();
            for (index, pair) in leading.pairs().iter().enumerate() {
                for (half, term) in pair.unpack(Half::F16).into_iter().enumerate() {
                    let (lone, key) =
                        (self.lone_key[index % 2], own_key + Accumulator::column_offset(index / 2 * 2 + half));
                    lone.set(term.eq(UNSCALE.sqrt().recip()).select(key, lone));
                }
            }
        });
    }

    pub fn totals(&self) -> Totals {
        let (max, sums) = (Totals::own_row(self.max), self.sum.map(|share| share.reduce_quad(|a, b| a + b)));
        let log_sum = Totals::own_row(sums).log2() * LN_2;
        Totals { factors: sums.map(F32::recip), lse: max.mul_add(self.scale.natural, log_sum), reference: max, log_sum }
    }

    /// The key that has all of a row's weight, if its sum is 1; and otherwise any number.
    pub fn lone_keys(&self) -> [I32; 2] {
        [0, 1].map(|row| self.sum[row].eq(1.0).select(self.lone_key[row], -1).reduce_quad(I32::max))
    }
}
