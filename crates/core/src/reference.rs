//! Plain attention in float64, which every back end is tested against.
//!
//! It works out sequences, visibility and scores for itself, so that it can catch mistakes in the shared definitions.

use std::ops::Range;

use half::{bf16, f16};

use crate::{Addresses, Align, DType, Operand, Problem, Sequences, Storage};

/// The results of [`forward`].
#[derive(Clone, Debug, PartialEq)]
pub struct Output {
    /// The output, contiguous as `[B, H, tokens, Dv]`.
    pub out: Vec<f64>,
    /// The natural logarithm of each row's softmax denominator, contiguous as `[B, H, tokens]`.
    pub lse: Vec<f64>,
}

/// Computes attention one row at a time.
///
/// With `rounding`, it computes as a framework's unfused attention does in that type: sums run in float32, and
/// scores, weights and the output are rounded to the type. Its error is the yardstick for the back ends' accuracy.
///
/// # Safety
///
/// Each input of `problem` must be readable host memory at its address, laid out as its view says. The addresses of
/// the output and the LSE are not used.
pub unsafe fn forward(problem: &Problem, addresses: &Addresses, rounding: Option<DType>) -> Output {
    let inputs = Inputs { problem, addresses };
    let precision = Precision(rounding.unwrap_or(DType::F64));
    let [entries, heads, slots, _] = problem.views[Operand::Q].shape;
    let (rows, width) = (entries * heads * slots, problem.v_width());
    let mut output = Output { out: vec![0.0; rows * width], lse: vec![f64::NEG_INFINITY; rows] };

    for b in 0..problem.batch {
        let query_slots = inputs.slots_of(&problem.queries, b, slots);
        let key_slots = inputs.slots_of(&problem.keys, b, problem.key_slots());
        let entry = if problem.queries.storage == Storage::Batched { b } else { 0 };
        for h in 0..heads {
            let kv_head = h / (heads / problem.kv_heads());
            let queries = inputs.rows(Operand::Q, b, h, query_slots.clone());
            let keys = inputs.rows(Operand::K, b, kv_head, key_slots.clone());
            let values = inputs.rows(Operand::V, b, kv_head, key_slots.clone());
            for (i, query) in queries.iter().enumerate() {
                let seen = (0..keys.len()).filter(|&j| inputs.sees([b, h, i, j], queries.len(), keys.len()));
                let scored: Vec<_> = seen
                    .map(|j| (inputs.score([b, h, i, j], query, &keys[j], precision), values[j].as_slice()))
                    .filter(|&(score, _)| score != f64::NEG_INFINITY)
                    .collect();
                let row = (entry * heads + h) * slots + query_slots.start + i;
                output.lse[row] = softmax_average(&scored, &mut output.out[row * width..][..width], precision);
            }
        }
    }
    output
}

/// Adds the values, weighted by the softmax of their scores, to a zeroed `out`. Returns the LSE.
fn softmax_average(scored: &[(f64, &[f64])], out: &mut [f64], precision: Precision) -> f64 {
    let wide = precision.of_sums();
    let max = scored.iter().map(|&(score, _)| score).fold(f64::NEG_INFINITY, f64::max);
    let exponentials: Vec<_> = scored.iter().map(|(score, _)| wide.round(wide.round(score - max).exp())).collect();
    let total = wide.sum(exponentials.iter().copied());
    for (exponential, (_, value)) in exponentials.iter().zip(scored) {
        let weight = precision.round(exponential / total);
        for (sum, element) in out.iter_mut().zip(*value) {
            *sum = wide.round(*sum + weight * element);
        }
    }
    out.iter_mut().for_each(|sum| *sum = precision.round(*sum));
    wide.round(max + total.ln())
}

/// The type that intermediate results are rounded to.
#[derive(Clone, Copy)]
struct Precision(DType);

impl Precision {
    fn round(self, x: f64) -> f64 {
        match self.0 {
            DType::F16 => f16::from_f64(x).into(),
            DType::BF16 => bf16::from_f64(x).into(),
            DType::F32 => (x as f32).into(),
            _ => x,
        }
    }

    fn of_sums(self) -> Self {
        if self.0 == DType::F64 { self } else { Self(DType::F32) }
    }

    fn sum(self, terms: impl Iterator<Item = f64>) -> f64 {
        terms.fold(0.0, |sum, term| self.round(sum + term))
    }
}

/// The inputs of a call. Only [`forward`] makes one, and its caller vouches for the addresses.
struct Inputs<'a> {
    problem: &'a Problem,
    addresses: &'a Addresses,
}

impl Inputs<'_> {
    /// The slots that hold sequence `b`, on a token axis of `slots` entries.
    fn slots_of(&self, sequences: &Sequences, b: usize, slots: usize) -> Range<usize> {
        let entry = |operand, index| (self.element(operand, [0, 0, 0, index]) as usize).min(slots);
        let (mut start, mut end) = match sequences.storage {
            Storage::Packed(boundaries) => (entry(boundaries, b), entry(boundaries, b + 1)),
            Storage::Batched | Storage::Pooled => (0, slots),
        };
        if let Some(skipped) = sequences.skipped {
            start += entry(skipped, b);
        }
        if let Some(used) = sequences.used {
            end = end.min(start + entry(used, b));
        }
        start..end
    }

    /// Whether query `i` attends to key `j`, in a sequence of these lengths.
    fn sees(&self, index @ [_, _, i, j]: [usize; 4], queries: usize, keys: usize) -> bool {
        let is_later = match self.problem.visibility.align {
            Align::TopLeft => j > i,
            Align::BottomRight => keys - j < queries - i,
        };
        let is_hidden = self.problem.visibility.causal && is_later;
        !is_hidden && self.broadcast(Operand::Mask, index) != Some(0.0)
    }

    fn score(&self, index: [usize; 4], query: &[f64], key: &[f64], precision: Precision) -> f64 {
        let product = precision.round(precision.of_sums().sum(query.iter().zip(key).map(|(q, k)| q * k)));
        let scaled = precision.round(product * self.problem.scale);
        let Some(bias) = self.broadcast(Operand::Bias, index) else { return scaled };
        if self.problem.views[Operand::Bias].dtype == precision.0 || precision.0 == DType::F64 {
            return precision.round(scaled + bias);
        }
        // A bias of another type promotes the sum to float32, and stays finite if it was.
        let bias = if bias.is_finite() { bias.clamp(f32::MIN.into(), f32::MAX.into()) } else { bias };
        precision.of_sums().round(scaled + bias)
    }

    fn rows(&self, operand: Operand, b: usize, head: usize, slots: Range<usize>) -> Vec<Vec<f64>> {
        let [entries, _, _, width] = self.problem.views[operand].shape;
        let entry = if entries == 1 { 0 } else { b };
        slots
            .map(|slot| (0..width).map(|column| self.element(operand, [entry, head, slot, column])).collect())
            .collect()
    }

    /// The element of a mask or a bias, if the call has one.
    fn broadcast(&self, operand: Operand, index: [usize; 4]) -> Option<f64> {
        let shape = self.problem.views.get(operand)?.shape;
        Some(self.element(operand, std::array::from_fn(|axis| index[axis].min(shape[axis].saturating_sub(1)))))
    }

    fn element(&self, operand: Operand, index: [usize; 4]) -> f64 {
        let view = &self.problem.views[operand];
        assert!(index.iter().zip(view.shape).all(|(&i, size)| i < size), "{index:?} is outside {}", operand.name());
        // SAFETY: the index is inside the view, which the caller of `forward` promised is readable.
        unsafe { view.read(self.addresses[operand], index) }
    }
}
