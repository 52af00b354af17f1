//! Kernel parameters, each declared together with the host code that computes it.

use crate::device::{Argument, TensorMap};
use crate::ir::{Op, Parameter};
use crate::{I32, Pred, Reg, Scalar, TensorMapParameter, U32};

type Binder<C> = Box<dyn Fn(&C) -> Argument + Send + Sync>;

/// The parameters of a kernel that is launched with a `C`. Declare them before any branch.
pub struct Parameters<C>(Vec<(Parameter, Binder<C>)>);

impl<C> Parameters<C> {
    pub(crate) fn new() -> Self {
        Self(Vec::new())
    }

    /// A register that holds `value` of the launch.
    pub fn scalar<T: Scalar>(&mut self, value: impl Fn(&C) -> T + Send + Sync + 'static) -> Reg<T> {
        self.declare(Parameter::Scalar(T::TYPE), Box::new(move |call| Argument::Scalar(value(call).to_bits())))
    }

    /// A tensor map.
    pub fn tensor_map(&mut self, map: impl Fn(&C) -> TensorMap + Send + Sync + 'static) -> TensorMapParameter {
        TensorMapParameter(self.declare(Parameter::TensorMap, Box::new(move |call| Argument::TensorMap(map(call)))))
    }

    /// A positive number that the kernel divides by.
    pub fn divisor(&mut self, value: impl Fn(&C) -> i32 + Copy + Send + Sync + 'static) -> Divisor {
        Divisor {
            value: self.scalar(value),
            multiplier: self.scalar(move |call| reciprocal(value(call)).0),
            shift: self.scalar(move |call| reciprocal(value(call)).1),
        }
    }

    pub(crate) fn kinds(&self) -> Vec<Parameter> {
        self.0.iter().map(|(kind, _)| *kind).collect()
    }

    pub(crate) fn bind(&self, call: &C) -> impl Iterator<Item = Argument> {
        self.0.iter().map(move |(_, binder)| binder(call))
    }

    fn declare<T: Scalar>(&mut self, kind: Parameter, binder: Binder<C>) -> Reg<T> {
        self.0.push((kind, binder));
        Reg::define(|dst| Op::Parameter { dst, index: self.0.len() - 1 })
    }
}

/// `(m, s)` such that `n / divisor == (n * m) >> (31 + s)` for every `n` below 2³¹.
fn reciprocal(divisor: i32) -> (u32, u32) {
    let divisor = divisor.max(1) as u64;
    let shift = divisor.next_power_of_two().ilog2();
    ((1u64 << (31 + shift)).div_ceil(divisor) as u32, shift)
}

/// A divisor with its reciprocal, which makes a division three instructions instead of twenty.
#[derive(Clone, Copy)]
pub struct Divisor {
    /// The divisor itself.
    pub value: I32,
    multiplier: U32,
    shift: U32,
}

impl Divisor {
    /// A divisor known when the kernel is generated.
    pub fn constant(value: i32) -> Self {
        let (multiplier, shift) = reciprocal(value);
        Self { value: crate::var(value), multiplier: crate::var(multiplier), shift: crate::var(shift) }
    }

    /// This divisor where `condition` holds, and `other` elsewhere.
    pub fn or(self, condition: Pred, other: Self) -> Self {
        Self {
            value: condition.select(self.value, other.value),
            multiplier: condition.select(self.multiplier, other.multiplier),
            shift: condition.select(self.shift, other.shift),
        }
    }

    /// The quotient and remainder of a number that is not negative.
    pub fn divide(self, number: I32) -> (I32, I32) {
        let quotient: I32 = ((number.cast::<u32>() << 1).mul_high(self.multiplier) >> self.shift).cast();
        (quotient, number - quotient * self.value)
    }

    /// The quotient, rounded up.
    pub fn divide_up(self, number: I32) -> I32 {
        self.divide(number + (self.value - 1)).0
    }
}

#[test]
fn reciprocals_divide_exactly() {
    for divisor in (1..300).chain([65_535, 65_537, (1 << 30) - 1, 1 << 30, i32::MAX]) {
        let (multiplier, shift) = reciprocal(divisor);
        let last_multiple = i32::MAX / divisor * divisor;
        for number in [0, divisor - 1, divisor, last_multiple - 1, last_multiple, i32::MAX] {
            assert_eq!((number as u64 * u64::from(multiplier)) >> (31 + shift), (number / divisor) as u64);
        }
    }
}
