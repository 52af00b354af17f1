//! Joining the results of attention over disjoint sets of keys.

use crate::{Operand, Operands, Pass, Real, View};

/// A validated merge, without its data.
#[derive(Clone, Debug, PartialEq)]
pub struct MergeProblem {
    /// Which way the call goes.
    pub pass: Pass,
    /// The tensors of the whole, and then those of each part, of which there is at least one.
    ///
    /// Every part has out and lse. Forward writes the whole's out and any lse. Backward reads the whole's dout and any
    /// dlse, and writes whichever dout and dlse the parts have.
    pub views: Vec<Operands<View>>,
}

impl MergeProblem {
    /// The operands that `pass` writes in entry `group` of the views, where a call has them.
    pub fn outputs(pass: Pass, group: usize) -> &'static [Operand] {
        match (pass, group) {
            (Pass::Forward, 0) => &[Operand::Out, Operand::Lse],
            (Pass::Backward, 1..) => &[Operand::DOut, Operand::DLse],
            _ => &[],
        }
    }

    /// The number of parts.
    pub fn parts(&self) -> usize {
        self.views.len() - 1
    }

    /// The shape of the view of every out and dout.
    pub fn shape(&self) -> [usize; 4] {
        self.views[1][Operand::Out].shape
    }
}

/// How much each part counts in one row. A part that saw no key counts for nothing, whatever its output holds.
pub struct Blend<'a, R> {
    /// Each part's share.
    pub weights: &'a [R],
    /// The whole's LSE.
    pub lse: R,
}

impl<'a, R: Real> Blend<'a, R> {
    /// Turns the parts' LSEs into their weights, where they lie.
    #[inline(always)]
    pub fn new(lses: &'a mut [R]) -> Self {
        // The origin is finite even if no part saw a key, as −∞ − −∞ would be NaN.
        let origin = lses.iter().fold(R::constant(f32::MIN), |max, &lse| max.max(lse));
        lses.iter_mut().for_each(|lse| *lse = (*lse - origin).exp());
        let total = lses.iter().fold(R::constant(0.0), |total, &weight| total + weight);
        let share = total.max(R::constant(1.0)).recip();
        lses.iter_mut().for_each(|weight| *weight = *weight * share);
        Self { weights: lses, lse: origin + total.ln() }
    }

    /// Adds a part's share of its `values` to `sums`, which start as zeros and end as the whole's output.
    #[inline(always)]
    pub fn add(&self, part: usize, values: &[R], sums: &mut [R]) {
        let weight = self.weights[part];
        sums.iter_mut().zip(values).for_each(|(sum, &value)| *sum = *sum + weight.weigh(value));
    }

    /// The gradients with respect to the parts' LSEs. `dots` holds the dot product of dout with each part's output.
    pub fn lse_gradients(&self, dots: &[R], dlse: R) -> impl Iterator<Item = R> {
        let terms = || self.weights.iter().zip(dots);
        let mean = terms().fold(R::constant(0.0), |mean, (weight, &dot)| mean + weight.weigh(dot));
        terms().map(move |(weight, &dot)| weight.weigh(dot - mean + dlse))
    }
}
