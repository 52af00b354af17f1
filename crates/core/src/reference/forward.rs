//! The output and the LSE.

use super::inputs::{Head, Inputs, Row, Weight};
use super::precision::Precision;
use crate::{Addresses, DType, Operand, Problem};

/// The results of [`forward`].
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// The output, contiguous as `[B, H, tokens, Dv]`.
    pub out: Vec<f64>,
    /// The natural logarithm of each row's softmax denominator, contiguous as `[B, H, tokens]`.
    pub lse: Vec<f64>,
}

/// Computes attention one row at a time.
///
/// With `rounding`, it computes as a framework's unfused attention does in that type: sums run in float32, and
/// scores, weights and the output are rounded to the type. Its error is the yardstick for the back ends' accuracy.
///
/// # Safety
///
/// Each input of `problem` must be readable host memory at its address, laid out as its view says. The addresses of
/// the outputs are not used.
pub unsafe fn forward(problem: &Problem, addresses: &Addresses, rounding: Option<DType>) -> Output {
    // SAFETY: the caller's promise.
    let inputs = unsafe { Inputs::new(problem, addresses) };
    let precision = Precision(rounding.unwrap_or(DType::F64));
    let (rows, width) = (problem.views[Operand::Q].shape[..3].iter().product(), problem.v_width());
    let mut output = Output { lse: vec![f64::NEG_INFINITY; rows], out: vec![0.0; rows * width] };

    for head in inputs.heads() {
        for i in 0..head.queries.len() {
            let (row, Row { weights, lse, .. }) = (head.first_query_row + i, inputs.row(&head, i, precision));
            output.lse[row] = lse;
            average(&head, &weights, &mut output.out[row * width..][..width], precision);
        }
    }
    output
}

/// Adds the weighted values to a zeroed `out`.
pub(super) fn average(head: &Head, weights: &[Weight], out: &mut [f64], precision: Precision) {
    for Weight { key, softmax, gain, .. } in weights {
        precision.accumulate(out, precision.round(softmax * gain), &head.values[*key]);
    }
    out.iter_mut().for_each(|sum| *sum = precision.round(*sum));
}
