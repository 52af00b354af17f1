//! Instruction sets: the few operations that the kernel needs beyond `pulp`'s, and the choice among them.
//!
//! Code is compiled for an instruction set only if it is inlined into [`Isa::enter`], hence `#[inline(always)]` on
//! everything that touches a vector.

#[cfg(target_arch = "x86_64")]
mod x86;

use std::{fmt, ptr};

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};
use pulp::Simd;
use rapt_core::DType;

use crate::tensor::Element;

/// A register of 32-bit words. A word is a float or, where [`Isa::PAIRS`] says so, two bfloat16 factors.
pub(crate) type Vector<I> = <<I as Isa>::Simd as Simd>::f32s;

/// The lanes of the widest vector.
pub(crate) const MAX_LANES: usize = 16;

/// Proof that the CPU has an instruction set. The provided methods are portable, and the compiler vectorises them.
pub(crate) trait Isa: Copy + Send + Sync {
    type Simd: Simd;
    /// A 16-bit value for each lane.
    type Half: Pod;

    const LANES: usize = Self::Simd::F32_LANES;
    /// Whether products take their factors as pairs of bfloat16.
    const PAIRS: bool = false;
    /// How many factors a word holds.
    const PER_WORD: usize = if Self::PAIRS { 2 } else { 1 };
    /// How many vectors wide a product's tile can be without spilling registers.
    const TILE_VECTORS: usize;
    /// How many products to sum at a time where their rounding matters.
    const SHORT_RUN: usize = 32;

    fn simd(self) -> Self::Simd;

    /// Runs `work`, compiled for this instruction set.
    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector<Self> {
        self.simd().splat_f32s(value)
    }

    /// `a·b + c`, fused where the CPU can.
    #[inline(always)]
    fn mul_add(self, a: Vector<Self>, b: Vector<Self>, c: Vector<Self>) -> Vector<Self> {
        self.simd().mul_add_f32s(a, b, c)
    }

    /// Adds the products of the factors in each word of `a` and `b` to `sum`.
    #[inline(always)]
    fn dot_words(self, a: Vector<Self>, b: Vector<Self>, sum: Vector<Self>) -> Vector<Self> {
        self.mul_add(a, b, sum)
    }

    /// Alternates the lanes of `a` and `b`.
    #[inline(always)]
    fn zip(self, a: Vector<Self>, b: Vector<Self>) -> [Vector<Self>; 2] {
        let mut zipped = [a, b];
        for (lane, pair) in bytemuck::cast_slice_mut::<_, [f32; 2]>(&mut zipped).iter_mut().enumerate() {
            *pair = [lanes(&a)[lane], lanes(&b)[lane]];
        }
        zipped
    }

    #[inline(always)]
    fn widen_f16(self, bits: Self::Half) -> Vector<Self> {
        convert(bits, f16::to_f32)
    }

    #[inline(always)]
    fn widen_bf16(self, bits: Self::Half) -> Vector<Self> {
        convert(bits, |half: u16| u32::from(half) << 16)
    }

    #[inline(always)]
    fn narrow_f16(self, floats: Vector<Self>) -> Self::Half {
        convert(floats, f16::from_f32)
    }

    #[inline(always)]
    fn narrow_bf16(self, floats: [Vector<Self>; 2]) -> [Self::Half; 2] {
        convert(floats, bf16::from_f32)
    }

    /// Reads the first `bytes` of a vector; the rest is zero.
    ///
    /// # Safety
    ///
    /// `bytes` must not exceed a vector's size, and that many must be readable at `from`.
    #[inline(always)]
    unsafe fn load_part(self, from: *const u8, bytes: usize) -> Vector<Self> {
        let mut vector = Vector::<Self>::zeroed();
        // SAFETY: the caller's promise.
        unsafe { ptr::copy_nonoverlapping(from, ptr::from_mut(&mut vector).cast(), bytes) };
        vector
    }

    /// Hints that `address`, which need not be valid, is about to be read.
    #[inline(always)]
    fn prefetch(self, _address: *const u8) {}
}

#[inline(always)]
pub(crate) fn lanes<T: Pod>(vector: &impl Pod) -> &[T] {
    bytemuck::cast_slice(std::slice::from_ref(vector))
}

#[inline(always)]
pub(crate) fn lanes_mut<T: Pod>(vector: &mut impl Pod) -> &mut [T] {
    bytemuck::cast_slice_mut(std::slice::from_mut(vector))
}

#[inline(always)]
fn convert<From: Pod, To: Pod, Converted: Pod>(vector: impl Pod, each: impl Fn(From) -> To) -> Converted {
    let mut converted = Zeroable::zeroed();
    for (to, &from) in lanes_mut(&mut converted).iter_mut().zip(lanes(&vector)) {
        *to = each(from);
    }
    converted
}

/// Plain Rust, four lanes at a time.
#[derive(Clone, Copy, Debug)]
struct Portable;

impl Isa for Portable {
    type Simd = pulp::Scalar128b;
    type Half = [u16; 4];

    const TILE_VECTORS: usize = 2;
    /// Shorter still, to make up for rounding each product.
    const SHORT_RUN: usize = 8;

    #[inline(always)]
    fn simd(self) -> Self::Simd {
        pulp::Scalar128b
    }

    #[inline(always)]
    fn mul_add(self, a: Vector<Self>, b: Vector<Self>, c: Vector<Self>) -> Vector<Self> {
        self.simd().add_f32s(self.simd().mul_f32s(a, b), c)
    }
}

#[cfg(target_arch = "aarch64")]
impl Isa for pulp::aarch64::Neon {
    type Simd = Self;
    type Half = [u16; 4];

    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }
}

/// Work that is generic over the instruction set and the inputs' element type.
pub(crate) trait Job {
    type Output;

    fn run<I: Isa, E: Element>(self, isa: I) -> Self::Output;
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub struct InstructionSet(Token);

#[derive(Clone, Copy, Debug)]
enum Token {
    #[cfg(target_arch = "x86_64")]
    Avx512Bf16(x86::Avx512<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(x86::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(x86::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(pulp::aarch64::Neon),
    Portable,
}

impl InstructionSet {
    /// Every instruction set that this CPU has, best first.
    pub fn available() -> impl Iterator<Item = Self> {
        let tokens = [
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Token::Avx512Bf16),
            #[cfg(target_arch = "x86_64")]
            x86::Avx512::detect().map(Token::Avx512),
            #[cfg(target_arch = "x86_64")]
            x86::Avx2::detect().map(Token::Avx2),
            #[cfg(target_arch = "aarch64")]
            pulp::aarch64::Neon::try_new().map(Token::Neon),
            Some(Token::Portable),
        ];
        tokens.into_iter().flatten().map(Self)
    }

    pub(crate) fn best() -> Self {
        Self::available().next().unwrap_or(Self(Token::Portable))
    }

    /// The name that people know it by.
    pub fn name(self) -> &'static str {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Bf16(_) => "AVX-512 BF16",
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(_) => "AVX-512",
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(_) => "AVX2",
            #[cfg(target_arch = "aarch64")]
            Token::Neon(_) => "NEON",
            Token::Portable => "portable",
        }
    }

    /// This instruction set, less its products of bfloat16 pairs.
    pub(crate) fn without_pairs(self) -> Self {
        match self.0 {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Bf16(isa) => Self(Token::Avx512(isa.without_pairs())),
            _ => self,
        }
    }

    /// Runs `job` on inputs of `dtype`, which is float16, bfloat16 or float32.
    pub(crate) fn dispatch<J: Job>(self, dtype: DType, job: J) -> J::Output {
        fn by_dtype<I: Isa, J: Job>(isa: I, dtype: DType, job: J) -> J::Output {
            match dtype {
                DType::F16 => job.run::<I, f16>(isa),
                DType::BF16 => job.run::<I, bf16>(isa),
                _ => job.run::<I, f32>(isa),
            }
        }
        match if dtype == DType::BF16 { self.0 } else { self.without_pairs().0 } {
            #[cfg(target_arch = "x86_64")]
            Token::Avx512Bf16(isa) => job.run::<_, bf16>(isa),
            #[cfg(target_arch = "x86_64")]
            Token::Avx512(isa) => by_dtype(isa, dtype, job),
            #[cfg(target_arch = "x86_64")]
            Token::Avx2(isa) => by_dtype(isa, dtype, job),
            #[cfg(target_arch = "aarch64")]
            Token::Neon(isa) => by_dtype(isa, dtype, job),
            Token::Portable => by_dtype(Portable, dtype, job),
        }
    }
}

impl fmt::Display for InstructionSet {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
