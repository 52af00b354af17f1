//! Typed registers and their arithmetic.

use std::marker::PhantomData;
use std::ops;

use crate::ir::{Binary, Comparison, Conversion, Half, Op, Register, Source, Type, Unary};
use crate::record::{emit, new_register};

/// A Rust type that a register can hold.
pub trait Scalar: Copy + 'static {
    /// Its PTX type.
    const TYPE: Type;
    /// Its bits, zero-extended.
    fn to_bits(self) -> u64;
}

macro_rules! scalars {
    ($($t:ty: $ty:ident, $bits:expr;)*) => {$(
        impl Scalar for $t {
            const TYPE: Type = Type::$ty;
            fn to_bits(self) -> u64 {
                u64::from($bits(self))
            }
        }
    )*};
}
scalars! {
    bool: Pred, u8::from;
    u32: U32, u32::from;
    i32: S32, i32::cast_unsigned;
    u64: U64, u64::from;
    i64: S64, i64::cast_unsigned;
    f32: F32, f32::to_bits;
}

/// A virtual register, one for each thread. Copies alias it, so [`Reg::set`] is seen through all of them.
#[derive(Clone, Copy, Debug)]
pub struct Reg<T>(pub(crate) Register, PhantomData<T>);

/// A predicate register.
pub type Pred = Reg<bool>;
/// An unsigned 32-bit register.
pub type U32 = Reg<u32>;
/// A signed 32-bit register.
pub type I32 = Reg<i32>;
/// An unsigned 64-bit register.
pub type U64 = Reg<u64>;
/// A signed 64-bit register.
pub type I64 = Reg<i64>;
/// A single-precision register.
pub type F32 = Reg<f32>;

/// A register or a constant of type `T`.
pub trait Value<T>: Copy {
    /// The value as an instruction's operand.
    fn source(self) -> Source;
}

impl<T: Scalar> Value<T> for T {
    fn source(self) -> Source {
        Source::Constant(self.to_bits())
    }
}

impl<T: Scalar> Value<T> for Reg<T> {
    fn source(self) -> Source {
        Source::Register(self.0)
    }
}

/// A new register holding a copy of `value`.
pub fn var<T: Scalar>(value: impl Value<T>) -> Reg<T> {
    Reg::define(|dst| Op::Unary { op: Unary::Move, ty: T::TYPE, dst, a: value.source() })
}

impl<T: Scalar> Reg<T> {
    /// A register that holds nothing yet.
    pub fn undefined() -> Self {
        Self(new_register(T::TYPE), PhantomData)
    }

    /// A new register, written by the instruction that `op` makes.
    pub(crate) fn define(op: impl FnOnce(Register) -> Op) -> Self {
        let dst = Self::undefined();
        emit(op(dst.0));
        dst
    }

    fn unary(self, op: Unary) -> Self {
        Self::define(|dst| Op::Unary { op, ty: T::TYPE, dst, a: self.source() })
    }

    fn binary(self, op: Binary, b: Source) -> Self {
        Self::define(|dst| Op::Binary { op, ty: T::TYPE, dst, a: self.source(), b })
    }

    fn compare(how: Comparison, a: Source, b: Source) -> Pred {
        Reg::define(|dst| Op::Compare { how, ty: T::TYPE, dst, a, b })
    }

    fn convert<U: Scalar>(self, how: Conversion) -> Reg<U> {
        Reg::define(|dst| Op::Convert { how, dst, a: self.source() })
    }

    /// Overwrites the register.
    pub fn set(self, value: impl Value<T>) {
        emit(Op::Unary { op: Unary::Move, ty: T::TYPE, dst: self.0, a: value.source() });
    }

    /// The same register, read as another type of its size.
    pub fn cast<U: Scalar>(self) -> Reg<U> {
        const { assert!(size_of::<T>() == size_of::<U>()) };
        Reg(self.0, PhantomData)
    }

    /// The larger value; a NaN is ignored.
    pub fn max(self, other: impl Value<T>) -> Self {
        self.binary(Binary::Max, other.source())
    }

    /// The smaller value; a NaN is ignored.
    pub fn min(self, other: impl Value<T>) -> Self {
        self.binary(Binary::Min, other.source())
    }

    /// `self == other`
    pub fn eq(self, other: impl Value<T>) -> Pred {
        Self::compare(Comparison::Eq, self.source(), other.source())
    }

    /// `self < other`
    pub fn lt(self, other: impl Value<T>) -> Pred {
        Self::compare(Comparison::Lt, self.source(), other.source())
    }

    /// `self <= other`
    pub fn le(self, other: impl Value<T>) -> Pred {
        Self::compare(Comparison::Le, self.source(), other.source())
    }

    /// `self > other`
    pub fn gt(self, other: impl Value<T>) -> Pred {
        Self::compare(Comparison::Lt, other.source(), self.source())
    }

    /// `self >= other`
    pub fn ge(self, other: impl Value<T>) -> Pred {
        Self::compare(Comparison::Le, other.source(), self.source())
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $op:ident: $($t:ty),*;)*) => {$($(
        impl<B: Value<$t>> ops::$trait<B> for Reg<$t> {
            type Output = Self;
            fn $method(self, other: B) -> Self {
                self.binary(Binary::$op, other.source())
            }
        }
    )*)*};
}
operators! {
    Add add Add: u32, i32, u64, i64, f32;
    Sub sub Sub: u32, i32, u64, i64, f32;
    Mul mul Mul: u32, i32, u64, i64, f32;
    Div div Div: u32, i32, f32;
    BitAnd bitand And: bool, u32, i32;
    BitOr bitor Or: bool, u32, i32;
    BitXor bitxor Xor: bool, u32, i32;
    Shl shl Shl: u32, i32;
    Shr shr Shr: u32, i32;
}

impl ops::Not for Pred {
    type Output = Self;
    fn not(self) -> Self {
        self.unary(Unary::Not)
    }
}

impl ops::Neg for F32 {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary(Unary::Neg)
    }
}

impl Pred {
    /// `if self { yes } else { no }`, without a branch.
    pub fn select<T: Scalar>(self, yes: impl Value<T>, no: impl Value<T>) -> Reg<T> {
        Reg::define(|dst| Op::Select { ty: T::TYPE, dst, condition: self.0, yes: yes.source(), no: no.source() })
    }
}

impl U32 {
    /// The upper half of the 64-bit product.
    pub fn mul_high(self, other: impl Value<u32>) -> Self {
        self.binary(Binary::MulHigh, other.source())
    }

    /// The low and the high half of the 64-bit product.
    pub fn mul_wide(self, other: impl Value<u32>) -> [Self; 2] {
        let (low, high) = (Self::undefined(), Self::undefined());
        emit(Op::MulWide { low: low.0, high: high.0, a: self.source(), b: other.source() });
        [low, high]
    }

    /// The number of bits that are set.
    pub fn count_ones(self) -> Self {
        self.unary(Unary::CountOnes)
    }

    /// Two floats, rounded to nearest and side by side.
    pub fn pack(to: Half, [low, high]: [F32; 2]) -> Self {
        Self::define(|dst| Op::Pack { to, dst, low: low.source(), high: high.source() })
    }

    /// The products of two pairs of float16s.
    pub fn mul_halves(self, other: Self) -> Self {
        self.binary(Binary::MulHalves, other.source())
    }

    /// The two floats that the register holds, low half first.
    pub fn unpack(self, from: Half) -> [F32; 2] {
        [false, true].map(|high| self.convert(Conversion::Widen { from, high }))
    }
}

impl I32 {
    /// The magnitude; that of the least number is itself.
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    /// The nearest float.
    pub fn to_float(self) -> F32 {
        self.convert(Conversion::IntToFloat)
    }

    /// The same number in 64 bits.
    pub fn widen(self) -> I64 {
        self.convert(Conversion::Integer { to: Type::S64, from: Type::S32 })
    }
}

impl I64 {
    /// The nearest 32-bit integer.
    pub fn saturate(self) -> I32 {
        let clamped = self.max(i64::from(i32::MIN)).min(i64::from(i32::MAX));
        clamped.convert(Conversion::Integer { to: Type::S32, from: Type::S64 })
    }
}

impl U64 {
    /// The low and the high word.
    pub fn halves(self) -> [U32; 2] {
        let high = self.binary(Binary::Shr, 32u32.source());
        [self, high].map(|word| word.convert(Conversion::Integer { to: Type::U32, from: Type::U64 }))
    }

    /// The number that has these words, low one first.
    pub fn join([low, high]: [U32; 2]) -> Self {
        Self::define(|dst| Op::Join { dst, low: low.source(), high: high.source() })
    }

    /// Reads the bits as a double, and rounds it to nearest.
    pub fn narrow_double(self) -> F32 {
        self.convert(Conversion::NarrowDouble)
    }
}

impl F32 {
    /// `self * factor + addend`, rounded once.
    pub fn mul_add(self, factor: impl Value<f32>, addend: impl Value<f32>) -> Self {
        Self::define(|dst| Op::Fma { dst, a: self.source(), b: factor.source(), c: addend.source() })
    }

    /// The bits of the same number as a double.
    pub fn widen_double(self) -> U64 {
        self.convert(Conversion::WidenDouble)
    }

    /// The magnitude.
    pub fn abs(self) -> Self {
        self.unary(Unary::Abs)
    }

    /// 2 to this power, approximately; a subnormal result becomes zero.
    pub fn exp2(self) -> Self {
        self.unary(Unary::Exp2)
    }

    /// The base-2 logarithm, approximately.
    pub fn log2(self) -> Self {
        self.unary(Unary::Log2)
    }

    /// The square root, approximately.
    pub fn sqrt(self) -> Self {
        self.unary(Unary::Sqrt)
    }

    /// The greatest whole number that is no greater.
    pub fn floor(self) -> Self {
        self.unary(Unary::Floor)
    }

    /// The integer toward zero, as `as` gives it.
    pub fn to_int(self) -> I32 {
        self.convert(Conversion::FloatToInt)
    }

    /// The reciprocal, approximately.
    pub fn recip(self) -> Self {
        self.unary(Unary::Recip)
    }
}
