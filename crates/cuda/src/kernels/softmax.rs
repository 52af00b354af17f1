//! The online softmax, which looks for a row's maximum in its first block and seldom afterwards.
//!
//! Later blocks are exponentiated against that stale maximum. Their sums, needed anyway, show the two cases that take
//! more work: weights too large for their type, and weights so dominant that their rounding would show. Every
//! decision is a row's own, so its bits never depend on its neighbours.

use std::f32::consts::{LN_2, LOG2_E};

use rapt_ptx::ir::Half;
use rapt_ptx::*;

/// Up to this exponent, folding the maximum into one multiply-add leaves the largest weight exact once it is rounded.
const MODERATE_EXPONENT: f32 = 4096.0;
/// A thread's share of a block is dominant from this fraction of the row's sum.
const DOMINANT_SHARE: f32 = 0.5;

/// Whether the softmax can apply `scale` itself: it must keep the order of scores, and −∞.
pub fn can_fold(scale: f64) -> bool {
    (1e-30..1e30).contains(&scale)
}

/// Where weights sit in their type's range, as powers of two.
#[derive(Clone, Copy)]
struct Headroom {
    /// The weight of a score equal to the stale maximum.
    unit: f32,
    /// The most that a thread's weights of one block may add up to.
    limit: f32,
}

impl Headroom {
    fn of(half: Half) -> Self {
        match half {
            // Taking the room from below means that the output overflows no sooner than with a true maximum.
            Half::BF16 => Self { unit: -24.0, limit: -4.0 },
            // There is no room below, and values are too small to overflow the output.
            Half::F16 => Self { unit: 0.0, limit: 15.0 },
        }
    }
}

/// A weight is `2^((score − subtrahend) · scale + offset)`.
#[derive(Clone, Copy)]
struct Reference {
    /// Zero, unless the maximum is too large to fold into the offset.
    subtrahend: F32,
    offset: F32,
    is_folded: Pred,
}

/// The state of a thread's two rows.
pub struct Softmax {
    half: Half,
    headroom: Headroom,
    scale: F32,
    scale_log2: F32,
    max: [F32; 2],
    /// The folded offset, or +∞ so that the quick way overflows.
    quick_offset: [F32; 2],
    /// The thread's share of the sum of weights.
    sum: [F32; 2],
    /// What rounding has added to its dominant weights.
    excess: [F32; 2],
    /// A block whose sum passes this needs a second look.
    alarm: [F32; 2],
}

/// What the output so far must be multiplied by, after a maximum has moved.
#[must_use]
pub struct Correction {
    needed: Pred,
    factors: [F32; 2],
}

impl Correction {
    pub fn apply(self, out: &Accumulator) {
        rarely(self.needed, || out.update(|value, row, _| value * self.factors[row]));
    }
}

/// What a finished row comes to.
#[derive(Clone, Copy)]
pub struct Total {
    /// Normalises the output; infinite if the row saw no key.
    pub factor: F32,
    pub lse: F32,
}

impl Softmax {
    /// Starts from the first block of scores, which are still to be multiplied by `scale`, and returns its weights.
    pub fn start(half: Half, scale: F32, scores: &Accumulator) -> (Self, Fragments) {
        let fresh = || [Reg::undefined(), Reg::undefined()];
        let softmax = Self {
            half,
            headroom: Headroom::of(half),
            scale,
            scale_log2: scale * LOG2_E,
            max: row_maxima(scores),
            quick_offset: fresh(),
            sum: fresh(),
            excess: [var(0.0), var(0.0)],
            alarm: fresh(),
        };
        let weights = softmax.exponentiate_with_care(scores, softmax.sum);
        (softmax, weights)
    }

    /// Prepares for more blocks than the first.
    pub fn arm(&self) {
        (0..2).for_each(|row| self.alarm[row].set(self.alarm_level(row)));
    }

    /// Takes in a later block, and leaves its weights in `weights`.
    pub fn step(&self, scores: &Accumulator, weights: &Fragments) -> Correction {
        let exact = scores.map(|score, row, _| score.mul_add(self.scale_log2, self.quick_offset[row]).exp2());
        weights.set(&exact.round(self.half));
        let sums = row_sums(&exact);
        let correction = Correction { needed: var(false), factors: [Reg::undefined(), Reg::undefined()] };
        let alarmed = [0, 1].map(|row| !sums[row].le(self.alarm[row]));
        branch(
            (alarmed[0] | alarmed[1]).any_in_warp(),
            || {
                let overflowed = sums.map(|sum| !sum.le(self.headroom.limit.exp2()));
                correction.needed.set((overflowed[0] | overflowed[1]).any_in_warp());
                rarely(correction.needed, || {
                    self.raise_maxima(scores, overflowed, correction.factors);
                    weights.set(&self.exponentiate_with_care(scores, sums));
                });
                self.add(sums);
                self.account_for_rounding(weights, sums, alarmed);
            },
            || self.add(sums),
        );
        correction
    }

    /// The output is divided by the weights that went into it; the log-sum-exp is of the unrounded ones.
    pub fn totals(&self) -> [Total; 2] {
        [0, 1].map(|row| {
            let reference = self.reference(self.max[row]);
            let exponent = quad_sum(self.sum[row]).log2() - reference.offset;
            let factor = quad_sum(self.sum[row] + self.excess[row]).recip();
            Total { factor, lse: reference.subtrahend.mul_add(self.scale, exponent * LN_2) }
        })
    }

    fn add(&self, sums: [F32; 2]) {
        (0..2).for_each(|row| self.sum[row].set(self.sum[row] + sums[row]));
    }

    fn reference(&self, max: F32) -> Reference {
        let offset = (-max).mul_add(self.scale_log2, self.headroom.unit);
        let is_folded = offset.abs().le(MODERATE_EXPONENT);
        let subtrahend = (is_folded | max.eq(f32::NEG_INFINITY)).select(0.0, max);
        Reference { subtrahend, offset: is_folded.select(offset, self.headroom.unit), is_folded }
    }

    /// Weights against the current maxima, however large. A row with a folded maximum gets the quick way's bits.
    fn exponentiate_with_care(&self, scores: &Accumulator, sums: [F32; 2]) -> Fragments {
        let references = self.max.map(|max| self.reference(max));
        let exact = scores.map(|score, row, _| {
            (score - references[row].subtrahend).mul_add(self.scale_log2, references[row].offset).exp2()
        });
        for (row, sum) in row_sums(&exact).into_iter().enumerate() {
            self.quick_offset[row].set(references[row].is_folded.select(references[row].offset, f32::INFINITY));
            sums[row].set(sum);
        }
        exact.round(self.half)
    }

    fn raise_maxima(&self, scores: &Accumulator, overflowed: [Pred; 2], factors: [F32; 2]) {
        for (row, block_max) in row_maxima(scores).into_iter().enumerate() {
            let old_max = self.max[row];
            let new_max = overflowed[row].any_in_quad().select(old_max.max(block_max), old_max);
            let (old, new) = (self.reference(old_max), self.reference(new_max));
            let exponent = (old.subtrahend - new.subtrahend).mul_add(self.scale_log2, new.offset - old.offset);
            factors[row].set(old_max.eq(f32::NEG_INFINITY).select(0.0, exponent.exp2()));
            self.max[row].set(new_max);
            self.sum[row].set(self.sum[row] * factors[row]);
            self.excess[row].set(self.excess[row] * factors[row]);
        }
    }

    /// With a true maximum the largest weight is exactly 1. Dividing by the rounded weights makes up for losing that.
    fn account_for_rounding(&self, weights: &Fragments, sums: [F32; 2], alarmed: [Pred; 2]) {
        for (row, rounded) in row_sums(&weights.widen(self.half)).into_iter().enumerate() {
            self.excess[row].set(self.excess[row] + alarmed[row].select(rounded - sums[row], 0.0));
            self.alarm[row].set(alarmed[row].any_in_quad().select(self.alarm_level(row), self.alarm[row]));
        }
    }

    fn alarm_level(&self, row: usize) -> F32 {
        (quad_sum(self.sum[row]) * DOMINANT_SHARE).max(self.headroom.unit.exp2()).min(self.headroom.limit.exp2())
    }
}

fn row_maxima(block: &Accumulator) -> [F32; 2] {
    block.reduce_rows(F32::max).map(|max| max.reduce_quad(F32::max))
}

/// The thread's own share of each row's sum.
fn row_sums(block: &Accumulator) -> [F32; 2] {
    block.reduce_rows(|a, b| a + b)
}

fn quad_sum(share: F32) -> F32 {
    share.reduce_quad(|a, b| a + b)
}
