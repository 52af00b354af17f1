//! Runs a score program one operation at a time over a run of one row's scores.

use bytemuck::{Pod, cast, cast_slice, cast_slice_mut};
use pulp::Simd;
use rapt_core::{
    Binary, Coordinate, Kind, Lookup, Operands, Problem, ScoreOp, ScoreProgram, TANH_SERIES, Unary, saturate,
};

use super::read::{self, Indices};
use crate::grid::Grid;
use crate::isa::{Isa, Vector};
use crate::sequence::Sequence;
use crate::softmax::exp2;
use crate::tensor::Tensor;
use crate::tile::Position;

/// Neighbouring scores of one row.
#[derive(Clone, Copy)]
pub(crate) struct Run<'a, V> {
    pub sequence: &'a Sequence,
    pub position: Position,
    pub first_key: usize,
    pub vectors: usize,
    /// Their `q·k` and their gradients, as far as the program reads those.
    pub products: &'a [V],
    pub gradients: &'a [V],
}

/// A program and what it reads.
pub(crate) struct Interpreter<'a> {
    program: ScoreProgram,
    /// Whether each step's result may differ from key to key. The others are computed once for a run.
    varies: Vec<bool>,
    problem: &'a Problem,
    tensors: &'a Operands<Tensor<'a>>,
}

impl<'a> Interpreter<'a> {
    pub fn new(program: ScoreProgram, problem: &'a Problem, tensors: &'a Operands<Tensor<'a>>) -> Self {
        let varies = program.reached_from(|op| {
            matches!(op, ScoreOp::Score | ScoreOp::Gradient | ScoreOp::Load(_) | ScoreOp::Coordinate(Coordinate::Key))
        });
        Self { program, varies, problem, tensors }
    }

    pub fn steps(&self) -> usize {
        self.varies.len()
    }

    /// Leaves each step's results in its row of `registers`.
    #[inline(never)]
    pub fn run<I: Isa>(&self, isa: I, run: Run<Vector<I>>, registers: &mut Grid<Vector<I>>) {
        isa.enter(
            #[inline(always)]
            || {
                let stride = registers.stride;
                for (step, (&op, &varies)) in self.program.ops().iter().zip(&self.varies).enumerate() {
                    let (earlier, results) = registers.vectors.split_at_mut(step * stride);
                    let (results, copies) = results[..run.vectors].split_at_mut(if varies { run.vectors } else { 1 });
                    self.step(isa, op, run, &Grid { vectors: earlier, stride }, results);
                    copies.fill(results[0]);
                }
            },
        );
    }

    /// The indices of a lookup, once its steps have run.
    #[inline(always)]
    pub fn indices<'r>(&self, lookup: Lookup, registers: &'r Grid<impl Pod>) -> Indices<'r> {
        lookup.index.map(|step| match step {
            Some(step) if self.varies[step] => cast_slice(&registers[step]),
            Some(step) => &cast_slice(&registers[step])[..1],
            None => &[0],
        })
    }

    #[inline(always)]
    fn step<I: Isa>(
        &self,
        isa: I,
        op: ScoreOp,
        run: Run<Vector<I>>,
        earlier: &Grid<Vector<I>>,
        results: &mut [Vector<I>],
    ) {
        let (Run { sequence, position, first_key, .. }, scalars) = (run, &self.problem.scalars);
        match op {
            ScoreOp::Score => {
                let scale = if self.problem.folds_scale() { 1.0 } else { saturate(self.problem.scale) };
                each(results, [run.products], |[product]: [f32; 1]| product * scale);
            }
            ScoreOp::Gradient => results.copy_from_slice(run.gradients),
            ScoreOp::Load(operand) => {
                read::load(
                    isa,
                    self.tensors[operand],
                    [sequence.index, position.head, position.query, first_key],
                    results,
                );
            }
            ScoreOp::Gather(lookup) => {
                read::gather(self.tensors[lookup.table], self.indices(lookup, earlier), cast_slice_mut(results));
            }
            ScoreOp::Coordinate(coordinate) => {
                let (first, step) = match coordinate {
                    Coordinate::Sequence => (sequence.index, 0),
                    Coordinate::Head => (position.head, 0),
                    Coordinate::Query => (position.query, 0),
                    Coordinate::Key => (first_key, 1),
                    Coordinate::Queries => (sequence.queries.len(), 0),
                    Coordinate::Keys => (sequence.keys.len(), 0),
                };
                for (lane, result) in cast_slice_mut::<_, i32>(results).iter_mut().enumerate() {
                    *result = (first as i32).wrapping_add((lane as i32).wrapping_mul(step));
                }
            }
            ScoreOp::Scalar(Kind::Int, slot) => results.fill(isa.splat(cast(scalars[slot] as i32))),
            ScoreOp::Scalar(_, slot) => results.fill(isa.splat(saturate(scalars[slot]))),
            ScoreOp::Constant(value) => results.fill(isa.splat(value.into())),
            ScoreOp::Add(a, b) => each(results, [&earlier[a], &earlier[b]], |[a, b]: [f32; 2]| a + b),
            ScoreOp::Unary(function, a) => unary(isa, function, &earlier[a], results),
            ScoreOp::Binary(function, a, b) => binary(function, [&earlier[a], &earlier[b]], results),
            ScoreOp::Select(condition, a, b) => {
                let inputs = [&earlier[condition], &earlier[a], &earlier[b]];
                each(results, inputs, |[condition, a, b]: [f32; 3]| if condition != 0.0 { a } else { b });
            }
            ScoreOp::Keep { keep, value } => {
                let inputs = [&earlier[keep], &earlier[value]];
                each(results, inputs, |[keep, value]: [f32; 2]| if keep != 0.0 { value } else { f32::NEG_INFINITY });
            }
        }
    }
}

/// A loop over plain words, which the compiler vectorises.
#[inline(always)]
fn each<V: Pod, In: Pod, Out: Pod, const N: usize>(
    results: &mut [V],
    inputs: [&[V]; N],
    function: impl Fn([In; N]) -> Out,
) {
    let results: &mut [Out] = cast_slice_mut(results);
    let mut words: [&[In]; N] = [&[]; N];
    for (words, input) in words.iter_mut().zip(inputs) {
        *words = &cast_slice(input)[..results.len()];
    }
    for (lane, result) in results.iter_mut().enumerate() {
        let mut arguments = [In::zeroed(); N];
        for (argument, words) in arguments.iter_mut().zip(words) {
            // SAFETY: each input was cut to the length of the results.
            *argument = unsafe { *words.get_unchecked(lane) };
        }
        *result = function(arguments);
    }
}

#[inline(always)]
fn truth(holds: bool) -> f32 {
    if holds { 1.0 } else { 0.0 }
}

#[inline(always)]
fn unary<I: Isa>(isa: I, function: Unary, input: &[Vector<I>], results: &mut [Vector<I>]) {
    macro_rules! of {
        ($x:ident: $type:ty => $body:expr) => {
            each(results, [input], |[$x]: [$type; 1]| $body)
        };
    }
    match function {
        Unary::Neg => of!(x: f32 => -x),
        Unary::Exp => of!(x: f32 => x.exp()),
        Unary::Ln => of!(x: f32 => x.ln()),
        Unary::Sqrt => of!(x: f32 => x.sqrt()),
        Unary::Sin => of!(x: f32 => x.sin()),
        Unary::Cos => of!(x: f32 => x.cos()),
        Unary::Floor => of!(x: f32 => x.floor()),
        Unary::Not => of!(x: f32 => truth(x == 0.0)),
        Unary::ToFloat => of!(n: i32 => n as f32),
        Unary::IntAbs => of!(n: i32 => n.wrapping_abs()),
        Unary::ToInt => of!(x: f32 => x as i32),
        Unary::Tanh => {
            for (result, &x) in results.iter_mut().zip(input) {
                *result = tanh(isa, x);
            }
        }
    }
}

#[inline(always)]
fn binary<V: Pod>(function: Binary, inputs: [&[V]; 2], results: &mut [V]) {
    macro_rules! of {
        ($a:ident, $b:ident: $type:ty => $body:expr) => {
            each(results, inputs, |[$a, $b]: [$type; 2]| $body)
        };
    }
    match function {
        Binary::Sub => of!(a, b: f32 => a - b),
        Binary::Mul => of!(a, b: f32 => a * b),
        Binary::Div => of!(a, b: f32 => a / b),
        Binary::Weigh => of!(a, b: f32 => rapt_core::Real::weigh(a, b)),
        Binary::Less => of!(a, b: f32 => truth(a < b)),
        Binary::Equal => of!(a, b: f32 => truth(a == b)),
        Binary::And => of!(a, b: f32 => truth((a != 0.0) & (b != 0.0))),
        Binary::Or => of!(a, b: f32 => truth((a != 0.0) | (b != 0.0))),
        Binary::IntAdd => of!(a, b: i32 => a.wrapping_add(b)),
        Binary::IntSub => of!(a, b: i32 => a.wrapping_sub(b)),
        Binary::IntMul => of!(a, b: i32 => a.wrapping_mul(b)),
        Binary::IntDiv => of!(a, b: i32 => if b == 0 { 0 } else { a.wrapping_div(b) }),
        Binary::IntLess => of!(a, b: i32 => truth(a < b)),
        Binary::IntEqual => of!(a, b: i32 => truth(a == b)),
    }
}

#[inline(always)]
fn tanh<I: Isa>(isa: I, x: Vector<I>) -> Vector<I> {
    let (bound, coefficients) = TANH_SERIES;
    let (simd, one) = (isa.simd(), isa.splat(1.0));
    let (size, square, mut series) = (simd.abs_f32s(x), simd.mul_f32s(x, x), isa.splat(coefficients[0]));
    for &coefficient in &coefficients[1..] {
        series = isa.mul_add(series, square, isa.splat(coefficient));
    }
    let small = isa.mul_add(simd.mul_f32s(series, square), size, size);
    let decay = exp2(isa, size, isa.splat(-2.0 * std::f32::consts::LOG2_E));
    let large = simd.sub_f32s(one, simd.div_f32s(simd.add_f32s(decay, decay), simd.add_f32s(one, decay)));
    let magnitude = simd.select_f32s(simd.less_than_f32s(size, isa.splat(bound)), small, large);
    simd.or_f32s(magnitude, simd.and_f32s(x, isa.splat(-0.0)))
}

#[cfg(test)]
mod tests {
    use rapt_core::DType;

    use super::*;
    use crate::isa::{InstructionSet, Job, lanes};
    use crate::tensor::Element;

    struct Tanh(f32);

    impl Job for Tanh {
        type Output = f32;

        fn run<I: Isa, E: Element>(self, isa: I) -> f32 {
            lanes(&tanh(isa, isa.splat(self.0)))[0]
        }
    }

    #[test]
    fn the_hyperbolic_tangent_is_within_two_epsilons() {
        for instruction_set in InstructionSet::available() {
            let tanh = |x| instruction_set.dispatch(DType::F32, Tanh(x));
            for x in (-20_000..20_000).map(|step| step as f32 * 0.0005 + 1e-9) {
                let ratio = f64::from(tanh(x)) / f64::from(x).tanh();
                assert!((ratio - 1.0).abs() <= 2.0 * f64::from(f32::EPSILON), "{instruction_set} at {x}: {ratio}");
            }
            assert_eq!([0.0, 1e20, f32::MIN, f32::INFINITY].map(tanh), [0.0, 1.0, -1.0, 1.0]);
            assert!(tanh(f32::NAN).is_nan());
        }
    }
}
