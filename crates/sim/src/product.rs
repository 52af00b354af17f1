//! The arithmetic of an `mma`, or of one warp's share of a `wgmma`: 16 rows, in the layout of its register fragments.

use half::{bf16, f16};
use pulp::{Arch, Simd, WithSimd};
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

/// A core matrix: eight rows of eight elements.
pub type Core = [[f32; 8]; 8];

pub fn widen_core(format: Half, bytes: &[u8]) -> Core {
    let mut core = Core::default();
    for (value, &bits) in core.as_flattened_mut().iter_mut().zip(bytes.as_chunks().0) {
        *value = widen(format, u16::from_le_bytes(bits));
    }
    core
}

pub fn transpose(core: &Core) -> Core {
    let mut transposed = Core::default();
    for (column, values) in transposed.iter_mut().enumerate() {
        for (value, row) in values.iter_mut().zip(core) {
            *value = row[column];
        }
    }
    transposed
}

/// For each `k`, what each lane multiplies to get one accumulator register.
type Factors = [Lanes<f32>; DEPTH];

/// The left operand, as the factors of a thread's upper and lower row.
pub struct Left([Factors; 2]);

impl Left {
    /// Takes the core matrices in the order of their registers: upper and lower rows for each half of K.
    pub fn new(cores: &[Core; 4]) -> Self {
        let mut rows = [[[0.0; WARP]; DEPTH]; 2];
        for (index, core) in cores.iter().enumerate() {
            for (k, lanes) in rows[index % 2][index / 2 * 8..][..8].iter_mut().enumerate() {
                for (quad, row) in lanes.as_chunks_mut().0.iter_mut().zip(core) {
                    *quad = [row[k]; 4];
                }
            }
        }
        Self(rows)
    }

    /// The product with eight columns, given as `[k][column]`, laid out as four accumulator registers.
    pub fn times(&self, columns: &[[f32; 8]; DEPTH]) -> [Lanes<f32>; 4] {
        Arch::new().dispatch(Times { left: self, columns })
    }
}

struct Times<'a> {
    left: &'a Left,
    columns: &'a [[f32; 8]; DEPTH],
}

impl WithSimd for Times<'_> {
    type Output = [Lanes<f32>; 4];

    /// Never fuses, so that every CPU gives the same bits.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) -> Self::Output {
        let mut sums = [[0.0; WARP]; 4];
        for (k, &[a, b, c, d, e, f, g, h]) in self.columns.iter().enumerate() {
            let (even, odd) = ([[a, c, e, g]; WARP / 4], [[b, d, f, h]; WARP / 4]);
            let [upper, lower] = &self.left.0;
            add_product(simd, &mut sums[0], &upper[k], even.as_flattened());
            add_product(simd, &mut sums[1], &upper[k], odd.as_flattened());
            add_product(simd, &mut sums[2], &lower[k], even.as_flattened());
            add_product(simd, &mut sums[3], &lower[k], odd.as_flattened());
        }
        sums
    }
}

#[inline(always)]
fn add_product<S: Simd>(simd: S, sums: &mut [f32], a: &[f32], b: &[f32]) {
    let (a, b) = (S::as_simd_f32s(a).0, S::as_simd_f32s(b).0);
    for (index, sum) in S::as_mut_simd_f32s(sums).0.iter_mut().enumerate() {
        *sum = simd.add_f32s(*sum, simd.mul_f32s(a[index], b[index]));
    }
}
