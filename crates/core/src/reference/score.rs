//! Which keys a query sees, and what becomes of their scores.

use super::function::{self, Dual, Source};
use super::inputs::{Head, Inputs};
use super::precision::Precision;
use crate::{Align, Band, Function, Operand, Unary};

/// The softmax's input, and its derivatives.
pub struct Score {
    pub value: f64,
    /// With respect to the scaled product.
    pub slope: f64,
    /// With respect to the bias.
    pub bias_slope: f64,
    /// With respect to elements of tables.
    pub elements: Vec<(Operand, [usize; 4], f64)>,
}

impl Inputs<'_> {
    /// Whether query `i` attends to key `j`.
    pub fn sees(&self, head: &Head, i: usize, j: usize, precision: Precision) -> bool {
        let (problem, diagonal, key) = (self.problem, self.diagonal(head, i), j as i64);
        let Band { left, right, chunk } = problem.band;
        let is_hidden = (problem.visibility.causal && key > diagonal)
            || left.is_some_and(|left| diagonal - key > left)
            || right.is_some_and(|right| key - diagonal > right)
            || chunk.is_some_and(|size| key.div_euclid(size) != diagonal.div_euclid(size))
            || self.broadcast(Operand::Mask, [head.sequence, head.index, i, j]) == Some(0.0);
        let keeps = |function| self.apply(function, 0.0, head, [i, j], precision).value != 0.0;
        !is_hidden && problem.functions.mask_mod.as_ref().is_none_or(keeps)
    }

    pub fn score(&self, head: &Head, i: usize, j: usize, mut precision: Precision) -> Score {
        let (problem, index, wide) = (self.problem, [head.sequence, head.index, i, j], precision.of_sums());
        let (query, key) = (&head.queries[i], &head.keys[j]);
        let product = match &head.latent_queries {
            Some(latent) => precision.dot(&[&query[..], &latent[i]].concat(), &[&key[..], &head.values[j]].concat()),
            None => precision.dot(query, key),
        };
        let (mut value, mut slope) = (precision.round(product * problem.scale), 1.0);
        if let Some(cap) = problem.softcap {
            let (tanh, derivative) = function::unary(Unary::Tanh, precision.round(value / cap), precision);
            (value, slope) = (precision.round(cap * precision.round(tanh)), derivative.unwrap_or_default());
        }
        // Slopes, and a bias of another type, promote the score to float32.
        if let Some(per_key) = self.broadcast(Operand::AlibiSlopes, index) {
            let distance = self.diagonal(head, i).abs_diff(j as i64) as f64;
            (value, precision) = (wide.round(value - wide.round(wide.narrow(per_key) * distance)), wide);
        }
        if let Some(bias) = self.broadcast(Operand::Bias, index) {
            let is_alike = problem.views[Operand::Bias].dtype == precision.0;
            value = if is_alike { precision.round(value + bias) } else { wide.round(value + wide.saturate(bias)) };
        }
        let mut score = Score { value, slope, bias_slope: 1.0, elements: Vec::new() };
        if let Some(function) = &problem.functions.score_mod {
            let Dual { value, partials } = self.apply(function, value, head, [i, j], precision);
            (score.value, score.slope, score.bias_slope) = (value, 0.0, 0.0);
            for (source, partial) in partials {
                match source {
                    Source::Score => (score.slope, score.bias_slope) = (slope * partial, partial),
                    Source::Element(table, index) => score.elements.push((table, index, partial)),
                }
            }
        }
        score
    }

    /// The key on query `i`'s diagonal, which need not exist.
    fn diagonal(&self, head: &Head, i: usize) -> i64 {
        match self.problem.visibility.align {
            Align::TopLeft => i as i64,
            Align::BottomRight => head.keys.len() as i64 - (head.queries.len() - i) as i64,
        }
    }

    /// Functions run in float32, whatever the inputs' type.
    fn apply(&self, function: &Function, score: f64, head: &Head, [i, j]: [usize; 2], precision: Precision) -> Dual {
        let place = [head.sequence, head.index, i, j, head.queries.len(), head.keys.len()];
        function::evaluate(function, score, place, precision.of_sums(), |table, index| {
            let shape = self.problem.views[table].shape;
            let index = [0, 1, 2, 3].map(|axis| (index[axis].max(0) as usize).min(shape[axis] - 1));
            (index, self.element(table, index))
        })
    }
}
