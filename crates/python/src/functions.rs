//! Replays what Python traced of `score_mod` and `mask_mod` on Rust's expressions, with Python's arithmetic.
//!
//! `_functions/trace.py` describes the program. It is read only when a call is planned.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use rapt_attn::{Attention, Expr, Operand, Operands, Place, TensorSpec};

use crate::block_mask::Sizes;

/// A program and its numbers.
#[derive(Default, PartialEq, Hash)]
pub struct Traced {
    pub program: String,
    /// What the mask was mapped for, if it is a block mask.
    pub mapped: Sizes,
    integers: Vec<i32>,
    /// Their bits, so that NaN equals itself.
    floats: Vec<u64>,
}

impl Traced {
    pub fn set_integers(&mut self, integers: &Bound<PyAny>) -> PyResult<()> {
        let narrowed = integers.try_iter()?.map(|integer| {
            let integer = integer?;
            integer.extract().map_err(|_: PyErr| {
                PyValueError::new_err(format!("score_mod or mask_mod uses {integer}, but integers must fit in 32 bits"))
            })
        });
        self.integers = narrowed.collect::<PyResult<_>>()?;
        Ok(())
    }

    pub fn set_floats(&mut self, floats: &Bound<PyAny>) -> PyResult<()> {
        self.floats = floats.try_iter()?.map(|float| float?.extract().map(f64::to_bits)).collect::<PyResult<_>>()?;
        Ok(())
    }

    /// `attention` with the functions that the program defines.
    pub fn added_to(&self, mut attention: Attention, specs: &Operands<TensorSpec>) -> PyResult<Attention> {
        let steps: Vec<_> = self.program.split(';').collect();
        let mut is_sound = true;
        for end in 0..steps.len() {
            if steps[end].starts_with("score_mod ") {
                attention = attention.score_mod(|score, at| {
                    let result = self.replay(&steps[..=end], score, at, specs);
                    is_sound &= result.is_some();
                    result.map_or(score, Value::float)
                });
            } else if steps[end].starts_with("mask_mod ") {
                attention = attention.mask_mod(|at| {
                    let result = self.replay(&steps[..=end], at.value(0.0), at, specs);
                    is_sound &= result.is_some();
                    result.map_or(at.value(true), Value::truth)
                });
            }
        }
        let malformed = || PyValueError::new_err(format!("{:?} is not a program that Rapt traced", self.program));
        is_sound.then_some(attention).ok_or_else(malformed)
    }

    /// The last step's value.
    fn replay<'t>(
        &self,
        steps: &[&str],
        score: Expr<'t, f32>,
        at: Place<'t>,
        specs: &Operands<TensorSpec>,
    ) -> Option<Value<'t>> {
        let coordinates = [at.sequence, at.head, at.query, at.key, at.queries, at.keys];
        let mut values = vec![Value::Float(score)];
        values.extend(coordinates.map(|coordinate| Value::Int(coordinate, Sign::Natural)));
        for step in steps {
            let mut words = step.split(' ');
            let name = words.next()?;
            let numbers: Vec<usize> = words.map(|word| word.parse().ok()).collect::<Option<_>>()?;
            let (&kind, numbers) = numbers.split_first()?;
            let kind = *[Kind::Truth, Kind::Int, Kind::Float].get(kind)?;
            let inputs =
                |steps: &[usize]| steps.iter().map(|&step| values.get(step).copied()).collect::<Option<Vec<_>>>();
            let value = match (name, numbers) {
                ("number", &[slot]) => self.number(at, kind, slot)?,
                ("read", [table, index @ ..]) => {
                    let table = *Operand::TABLES.get(*table)?;
                    read(at, kind, table, specs.get(table).map_or(&[], TensorSpec::shape), &inputs(index)?)?
                }
                _ => apply(at, name, kind, &inputs(numbers)?)?,
            };
            values.push(value);
        }
        values.pop()
    }

    fn number<'t>(&self, at: Place<'t>, kind: Kind, slot: usize) -> Option<Value<'t>> {
        Some(match kind {
            Kind::Truth => Value::Truth(at.value(*self.integers.get(slot)? != 0)),
            Kind::Int => {
                let integer = *self.integers.get(slot)?;
                Value::Int(at.value(integer), if integer > 0 { Sign::PositiveNumber } else { Sign::Any })
            }
            Kind::Float => Value::Float(at.value(f64::from_bits(*self.floats.get(slot)?))),
        })
    }
}

#[derive(Clone, Copy)]
enum Kind {
    Truth,
    Int,
    Float,
}

/// What is known of an integer. Python's `//`, `%` and indices take extra steps for one that may be negative.
#[derive(Clone, Copy, PartialEq)]
enum Sign {
    Any,
    Natural,
    /// Only a divisor is trusted for it, so that a captured offset may change its sign and keep its kernel.
    PositiveNumber,
}

impl Sign {
    fn natural_if(holds: bool) -> Self {
        if holds { Self::Natural } else { Self::Any }
    }
}

#[derive(Clone, Copy)]
enum Value<'t> {
    Truth(Expr<'t, bool>),
    Int(Expr<'t, i32>, Sign),
    Float(Expr<'t, f32>),
}

impl<'t> Value<'t> {
    fn truth(self) -> Expr<'t, bool> {
        match self {
            Self::Truth(x) => x,
            Self::Int(x, _) => x.ne(0),
            Self::Float(x) => x.ne(0.0),
        }
    }

    fn int(self) -> (Expr<'t, i32>, Sign) {
        match self {
            Self::Truth(x) => (x.select(1, 0), Sign::Natural),
            Self::Int(x, sign) => (x, sign),
            Self::Float(x) => (x.to_int(), Sign::Any),
        }
    }

    fn float(self) -> Expr<'t, f32> {
        match self {
            Self::Truth(x) => x.select(1.0, 0.0),
            Self::Int(x, _) => x.to_float(),
            Self::Float(x) => x,
        }
    }

    fn to(self, kind: Kind) -> Self {
        match kind {
            Kind::Truth => Self::Truth(self.truth()),
            Kind::Int => {
                let (x, sign) = self.int();
                Self::Int(x, sign)
            }
            Kind::Float => Self::Float(self.float()),
        }
    }
}

/// A table that no result depends on is not among the call's tensors, and has no `shape` here.
fn read<'t>(at: Place<'t>, kind: Kind, table: Operand, shape: &[usize], index: &[Value<'t>]) -> Option<Value<'t>> {
    fn element<'t, const N: usize>(at: Place<'t>, kind: Kind, table: Operand, index: [Expr<'t, i32>; N]) -> Value<'t> {
        match kind {
            Kind::Truth => Value::Truth(at.bool(table, index)),
            Kind::Int => Value::Int(at.int(table, index), Sign::Any),
            Kind::Float => Value::Float(at.float(table, index)),
        }
    }
    let from_start = |(axis, index): (usize, &Value<'t>)| match (index.int(), shape.get(axis)) {
        ((index, Sign::Any | Sign::PositiveNumber), Some(&size)) => index.lt(0).select(index + size as i32, index),
        ((index, _), _) => index,
    };
    Some(match index.iter().enumerate().map(from_start).collect::<Vec<_>>()[..] {
        [] => element(at, kind, table, []),
        [a] => element(at, kind, table, [a]),
        [a, b] => element(at, kind, table, [a, b]),
        [a, b, c] => element(at, kind, table, [a, b, c]),
        [a, b, c, d] => element(at, kind, table, [a, b, c, d]),
        _ => return None,
    })
}

/// An operation on `inputs`, once they are converted to `kind`.
fn apply<'t>(at: Place<'t>, name: &str, kind: Kind, inputs: &[Value<'t>]) -> Option<Value<'t>> {
    use Value::{Float, Int, Truth};
    if let ("where", &[condition, a, b]) = (name, inputs) {
        let condition = condition.truth();
        return Some(match (a.to(kind), b.to(kind)) {
            (Truth(a), Truth(b)) => Truth(condition.select(a, b)),
            (Int(a, x), Int(b, y)) => Int(condition.select(a, b), Sign::natural_if([x, y] == [Sign::Natural; 2])),
            (a, b) => Float(condition.select(a.float(), b.float())),
        });
    }
    Some(match (name, &inputs.iter().map(|input| input.to(kind)).collect::<Vec<_>>()[..]) {
        ("convert" | "score_mod" | "mask_mod", &[x]) => x,
        ("not", &[Truth(x)]) => Truth(!x),
        ("not", &[Int(x, _)]) => Int(-1 - x, Sign::Any),
        ("neg", &[Int(x, _)]) => Int(-x, Sign::Any),
        ("abs", &[Int(x, _)]) => Int(x.abs(), Sign::Natural),
        (_, &[Float(x)]) => Float(of_float(name, x)?),
        ("and" | "mul" | "min", &[Truth(a), Truth(b)]) => Truth(a & b),
        ("or" | "add" | "max", &[Truth(a), Truth(b)]) => Truth(a | b),
        (_, &[Int(a, x), Int(b, y)]) => of_ints(at, name, (a, x), (b, y))?,
        (_, &[Float(a), Float(b)]) => of_floats(name, a, b)?,
        _ => return None,
    })
}

fn of_float<'t>(name: &str, x: Expr<'t, f32>) -> Option<Expr<'t, f32>> {
    Some(match name {
        "neg" => -x,
        "abs" => x.abs(),
        "exp" => x.exp(),
        "log" => x.ln(),
        "tanh" => x.tanh(),
        "sigmoid" => x.sigmoid(),
        "sqrt" => x.sqrt(),
        "sin" => x.sin(),
        "cos" => x.cos(),
        "floor" => x.floor(),
        _ => return None,
    })
}

fn of_floats<'t>(name: &str, a: Expr<'t, f32>, b: Expr<'t, f32>) -> Option<Value<'t>> {
    use Value::{Float, Truth};
    Some(match name {
        "add" => Float(a + b),
        "sub" => Float(a - b),
        "mul" => Float(a * b),
        "div" => Float(a / b),
        "floordiv" => Float((a / b).floor()),
        "mod" => Float(a - (a / b).floor() * b),
        "min" => Float(a.min(b)),
        "max" => Float(a.max(b)),
        "lt" => Truth(a.lt(b)),
        "le" => Truth(a.le(b)),
        "eq" => Truth(a.eq(b)),
        _ => return None,
    })
}

fn of_ints<'t>(
    at: Place<'t>,
    name: &str,
    (a, x): (Expr<'t, i32>, Sign),
    (b, y): (Expr<'t, i32>, Sign),
) -> Option<Value<'t>> {
    use Value::{Int, Truth};
    let both = Sign::natural_if([x, y] == [Sign::Natural; 2]);
    let is_plain_division = x == Sign::Natural && y != Sign::Any;
    let floor = || {
        let toward_zero = a / b;
        let rounded = toward_zero * b;
        let is_too_high = match y {
            _ if is_plain_division => return toward_zero,
            Sign::PositiveNumber => a.lt(rounded),
            _ => b.lt(0).select(rounded.lt(a), b.gt(0) & a.lt(rounded)),
        };
        is_too_high.select(toward_zero - 1, toward_zero)
    };
    Some(match name {
        "add" => Int(a + b, both),
        "sub" => Int(a - b, Sign::Any),
        "mul" => Int(a * b, both),
        "div" => Int(a / b, Sign::natural_if(is_plain_division)),
        "floordiv" => Int(floor(), Sign::natural_if(is_plain_division)),
        "mod" => Int(a - floor() * b, Sign::natural_if(is_plain_division || y == Sign::PositiveNumber)),
        "min" => Int(a.min(b), both),
        "max" => Int(a.max(b), Sign::natural_if([x, y].contains(&Sign::Natural))),
        "pow" => Int(power(at, a, b), Sign::Any),
        "lt" => Truth(a.lt(b)),
        "le" => Truth(a.le(b)),
        "eq" => Truth(a.eq(b)),
        _ => return None,
    })
}

/// By squaring. Only 0 and ±1 have a power above the 31st that fits, and as in torch a negative one rounds toward zero.
fn power<'t>(at: Place<'t>, base: Expr<'t, i32>, exponent: Expr<'t, i32>) -> Expr<'t, i32> {
    let magnitude = exponent.abs();
    let (mut left, mut result) = (magnitude.lt(32).select(magnitude, 30 + magnitude % 2), at.value(1));
    let squares: Vec<_> = std::iter::successors(Some(base), |&square| Some(square * square)).take(5).collect();
    for (bit, &square) in squares.iter().enumerate().rev() {
        let is_set = left.ge(1 << bit);
        (left, result) = (is_set.select(left - (1 << bit), left), is_set.select(result * square, result));
    }
    (exponent.lt(0) & base.abs().gt(1)).select(0, result)
}
