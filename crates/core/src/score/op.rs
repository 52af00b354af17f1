//! The operations of a score program.

use crate::Operand;

/// One step of a [`ScoreProgram`](crate::ScoreProgram). Unless noted, a `usize` names the result of an earlier step.
///
/// A result is a float32, a wrapping int32, or a truth: a float that is true unless it is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScoreOp {
    /// `scale · q·k`.
    Score,
    /// In a [`Derivative`](crate::Derivative), the gradient with respect to the softmax's input.
    Gradient,
    /// The operand's element at (sequence, head, query, key), as a float or a truth.
    Load(Operand),
    /// An element of a table.
    Gather(Lookup),
    /// An integer that says where the score lies.
    Coordinate(Coordinate),
    /// This entry of the call's [`scalars`](crate::Problem::scalars), which are no part of its structure.
    Scalar(Kind, usize),
    /// A float that is part of the structure.
    Constant(i8),
    /// The sum of two floats.
    Add(usize, usize),
    /// A function of one result.
    Unary(Unary, usize),
    /// A function of two.
    Binary(Binary, usize, usize),
    /// The second result where the first is true, and the third elsewhere.
    Select(usize, usize, usize),
    /// `value` where `keep` is true, and −∞ elsewhere.
    Keep {
        /// What decides.
        keep: usize,
        /// What is kept.
        value: usize,
    },
}

/// The type of a step's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Kind {
    Float,
    Int,
    Truth,
}

/// A read of a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Lookup {
    /// One of [`Operand::TABLES`].
    pub table: Operand,
    /// What it holds. An int64 saturates.
    pub kind: Kind,
    /// The step that indexes each axis of its view, if the table has that axis. Each index is clamped to its axis.
    pub index: [Option<usize>; 4],
}

/// Queries and keys count from the first of their sequence; `Queries` and `Keys` are that sequence's lengths.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Coordinate {
    Sequence,
    Head,
    Query,
    Key,
    Queries,
    Keys,
}

/// `ToInt` rounds toward zero and saturates, as `as` does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Unary {
    Neg,
    Exp,
    Ln,
    Tanh,
    Sqrt,
    Sin,
    Cos,
    Floor,
    Not,
    ToFloat,
    ToInt,
    IntAbs,
}

/// `Weigh` is a product that is zero if its first factor is, even where the second is not finite. `IntDiv` rounds
/// toward zero, and gives zero for a divisor of zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(missing_docs, reason = "the names say it all")]
pub enum Binary {
    Sub,
    Mul,
    Div,
    Weigh,
    Less,
    Equal,
    And,
    Or,
    IntAdd,
    IntSub,
    IntMul,
    IntDiv,
    IntLess,
    IntEqual,
}

impl ScoreOp {
    /// The same operation, with `rename` applied to each step that it reads.
    pub fn map(self, mut rename: impl FnMut(usize) -> usize) -> Self {
        match self {
            Self::Gather(lookup) => {
                Self::Gather(Lookup { index: lookup.index.map(|step| step.map(&mut rename)), ..lookup })
            }
            Self::Add(a, b) => Self::Add(rename(a), rename(b)),
            Self::Unary(function, a) => Self::Unary(function, rename(a)),
            Self::Binary(function, a, b) => Self::Binary(function, rename(a), rename(b)),
            Self::Select(condition, a, b) => Self::Select(rename(condition), rename(a), rename(b)),
            Self::Keep { keep, value } => Self::Keep { keep: rename(keep), value: rename(value) },
            leaf => leaf,
        }
    }

    /// Calls `visit` with each step that it reads.
    pub fn for_each_input(self, mut visit: impl FnMut(usize)) {
        self.map(|step| {
            visit(step);
            step
        });
    }
}
