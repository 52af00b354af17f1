//! Emits a score expression's steps, each once for all of a thread's scores that share its result.

use std::collections::HashMap;

use rapt_core::{Binary, Coordinate, DType, Kind, Lookup, Operand, ScoreOp, Unary};
use rapt_ptx::*;

use super::functions::{self, SignedDivisor};
use super::graph::Spread;
use super::tables::Captured;
use super::{ScoreBlock, Scores};
use crate::kernels::addressing::{ElementRow, decode};

/// One of a thread's scores: its row, and its index in the thread's part of that.
pub type At = (usize, usize);

/// The result of a step.
#[derive(Clone, Copy)]
pub enum Term {
    Float(F32),
    Int(I32),
    Truth(Pred),
    /// An element that may still be on its way from memory, as [`ElementRow::fetch`] gives it.
    Fetched(U32, DType),
    /// Exactly 1, which spares products with it.
    One,
}

impl Term {
    pub fn float(self) -> F32 {
        match self {
            Self::Float(value) => value,
            Self::Truth(holds) => holds.select(1.0, 0.0),
            Self::Fetched(bits, dtype) => decode(bits, dtype),
            Self::One => var(1.0),
            Self::Int(_) => unreachable!("expressions are typed"),
        }
    }

    fn int(self) -> I32 {
        if let Self::Int(value) = self { value } else { unreachable!("expressions are typed") }
    }

    pub fn truth(self) -> Pred {
        match self {
            Self::Truth(holds) => holds,
            Self::Fetched(bits, DType::Bool) => !bits.eq(0),
            _ => !self.float().eq(0.0),
        }
    }
}

/// The results so far, by step and by [`Evaluation::slot`].
pub type Results = HashMap<(usize, i32), Term>;

/// Straight-line code for one block. Its results must not be used outside the branch that it lies in.
pub struct Evaluation<'a> {
    block: &'a ScoreBlock<'a>,
    scores: &'a Scores,
    products: Option<&'a Accumulator>,
    /// If absent, every gradient is 1.
    gradients: Option<&'a Accumulator>,
    pub results: Results,
    divisors: HashMap<(usize, i32), SignedDivisor>,
    reciprocals: HashMap<(usize, i32), F32>,
}

impl<'a> Evaluation<'a> {
    pub fn new(block: &'a ScoreBlock, products: Option<&'a Accumulator>, gradients: Option<&'a Accumulator>) -> Self {
        let (results, divisors, reciprocals) = (block.fetched.clone(), HashMap::new(), HashMap::new());
        Self { block, scores: block.scores, products, gradients, results, divisors, reciprocals }
    }

    /// A number that the scores which share this step's result have in common.
    pub fn slot(&self, step: usize, (row, index): At) -> i32 {
        match self.block.spreads[step] {
            Spread::All => 0,
            Spread::Row => row as i32,
            Spread::Column => index as i32,
            Spread::Diagonal => Accumulator::column_offset(index) - 8 * row as i32,
            Spread::None => (2 * index + row) as i32,
        }
    }

    pub fn term(&mut self, step: usize, at: At) -> Term {
        let key = (step, self.slot(step, at));
        if !self.results.contains_key(&key) {
            let term = self.compute(step, at);
            self.results.insert(key, term);
        }
        self.results[&key]
    }

    /// The element of `table` that a lookup's indices name.
    pub fn element(&mut self, table: &Captured, lookup: Lookup, at: At) -> Global {
        let mut axes: Vec<_> = (0..4).filter_map(|axis| Some((axis, lookup.index[axis]?))).collect();
        // The assembler then finds the sums that scores share.
        axes.sort_by_key(|&(_, step)| self.block.spreads[step]);
        let offsets = axes.into_iter().map(|(axis, step)| table.offset(axis, self.term(step, at).int()));
        offsets.fold(table.elements.vector().start, Global::plus)
    }

    fn float(&mut self, step: usize, at: At) -> F32 {
        self.term(step, at).float()
    }

    fn compute(&mut self, step: usize, at @ (row, index): At) -> Term {
        let (scores, patch) = (self.scores, self.block.patch);
        match scores.graph.ops[step] {
            ScoreOp::Score => Term::Float(self.product(at) * scores.scale),
            ScoreOp::Gradient => self.gradients.map_or(Term::One, |gradients| Term::Float(gradients.get(row, index))),
            ScoreOp::Load(operand) => self.load(operand, at),
            ScoreOp::Gather(lookup) => {
                let table = &scores.captured[lookup.table];
                let element = ElementRow::only(self.element(table, lookup, at));
                match lookup.kind {
                    Kind::Int => Term::Int(element.integer(var(0), table.dtype)),
                    _ => Term::Fetched(element.fetch(var(0), table.dtype), table.dtype),
                }
            }
            ScoreOp::Coordinate(coordinate) => Term::Int(match (coordinate, patch.is_transposed()) {
                (Coordinate::Sequence, _) => patch.sequence,
                (Coordinate::Head, _) => patch.head(row),
                (Coordinate::Query, false) | (Coordinate::Key, true) => patch.row(row),
                (Coordinate::Query | Coordinate::Key, _) => patch.column(index),
                (Coordinate::Queries, _) => patch.extent.queries,
                (Coordinate::Keys, _) => patch.extent.keys,
            }),
            ScoreOp::Scalar(..) => scores.scalars[&step],
            ScoreOp::Constant(value) => Term::Float(var(f32::from(value))),
            ScoreOp::Add(a, b) => Term::Float(match self.factors(b, at) {
                Some((x, y)) => x.mul_add(y, self.float(a, at)),
                None => match self.factors(a, at) {
                    Some((x, y)) => x.mul_add(y, self.float(b, at)),
                    None => self.float(a, at) + self.float(b, at),
                },
            }),
            ScoreOp::Unary(Unary::Tanh, a) => self.tanh(step, a, at),
            ScoreOp::Unary(function, a) => unary(function, self.term(a, at)),
            ScoreOp::Binary(function, a, b) => self.binary(function, [a, b], at),
            ScoreOp::Select(condition, a, b) => {
                let condition = self.term(condition, at).truth();
                match (self.term(a, at), self.term(b, at)) {
                    (Term::Int(a), b) => Term::Int(condition.select(a, b.int())),
                    (Term::Truth(a), b) => Term::Truth(condition & a | !condition & b.truth()),
                    (a, b) => Term::Float(condition.select(a.float(), b.float())),
                }
            }
            ScoreOp::Keep { .. } => unreachable!("a structure has its masks apart"),
        }
    }

    fn product(&self, (row, index): At) -> F32 {
        self.products.expect("only steps that read no score come before the products").get(row, index)
    }

    fn load(&self, operand: Operand, (row, index): At) -> Term {
        if let Some((_, read)) = self.block.supplies.iter().find(|(supplied, _)| *supplied == operand) {
            return read(row, index);
        }
        let table = &self.scores.captured[operand];
        Term::Fetched(table.fetch_one(self.block.patch, row, index), table.dtype)
    }

    /// The tangents of the thread's scores in 16 columns are taken together, so that they share a branch.
    fn tanh(&mut self, step: usize, input: usize, at: At) -> Term {
        if self.block.spreads[step] != Spread::None {
            return unary(Unary::Tanh, self.term(input, at));
        }
        let places: Vec<_> = self.block.places().filter(|place| place.1 / 4 == at.1 / 4).collect();
        let inputs: Vec<_> = places.iter().map(|&place| self.float(input, place)).collect();
        for (place, result) in places.into_iter().zip(functions::tanh(&inputs)) {
            self.results.insert((step, self.slot(step, place)), Term::Float(result));
        }
        self.results[&(step, self.slot(step, at))]
    }

    /// A step's two factors, if it is a product that a sum can take in.
    fn factors(&mut self, step: usize, at: At) -> Option<(F32, F32)> {
        match self.scores.graph.ops[step] {
            ScoreOp::Score => Some((self.product(at), self.scores.scale)),
            ScoreOp::Binary(Binary::Mul, a, b) if self.block.spreads[step] == Spread::None => {
                Some((self.float(a, at), self.float(b, at)))
            }
            _ => None,
        }
    }

    fn binary(&mut self, function: Binary, [first, second]: [usize; 2], at: At) -> Term {
        let (a, b) = (self.term(first, at), self.term(second, at));
        let (key, is_shared) = ((second, self.slot(second, at)), self.block.spreads[second] <= Spread::Row);
        match function {
            Binary::Sub => Term::Float(match (self.factors(second, at), self.factors(first, at)) {
                (Some((x, y)), _) => (-x).mul_add(y, a.float()),
                (None, Some((x, y))) => x.mul_add(y, -b.float()),
                (None, None) => a.float() - b.float(),
            }),
            Binary::Mul => Term::Float(a.float() * b.float()),
            Binary::Div if is_shared && !self.scores.is_exact => {
                // A subnormal divisor has no finite reciprocal.
                let reciprocal = || {
                    let reciprocal = var(1.0) / b.float();
                    b.float().abs().gt(0.0).select(finite(reciprocal), reciprocal)
                };
                Term::Float(a.float() * *self.reciprocals.entry(key).or_insert_with(reciprocal))
            }
            Binary::Div => Term::Float(a.float() / b.float()),
            Binary::Weigh => match a {
                Term::One => b,
                _ if is_shared => Term::Float(a.float() * finite(b.float())),
                _ => Term::Float(weigh(a.float(), b.float())),
            },
            Binary::Less => Term::Truth(a.float().lt(b.float())),
            Binary::Equal => Term::Truth(a.float().eq(b.float())),
            Binary::And => Term::Truth(a.truth() & b.truth()),
            Binary::Or => Term::Truth(a.truth() | b.truth()),
            Binary::IntAdd => Term::Int(a.int() + b.int()),
            Binary::IntSub => Term::Int(a.int() - b.int()),
            Binary::IntMul => Term::Int(a.int() * b.int()),
            Binary::IntDiv => {
                let prepare =
                    || self.scores.divisors.get(&second).copied().unwrap_or_else(|| SignedDivisor::new(b.int()));
                Term::Int(self.divisors.entry(key).or_insert_with(prepare).divide(a.int()))
            }
            Binary::IntLess => Term::Truth(a.int().lt(b.int())),
            Binary::IntEqual => Term::Truth(a.int().eq(b.int())),
        }
    }
}

/// A product that is zero if its first factor is, whatever the second.
pub fn weigh(weight: F32, factor: F32) -> F32 {
    weight.eq(0.0).select(0.0, weight * factor)
}

fn finite(value: F32) -> F32 {
    value.max(f32::MIN).min(f32::MAX)
}

fn unary(function: Unary, x: Term) -> Term {
    Term::Float(match function {
        Unary::Not => return Term::Truth(!x.truth()),
        Unary::ToInt => return Term::Int(x.float().to_int()),
        Unary::IntAbs => return Term::Int(x.int().abs()),
        Unary::ToFloat => x.int().to_float(),
        Unary::Neg => -x.float(),
        Unary::Exp => functions::exp(x.float()),
        Unary::Ln => functions::ln(x.float()),
        Unary::Tanh => functions::tanh(&[x.float()])[0],
        Unary::Sqrt => x.float().sqrt(),
        Unary::Sin => functions::sine(x.float(), 0.0),
        Unary::Cos => functions::sine(x.float(), 0.5),
        Unary::Floor => x.float().floor(),
    })
}
