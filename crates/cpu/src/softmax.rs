//! The online softmax, and the exponential it rests on.

use std::f64::consts::LOG2_E;

use bytemuck::{Pod, Zeroable, cast};
use pulp::Simd;

use crate::grid::Grid;
use crate::isa::{Isa, MAX_LANES, Vector, lanes, lanes_mut};
use rapt_core::saturate;

/// What a row has gathered from the keys so far.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Normaliser<V> {
    /// The largest score, in every lane.
    max: V,
    /// Lanes that add up to the sum of the weights, in which the largest score weighs 1.
    sum: V,
}

// SAFETY: two fields of one type leave no padding, and each is valid for any bits.
unsafe impl<V: Pod> Pod for Normaliser<V> {}
// SAFETY: as above.
unsafe impl<V: Pod> Zeroable for Normaliser<V> {}

/// What a row that has seen all its keys reports.
pub(crate) struct Summary {
    /// What its weighted values are divided by; zero if it saw no key.
    pub total: f32,
    /// The score that [`Self::log_sum`] counts from.
    pub reference: f32,
    /// The natural logarithm of the denominator, less the scaled reference; −∞ if it saw no key.
    pub log_sum: f32,
    pub lse: f32,
}

/// The softmax of `scale · score`, for a positive scale.
#[derive(Clone, Copy)]
pub(crate) struct Softmax<I> {
    isa: I,
    scale: f64,
    /// `scale · log₂e`.
    rate: f32,
}

impl<I: Isa> Softmax<I> {
    pub fn new(isa: I, scale: f64) -> Self {
        Self { isa, scale, rate: (scale * LOG2_E) as f32 }
    }

    /// The state of a row that has seen no key.
    #[inline(always)]
    pub fn start(self) -> Normaliser<Vector<I>> {
        Normaliser { max: self.isa.splat(f32::NEG_INFINITY), sum: Zeroable::zeroed() }
    }

    /// Takes in a band's scores, which are `vectors` wide, and leaves their weights as words for [`Isa::dot_words`].
    /// Where there is dropout, `kept` multiplies them once they are summed. Returns the factor by which each row's
    /// earlier weights shrink.
    #[inline(always)]
    pub fn step(
        self,
        rows: &mut [Normaliser<Vector<I>>],
        scores: &mut Grid<Vector<I>>,
        vectors: usize,
        kept: Option<&Grid<Vector<I>>>,
    ) -> [f32; MAX_LANES] {
        let (isa, simd) = (self.isa, self.isa.simd());
        let mut carries = [0.0; MAX_LANES];
        for (index, row) in rows.iter_mut().enumerate() {
            let max = self.max(row.max, &scores[index][..vectors]);
            carries[index] = lanes(&simd.sub_f32s(row.max, self.origin(max)))[0];
            row.max = max;
        }
        // With the rows side by side, one exponential serves many.
        for drops in carries.chunks_exact_mut(I::LANES) {
            let mut vector = Vector::<I>::zeroed();
            lanes_mut(&mut vector).copy_from_slice(drops);
            drops.copy_from_slice(lanes(&exp2(isa, vector, isa.splat(self.rate))));
        }
        for (index, row) in rows.iter_mut().enumerate() {
            let (scores, origin) = (&mut scores[index][..vectors], self.origin(row.max));
            // Each arm gets a loop of its own.
            let sum = match kept {
                Some(kept) => self.weigh(scores, origin, Some(&kept[index])),
                None => self.weigh(scores, origin, None),
            };
            row.sum = isa.mul_add(row.sum, isa.splat(carries[index]), sum);
        }
        carries
    }

    /// The largest of `earlier` and `scores`, in every lane.
    #[inline(always)]
    fn max(self, earlier: Vector<I>, scores: &[Vector<I>]) -> Vector<I> {
        let simd = self.isa.simd();
        let (pairs, rest) = scores.as_chunks::<2>();
        let mut max = [earlier, rest.first().copied().unwrap_or(earlier)];
        for pair in pairs {
            max = [simd.max_f32s(max[0], pair[0]), simd.max_f32s(max[1], pair[1])];
        }
        self.isa.splat(simd.reduce_max_f32s(simd.max_f32s(max[0], max[1])))
    }

    /// Turns scores into weights, and returns lanes that add up to their sum.
    #[inline(always)]
    fn weigh(self, scores: &mut [Vector<I>], origin: Vector<I>, kept: Option<&[Vector<I>]>) -> Vector<I> {
        let (isa, simd, zero) = (self.isa, self.isa.simd(), Vector::<I>::zeroed());
        let mut sum = zero;
        for pair in 0..scores.len().div_ceil(2) {
            let has_second = 2 * pair + 1 < scores.len();
            let mut first = self.weight(scores[2 * pair], origin);
            let mut second = if has_second { self.weight(scores[2 * pair + 1], origin) } else { zero };
            sum = simd.add_f32s(sum, simd.add_f32s(first, second));
            if let Some(kept) = kept {
                first = simd.mul_f32s(first, kept[2 * pair]);
                second = if has_second { simd.mul_f32s(second, kept[2 * pair + 1]) } else { zero };
            }
            if I::PAIRS {
                scores[pair] = cast(isa.narrow_bf16([first, second]));
            } else {
                scores[2 * pair] = first;
                if has_second {
                    scores[2 * pair + 1] = second;
                }
            }
        }
        sum
    }

    /// Adds the keys of `other` to `row`. Returns the factors by which the weights of each shrink.
    #[inline(always)]
    pub fn merge(self, row: &mut Normaliser<Vector<I>>, other: Normaliser<Vector<I>>) -> [Vector<I>; 2] {
        let (isa, simd) = (self.isa, self.isa.simd());
        let max = simd.max_f32s(row.max, other.max);
        let carries = [self.weight(row.max, self.origin(max)), self.weight(other.max, self.origin(max))];
        *row = Normaliser { max, sum: isa.mul_add(row.sum, carries[0], simd.mul_f32s(other.sum, carries[1])) };
        carries
    }

    /// Ends a row, adding its sink to the denominator. `with_logs` is whether more than the total is needed.
    #[inline(always)]
    pub fn finish(self, row: &Normaliser<Vector<I>>, sink: Option<f32>, with_logs: bool) -> Summary {
        let (max, total) = (lanes::<f32>(&row.max)[0], self.isa.simd().reduce_sum_f32s(row.sum));
        if total == 0.0 {
            return Summary {
                total,
                reference: 0.0,
                log_sum: f32::NEG_INFINITY,
                lse: sink.unwrap_or(f32::NEG_INFINITY),
            };
        }
        let log_total = if with_logs || sink.is_some() { f64::from(total).ln() } else { 0.0 };
        let scaled = |score: f32| f64::from(score) * self.scale;
        let (total, reference, log_sum) = match sink.map(f64::from) {
            None => (total, max, log_total),
            Some(sink) => {
                // Counting from a sink that outweighs the keys keeps the log-sum small, and so exact.
                let reference = max.max(saturate(sink / self.scale));
                let (of_keys, of_sink) = (scaled(max) - scaled(reference) + log_total, sink - scaled(reference));
                let log_sum = of_keys.max(of_sink) + (-(of_keys - of_sink).abs()).exp().ln_1p();
                ((f64::from(total) + (sink - scaled(max)).exp()) as f32, reference, log_sum)
            }
        };
        Summary { total, reference, log_sum: log_sum as f32, lse: (scaled(reference) + log_sum) as f32 }
    }

    /// The weight of a sink, from its row's reference and log-sum.
    pub fn recall_sink(self, sink: f32, [reference, log_sum]: [f32; 2]) -> f64 {
        (f64::from(sink) - f64::from(reference) * self.scale - f64::from(log_sum)).exp().clamp(0.0, 1.0)
    }

    /// The weights of `scores`, from their row's reference and log-sum.
    #[inline(always)]
    pub fn recall(self, scores: Vector<I>, [reference, log_sum]: [f32; 2]) -> Vector<I> {
        let (isa, simd, zero) = (self.isa, self.isa.simd(), Vector::<I>::zeroed());
        let relative = simd.sub_f32s(scores, isa.splat(reference));
        let exponent = isa.mul_add(relative, isa.splat(self.scale as f32), isa.splat(-log_sum));
        // A rounded LSE can lie far below a huge score.
        let exponent = simd.select_f32s(simd.less_than_f32s(zero, exponent), zero, exponent);
        exp2(isa, exponent, isa.splat(LOG2_E as f32))
    }

    /// The score that weighs 1. It is finite even if every key is hidden, as −∞ − −∞ would be NaN.
    #[inline(always)]
    fn origin(self, max: Vector<I>) -> Vector<I> {
        self.isa.simd().max_f32s(max, self.isa.splat(f32::MIN))
    }

    /// Subtracting before scaling keeps huge scores exact, and the lowest float from overflowing.
    #[inline(always)]
    fn weight(self, score: Vector<I>, origin: Vector<I>) -> Vector<I> {
        exp2(self.isa, self.isa.simd().sub_f32s(score, origin), self.isa.splat(self.rate))
    }
}

/// `2^(x·rate)` for `x·rate ≤ 0`. It is exactly 1 at 0, keeps NaN, and gives 0 in place of slow subnormal results.
#[inline(always)]
pub(crate) fn exp2<I: Isa>(isa: I, x: Vector<I>, rate: Vector<I>) -> Vector<I> {
    /// Adding this rounds to an integer, and leaves that integer's biased exponent in the lowest bits.
    const ROUNDER: f32 = (3 << 22) as f32 + 127.0;
    const LOWEST_EXPONENT: f32 = -125.0;
    /// The minimax polynomial for `2^f` on [−½, ½] whose constant term is 1, highest power first.
    #[expect(clippy::approx_constant, reason = "the fitted linear term is near ln 2, but is not it")]
    const COEFFICIENTS: [f32; 6] = [1.3264727e-3, 9.671513e-3, 5.5507336e-2, 2.4022242e-1, 6.93147e-1, 1.0];

    let simd = isa.simd();
    let rounded = isa.mul_add(x, rate, isa.splat(ROUNDER));
    let fraction = isa.mul_add(x, rate, simd.sub_f32s(isa.splat(ROUNDER), rounded));
    let mut polynomial = isa.splat(COEFFICIENTS[0]);
    for &coefficient in &COEFFICIENTS[1..] {
        polynomial = isa.mul_add(polynomial, fraction, isa.splat(coefficient));
    }
    let power = cast(simd.wrapping_dyn_shl_u32s(cast(rounded), simd.splat_u32s(23)));
    let underflows = simd.less_than_f32s(rounded, isa.splat(ROUNDER + LOWEST_EXPONENT));
    simd.select_f32s(underflows, Zeroable::zeroed(), simd.mul_f32s(polynomial, power))
}

#[cfg(test)]
mod tests {
    use rapt_core::DType;

    use super::*;
    use crate::isa::{InstructionSet, Job};
    use crate::tensor::Element;

    struct Exp2(f32);

    impl Job for Exp2 {
        type Output = f32;

        fn run<I: Isa, E: Element>(self, isa: I) -> f32 {
            lanes(&exp2(isa, isa.splat(self.0), isa.splat(1.0)))[I::LANES - 1]
        }
    }

    #[test]
    fn the_exponential_is_within_two_epsilons() {
        for instruction_set in InstructionSet::available() {
            for x in (0..125_000).map(|step| step as f32 * -0.001) {
                let ratio = f64::from(instruction_set.dispatch(DType::F32, Exp2(x))) / f64::from(x).exp2();
                assert!((ratio - 1.0).abs() <= 2.0 * f64::from(f32::EPSILON), "{instruction_set} at {x}: {ratio}");
            }
        }
    }

    #[test]
    fn the_exponential_is_exact_at_its_ends() {
        for instruction_set in InstructionSet::available() {
            let exp2 = |x| instruction_set.dispatch(DType::F32, Exp2(x));
            assert_eq!(
                [0.0, -126.0, -1e7, -1e20, f32::MIN, f32::NEG_INFINITY].map(exp2),
                [1.0, 0.0, 0.0, 0.0, 0.0, 0.0]
            );
            assert!(exp2(f32::NAN).is_nan());
        }
    }
}
