//! The online softmax at float32's precision: with each row's true maximum, which is subtracted before any rounding.

use std::f32::consts::LN_2;

use rapt_ptx::*;

use crate::kernels::softmax::{Scale, Totals};

/// The state of a thread's two rows.
pub(super) struct Softmax {
    scale: Scale,
    max: [F32; 2],
    /// The thread's share of the sum of weights.
    sum: [F32; 2],
}

/// What a block did to each row.
#[derive(Clone, Copy)]
pub(super) struct Progress {
    /// What earlier weights shrink by.
    pub decays: [F32; 2],
    /// The thread's share of the block's weights.
    pub sums: [F32; 2],
}

impl Softmax {
    pub fn new(scale: Scale) -> Self {
        let both = |value: f32| [var(value), var(value)];
        Self { scale, max: both(f32::NEG_INFINITY), sum: both(0.0) }
    }

    /// Takes in a block, and returns its weights.
    pub fn step(&self, scores: &Accumulator) -> (Accumulator, Progress) {
        let own_max = scores.reduce_rows(F32::max);
        let max = [0, 1].map(|row| own_max[row].reduce_quad(F32::max).max(self.max[row]));
        let references = max.map(|max| max.eq(f32::NEG_INFINITY).select(0.0, max));
        let weigh = |score: F32, row: usize| ((score - references[row]) * self.scale.binary).exp2();
        let decays = [0, 1].map(|row| weigh(self.max[row], row));
        let weights = scores.map(|score, row, _| weigh(score, row));
        let sums = weights.reduce_rows(|a, b| a + b);
        for row in 0..2 {
            self.max[row].set(max[row]);
            self.sum[row].set(self.sum[row].mul_add(decays[row], sums[row]));
        }
        (weights, Progress { decays, sums })
    }

    pub fn totals(&self) -> Totals {
        let (max, sums) = (Totals::own_row(self.max), self.sum.map(|share| share.reduce_quad(|a, b| a + b)));
        let log_sum = Totals::own_row(sums).log2() * LN_2;
        Totals { factors: sums.map(F32::recip), lse: max.mul_add(self.scale.natural, log_sum), reference: max, log_sum }
    }
}
