//! Evaluates a traced closure on one score, carrying derivatives forward, where back ends take gradients backward.

use super::precision::Precision;
use crate::{Binary, Coordinate, Function, Kind, Operand, ScoreOp, Unary};

/// What a value may depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Score,
    /// An element of a table, by its index in the view.
    Element(Operand, [usize; 4]),
}

/// A float, an integer or a truth, and its derivatives.
#[derive(Clone, Default)]
pub struct Dual {
    pub value: f64,
    pub partials: Vec<(Source, f64)>,
}

/// `place` is the sequence, head, query and key, and then the lengths. `read` clamps an index and gives its element.
pub fn evaluate(
    function: &Function,
    score: f64,
    place: [usize; 6],
    precision: Precision,
    read: impl Fn(Operand, [i32; 4]) -> ([usize; 4], f64),
) -> Dual {
    let plain = |value| Dual { value, partials: Vec::new() };
    let mut results: Vec<Dual> = Vec::with_capacity(function.program.ops().len());
    for &op in function.program.ops() {
        let value = |step: usize| results[step].value;
        let chain = |value, inputs: &[(usize, f64)]| {
            let mut partials: Vec<(Source, f64)> = Vec::new();
            for &(step, slope) in inputs {
                for &(source, partial) in results[step].partials.iter().filter(|(_, partial)| *partial != 0.0) {
                    let term = precision.round(partial * precision.round(slope));
                    match partials.iter_mut().find(|(listed, _)| *listed == source) {
                        Some((_, sum)) => *sum = precision.round(*sum + term),
                        None => partials.push((source, term)),
                    }
                }
            }
            Dual { value: precision.round(value), partials }
        };
        let result = match op {
            ScoreOp::Score => Dual { value: score, partials: vec![(Source::Score, 1.0)] },
            ScoreOp::Coordinate(coordinate) => {
                use Coordinate::*;
                let axis = [Sequence, Head, Query, Key, Queries, Keys].iter().position(|&it| it == coordinate);
                plain(place[axis.expect("all are listed")] as f64)
            }
            ScoreOp::Scalar(Kind::Float, slot) => plain(precision.narrow(function.scalars[slot])),
            ScoreOp::Scalar(_, slot) => plain(function.scalars[slot]),
            ScoreOp::Gather(lookup) => {
                let (index, x) = read(lookup.table, lookup.index.map(|step| step.map_or(0, |step| value(step) as i32)));
                match lookup.kind {
                    Kind::Float => {
                        Dual { value: precision.narrow(x), partials: vec![(Source::Element(lookup.table, index), 1.0)] }
                    }
                    _ => plain((x as i32).into()),
                }
            }
            ScoreOp::Add(a, b) => chain(value(a) + value(b), &[(a, 1.0), (b, 1.0)]),
            ScoreOp::Unary(function, a) => match unary(function, value(a), precision) {
                (value, Some(slope)) => chain(value, &[(a, slope)]),
                (value, None) => plain(value),
            },
            ScoreOp::Binary(function, a, b) => match binary(function, value(a), value(b)) {
                (value, Some(slopes)) => chain(value, &[(a, slopes[0]), (b, slopes[1])]),
                (value, None) => plain(value),
            },
            ScoreOp::Select(condition, a, b) => results[if value(condition) != 0.0 { a } else { b }].clone(),
            other => unreachable!("a closure cannot record {other:?}"),
        };
        results.push(result);
    }
    results.pop().expect("a function has a result")
}

/// The value, and its derivative if it has one.
pub fn unary(function: Unary, x: f64, precision: Precision) -> (f64, Option<f64>) {
    match function {
        Unary::Neg => (-x, Some(-1.0)),
        Unary::Exp => (x.exp(), Some(x.exp())),
        Unary::Ln => (x.ln(), Some(x.recip())),
        // Frameworks take this derivative from the rounded result.
        Unary::Tanh => (x.tanh(), Some(1.0 - precision.of_sums().round(precision.round(x.tanh()).powi(2)))),
        Unary::Sqrt => (x.sqrt(), Some(0.5 / x.sqrt())),
        Unary::Sin => (x.sin(), Some(x.cos())),
        Unary::Cos => (x.cos(), Some(-x.sin())),
        Unary::Floor => (x.floor(), None),
        Unary::Not => ((x == 0.0).into(), None),
        Unary::ToFloat => (precision.round(x), None),
        Unary::IntAbs => ((x as i32).wrapping_abs().into(), None),
        Unary::ToInt => ((x as i32).into(), None),
    }
}

fn binary(function: Binary, x: f64, y: f64) -> (f64, Option<[f64; 2]>) {
    let wrapped = |integer: i64| ((integer as i32).into(), None);
    let (m, n) = (x as i64, y as i64);
    match function {
        Binary::Sub => (x - y, Some([1.0, -1.0])),
        Binary::Mul => (x * y, Some([y, x])),
        Binary::Div => (x / y, Some([y.recip(), -x / (y * y)])),
        Binary::Less | Binary::IntLess => ((x < y).into(), None),
        Binary::Equal | Binary::IntEqual => ((x == y).into(), None),
        Binary::And => ((x != 0.0 && y != 0.0).into(), None),
        Binary::Or => ((x != 0.0 || y != 0.0).into(), None),
        Binary::IntAdd => wrapped(m + n),
        Binary::IntSub => wrapped(m - n),
        Binary::IntMul => wrapped(m * n),
        Binary::IntDiv => wrapped(m.checked_div(n).unwrap_or(0)),
        Binary::Weigh => unreachable!("only derivatives weigh"),
    }
}
