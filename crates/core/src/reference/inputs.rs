//! Reads a call's inputs, and gives each row's weights.

use std::ops::Range;

use super::precision::Precision;
use super::score::Score;
use crate::{Addresses, Draws, Operand, Problem, Sequences, Storage};

/// Dropout's 16-bit draw for the weight at (sequence, head, query, key).
pub fn draw(seed: u64, index: [usize; 4]) -> u32 {
    let [b, h, i, j] = index.map(|n| n as u32);
    let square = Draws::new([seed as u32, (seed >> 32) as u32], b, h).square(i & !8, j & !8);
    let word = square[(i / 8 % 2) as usize];
    if j / 8 % 2 == 0 { word % 65536 } else { word / 65536 }
}

/// The inputs of a call.
pub struct Inputs<'a> {
    pub problem: &'a Problem,
    addresses: &'a Addresses,
}

/// One query head of one sequence.
pub struct Head {
    pub sequence: usize,
    pub index: usize,
    pub query_slots: Range<usize>,
    /// The number of its first query's row, in a contiguous `[B, H, tokens]`.
    pub first_query_row: usize,
    /// The same, for its first key.
    pub first_key_row: usize,
    pub queries: Vec<Vec<f64>>,
    /// The queries' second pieces, if they have any.
    pub latent_queries: Option<Vec<Vec<f64>>>,
    pub keys: Vec<Vec<f64>>,
    pub values: Vec<Vec<f64>>,
}

/// What a query makes of one key that it sees.
pub struct Weight {
    pub key: usize,
    pub softmax: f64,
    /// What dropout multiplies that by.
    pub gain: f64,
    pub score: Score,
}

/// One query's softmax.
pub struct Row {
    pub weights: Vec<Weight>,
    /// The weight of the head's sink.
    pub sink: f64,
    pub lse: f64,
}

impl<'a> Inputs<'a> {
    /// # Safety
    /// Each input of `problem` must be readable host memory at its address, laid out as its view says.
    pub unsafe fn new(problem: &'a Problem, addresses: &'a Addresses) -> Self {
        Self { problem, addresses }
    }

    pub fn heads(&self) -> impl Iterator<Item = Head> {
        (0..self.problem.batch).flat_map(move |b| (0..self.problem.heads()).map(move |h| self.head(b, h)))
    }

    /// The softmax of query `i`.
    pub fn row(&self, head: &Head, i: usize, precision: Precision) -> Row {
        let (wide, at) = (precision.of_sums(), |j| [head.sequence, head.index, i, j]);
        let scored: Vec<_> = (0..head.keys.len())
            .filter(|&j| self.sees(head, i, j, precision))
            .map(|j| (j, self.score(head, i, j, precision)))
            .filter(|(_, score)| score.value != f64::NEG_INFINITY)
            .collect();
        let sink = self.broadcast(Operand::Sinks, at(0)).filter(|&sink| sink != f64::NEG_INFINITY);
        let logits = || scored.iter().map(|(_, score)| score.value).chain(sink.map(|sink| wide.narrow(sink)));
        let max = logits().fold(f64::NEG_INFINITY, f64::max);
        let exponentials: Vec<_> = logits().map(|logit| wide.round(wide.round(logit - max).exp())).collect();
        let total = wide.sum(exponentials.iter().copied());
        let softmax = |exponential: &f64| precision.round(exponential / total);
        let weight = |((key, score), exponential)| Weight {
            key,
            softmax: softmax(exponential),
            gain: self.gain(at(key)),
            score,
        };
        Row {
            sink: exponentials.get(scored.len()).map_or(0.0, softmax),
            weights: scored.into_iter().zip(&exponentials).map(weight).collect(),
            lse: wide.round(max + total.ln()),
        }
    }

    fn head(&self, b: usize, h: usize) -> Head {
        let problem = self.problem;
        let query_slots = self.slots_of(&problem.queries, b, problem.query_slots());
        let key_slots = self.slots_of(&problem.keys, b, problem.key_slots());
        let kv_head = h / (problem.heads() / problem.kv_heads());
        let row = |operand, head, slot| {
            let [entries, heads, slots, _] = problem.views[operand].shape;
            (if entries == 1 { head } else { b * heads + head }) * slots + slot
        };
        Head {
            sequence: b,
            index: h,
            first_query_row: row(Operand::Q, h, query_slots.start),
            first_key_row: row(Operand::K, kv_head, key_slots.start),
            queries: self.rows(Operand::Q, b, h, query_slots.clone()),
            latent_queries: problem.has(Operand::Qv).then(|| self.rows(Operand::Qv, b, h, query_slots.clone())),
            keys: self.key_rows(Operand::K, b, kv_head, key_slots.clone()),
            values: self.key_rows(Operand::V, b, kv_head, key_slots),
            query_slots,
        }
    }

    /// What dropout multiplies a weight by.
    fn gain(&self, index: [usize; 4]) -> f64 {
        let Some(dropout) = self.problem.dropout else { return 1.0 };
        // SAFETY: validation made the seed one int64, which the caller of `new` promised is readable.
        let seed = unsafe { (self.addresses[Operand::Seed] as *const u64).read_unaligned() };
        if draw(seed, index) < dropout.threshold { 0.0 } else { 1.0 / (1.0 - f64::from(dropout.threshold) / 65536.0) }
    }

    /// The slots that hold sequence `b`, on a token axis of `slots` entries.
    fn slots_of(&self, sequences: &Sequences, b: usize, slots: usize) -> Range<usize> {
        let entry = |operand, index| (self.element(operand, [0, 0, 0, index]) as usize).min(slots);
        let unit = if sequences.paged { self.problem.views[Operand::K].shape[2] } else { 1 };
        let (mut start, mut end) = match sequences.storage {
            Storage::Packed(boundaries) => (entry(boundaries, b) * unit, entry(boundaries, b + 1) * unit),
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

    pub fn rows(&self, operand: Operand, b: usize, head: usize, slots: Range<usize>) -> Vec<Vec<f64>> {
        let [entries, _, _, width] = self.problem.views[operand].shape;
        let entry = if entries == 1 { 0 } else { b };
        slots
            .map(|slot| (0..width).map(|column| self.element(operand, [entry, head, slot, column])).collect())
            .collect()
    }

    /// [`Self::rows`] of k or v, looked up in the page table if there is one.
    fn key_rows(&self, operand: Operand, b: usize, head: usize, slots: Range<usize>) -> Vec<Vec<f64>> {
        let size = self.problem.views[operand].shape[2];
        let row = |slot: usize| match self.broadcast(Operand::PageTable, [0, 0, b, slot / size]) {
            Some(page) => self.rows(operand, page as usize, head, slot % size..slot % size + 1),
            None => self.rows(operand, b, head, slot..slot + 1),
        };
        slots.flat_map(row).collect()
    }

    /// The element of an operand that broadcasts, if the call has it.
    pub fn broadcast(&self, operand: Operand, index: [usize; 4]) -> Option<f64> {
        let shape = self.problem.views.get(operand)?.shape;
        Some(self.element(operand, std::array::from_fn(|axis| index[axis].min(shape[axis].saturating_sub(1)))))
    }

    pub fn element(&self, operand: Operand, index: [usize; 4]) -> f64 {
        let view = &self.problem.views[operand];
        assert!(index.iter().zip(view.shape).all(|(&i, size)| i < size), "{index:?} is outside {}", operand.name());
        // SAFETY: the index is inside the view, which the caller of `new` promised is readable.
        unsafe { view.read(self.addresses[operand], index) }
    }
}
