//! Rounding as a framework's unfused operations do.

use half::{bf16, f16};

use crate::DType;

/// The type that intermediate results are rounded to.
#[derive(Clone, Copy)]
pub struct Precision(pub DType);

impl Precision {
    pub fn round(self, x: f64) -> f64 {
        match self.0 {
            DType::F16 => f16::from_f64(x).into(),
            DType::BF16 => bf16::from_f64(x).into(),
            DType::F32 => (x as f32).into(),
            _ => x,
        }
    }

    /// Brings a finite float64 into float32's range, unless this is float64.
    pub fn saturate(self, x: f64) -> f64 {
        if x.is_finite() && self.0 != DType::F64 { x.clamp(f32::MIN.into(), f32::MAX.into()) } else { x }
    }

    /// Rounds an input, which stays finite if it was.
    pub fn narrow(self, x: f64) -> f64 {
        self.round(self.saturate(x))
    }

    pub fn of_sums(self) -> Self {
        if self.0 == DType::F64 { self } else { Self(DType::F32) }
    }

    pub fn sum(self, terms: impl Iterator<Item = f64>) -> f64 {
        terms.fold(0.0, |sum, term| self.round(sum + term))
    }

    /// One element of a matrix product.
    pub fn dot(self, a: &[f64], b: &[f64]) -> f64 {
        self.round(self.of_sums().sum(a.iter().zip(b).map(|(a, b)| a * b)))
    }

    /// Adds `factor` times `terms` to sums that are still to be rounded.
    pub fn accumulate(self, sums: &mut [f64], factor: f64, terms: &[f64]) {
        let wide = self.of_sums();
        sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum = wide.round(*sum + factor * term));
    }
}
