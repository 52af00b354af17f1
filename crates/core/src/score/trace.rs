//! Records what a closure does to a score.

use std::cell::RefCell;

use super::{Coordinate, Expr, Kind, Lookup, ScoreOp, ScoreProgram, Term};
use crate::Operand;

/// A traced closure.
#[derive(Clone, Debug, PartialEq)]
pub struct Function {
    /// What it does. Closures that differ only in their numbers have equal programs.
    pub program: ScoreProgram,
    /// Its numbers.
    pub scalars: Vec<f64>,
}

/// A call's traced closures.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Functions {
    pub(crate) score_mod: Option<Function>,
    pub(crate) mask_mod: Option<Function>,
}

impl Functions {
    /// The most steps that one function may have.
    pub const MAX_STEPS: usize = 256;

    /// Traces the function that replaces each score.
    pub fn set_score_mod(&mut self, closure: impl for<'t> FnOnce(Expr<'t, f32>, Place<'t>) -> Expr<'t, f32>) {
        self.score_mod = Some(Function::trace(closure));
    }

    /// Traces the function that says which keys a query attends to.
    pub fn set_mask_mod(&mut self, closure: impl for<'t> FnOnce(Place<'t>) -> Expr<'t, bool>) {
        self.mask_mod = Some(Function::trace(|_, at| closure(at)));
    }

    /// The function that says which keys a query attends to.
    pub fn mask_mod(&self) -> Option<&Function> {
        self.mask_mod.as_ref()
    }

    /// Those that are present, by name.
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, &Function)> {
        let both = [("score_mod", &self.score_mod), ("mask_mod", &self.mask_mod)];
        both.into_iter().filter_map(|(name, function)| Some((name, function.as_ref()?)))
    }
}

/// The steps so far.
#[derive(Debug)]
pub struct Trace(RefCell<Function>);

impl Trace {
    pub(super) fn push<T>(&self, op: ScoreOp) -> Expr<'_, T> {
        Expr::new(self, self.0.borrow_mut().program.push(op))
    }

    pub(super) fn scalar<T>(&self, kind: Kind, value: f64) -> Expr<'_, T> {
        let slot = self.0.borrow().scalars.len();
        self.0.borrow_mut().scalars.push(value);
        self.push(ScoreOp::Scalar(kind, slot))
    }
}

impl Function {
    pub(super) fn trace<T>(closure: impl for<'t> FnOnce(Expr<'t, f32>, Place<'t>) -> Expr<'t, T>) -> Self {
        use Coordinate::*;
        let trace = Trace(RefCell::new(Self { program: ScoreProgram(Vec::new()), scalars: Vec::new() }));
        let score = trace.push(ScoreOp::Score);
        let [sequence, head, query, key, queries, keys] =
            [Sequence, Head, Query, Key, Queries, Keys].map(|it| trace.push(ScoreOp::Coordinate(it)));
        let result = closure(score, Place { sequence, head, query, key, queries, keys }).step;
        let Self { program, scalars } = trace.0.into_inner();
        Self { program: program.pruned([result]).0, scalars }
    }

    /// Repeats the steps in the trace of `score`, which stands for the function's own.
    pub(super) fn inline<'t, T>(&self, score: Expr<'t, f32>) -> Expr<'t, T> {
        let mut steps = Vec::new();
        for &op in self.program.ops() {
            let result = match op {
                ScoreOp::Score => score,
                ScoreOp::Scalar(kind, slot) => score.trace.scalar(kind, self.scalars[slot]),
                op => score.then(op.map(|input| steps[input])),
            };
            steps.push(result.step);
        }
        Expr::new(score.trace, steps[steps.len() - 1])
    }
}

/// Where a score lies, as a traced closure sees it. It also reads the call's tables.
///
/// A table is indexed along each of its axes, and each index is clamped to its axis.
#[derive(Clone, Copy, Debug)]
pub struct Place<'t> {
    /// The sequence's place in the batch.
    pub sequence: Expr<'t, i32>,
    /// The query head.
    pub head: Expr<'t, i32>,
    /// The query, counted from the sequence's first.
    pub query: Expr<'t, i32>,
    /// The key, likewise.
    pub key: Expr<'t, i32>,
    /// How many queries the sequence has.
    pub queries: Expr<'t, i32>,
    /// How many keys it has.
    pub keys: Expr<'t, i32>,
}

impl<'t> Place<'t> {
    /// An element of one of [`Operand::TABLES`], which holds floats. It is differentiable.
    pub fn float<const N: usize>(self, table: Operand, index: [Expr<'t, i32>; N]) -> Expr<'t, f32> {
        self.gather(table, Kind::Float, index)
    }

    /// An element of a table of integers.
    pub fn int<const N: usize>(self, table: Operand, index: [Expr<'t, i32>; N]) -> Expr<'t, i32> {
        self.gather(table, Kind::Int, index)
    }

    /// An element of a table of booleans.
    pub fn bool<const N: usize>(self, table: Operand, index: [Expr<'t, i32>; N]) -> Expr<'t, bool> {
        self.gather(table, Kind::Truth, index)
    }

    /// A number or a boolean, as an expression.
    pub fn value<A: Term<'t>>(self, value: A) -> Expr<'t, A::Type> {
        value.record(self.key.trace)
    }

    pub(super) fn load<T>(self, operand: Operand) -> Expr<'t, T> {
        self.key.then(ScoreOp::Load(operand))
    }

    fn gather<T, const N: usize>(self, table: Operand, kind: Kind, index: [Expr<'t, i32>; N]) -> Expr<'t, T> {
        const { assert!(N <= 4, "a table has at most four axes") };
        let index = [0, 1, 2, 3].map(|axis| (axis + N).checked_sub(4).map(|axis| index[axis].step));
        self.key.then(ScoreOp::Gather(Lookup { table, kind, index }))
    }
}
