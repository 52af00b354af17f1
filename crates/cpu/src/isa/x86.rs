//! AVX2 and AVX-512.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::cast;
use half::bf16;
use pulp::x86::{V3, V4};
use pulp::{f32x8, f32x16};

use super::{Isa, convert};

/// AVX2 with FMA and F16C.
#[derive(Clone, Copy, Debug)]
pub(super) struct Avx2(V3);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        V3::try_new().filter(|_| is_x86_feature_detected!("f16c")).map(Self)
    }
}

impl Isa for Avx2 {
    type Simd = V3;
    type Half = __m128i;

    const TILE_VECTORS: usize = 2;

    #[inline(always)]
    fn simd(self) -> V3 {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c,bmi1,bmi2,lzcnt")]
        fn avx2<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { avx2(work) }
    }

    #[inline(always)]
    fn zip(self, a: f32x8, b: f32x8) -> [f32x8; 2] {
        let avx = self.0.avx;
        let (low, high) = (avx._mm256_unpacklo_ps(cast(a), cast(b)), avx._mm256_unpackhi_ps(cast(a), cast(b)));
        cast([avx._mm256_permute2f128_ps::<0x20>(low, high), avx._mm256_permute2f128_ps::<0x31>(low, high)])
    }

    #[inline(always)]
    fn widen_f16(self, bits: __m128i) -> f32x8 {
        // SAFETY: `self` proves that the CPU has F16C.
        cast(unsafe { _mm256_cvtph_ps(bits) })
    }

    #[inline(always)]
    fn widen_bf16(self, bits: __m128i) -> f32x8 {
        let avx2 = self.0.avx2;
        cast(avx2._mm256_slli_epi32::<16>(avx2._mm256_cvtepu16_epi32(bits)))
    }

    #[inline(always)]
    fn narrow_f16(self, floats: f32x8) -> __m128i {
        // SAFETY: `self` proves that the CPU has F16C.
        unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

/// AVX-512 F, BW, CD, DQ and VL, and also its bfloat16 instructions if `BF16`.
#[derive(Clone, Copy, Debug)]
pub(super) struct Avx512<const BF16: bool>(V4);

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        V4::try_new()
            .filter(|_| Avx2::detect().is_some() && (!BF16 || is_x86_feature_detected!("avx512bf16")))
            .map(Self)
    }

    pub fn without_pairs(self) -> Avx512<false> {
        Avx512(self.0)
    }
}

impl<const BF16: bool> Isa for Avx512<BF16> {
    type Simd = V4;
    type Half = __m256i;

    const PAIRS: bool = BF16;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    fn simd(self) -> V4 {
        self.0
    }

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt")]
        fn avx512<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,bmi1,bmi2,lzcnt,avx512bf16")]
        fn avx512_bf16<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { if BF16 { avx512_bf16(work) } else { avx512(work) } }
    }

    #[inline(always)]
    fn dot_words(self, a: f32x16, b: f32x16, sum: f32x16) -> f32x16 {
        if !BF16 {
            return self.mul_add(a, b, sum);
        }
        // SAFETY: `self` proves that the CPU has AVX-512 BF16, and any bits are valid in either type of vector.
        cast(unsafe { _mm512_dpbf16_ps(cast(sum), transmute::<f32x16, __m512bh>(a), transmute::<f32x16, __m512bh>(b)) })
    }

    #[inline(always)]
    fn zip(self, a: f32x16, b: f32x16) -> [f32x16; 2] {
        const LOW: [u32; 16] = [0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23];
        const HIGH: [u32; 16] = [8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31];
        let avx512 = self.0.avx512f;
        cast([
            avx512._mm512_permutex2var_ps(cast(a), cast(LOW), cast(b)),
            avx512._mm512_permutex2var_ps(cast(a), cast(HIGH), cast(b)),
        ])
    }

    #[inline(always)]
    fn widen_f16(self, bits: __m256i) -> f32x16 {
        cast(self.0.avx512f._mm512_cvtph_ps(bits))
    }

    #[inline(always)]
    fn widen_bf16(self, bits: __m256i) -> f32x16 {
        let avx512 = self.0.avx512f;
        cast(avx512._mm512_slli_epi32::<16>(avx512._mm512_cvtepu16_epi32(bits)))
    }

    #[inline(always)]
    fn narrow_f16(self, floats: f32x16) -> __m256i {
        // SAFETY: `self` proves that the CPU has AVX-512 F.
        unsafe { _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)) }
    }

    #[inline(always)]
    fn narrow_bf16(self, floats @ [low, high]: [f32x16; 2]) -> [__m256i; 2] {
        if !BF16 {
            return convert(floats, bf16::from_f32);
        }
        // SAFETY: `self` proves that the CPU has AVX-512 BF16, and any bits are valid in either type of vector.
        unsafe { transmute::<__m512bh, [__m256i; 2]>(_mm512_cvtne2ps_pbh(cast(high), cast(low))) }
    }

    #[inline(always)]
    unsafe fn load_part(self, from: *const u8, bytes: usize) -> f32x16 {
        // SAFETY: `self` proves that the CPU has AVX-512 BW and BMI2, and only the promised bytes are touched.
        cast(unsafe { _mm512_maskz_loadu_epi8(_bzhi_u64(u64::MAX, bytes as u32), from.cast()) })
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        Avx2(*self.0).prefetch(address);
    }
}
