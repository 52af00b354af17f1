//! The floats over which appending and merging are defined, so that every back end runs one definition.

use std::ops::{Add, Mul, Sub};

/// A float32: a number on the CPU, a register in a GPU kernel.
pub trait Real: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    /// The number `value`.
    fn constant(value: f32) -> Self;
    /// The larger number; a NaN is ignored.
    fn max(self, other: Self) -> Self;
    /// `e` to this power.
    fn exp(self) -> Self;
    /// The natural logarithm.
    fn ln(self) -> Self;
    /// The reciprocal.
    fn recip(self) -> Self;
    /// The product, which is zero if `self` is, even where `other` is not finite.
    fn weigh(self, other: Self) -> Self;
}

impl Real for f32 {
    #[inline(always)]
    fn constant(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        self.max(other)
    }

    fn exp(self) -> Self {
        self.exp()
    }

    fn ln(self) -> Self {
        self.ln()
    }

    #[inline(always)]
    fn recip(self) -> Self {
        self.recip()
    }

    #[inline(always)]
    fn weigh(self, other: Self) -> Self {
        if self == 0.0 { 0.0 } else { self * other }
    }
}
