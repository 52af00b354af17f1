//! The values that a traced closure computes with.

use std::marker::PhantomData;
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Rem, Sub};

use super::trace::Trace;
use super::{Binary, Kind, ScoreOp, Unary};

/// An `f32`, an `i32` or a `bool` that may differ from score to score. Operating on it records a step.
///
/// It has no value while the closure runs, so `if` cannot test it; [`Expr::select`] can. Integers wrap, `/` rounds
/// toward zero, and `x / 0` is 0.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Expr<'t, T> {
    pub(super) trace: &'t Trace,
    pub(super) step: usize,
    /// The lifetime is invariant, which keeps one closure's expressions out of another's trace.
    brand: PhantomData<fn(&'t T) -> &'t T>,
}

/// An [`Expr`], or a plain number or boolean, which becomes a run-time scalar.
pub trait Term<'t>: Copy {
    /// `f32`, `i32` or `bool`.
    type Type: Copy;

    #[doc(hidden)]
    fn record(self, trace: &'t Trace) -> Expr<'t, Self::Type>;
}

impl<'t, T: Copy> Term<'t> for Expr<'t, T> {
    type Type = T;

    fn record(self, _: &'t Trace) -> Self {
        self
    }
}

macro_rules! scalars {
    ($($plain:ty => $type:ty, $kind:ident;)+) => {$(
        impl<'t> Term<'t> for $plain {
            type Type = $type;

            fn record(self, trace: &'t Trace) -> Expr<'t, $type> {
                trace.scalar(Kind::$kind, self.into())
            }
        }
    )+};
}
scalars! { f64 => f32, Float; f32 => f32, Float; i32 => i32, Int; bool => bool, Truth; }

impl<'t, T: Copy> Expr<'t, T> {
    fn unary<U>(self, function: Unary) -> Expr<'t, U> {
        self.then(ScoreOp::Unary(function, self.step))
    }

    fn binary<U>(self, function: Binary, other: Self) -> Expr<'t, U> {
        self.then(ScoreOp::Binary(function, self.step, other.step))
    }
}

impl<'t, T> Expr<'t, T> {
    pub(super) fn new(trace: &'t Trace, step: usize) -> Self {
        Self { trace, step, brand: PhantomData }
    }

    /// Records another step in the same trace.
    pub(super) fn then<U>(&self, op: ScoreOp) -> Expr<'t, U> {
        self.trace.push(op)
    }
}

macro_rules! operators {
    ($type:ty, $plain:ty, |$a:ident, $b:ident| $($trait:ident $method:ident $body:expr;)+) => {$(
        impl<'t, B: Term<'t, Type = $type>> $trait<B> for Expr<'t, $type> {
            type Output = Self;

            fn $method(self, other: B) -> Self {
                let ($a, $b) = (self, other.record(self.trace));
                $body
            }
        }

        impl<'t> $trait<Expr<'t, $type>> for $plain {
            type Output = Expr<'t, $type>;

            fn $method(self, other: Expr<'t, $type>) -> Expr<'t, $type> {
                self.record(other.trace).$method(other)
            }
        }
    )+};
}
operators! { f32, f64, |a, b|
    Add add a.then(ScoreOp::Add(a.step, b.step));
    Sub sub a.binary(Binary::Sub, b);
    Mul mul a.binary(Binary::Mul, b);
    Div div a.binary(Binary::Div, b);
}
operators! { i32, i32, |a, b|
    Add add a.binary(Binary::IntAdd, b);
    Sub sub a.binary(Binary::IntSub, b);
    Mul mul a.binary(Binary::IntMul, b);
    Div div a.binary(Binary::IntDiv, b);
    Rem rem a.sub(a.div(b).mul(b));
}
operators! { bool, bool, |a, b|
    BitAnd bitand a.binary(Binary::And, b);
    BitOr bitor a.binary(Binary::Or, b);
}

macro_rules! ordered {
    ($($type:ty, $less:ident, $equal:ident;)+) => {$(
        impl<'t> Expr<'t, $type> {
            /// `self < other`.
            pub fn lt(self, other: impl Term<'t, Type = $type>) -> Expr<'t, bool> {
                self.binary(Binary::$less, other.record(self.trace))
            }

            /// `self > other`.
            pub fn gt(self, other: impl Term<'t, Type = $type>) -> Expr<'t, bool> {
                other.record(self.trace).lt(self)
            }

            /// `self >= other`.
            pub fn ge(self, other: impl Term<'t, Type = $type>) -> Expr<'t, bool> {
                other.record(self.trace).le(self)
            }

            /// `self == other`.
            pub fn eq(self, other: impl Term<'t, Type = $type>) -> Expr<'t, bool> {
                self.binary(Binary::$equal, other.record(self.trace))
            }

            /// `self != other`.
            pub fn ne(self, other: impl Term<'t, Type = $type>) -> Expr<'t, bool> {
                !self.eq(other)
            }

            /// `other` where that is less, and `self` elsewhere.
            pub fn min(self, other: impl Term<'t, Type = $type>) -> Self {
                let other = other.record(self.trace);
                other.lt(self).select(other, self)
            }

            /// `other` where that is greater, and `self` elsewhere.
            pub fn max(self, other: impl Term<'t, Type = $type>) -> Self {
                let other = other.record(self.trace);
                self.lt(other).select(other, self)
            }

            /// The nearest value from `low` to `high`.
            pub fn clamp(self, low: impl Term<'t, Type = $type>, high: impl Term<'t, Type = $type>) -> Self {
                self.max(low).min(high)
            }
        }
    )+};
}
ordered! { f32, Less, Equal; i32, IntLess, IntEqual; }

macro_rules! functions {
    ($($(#[$doc:meta])+ $method:ident $function:ident;)+) => {$(
        $(#[$doc])+
        pub fn $method(self) -> Self {
            self.unary(Unary::$function)
        }
    )+};
}

impl<'t> Expr<'t, f32> {
    functions! {
        /// `e` to this power.
        exp Exp;
        /// The natural logarithm.
        ln Ln;
        /// The hyperbolic tangent.
        tanh Tanh;
        /// The square root.
        sqrt Sqrt;
        /// The sine.
        sin Sin;
        /// The cosine.
        cos Cos;
        /// The greatest whole number that is no greater. Its derivative is zero.
        floor Floor;
    }

    /// The magnitude.
    pub fn abs(self) -> Self {
        self.lt(0.0).select(-self, self)
    }

    /// `1 / (1 + e⁻ˣ)`.
    pub fn sigmoid(self) -> Self {
        (self * 0.5).tanh() * 0.5 + 0.5
    }

    /// `self <= other`.
    pub fn le(self, other: impl Term<'t, Type = f32>) -> Expr<'t, bool> {
        let other = other.record(self.trace);
        self.lt(other) | self.eq(other)
    }

    /// The integer toward zero, as `as` gives it.
    pub fn to_int(self) -> Expr<'t, i32> {
        self.unary(Unary::ToInt)
    }
}

impl<'t> Expr<'t, i32> {
    /// `self <= other`.
    pub fn le(self, other: impl Term<'t, Type = i32>) -> Expr<'t, bool> {
        !self.gt(other)
    }

    /// The magnitude.
    pub fn abs(self) -> Self {
        self.unary(Unary::IntAbs)
    }

    /// The remainder that is never negative.
    pub fn rem_euclid(self, divisor: impl Term<'t, Type = i32>) -> Self {
        let divisor = divisor.record(self.trace);
        let remainder = self % divisor;
        remainder.lt(0).select(remainder + divisor.abs(), remainder)
    }

    /// The nearest float.
    pub fn to_float(self) -> Expr<'t, f32> {
        self.unary(Unary::ToFloat)
    }
}

impl<'t> Expr<'t, bool> {
    /// `then` where this is true, and `otherwise` elsewhere. The one not chosen gets no gradient, and may be NaN.
    pub fn select<T>(self, then: impl Term<'t, Type = T>, otherwise: impl Term<'t, Type = T>) -> Expr<'t, T> {
        self.then(ScoreOp::Select(self.step, then.record(self.trace).step, otherwise.record(self.trace).step))
    }
}

impl Neg for Expr<'_, f32> {
    type Output = Self;

    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl Neg for Expr<'_, i32> {
    type Output = Self;

    fn neg(self) -> Self {
        0.sub(self)
    }
}

impl Not for Expr<'_, bool> {
    type Output = Self;

    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}
