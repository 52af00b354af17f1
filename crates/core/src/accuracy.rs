//! The accuracy rule: how far a result may be from float64.

use std::cell::LazyCell;
use std::fmt;

use half::{bf16, f16};

use crate::{Addresses, DType, Operand, Operands, Problem, reference};

/// How a result compares with plain attention in float64. Errors are absolute, and infinite for a stray NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Accuracy {
    /// The result: the output, or a gradient.
    pub operand: Operand,
    /// The largest error in it.
    pub max_error: f64,
    /// Where that error is, as batch entry, head, token slot and column.
    pub worst: [usize; 4],
    /// The largest error of unfused attention in the inputs' type, or in bfloat16 where float16 overflows.
    pub plain_error: f64,
    /// The largest error that a gradient inherits from the rounding of the output; zero for the output itself.
    pub inherited_error: f64,
    /// What rounding the largest element to the inputs' type can change it by.
    pub rounding: f64,
    /// The largest error in the LSE, divided by `1 + |LSE|`; zero unless the call computes one.
    pub lse_error: f64,
    /// How many elements were left out, because the inputs make them NaN or infinite in float64 too.
    pub undefined: usize,
}

impl Accuracy {
    /// The largest error that the rule accepts: twice that of unfused attention, plus one rounding.
    ///
    /// A gradient gets three times that error, or three times the inherited one if that is larger. It is where rows
    /// have one dominant key, and unfused attention is exact because its terms cancel.
    pub fn allowed(&self) -> f64 {
        let factor = if self.operand == Operand::Out { 2.0 } else { 3.0 };
        factor * self.plain_error.max(self.inherited_error) + self.rounding
    }

    /// Whether the result keeps to the rule.
    pub fn passes(&self) -> bool {
        self.max_error <= self.allowed()
    }

    /// Judges the output and the LSE that a forward pass left.
    ///
    /// # Safety
    /// Each address is that of a readable host tensor, laid out as `problem` says.
    pub unsafe fn of_output(problem: &Problem, addresses: &Addresses) -> Self {
        // SAFETY: the caller vouches for the addresses.
        let compute = |rounding| unsafe { reference::forward(problem, addresses, rounding) };
        // SAFETY: likewise.
        let [out, lse] = [Operand::Out, Operand::Lse].map(|operand| unsafe { read(problem, addresses, operand) });
        let exact = compute(None);
        Self {
            lse_error: lse.into_iter().zip(exact.lse).map(|(lse, exact)| lse_error(lse, exact)).fold(0.0, f64::max),
            ..Self::new(problem, Operand::Out, &out, &exact.out, |dtype| compute(Some(dtype)).out)
        }
    }

    /// Judges each gradient that a backward pass left.
    ///
    /// # Safety
    /// As for [`Accuracy::of_output`].
    ///
    /// # Panics
    /// If `problem` is not a backward pass.
    pub unsafe fn of_gradients(problem: &Problem, addresses: &Addresses) -> Operands<Self> {
        // SAFETY: the caller vouches for the addresses.
        let compute = |rounding| unsafe { reference::backward(problem, addresses, rounding) };
        // SAFETY: likewise.
        let inherited = unsafe { reference::inherited_error(problem, addresses) };
        let (native, wider) = (compute(Some(problem.dtype())), LazyCell::new(|| compute(Some(DType::BF16))));
        compute(None).map(|operand, exact| {
            // Large inputs have gradients past float16's range, and overflowing is then right.
            let most = if problem.views[operand].dtype == DType::F16 { f16::MAX.into() } else { f64::INFINITY };
            let clamped = |values: &[f64]| values.iter().map(|x| x.clamp(-most, most)).collect::<Vec<_>>();
            let plain = |dtype| clamped(if dtype == problem.dtype() { &native[operand] } else { &wider[operand] });
            // SAFETY: as above.
            let result = unsafe { read(problem, addresses, operand) };
            Self {
                inherited_error: largest(&inherited[operand]),
                ..Self::new(problem, operand, &clamped(&result), &clamped(exact), plain)
            }
        })
    }

    /// `plain` gives unfused attention's result in a type.
    fn new(
        problem: &Problem,
        operand: Operand,
        result: &[f64],
        exact: &[f64],
        plain: impl Fn(DType) -> Vec<f64>,
    ) -> Self {
        let error_in = |dtype| largest_error(&plain(dtype), exact).1;
        let plain_error = match error_in(problem.dtype()) {
            f64::INFINITY => error_in(DType::BF16),
            error => error,
        };
        let (view, (position, max_error)) = (problem.views[operand], largest_error(result, exact));
        Self {
            operand,
            max_error,
            worst: view.indices().nth(position).unwrap_or_default(),
            // Where unfused attention fails outright it excuses nothing.
            plain_error: if plain_error.is_finite() { plain_error } else { 0.0 },
            inherited_error: 0.0,
            // A bias, and so its gradient, may have a narrower type than the inputs.
            rounding: rounding(problem.dtype(), largest(exact)).max(rounding(view.dtype, largest(exact))),
            lse_error: 0.0,
            undefined: exact.iter().filter(|x| !x.is_finite()).count(),
        }
    }
}

impl fmt::Display for Accuracy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { max_error, plain_error, inherited_error, undefined, .. } = self;
        write!(f, "max error {max_error:.2e}; unfused attention has {plain_error:.2e}")?;
        if inherited_error > plain_error {
            write!(f, " and rounding the output gives {inherited_error:.2e}")?;
        }
        write!(f, ", so the limit is {:.2e}", self.allowed())?;
        if *undefined > 0 {
            write!(f, "; {undefined} outputs are NaN or infinite in float64 too")?;
        }
        Ok(())
    }
}

/// The elements of an operand; none if the call does not have it.
///
/// # Safety
/// Its address is that of a readable host tensor, laid out as `problem` says.
unsafe fn read(problem: &Problem, addresses: &Addresses, operand: Operand) -> Vec<f64> {
    let Some(view) = problem.views.get(operand) else { return Vec::new() };
    // SAFETY: the caller vouches for the address, and the indices are the view's own.
    view.indices().map(|index| unsafe { view.read(addresses[operand], index) }).collect()
}

/// The largest finite magnitude.
fn largest(values: &[f64]) -> f64 {
    values.iter().filter(|x| x.is_finite()).fold(0.0, |largest, x| x.abs().max(largest))
}

/// The position and size of the largest error among the elements whose exact value is finite.
fn largest_error(result: &[f64], exact: &[f64]) -> (usize, f64) {
    let errors = result.iter().zip(exact).map(|(&x, &exact)| if exact.is_finite() { distance(x, exact) } else { 0.0 });
    errors.enumerate().fold((0, 0.0), |worst, error| if error.1 > worst.1 { error } else { worst })
}

fn lse_error(lse: f64, exact: f64) -> f64 {
    if exact.is_nan() || lse == exact { 0.0 } else { distance(lse, exact) / (1.0 + exact.abs().min(f64::MAX)) }
}

fn distance(a: f64, b: f64) -> f64 {
    if a.is_nan() { f64::INFINITY } else { (a - b).abs() }
}

/// A bound on half the gap between neighbouring values of `dtype`, up to `magnitude`.
fn rounding(dtype: DType, magnitude: f64) -> f64 {
    let smallest_normal = match dtype {
        DType::F16 => f16::MIN_POSITIVE.into(),
        DType::BF16 => bf16::MIN_POSITIVE.into(),
        _ => f32::MIN_POSITIVE.into(),
    };
    magnitude.max(smallest_normal) * dtype.rounding()
}
