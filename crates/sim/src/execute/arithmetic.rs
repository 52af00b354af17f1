//! Instructions that work on each lane's own registers.

use rapt_ptx::ir::{Binary, Comparison, Conversion, Half, Register, Source, Type, Unary};

use super::Executor;
use crate::fault::{Result, fault};
use crate::lanes::{ALL, Mask, contains, lanewise, mask_where};
use crate::product::{narrow, widen};
use crate::registers::Value;

/// Subnormals become zero.
#[inline(always)]
fn flush(value: f32) -> f32 {
    if value.abs() < f32::MIN_POSITIVE { 0f32.copysign(value) } else { value }
}

/// Evaluates `$integer` with `$T` as the integer type that `$ty` names and `$Double` as one of twice its width.
macro_rules! by_type {
    ($ty:expr, |$T:ident, $Double:ident| $integer:expr, $float:expr) => {
        match $ty {
            Type::Pred | Type::U32 => by_type!(@with $T = u32, $Double = u64, $integer),
            Type::S32 => by_type!(@with $T = i32, $Double = i64, $integer),
            Type::U64 => by_type!(@with $T = u64, $Double = u128, $integer),
            Type::S64 => by_type!(@with $T = i64, $Double = i128, $integer),
            Type::F32 => $float,
        }
    };
    (@with $T:ident = $single:ty, $Double:ident = $double:ty, $body:expr) => {{
        type $T = $single;
        type $Double = $double;
        $body
    }};
}

impl Executor<'_> {
    #[inline(always)]
    fn map<A: Value, R: Value>(&mut self, dst: Register, a: Source, f: impl Fn(A) -> R) -> Result {
        let a = self.read(a)?;
        self.write(dst, &lanewise(|lane| f(a[lane])))
    }

    #[inline(always)]
    fn zip<A: Value, B: Value, R: Value>(
        &mut self,
        dst: Register,
        a: Source,
        b: Source,
        f: impl Fn(A, B) -> R,
    ) -> Result {
        let (a, b) = (self.read(a)?, self.read(b)?);
        self.write(dst, &lanewise(|lane| f(a[lane], b[lane])))
    }

    pub(super) fn unary(&mut self, op: Unary, ty: Type, dst: Register, a: Source) -> Result {
        match (op, ty) {
            (Unary::Move, _) => self.choose(ty, dst, ALL, a, a),
            (Unary::Not, Type::Pred) => self.map(dst, a, |a: u32| u32::from(a == 0)),
            (Unary::Abs, Type::S32) => self.map(dst, a, i32::wrapping_abs),
            (Unary::Abs, Type::S64) => self.map(dst, a, i64::wrapping_abs),
            _ => by_type!(
                ty,
                |T, _Double| match op {
                    Unary::Not => self.map(dst, a, |a: T| !a),
                    Unary::Neg => self.map(dst, a, T::wrapping_neg),
                    Unary::CountOnes => self.map(dst, a, T::count_ones),
                    _ => Err(fault!(Invalid, "{op:?} does not take {ty:?}")),
                },
                match op {
                    Unary::Neg => self.map(dst, a, |a: f32| -a),
                    Unary::Abs => self.map(dst, a, f32::abs),
                    Unary::Exp2 => self.map(dst, a, |a: f32| flush(a.exp2())),
                    Unary::Log2 => self.map(dst, a, |a: f32| flush(a).log2()),
                    Unary::Sqrt => self.map(dst, a, f32::sqrt),

                    Unary::Floor => self.map(dst, a, f32::floor),
                    Unary::Recip => self.map(dst, a, |a: f32| flush(flush(a).recip())),
                    _ => Err(fault!(Invalid, "{op:?} does not take {ty:?}")),
                }
            ),
        }
    }

    pub(super) fn binary(&mut self, op: Binary, ty: Type, dst: Register, a: Source, b: Source) -> Result {
        by_type!(
            ty,
            |T, Double| match op {
                Binary::Add => self.zip(dst, a, b, T::wrapping_add),
                Binary::Sub => self.zip(dst, a, b, T::wrapping_sub),
                Binary::Mul => self.zip(dst, a, b, T::wrapping_mul),
                Binary::MulHigh =>
                    self.zip(dst, a, b, |a: T, b: T| ((Double::from(a) * Double::from(b)) >> T::BITS) as T),
                Binary::MulHalves => self.zip(dst, a, b, multiply_halves),
                // Dividing by zero does not trap on a GPU.
                Binary::Div => self.zip(dst, a, b, |a: T, b: T| if b == 0 { !0 } else { a.wrapping_div(b) }),
                Binary::Min => self.zip(dst, a, b, T::min),
                Binary::Max => self.zip(dst, a, b, T::max),
                Binary::And => self.zip(dst, a, b, |a: T, b: T| a & b),
                Binary::Or => self.zip(dst, a, b, |a: T, b: T| a | b),
                Binary::Xor => self.zip(dst, a, b, |a: T, b: T| a ^ b),
                Binary::Shl => self.zip(dst, a, b, T::unbounded_shl),
                Binary::Shr => self.zip(dst, a, b, T::unbounded_shr),
            },
            match op {
                Binary::Add => self.zip(dst, a, b, |a: f32, b: f32| a + b),
                Binary::Sub => self.zip(dst, a, b, |a: f32, b: f32| a - b),
                Binary::Mul => self.zip(dst, a, b, |a: f32, b: f32| a * b),
                Binary::Div => self.zip(dst, a, b, |a: f32, b: f32| a / b),
                Binary::Min => self.zip(dst, a, b, f32::min),
                Binary::Max => self.zip(dst, a, b, f32::max),
                _ => Err(fault!(Invalid, "{op:?} does not take {ty:?}")),
            }
        )
    }

    pub(super) fn fma(&mut self, dst: Register, a: Source, b: Source, c: Source) -> Result {
        let (a, b, c) = (self.read::<f32>(a)?, self.read(b)?, self.read(c)?);
        self.write(dst, &lanewise(|lane| a[lane].mul_add(b[lane], c[lane])))
    }

    pub(super) fn compare(&mut self, how: Comparison, ty: Type, dst: Register, a: Source, b: Source) -> Result {
        by_type!(ty, |T, _Double| self.compare_as::<T>(how, dst, a, b), self.compare_as::<f32>(how, dst, a, b))
    }

    fn compare_as<T: Value + PartialOrd>(&mut self, how: Comparison, dst: Register, a: Source, b: Source) -> Result {
        match how {
            Comparison::Eq => self.zip(dst, a, b, |a: T, b: T| u32::from(a == b)),
            Comparison::Lt => self.zip(dst, a, b, |a: T, b: T| u32::from(a < b)),
            Comparison::Le => self.zip(dst, a, b, |a: T, b: T| u32::from(a <= b)),
        }
    }

    pub(super) fn select(&mut self, ty: Type, dst: Register, condition: Register, yes: Source, no: Source) -> Result {
        let condition = self.read::<u32>(Source::Register(condition))?;
        self.choose(ty, dst, mask_where(|lane| condition[lane] != 0), yes, no)
    }

    fn choose(&mut self, ty: Type, dst: Register, chosen: Mask, yes: Source, no: Source) -> Result {
        match ty {
            Type::U64 | Type::S64 => self.choose_as::<u64>(dst, chosen, yes, no),
            _ => self.choose_as::<u32>(dst, chosen, yes, no),
        }
    }

    /// Copying an undefined value is harmless; the copy is undefined too.
    fn choose_as<T: Value>(&mut self, dst: Register, chosen: Mask, yes: Source, no: Source) -> Result {
        let registers = &mut self.warp.registers;
        let defined = registers.defined(yes) & chosen | registers.defined(no) & !chosen;
        let mut values = registers.read::<T>(yes, 0)?;
        if chosen != ALL {
            let others = registers.read::<T>(no, 0)?;
            values = lanewise(|lane| if contains(chosen, lane) { values[lane] } else { others[lane] });
        }
        registers.write(dst, &values, self.warp.control.active, defined)
    }

    pub(super) fn convert(&mut self, how: Conversion, dst: Register, a: Source) -> Result {
        match how {
            Conversion::Integer { to: Type::U32 | Type::S32, .. } => self.map(dst, a, |a: u32| a),
            Conversion::Integer { to: Type::U64 | Type::S64, from } => match from {
                Type::U32 => self.map(dst, a, |a: u32| u64::from(a)),
                Type::S32 => self.map(dst, a, |a: i32| i64::from(a)),
                _ => self.map(dst, a, |a: u64| a),
            },
            Conversion::Integer { to, .. } => Err(fault!(Invalid, "{to:?} is not an integer type")),
            Conversion::Widen { from, high } => {
                self.map(dst, a, |a: u32| widen(from, (if high { a >> 16 } else { a }) as u16))
            }
            Conversion::IntToFloat => self.map(dst, a, |a: i32| a as f32),
            Conversion::FloatToInt => self.map(dst, a, |a: f32| a as i32),
            Conversion::NarrowDouble => self.map(dst, a, |a: u64| f64::from_bits(a) as f32),
            Conversion::WidenDouble => self.map(dst, a, |a: f32| f64::from(a).to_bits()),
        }
    }

    pub(super) fn pack(&mut self, to: Half, dst: Register, low: Source, high: Source) -> Result {
        self.zip(dst, low, high, |low, high| u32::from(narrow(to, high)) << 16 | u32::from(narrow(to, low)))
    }

    pub(super) fn mul_wide(&mut self, low: Register, high: Register, a: Source, b: Source) -> Result {
        self.zip(low, a, b, u32::wrapping_mul)?;
        self.zip(high, a, b, |a: u32, b: u32| ((u64::from(a) * u64::from(b)) >> 32) as u32)
    }

    pub(super) fn join(&mut self, dst: Register, low: Source, high: Source) -> Result {
        self.zip(dst, low, high, |low: u32, high: u32| u64::from(high) << 32 | u64::from(low))
    }
}

fn multiply_halves(a: u32, b: u32) -> u32 {
    let product = |shift: u32| widen(Half::F16, (a >> shift) as u16) * widen(Half::F16, (b >> shift) as u16);
    u32::from(narrow(Half::F16, product(0))) | u32::from(narrow(Half::F16, product(16))) << 16
}
