//! The expression that turns a scaled score into the softmax's input.
//!
//! Softcap, ALiBi, the bias, users' functions and the masks are all traced into one program, which is then differentiated.

mod derivative;
mod expr;
mod op;
mod trace;

use crate::{Align, Operand, Operands, Options, TensorSpec};
pub use derivative::Derivative;
pub use expr::{Expr, Term};
pub use op::{Binary, Coordinate, Kind, Lookup, ScoreOp, Unary};
pub use trace::{Function, Functions, Place};

/// Below this size, where an exponential would cancel, the hyperbolic tangent is x plus these multiples of x⁹ down to
/// x³. They minimise the greatest relative error, which is 4e-8.
pub const TANH_SERIES: (f32, [f32; 4]) = (0.55, [0.01643737, -0.05267171, 0.13320723, -0.33332947]);

/// Rounds a double so that a finite one stays finite: the lowest double must not hide a key.
#[inline]
pub fn saturate(x: f64) -> f32 {
    if x.is_finite() { (x as f32).clamp(f32::MIN, f32::MAX) } else { x as f32 }
}

/// A flattened score expression, whose value is its last step's. GPUs inline it; CPUs interpret it tile by tile.
///
/// It is pure structure: the numbers in it are the call's [`scalars`](crate::Problem::scalars).
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScoreProgram(Vec<ScoreOp>);

impl ScoreProgram {
    /// The steps, in order.
    pub fn ops(&self) -> &[ScoreOp] {
        &self.0
    }

    /// Whether the program leaves the scaled score as it is.
    pub fn is_identity(&self) -> bool {
        self.0 == [ScoreOp::Score]
    }

    /// Whether it leaves the scaled scores that its masks keep as they are.
    pub fn only_masks(&self) -> bool {
        self.0[self.unmasked_step()] == ScoreOp::Score
    }

    /// The program without its masks.
    pub fn unmasked(&self) -> Self {
        self.pruned([self.unmasked_step()]).0
    }

    /// The program for the truth of all the call's masks, if it has any. It does not read the score.
    pub fn mask(&self) -> Option<Self> {
        let ScoreOp::Keep { keep, .. } = *self.0.last()? else { return None };
        Some(self.pruned([keep]).0)
    }

    /// Likewise for `mask_mod` alone.
    pub fn mask_mod(&self) -> Option<Self> {
        let masks = self.mask()?;
        let is_tensor = |step: usize| masks.0[step] == ScoreOp::Load(Operand::Mask);
        match masks.0[masks.0.len() - 1] {
            ScoreOp::Load(Operand::Mask) => None,
            ScoreOp::Binary(Binary::And, tensor, function) if is_tensor(tensor) => Some(masks.pruned([function]).0),
            _ => Some(masks),
        }
    }

    /// The reads of tables, with their steps.
    pub fn lookups(&self) -> impl Iterator<Item = (usize, Lookup)> {
        let lookup =
            |(step, op): (usize, &ScoreOp)| if let ScoreOp::Gather(it) = op { Some((step, *it)) } else { None };
        self.0.iter().enumerate().filter_map(lookup)
    }

    /// For each step, whether it is a `source` or reads one, however indirectly.
    pub fn reached_from(&self, is_source: impl Fn(ScoreOp) -> bool) -> Vec<bool> {
        let mut reached = Vec::with_capacity(self.0.len());
        for &op in &self.0 {
            let mut is_reached = is_source(op);
            op.for_each_input(|input| is_reached |= reached[input]);
            reached.push(is_reached);
        }
        reached
    }

    fn unmasked_step(&self) -> usize {
        let last = self.0.len() - 1;
        if let ScoreOp::Keep { value, .. } = self.0[last] { value } else { last }
    }

    /// Only the steps that `results` need, and the new number of each old step among those.
    fn pruned(&self, results: impl IntoIterator<Item = usize>) -> (Self, Vec<usize>) {
        let mut is_needed = vec![false; self.0.len()];
        results.into_iter().for_each(|step| is_needed[step] = true);
        for (step, op) in self.0.iter().enumerate().rev() {
            if is_needed[step] {
                op.for_each_input(|input| is_needed[input] = true);
            }
        }
        let (mut ops, mut numbers) = (Vec::new(), Vec::with_capacity(self.0.len()));
        for (op, is_needed) in self.0.iter().zip(is_needed) {
            numbers.push(ops.len());
            ops.extend(is_needed.then(|| op.map(|input| numbers[input])));
        }
        (Self(ops), numbers)
    }

    fn push(&mut self, op: ScoreOp) -> usize {
        self.0.push(op);
        self.0.len() - 1
    }
}

/// Everything that a call does to a scaled score, in order.
pub(crate) fn compose(options: &Options, functions: &Functions, specs: &Operands<TensorSpec>) -> Function {
    Function::trace(|mut score, at| {
        if let Some(cap) = options.softcap {
            score = (score / cap).tanh() * cap;
        }
        if specs.get(Operand::AlibiSlopes).is_some() {
            let diagonal = if options.align == Align::TopLeft { at.query } else { at.query + (at.keys - at.queries) };
            score = score - at.load::<f32>(Operand::AlibiSlopes) * (diagonal - at.key).abs().to_float();
        }
        if specs.get(Operand::Bias).is_some() {
            score = score + at.load::<f32>(Operand::Bias);
        }
        if let Some(function) = &functions.score_mod {
            score = function.inline(score);
        }
        let mask = specs.get(Operand::Mask).map(|_| at.load::<bool>(Operand::Mask));
        let masks = mask.into_iter().chain(functions.mask_mod.as_ref().map(|function| function.inline(score)));
        masks
            .reduce(|a, b| a & b)
            .map_or(score, |keep| score.then(ScoreOp::Keep { keep: keep.step, value: score.step }))
    })
}
