//! The arithmetic of one warp's share of a `wgmma`: 16 rows, in the layout of its register fragments.

use half::{bf16, f16};
use rapt_ptx::ir::Half;

use crate::lanes::{Lanes, WARP};

/// The inner dimension of one instruction.
pub const DEPTH: usize = 16;

#[inline(always)]
pub fn widen(format: Half, bits: u16) -> f32 {
    match format {
        Half::F16 => f16::from_bits(bits).to_f32_const(),
        Half::BF16 => f32::from_bits(u32::from(bits) << 16),
    }
}

#[inline(always)]
pub fn narrow(format: Half, value: f32) -> u16 {
    match format {
        Half::F16 => f16::from_f32(value).to_bits(),
        Half::BF16 => bf16::from_f32(value).to_bits(),
    }
}

/// Eight rows of the left operand, as `[k][lane]`: each group of four lanes holds one row.
pub type Rows = [Lanes<f32>; DEPTH];

/// The even or the odd ones of eight columns of the right operand, as `[k][lane % 4]`.
pub type Columns = [[f32; 4]; DEPTH];

/// Adds the product to one accumulator register.
#[inline(always)]
pub fn accumulate(accumulator: &mut Lanes<u32>, rows: &Rows, columns: &Columns) {
    let mut sums = [0.0; WARP];
    for (rows, columns) in rows.iter().zip(columns) {
        for lane in 0..WARP {
            sums[lane] += rows[lane] * columns[lane % 4];
        }
    }
    for (bits, sum) in accumulator.iter_mut().zip(sums) {
        *bits = (f32::from_bits(*bits) + sum).to_bits();
    }
}
