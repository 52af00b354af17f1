//! The gradients.

use std::collections::BTreeMap;

use super::forward::average;
use super::inputs::{Inputs, Row, Weight};
use super::precision::Precision;
use crate::Operand::{DBias, DK, DLse, DOut, DQ, DSinks, DV};
use crate::{Addresses, DType, Operand, Operands, Pass, Problem};

/// An entry for each gradient that a problem asks for, contiguous along its view's axes.
pub type Gradients = Operands<Vec<f64>>;

/// Differentiates [`forward`](super::forward()) one step at a time, as a framework does, with the same `rounding`.
/// It reads neither the output nor the saved statistics.
///
/// # Safety
///
/// As for [`forward`](super::forward()).
///
/// # Panics
///
/// If `problem` is not a backward pass.
pub unsafe fn backward(problem: &Problem, addresses: &Addresses, rounding: Option<DType>) -> Gradients {
    // SAFETY: the caller's promise.
    let inputs = unsafe { Inputs::new(problem, addresses) };
    let precision = Precision(rounding.unwrap_or(DType::F64));
    let mut sums = Sums::new(problem);
    for head in inputs.heads() {
        let incoming = |operand| inputs.rows(operand, head.sequence, head.index, head.query_slots.clone());
        let dlse = problem.has(DLse).then(|| incoming(DLse));
        for (i, dout) in incoming(DOut).iter().enumerate() {
            let Row { weights, sink, .. } = inputs.row(&head, i, precision);
            let dweight =
                |weight: &Weight| precision.round(precision.dot(dout, &head.values[weight.key]) * weight.gain);
            let dweights: Vec<_> = weights.iter().map(dweight).collect();
            let mean = precision.of_sums().sum(weights.iter().zip(&dweights).map(|(weight, d)| weight.softmax * d));
            let dlse = dlse.as_ref().map_or(0.0, |rows| rows[i][0]);
            let dlogit = |softmax: f64, dweight: f64| {
                let through_softmax = precision.round(softmax * precision.of_sums().round(dweight - mean));
                precision.round(through_softmax + precision.round(softmax * dlse))
            };

            precision.accumulate(sums.element(DSinks, [0, head.index, 0, 0]), dlogit(sink, 0.0), &[1.0]);
            for (&Weight { key, softmax, gain, ref score }, dweight) in weights.iter().zip(dweights) {
                let dscore = dlogit(softmax, dweight);
                let dproduct = precision.round(precision.round(dscore * score.slope) * problem.scale);
                precision.accumulate(sums.row(DQ, head.first_query_row + i), dproduct, &head.keys[key]);
                precision.accumulate(sums.row(DK, head.first_key_row + key), dproduct, &head.queries[i]);
                precision.accumulate(sums.row(DV, head.first_key_row + key), precision.round(softmax * gain), dout);
                precision.accumulate(
                    sums.element(DBias, [head.sequence, head.index, i, key]),
                    dscore,
                    &[score.bias_slope],
                );
                for &(table, index, partial) in &score.elements {
                    precision.accumulate(sums.element(gradient_of(table), index), dscore, &[partial]);
                }
            }
        }
    }
    sums.finish(|operand, sum| match operand.primal() {
        // These may be wider than the inputs, and their gradients are rounded to their own types.
        Some(primal) if rounding.is_some() && !matches!(operand, DQ | DK | DV) => {
            Precision(problem.views[primal].dtype).round(sum)
        }
        _ => precision.round(sum),
    })
}

/// How far rounding the output moves each element of the gradients, with the rows' errors taken as independent.
///
/// A fused backward pass gets the softmax's mean gradient from `dout·out`, and so inherits that error even where a row
/// has one dominant key and unfused attention's terms cancel exactly.
///
/// # Safety
///
/// As for [`forward`](super::forward()).
///
/// # Panics
///
/// If `problem` is not a backward pass.
pub unsafe fn inherited_error(problem: &Problem, addresses: &Addresses) -> Gradients {
    // SAFETY: the caller's promise.
    let inputs = unsafe { Inputs::new(problem, addresses) };
    let exact = Precision(DType::F64);
    let sum_rounding = DType::F32.rounding() * (problem.v_width() as f64).sqrt();
    let relative = problem.dtype().rounding().max(sum_rounding);
    let squared = |row: &[f64]| row.iter().map(|x| x * x).collect::<Vec<_>>();
    let spans_keys = problem.views.get(DBias).is_some_and(|view| view.shape[3] == 1);

    let mut squares = Sums::new(problem);
    for head in inputs.heads() {
        for (i, dout) in inputs.rows(DOut, head.sequence, head.index, head.query_slots.clone()).iter().enumerate() {
            let Row { weights, sink, .. } = inputs.row(&head, i, exact);
            let (mut out, mut mean_key) = (vec![0.0; problem.v_width()], vec![0.0; problem.qk_width()]);
            average(&head, &weights, &mut out, exact);
            let variance = relative.powi(2) * exact.dot(&squared(dout), &squared(&out));
            let (scaled, query) = (variance * problem.scale.powi(2), squared(&head.queries[i]));
            let mut shares = BTreeMap::new();
            for &Weight { key, softmax, ref score, .. } in &weights {
                let weight = softmax * score.slope;
                exact.accumulate(&mut mean_key, weight, &head.keys[key]);
                exact.accumulate(squares.row(DK, head.first_key_row + key), scaled * weight * weight, &query);
                // One row's errors share a sign, so along the keys they add up before they are squared.
                let share = score.bias_slope.powi(2) * if spans_keys { softmax } else { softmax * softmax };
                exact.accumulate(squares.element(DBias, [head.sequence, head.index, i, key]), variance, &[share]);
                for &(table, index, partial) in &score.elements {
                    *shares.entry((table as usize, index)).or_insert(0.0) += (softmax * partial).abs();
                }
            }
            for ((table, index), share) in shares {
                exact.accumulate(squares.element(gradient_of(Operand::ALL[table]), index), variance, &[share * share]);
            }
            exact.accumulate(squares.element(DSinks, [0, head.index, 0, 0]), variance, &[sink * sink]);
            exact.accumulate(squares.row(DQ, head.first_query_row + i), scaled, &squared(&mean_key));
        }
    }
    squares.finish(|_, square| square.sqrt())
}

fn gradient_of(table: Operand) -> Operand {
    table.gradient().expect("every table has a gradient")
}

/// The gradients so far. Those that were not asked for have empty rows.
struct Sums<'a> {
    problem: &'a Problem,
    gradients: Gradients,
}

impl<'a> Sums<'a> {
    fn new(problem: &'a Problem) -> Self {
        let zeros = |&operand| Some((operand, vec![0.0; problem.views.get(operand)?.shape.iter().product()]));
        Self { problem, gradients: Pass::Backward.outputs().iter().filter_map(zeros).collect() }
    }

    fn row(&mut self, operand: Operand, row: usize) -> &mut [f64] {
        let Some(gradient) = self.gradients.get_mut(operand) else { return &mut [] };
        let width = self.problem.views[operand].shape[3];
        &mut gradient[row * width..][..width]
    }

    /// One element, which stands for every index along an axis of size 1.
    fn element(&mut self, operand: Operand, index: [usize; 4]) -> &mut [f64] {
        let Some(gradient) = self.gradients.get_mut(operand) else { return &mut [] };
        let axes = index.into_iter().zip(self.problem.views[operand].shape);
        &mut gradient[axes.fold(0, |element, (index, size)| element * size + index.min(size - 1))..][..1]
    }

    fn finish(self, each: impl Fn(Operand, f64) -> f64) -> Gradients {
        self.gradients.map(|operand, sums| sums.iter().map(|&sum| each(operand, sum)).collect())
    }
}
