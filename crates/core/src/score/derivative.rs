//! Reverse-mode differentiation of a score program.

use super::Binary::{Div, Mul, Sub, Weigh};
use super::ScoreOp::{self, Add, Binary, Constant, Gather, Select, Unary};
use super::Unary::{Cos, Exp, Ln, Neg, Sin, Sqrt, Tanh};
use super::{Lookup, ScoreProgram};
use crate::Operand;

/// A program that takes [`ScoreOp::Gradient`] back through a score program, recomputing what it needs of that.
///
/// Every result is zero where the incoming gradient is, so hidden scores may be anything.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Derivative {
    /// The steps.
    pub program: ScoreProgram,
    /// The step that gives the gradient with respect to the scaled score.
    pub score: usize,
    /// The same for the bias's element, if that was asked for and the result depends on it.
    pub bias: Option<usize>,
    /// Each element of a table that was asked for, and the step that gives a term of its gradient.
    pub tables: Vec<(Lookup, usize)>,
}

impl ScoreProgram {
    /// The derivative with respect to the scaled score, and to the bias and the tables that are `wanted`.
    pub fn derivative(&self, wanted: impl Fn(Operand) -> bool) -> Derivative {
        let mut program = self.clone();
        let mut adjoints = vec![None; self.0.len()];
        adjoints[self.0.len() - 1] = Some(program.push(ScoreOp::Gradient));
        for step in (0..self.0.len()).rev() {
            let Some(adjoint) = adjoints[step] else { continue };
            for (input, term) in program.pull_back(step, adjoint) {
                adjoints[input] = Some(adjoints[input].map_or(term, |sum| program.push(Add(sum, term))));
            }
        }

        let adjoint_of = |op| adjoints[self.0.iter().position(|&it| it == op)?];
        let score = adjoint_of(ScoreOp::Score).unwrap_or_else(|| program.push(Constant(0)));
        let bias = adjoint_of(ScoreOp::Load(Operand::Bias)).filter(|_| wanted(Operand::Bias));
        let lookups = self.lookups().filter(|(_, lookup)| wanted(lookup.table));
        let tables: Vec<_> = lookups.filter_map(|(step, lookup)| Some((lookup, adjoints[step]?))).collect();

        let of_tables = tables.iter().flat_map(|(lookup, term)| lookup.index.into_iter().flatten().chain([*term]));
        let (program, numbers) = program.pruned(of_tables.chain(bias).chain([score]));
        let renamed = |(lookup, term): (Lookup, usize)| {
            (Lookup { index: lookup.index.map(|step| step.map(|step| numbers[step])), ..lookup }, numbers[term])
        };
        let tables = tables.into_iter().map(renamed).collect();
        Derivative { program, score: numbers[score], bias: bias.map(|step| numbers[step]), tables }
    }

    /// Appends the steps that take the gradient of `step` to its inputs. Gives each input, and its term.
    fn pull_back(&mut self, step: usize, adjoint: usize) -> Vec<(usize, usize)> {
        let op = self.0[step];
        let mut push = |op| self.push(op);
        let partials = match op {
            Add(a, b) => return vec![(a, adjoint), (b, adjoint)],
            // A hidden score has no weight, so its gradient is zero already.
            ScoreOp::Keep { value, .. } => return vec![(value, adjoint)],
            Unary(Neg, a) => return vec![(a, push(Unary(Neg, adjoint)))],
            Binary(Sub, a, b) => return vec![(a, adjoint), (b, push(Unary(Neg, adjoint)))],
            Select(condition, a, b) => {
                let zero = push(Constant(0));
                return vec![(a, push(Select(condition, adjoint, zero))), (b, push(Select(condition, zero, adjoint)))];
            }
            Binary(Mul | Weigh, a, b) => vec![(a, b), (b, a)],
            Binary(Div, a, b) => {
                let (one, ratio) = (push(Constant(1)), push(Binary(Div, step, b)));
                vec![(a, push(Binary(Div, one, b))), (b, push(Unary(Neg, ratio)))]
            }
            Unary(Exp, a) => vec![(a, step)],
            Unary(Ln, a) => {
                let one = push(Constant(1));
                vec![(a, push(Binary(Div, one, a)))]
            }
            Unary(Tanh, a) => {
                let (one, square) = (push(Constant(1)), push(Binary(Mul, step, step)));
                vec![(a, push(Binary(Sub, one, square)))]
            }
            Unary(Sqrt, a) => {
                let (one, twice) = (push(Constant(1)), push(Add(step, step)));
                vec![(a, push(Binary(Div, one, twice)))]
            }
            Unary(Sin, a) => vec![(a, push(Unary(Cos, a)))],
            Unary(Cos, a) => {
                let sine = push(Unary(Sin, a));
                vec![(a, push(Unary(Neg, sine)))]
            }
            // The others are flat almost everywhere, or read no float.
            Unary(..) | Binary(..) | Gather(_) | Constant(_) => Vec::new(),
            ScoreOp::Score | ScoreOp::Gradient | ScoreOp::Load(_) | ScoreOp::Coordinate(_) | ScoreOp::Scalar(..) => {
                Vec::new()
            }
        };
        partials.into_iter().map(|(input, partial)| (input, push(Binary(Weigh, adjoint, partial)))).collect()
    }
}
