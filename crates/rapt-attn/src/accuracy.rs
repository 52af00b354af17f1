//! The accuracy rule: how far a result may be from float64.

use std::fmt;

use rapt_core::reference;

use crate::{Addresses, DType, Operand, Problem};

/// How a result compares with plain attention in float64. Errors are absolute, and infinite for a stray NaN.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Accuracy {
    /// The largest error in the output.
    pub max_error: f64,
    /// Where that error is, as batch entry, head, token slot and column.
    pub worst: [usize; 4],
    /// The largest error of unfused attention in the inputs' type, or in bfloat16 where float16 overflows.
    pub plain_error: f64,
    /// What rounding the largest output to the inputs' type can change it by.
    pub rounding: f64,
    /// The largest error in the LSE, divided by `1 + |LSE|`; zero if the call has none.
    pub lse_error: f64,
    /// How many outputs were left out, because the inputs make them NaN or infinite in float64 too.
    pub undefined: usize,
}

impl Accuracy {
    /// The largest error that the rule accepts: twice that of unfused attention, plus one rounding.
    pub fn allowed(&self) -> f64 {
        2.0 * self.plain_error + self.rounding
    }

    /// Whether the output keeps to the rule.
    pub fn passes(&self) -> bool {
        self.max_error <= self.allowed()
    }

    /// # Safety
    /// Each address is that of a readable host tensor, laid out as `problem` says.
    pub(crate) unsafe fn measure(problem: &Problem, addresses: &Addresses) -> Self {
        // SAFETY: the caller vouches for the addresses.
        let compute = |rounding| unsafe { reference::forward(problem, addresses, rounding) };
        let result = |operand| {
            let (view, address) = (problem.views[operand], addresses[operand]);
            // SAFETY: the caller vouches for the address, and the indices are the view's own.
            view.indices().map(move |index| unsafe { view.read(address, index) })
        };

        let exact = compute(None);
        let defined = || exact.out.iter().filter(|x| x.is_finite());
        let error_in = |dtype| largest_error(compute(Some(dtype)).out, &exact.out).1;
        let plain_error = match error_in(problem.dtype()) {
            f64::INFINITY => error_in(DType::BF16),
            error => error,
        };
        let (position, max_error) = largest_error(result(Operand::Out), &exact.out);
        let lse = problem.views.get(Operand::Lse).into_iter().flat_map(|_| result(Operand::Lse));
        Self {
            max_error,
            worst: problem.views[Operand::Out].indices().nth(position).unwrap_or_default(),
            // Where unfused attention fails outright it excuses nothing.
            plain_error: if plain_error.is_finite() { plain_error } else { 0.0 },
            rounding: rounding(problem.dtype(), defined().fold(0.0, |largest, x| x.abs().max(largest))),
            lse_error: lse.zip(&exact.lse).map(|(lse, &exact)| lse_error(lse, exact)).fold(0.0, f64::max),
            undefined: exact.out.len() - defined().count(),
        }
    }
}

impl fmt::Display for Accuracy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { max_error, plain_error, undefined, .. } = self;
        write!(
            f,
            "max error {max_error:.2e}; unfused attention has {plain_error:.2e}, so the limit is {:.2e}",
            self.allowed()
        )?;
        if *undefined > 0 {
            write!(f, "; {undefined} outputs are NaN or infinite in float64 too")?;
        }
        Ok(())
    }
}

/// The position and size of the largest error among the elements whose exact value is finite.
fn largest_error(result: impl IntoIterator<Item = f64>, exact: &[f64]) -> (usize, f64) {
    let errors =
        result.into_iter().zip(exact).map(|(x, &exact)| if exact.is_finite() { distance(x, exact) } else { 0.0 });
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
    let (epsilon, smallest_normal): (f64, f64) = match dtype {
        DType::F16 => (half::f16::EPSILON.into(), half::f16::MIN_POSITIVE.into()),
        DType::BF16 => (half::bf16::EPSILON.into(), half::bf16::MIN_POSITIVE.into()),
        _ => (f32::EPSILON.into(), f32::MIN_POSITIVE.into()),
    };
    magnitude.max(smallest_normal) * epsilon / 2.0
}
