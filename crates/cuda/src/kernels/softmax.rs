//! The online softmax, which looks for a row's maximum in its first block and seldom afterwards.
//!
//! Later blocks are exponentiated against that stale maximum. Their sums, needed anyway, show the two cases in which
//! it must move: a weight too large for its type, and one so dominant that its rounding would show, whereas that of a
//! true maximum is exact. Every decision is a row's own, so its bits never depend on its neighbours.

use std::f32::consts::LN_2;
use std::f64::consts::LOG2_E;

use rapt_ptx::ir::Half;
use rapt_ptx::*;

/// Up to this exponent, folding the maximum into one multiply-add leaves the largest weight exact once it is rounded.
const MODERATE_EXPONENT: f32 = 4096.0;
/// A weight is dominant from this fraction of the row's sum so far. Less is more accurate, and slower on peaked scores.
const DOMINANT_SHARE: f32 = 0.15;
/// A thread sees a quarter of each row, so the row's sum grows by about four times its own. This errs low.
const ALARM_GROWTH: f32 = 3.0 * DOMINANT_SHARE;
/// The most weights that a thread has of one row of a block.
const MOST_WEIGHTS: f32 = 64.0;

/// Where weights sit in their type's range.
#[derive(Clone, Copy)]
struct Headroom {
    /// The exponent of the weight of a score equal to the stale maximum.
    unit: f32,
    /// The most that a thread's weights of one block may add up to.
    limit: f32,
}

impl Headroom {
    fn of(half: Half) -> Self {
        match half {
            // Taking the room from below means that the output overflows no sooner than with a true maximum.
            Half::BF16 => Self { unit: -24.0, limit: 0.0625 },
            // There is no room below, and values are too small to overflow the output.
            Half::F16 => Self { unit: 0.0, limit: 32768.0 },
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
    scale: Scale,
    max: [F32; 2],
    /// The folded offset, or +∞ so that the quick way overflows.
    quick_offset: [F32; 2],
    /// The thread's share of the sum of weights.
    sum: [F32; 2],
    /// Above this, the thread's share of a block may hold a dominant weight.
    alarm: [F32; 2],
}

/// What a thread's two rows come to.
#[derive(Clone, Copy)]
pub struct Totals {
    /// Normalise the output; infinite for a row that saw no key.
    pub factors: [F32; 2],
    /// This and the saved statistics below are of one row only: see [`Totals::own_row`].
    pub lse: F32,
    pub reference: F32,
    pub log_sum: F32,
}

impl Totals {
    /// The `lse`, `reference` and `log_sum` of a row that saw no key.
    const BLANK: [f32; 3] = [f32::NEG_INFINITY, 0.0, f32::NEG_INFINITY];

    /// The totals of rows that saw no key.
    pub fn blank() -> Self {
        let [lse, reference, log_sum] = Self::BLANK.map(var);
        Self { factors: [var(f32::INFINITY), var(f32::INFINITY)], lse, reference, log_sum }
    }

    pub fn set(self, other: Self) {
        (0..2).for_each(|row| self.factors[row].set(other.factors[row]));
        self.statistics().into_iter().zip(other.statistics()).for_each(|(own, value)| own.set(value));
    }

    /// Fills the rows that are padding or saw no key with `filler`, which is 0 or NaN, and makes their totals match.
    pub fn clear_blank_rows(self, out: &Accumulator, is_padding: [Pred; 2], filler: impl FnOnce() -> F32) {
        let is_blank = [0, 1].map(|row| self.factors[row].eq(f32::INFINITY) | is_padding[row]);
        // Multiplying by zero would not do: these rows may hold NaN.
        rarely((is_blank[0] | is_blank[1]).any_in_warp(), || {
            let filler = filler();
            out.update(|value, row, _| is_blank[row].select(filler, value));
            (0..2).for_each(|row| self.factors[row].set(is_blank[row].select(0.0, self.factors[row])));
            let is_blank = Self::own_row(is_blank.map(|is_blank| is_blank.select(1, 0))).eq(1);
            for (own, blank) in self.statistics().into_iter().zip(Self::BLANK) {
                own.set(is_blank.select(filler + blank, own));
            }
        });
    }

    /// The entry of `rows` for the row whose statistics this lane has: the first in even lanes, the second in odd ones.
    pub fn own_row<T: Scalar>(rows: [Reg<T>; 2]) -> Reg<T> {
        (lane() & 1).eq(0).select(rows[0], rows[1])
    }

    /// The value that the lane with the statistics of the thread's first or second row has.
    pub fn of_row(value: F32, row: i32) -> F32 {
        value.in_lane((lane() & !1) + row)
    }

    pub fn statistics(self) -> [F32; 3] {
        [self.lse, self.reference, self.log_sum]
    }
}

/// What scores are still to be multiplied by.
#[derive(Clone, Copy)]
pub struct Scale {
    pub natural: F32,
    /// Times log₂e. As a launch argument, it spares every score a register read.
    pub binary: F32,
}

impl Scale {
    pub fn declare<C>(
        parameters: &mut Parameters<C>,
        scale: impl Fn(&C) -> f64 + Copy + Send + Sync + 'static,
    ) -> Self {
        let [natural, binary] = [1.0, LOG2_E].map(|base| parameters.scalar(move |call| (scale(call) * base) as f32));
        Self { natural, binary }
    }
}

impl Softmax {
    /// Starts from the first block of scores, which are still to be multiplied by `scale`, and leaves its weights in
    /// `weights`.
    pub fn start(half: Half, scale: Scale, scores: &Accumulator, weights: &Fragments) -> Self {
        let softmax = Self::undefined(half, scale);
        softmax.restart(scores, weights);
        softmax
    }

    /// A softmax that is yet to be given its first block, by [`Softmax::restart`].
    pub fn undefined(half: Half, scale: Scale) -> Self {
        let [max, quick_offset, sum, alarm] = [(); 4].map(|()| [Reg::undefined(), Reg::undefined()]);
        Self { half, headroom: Headroom::of(half), scale, max, quick_offset, sum, alarm }
    }

    /// Like [`Softmax::start`], in the same registers.
    pub fn restart(&self, scores: &Accumulator, weights: &Fragments) {
        self.max.into_iter().zip(scores.reduce_rows(F32::max)).for_each(|(max, own)| max.set(quad_max(own)));
        self.exponentiate_with_care(scores, weights, self.sum);
        // A share of the second block is about a quarter of this sum, so a lower alarm would go off on flat scores.
        (0..2).for_each(|row| self.alarm[row].set(quad_sum(self.sum[row])));
    }

    /// Takes in a later block, and leaves its weights in `weights`. If a maximum moves, the output so far must be
    /// multiplied by the factors that `rescale` is given.
    pub fn step(&self, scores: &Accumulator, weights: &Fragments, rescale: impl FnOnce([F32; 2])) {
        let sums = self.exponentiate(scores, self.quick_offset, weights);
        let alarmed = [0, 1].map(|row| !sums[row].le(self.alarm[row].min(self.headroom.limit)));
        rarely((alarmed[0] | alarmed[1]).any_in_warp(), || {
            let own_max = scores.reduce_rows(F32::max);
            let block_max = [0, 1].map(|row| quad_max(alarmed[row].select(own_max[row], f32::NEG_INFINITY)));
            let rises = [0, 1].map(|row| {
                let dominant = quad_sum(self.sum[row]) * DOMINANT_SHARE;
                let bound = dominant.min(self.headroom.limit / MOST_WEIGHTS).max(self.headroom.unit.exp2());
                self.alarm[row].set(alarmed[row].select(self.alarm[row].max(bound), self.alarm[row]));
                !block_max[row].mul_add(self.scale.binary, self.quick_offset[row]).exp2().le(bound)
            });
            rarely((rises[0] | rises[1]).any_in_warp(), || {
                let was_blank = self.max.map(|max| max.eq(f32::NEG_INFINITY));
                rescale(self.raise_maxima(block_max, rises));
                self.exponentiate_with_care(scores, weights, sums);
                // A row whose first keys come late goes on exactly as if it had started here.
                rarely((was_blank[0] | was_blank[1]).any_in_warp(), || {
                    for (row, sum) in sums.into_iter().enumerate() {
                        for (own, fresh) in [(self.alarm[row], quad_sum(sum)), (self.sum[row], sum), (sum, var(0.0))] {
                            own.set(was_blank[row].select(fresh, own));
                        }
                    }
                });
            });
        });
        for (row, sum) in sums.into_iter().enumerate() {
            self.sum[row].set(self.sum[row] + sum);
            self.alarm[row].set(sum.mul_add(ALARM_GROWTH, self.alarm[row]));
        }
    }

    /// Like [`Softmax::step`], but always finds the true maxima. That is quicker where they move in most blocks.
    pub fn step_eagerly(&self, scores: &Accumulator, weights: &Fragments, rescale: impl FnOnce([F32; 2])) {
        let (old, block_max) = (self.max.map(var), scores.reduce_rows(F32::max).map(quad_max));
        (0..2).for_each(|row| self.max[row].set(old[row].max(block_max[row])));
        let offsets = self.max.map(|max| self.folded_offset(max));
        let factors = [0, 1].map(|row| (offsets[row] - self.quick_offset[row]).exp2());
        (0..2).for_each(|row| self.quick_offset[row].set(offsets[row]));
        // An old maximum that was not folded then lies so far below that its factor is rightly zero.
        let is_plain = offsets.map(|offset| offset.abs().le(MODERATE_EXPONENT - 256.0));
        rarely((!(is_plain[0] & is_plain[1])).any_in_warp(), || {
            for (row, offset) in self.subtract_maxima(scores).into_iter().enumerate() {
                offsets[row].set(offset);
                factors[row].set(self.factor(old[row], self.max[row]));
            }
        });
        rescale(factors);
        for (row, sum) in self.exponentiate(scores, offsets, weights).into_iter().enumerate() {
            self.sum[row].set(self.sum[row].mul_add(factors[row], sum));
        }
    }

    pub fn totals(&self) -> Totals {
        let (max, sums) = (Totals::own_row(self.max), self.sum.map(quad_sum));
        let Reference { subtrahend, offset, .. } = self.reference(max);
        let exponent_of_max = (max - subtrahend).mul_add(self.scale.binary, offset);
        let log_sum = (Totals::own_row(sums).log2() - exponent_of_max) * LN_2;
        Totals { factors: sums.map(F32::recip), lse: max.mul_add(self.scale.natural, log_sum), reference: max, log_sum }
    }

    fn folded_offset(&self, max: F32) -> F32 {
        (-max).mul_add(self.scale.binary, self.headroom.unit)
    }

    fn reference(&self, max: F32) -> Reference {
        let offset = self.folded_offset(max);
        let is_folded = offset.abs().le(MODERATE_EXPONENT);
        let subtrahend = (is_folded | max.eq(f32::NEG_INFINITY)).select(0.0, max);
        Reference { subtrahend, offset: is_folded.select(offset, self.headroom.unit), is_folded }
    }

    /// Sets `weights`, and returns the thread's share of each row's sum.
    fn exponentiate(&self, scores: &Accumulator, offsets: [F32; 2], weights: &Fragments) -> [F32; 2] {
        let exact = scores.map(|score, row, _| score.mul_add(self.scale.binary, offsets[row]).exp2());
        weights.set(&exact.round(self.half));
        row_sums(&exact)
    }

    /// Copes with new maxima, however large. A row whose maximum is folded gets the same bits as the quick way.
    fn exponentiate_with_care(&self, scores: &Accumulator, weights: &Fragments, sums: [F32; 2]) {
        let found = self.exponentiate(scores, self.subtract_maxima(scores), weights);
        (0..2).for_each(|row| sums[row].set(found[row]));
    }

    /// Subtracts the maxima that are too large to fold, and returns the offsets.
    fn subtract_maxima(&self, scores: &Accumulator) -> [F32; 2] {
        let references = self.max.map(|max| self.reference(max));
        rarely((!(references[0].is_folded & references[1].is_folded)).any_in_warp(), || {
            scores.update(|score, row, _| score - references[row].subtrahend);
        });
        for (row, reference) in references.into_iter().enumerate() {
            self.quick_offset[row].set(reference.is_folded.select(reference.offset, f32::INFINITY));
        }
        references.map(|reference| reference.offset)
    }

    /// What a row's earlier weights are multiplied by when its maximum moves.
    fn factor(&self, old_max: F32, new_max: F32) -> F32 {
        let (old, new) = (self.reference(old_max), self.reference(new_max));
        let exponent = (old.subtrahend - new.subtrahend).mul_add(self.scale.binary, new.offset - old.offset);
        old_max.eq(f32::NEG_INFINITY).select(0.0, exponent.exp2())
    }

    /// Moves the maxima of the rows that `rise`, and returns what that multiplies earlier weights by.
    fn raise_maxima(&self, block_max: [F32; 2], rise: [Pred; 2]) -> [F32; 2] {
        [0, 1].map(|row| {
            let old_max = self.max[row];
            let new_max = rise[row].select(old_max.max(block_max[row]), old_max);
            let factor = self.factor(old_max, new_max);
            self.max[row].set(new_max);
            self.sum[row].set(self.sum[row] * factor);
            self.alarm[row]
                .set(rise[row].select((self.alarm[row] * factor).max(self.headroom.unit.exp2()), self.alarm[row]));
            factor
        })
    }
}

fn quad_max(own: F32) -> F32 {
    own.reduce_quad(F32::max)
}

/// The thread's own share of each row's sum.
fn row_sums(block: &Accumulator) -> [F32; 2] {
    block.reduce_rows(|a, b| a + b)
}

fn quad_sum(share: F32) -> F32 {
    share.reduce_quad(|a, b| a + b)
}
