//! Sums in global memory that any thread may add to.
//!
//! Adding floats gives bits that depend on the order. An *exact* tally is instead one long fixed-point number that
//! spans float32's whole range. It has 64 bits for each digit, so that carries can wait until it is read.

use rapt_ptx::*;

const DIGIT_BITS: i32 = 24;
/// Enough for the largest float, and few enough that 2³⁹ terms cannot overflow one.
const DIGITS: i32 = 12;
/// The power of two that the first digit counts.
const LEAST_POWER: i32 = -150;
/// Infinities and NaN are added to a float that follows the digits.
const FLOAT_OFFSET: i64 = 8 * DIGITS as i64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Tally {
    #[default]
    Float,
    Exact,
}

impl Tally {
    /// Its size, in floats. All zero bits make zero.
    pub fn words(self) -> usize {
        match self {
            Self::Float => 1,
            Self::Exact => (FLOAT_OFFSET as usize / 4 + 1).next_multiple_of(4),
        }
    }

    pub fn add(self, at: Global, value: F32) {
        match self {
            Self::Float => at.add_float(value),
            Self::Exact => branch(
                value.abs().lt(f32::INFINITY),
                || add_to_digits(at, value),
                || at.plus(FLOAT_OFFSET).add_float(value),
            ),
        }
    }

    pub fn read(self, at: Global) -> F32 {
        if self == Self::Float {
            return at.load();
        }
        let digits = (0..DIGITS).map(|digit| {
            let [low, high] = at.plus(8 * i64::from(digit)).load_all::<i32, 2>();
            // The low word is read as signed, so that a small negative digit loses nothing.
            let count = (high - (low >> 31)).to_float().mul_add(2f32.powi(32), low.to_float());
            // The least digit's whole weight is no float.
            let root = 2f32.powi((LEAST_POWER + digit * DIGIT_BITS) / 2);
            count * root * root
        });
        digits.rev().fold(at.plus(FLOAT_OFFSET).load(), |sum: F32, digit| sum + digit)
    }
}

fn add_to_digits(at: Global, value: F32) {
    let bits: I32 = value.cast();
    let (exponent, fraction) = ((bits >> 23) & 0xFF, bits & 0x7F_FFFF);
    let mantissa = exponent.gt(0).select(fraction | 0x80_0000, fraction << 1);
    let (digit, shift) = Divisor::constant(DIGIT_BITS).divide(exponent);
    let shares = [(mantissa << shift) & ((1 << DIGIT_BITS) - 1), mantissa >> (var(DIGIT_BITS) - shift)];
    for (further, share) in (0..).zip(shares) {
        at.plus(((digit + further) * 8).widen()).add_wide(bits.lt(0).select(var(0) - share, share).widen());
    }
}
