//! The functions of a score expression that take more than one instruction.

use std::f32::consts::{FRAC_1_PI, LN_2, LOG2_E, PI};

use rapt_core::TANH_SERIES;
use rapt_ptx::*;

/// What rounding log₂e and π to float32 leaves over.
const LOG2_E_REST: f32 = (std::f64::consts::LOG2_E - LOG2_E as f64) as f32;
const PI_REST: f32 = (std::f64::consts::PI - PI as f64) as f32;
/// The Taylor series of the sine, from x¹³ down to x³.
const SINE_SERIES: [f32; 6] =
    [1.0 / 6227020800.0, -1.0 / 39916800.0, 1.0 / 362880.0, -1.0 / 5040.0, 1.0 / 120.0, -1.0 / 6.0];

pub fn exp(x: F32) -> F32 {
    // Past this, the result is zero or infinite anyway, and an infinite exponent would leave NaN over.
    let x = x.abs().gt(200.0).select(x.max(-200.0).min(200.0), x);
    let exponent = x * LOG2_E;
    let rest = x.mul_add(LOG2_E_REST, x.mul_add(LOG2_E, -exponent));
    exponent.exp2() * rest.mul_add(LN_2, 1.0)
}

pub fn ln(x: F32) -> F32 {
    // The instruction's error is absolute, so near 1 the series of 2·atanh takes over.
    let ratio = (x - 1.0) / (x + 1.0);
    let near = odd_series(ratio, [1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0]) * 2.0;
    let is_subnormal = x.lt(f32::MIN_POSITIVE);
    let far = is_subnormal.select(x * 2f32.powi(24), x).log2() - is_subnormal.select(24.0, 0.0);
    ratio.abs().lt(0.25).select(near, far * LN_2)
}

/// The hyperbolic tangents of some values. The instruction is off by 1e-5, which shows in the LSE; and small
/// arguments, as under a cap, cost little more this way.
pub fn tanh(values: &[F32]) -> Vec<F32> {
    let (bound, series) = TANH_SERIES;
    let results: Vec<_> = values.iter().map(|&x| odd_series(x, series)).collect();
    let largest = values[1..].iter().fold(values[0].abs(), |largest, x| largest.max(x.abs()));
    rarely(largest.ge(bound).any_in_warp(), || {
        for (&x, result) in values.iter().zip(&results) {
            let large = ((x * (2.0 * LOG2_E)).exp2() + 1.0).recip().mul_add(-2.0, 1.0);
            result.set(x.abs().ge(bound).select(large, *result));
        }
    });
    results
}

/// The sine of `x` plus this many half turns, from 0 to ½.
pub fn sine(x: F32, phase: f32) -> F32 {
    let half_turns = x.mul_add(FRAC_1_PI, phase + 0.5).floor();
    let taken = -(half_turns - phase);
    let angle = taken.mul_add(PI_REST, taken.mul_add(PI, x));
    // Huge arguments leave a meaningless angle, which must still have a sine.
    let sine = odd_series(angle.abs().gt(2.0).select(2.0, angle), SINE_SERIES);
    (half_turns.to_int() & 1).eq(0).select(sine, -sine)
}

/// `x + c·x³ + …`, with the coefficients from the highest power down.
fn odd_series<const N: usize>(x: F32, coefficients: [f32; N]) -> F32 {
    let square = x * x;
    let series = coefficients[1..].iter().fold(var(coefficients[0]), |sum, &next| sum.mul_add(square, next));
    (series * square).mul_add(x, x)
}

/// A divisor of either sign, prepared so that dividing takes a few instructions.
#[derive(Clone, Copy)]
pub struct SignedDivisor {
    value: I32,
    /// Its magnitude, or the largest number for zero, whose quotients are all zero.
    size: U32,
    reciprocal: U32,
}

impl SignedDivisor {
    pub fn declare<C>(
        parameters: &mut Parameters<C>,
        value: impl Fn(&C) -> i32 + Copy + Send + Sync + 'static,
    ) -> Self {
        let size = move |call: &C| value(call).unsigned_abs().wrapping_sub(1).saturating_add(1);
        Self {
            value: parameters.scalar(value),
            size: parameters.scalar(size),
            reciprocal: parameters.scalar(move |call| u32::MAX / size(call)),
        }
    }

    pub fn new(value: I32) -> Self {
        let size = value.eq(0).select(u32::MAX, value.abs().cast::<u32>());
        Self { value, size, reciprocal: var(u32::MAX) / size }
    }

    /// The quotient, rounded toward zero.
    pub fn divide(self, number: I32) -> I32 {
        let size: U32 = number.abs().cast();
        // For sizes up to 2³¹, this is low by at most one.
        let estimate = size.mul_high(self.reciprocal);
        let quotient: I32 = (size - estimate * self.size).ge(self.size).select(estimate + 1, estimate).cast();
        (number ^ self.value).lt(0).select(var(0) - quotient, quotient)
    }
}
