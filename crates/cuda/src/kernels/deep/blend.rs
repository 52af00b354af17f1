//! Weighted sums of streamed rows.
//!
//! For split rows, each weight takes over its row's magnitude, and is then scaled and split like an input. The scale is
//! that of the largest such weight that its own row has had, so a sum neither overflows nor depends on a key that it
//! does not see. The tensor cores truncate what they add, so they sum one block at a time, from zero. Lossy rows
//! go around them.

use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::Sum;
use super::consumer::{Consumer, Step};
use super::engine::Product;
use super::lone::Lone;
use super::notes::Note;
use super::softmax::Progress;
use super::split::{self, SECOND_TERM, UNSCALE};
use super::stream::Stream;
use super::sweep::width;

/// A lossy row counts for so much of its magnitude in a peak, 2⁻⁷⁰: too little to swamp others, and enough that its
/// terms do not overflow the sums.
const LOSSY_SHARE: f32 = 1.0 / (1u128 << 70) as f32;

/// A warp's rows of a [`Sum`] so far.
pub(super) struct Blend<'a> {
    pub sum: &'a Sum,
    pub values: Accumulator,
    /// For split rows, the largest weight times magnitude of each of the thread's rows, whose magnitude `values` counts in.
    peaks: Option<[F32; 2]>,
    /// For split rows under the softmax's weights.
    pub lone: Option<Lone>,
}

/// A block's weights, ready for the tensor cores.
pub(super) struct Weights {
    /// For split rows: what the leading term leaves, that term for the rows' second, and that term for their first.
    /// Small products come first, since each sum is truncated to the size that it has by then.
    terms: Vec<Fragments>,
    /// For split rows, what the sums so far are to be multiplied by.
    carries: Option<[F32; 2]>,
}

impl Weights {
    /// Room for those of so many split rows.
    pub fn undefined(columns: u32) -> Self {
        Self { terms: [columns; 3].map(Fragments::undefined).into(), carries: Some([(); 2].map(|()| F32::undefined())) }
    }

    pub fn set(&self, other: &Self) {
        self.terms.iter().zip(&other.terms).for_each(|(own, other)| own.set(other));
        self.carries.iter().zip(other.carries).for_each(|(own, other)| (0..2).for_each(|row| own[row].set(other[row])));
    }
}

impl<'a> Blend<'a> {
    pub fn new(sum: &'a Sum, is_split: bool) -> Self {
        let values = Accumulator::zeros(sum.columns.len() as u32);
        Self {
            sum,
            values,
            peaks: is_split.then(|| [var(0.0), var(0.0)]),
            lone: (is_split && sum.side() == 1).then(Lone::new),
        }
    }

    /// Prepares to add a block. Only a forward pass has a softmax's `progress`, and its rows are always split.
    pub fn prepare(
        &self,
        consumer: &Consumer,
        step: &Step,
        note: Option<Note>,
        weights: &Accumulator,
        progress: Option<Progress>,
    ) -> Weights {
        let Some((peaks, note)) = self.peaks.zip(note) else {
            return Weights { terms: vec![weights.round(consumer.multiplier.half)], carries: None };
        };
        let (side, columns) = (self.sum.side(), weights.columns());
        let magnitudes = note.magnitudes(side, columns);
        let if_lossy = |body: &dyn Fn()| (!step.is_plain).then(|| rarely(note.has_lossy_row(side).any_in_warp(), body));
        let weights = weights.map(|weight, _, index| weight * magnitudes[index].abs());
        let largest = weights.map(|weight, _, _| weight.abs()).reduce_rows(F32::max);
        if_lossy(&|| {
            let magnitudes = note.magnitudes(side, columns);
            let counted =
                weights.map(|weight, _, index| weight.abs() * magnitudes[index].lt(0.0).select(LOSSY_SHARE, 1.0));
            largest.into_iter().zip(counted.reduce_rows(F32::max)).for_each(|(largest, counted)| largest.set(counted));
        });
        let rescalings = [0, 1].map(|row| {
            let decayed = |value: F32| progress.map_or(value, |progress| value * progress.decays[row]);
            let old_unit = decayed(split::magnitude(peaks[row]));
            peaks[row].set(decayed(peaks[row]).max(largest[row].reduce_quad(F32::max)));
            if let Some(lone) = &self.lone {
                let is_peak = || largest[row].eq(split::magnitude(peaks[row]));
                lone.is_near[row].set(progress.map_or_else(is_peak, |progress| progress.sums[row].eq(1.0)));
            }
            let scaling = split::scaling(split::magnitude(peaks[row]));
            (scaling, old_unit * scaling * UNSCALE.sqrt())
        });
        let carries = rescalings.map(|(_, carry)| carry);
        weights.scale_rows(rescalings.map(|(scaling, _)| scaling));
        if_lossy(&|| self.add_lossy_rows(consumer, step, note, &weights, carries));

        let (first, rest): (Vec<_>, Vec<_>) =
            weights.registers().as_chunks().0.iter().map(|&pair| split::split_pair(pair)).unzip();
        let second_term = U32::pack(Half::F16, [var(SECOND_TERM); 2]);
        let lesser = first.iter().map(|pair| pair.mul_halves(second_term)).collect();
        let rest = rest.into_iter().map(|pair| U32::pack(Half::F16, pair)).collect();
        Weights { terms: [rest, lesser, first].map(Fragments::from_pairs).into(), carries: Some(carries) }
    }

    /// Adds each lossy row from the caller's elements, and zeroes its scaled `weights`. An own row that takes one in
    /// has its carry applied first; the others keep their bits.
    fn add_lossy_rows(&self, consumer: &Consumer, step: &Step, note: Note, weights: &Accumulator, carries: [F32; 2]) {
        let (cta, side) = (consumer.cta, self.sum.side());
        for_each(0, weights.columns() as i32, 1, |lossy| {
            let magnitude = note.magnitude(side, lossy);
            when(magnitude.lt(0.0).any_in_warp(), || {
                let (offset, taken) = (lossy - Accumulator::first_column(), [var(0.0), var(0.0)]);
                weights.update(|weight, row, index| {
                    let is_lossy = offset.eq(Accumulator::column_offset(index));
                    taken[row].set(is_lossy.select(weight, taken[row]));
                    is_lossy.select(0.0, weight)
                });
                let taken = taken.map(|weight| weight.reduce_quad(|a, b| a + b));
                let exact = cta.streamed(side).exact_row(step.tile.streamed(step.block), step.block.first + lossy);
                let (first, last) = (
                    Accumulator::first_column() + self.sum.columns.start as i32,
                    width(cta.structure, side) as i32 - 1,
                );
                // The branches keep the assembler from starting all loads at once, for which there are no registers.
                for (part, sums) in (0..).step_by(16).zip(self.values.split(16)) {
                    when(first.lt(last + 8 - part).any_in_warp(), || {
                        sums.update(|sum, row, index| {
                            let element: F32 =
                                exact.at((first + (part + Accumulator::column_offset(index))).min(last)).load();
                            let term = element * split::scaling(magnitude.abs()) * taken[row];
                            taken[row].eq(0.0).select(sum, sum.mul_add(carries[row], term))
                        });
                    });
                }
                (0..2).for_each(|row| carries[row].set(taken[row].eq(0.0).select(carries[row], 1.0)));
            });
        });
    }

    pub fn add(&self, consumer: &Consumer, step: &Step, stream: &mut Stream, Weights { terms, carries }: &Weights) {
        let side = self.sum.side();
        for sums in self.values.split(consumer.cta.sweep.piece) {
            stream.lend(side, |piece| {
                let rows = consumer.cta.streamed(side).terms(piece, 0, sums.columns());
                let factors =
                    terms.iter().zip([0, 1, 0]).map(|(weights, term)| (Lhs::Registers(weights), rows[term])).collect();
                let part = carries.map_or_else(|| sums.clone(), |_| Accumulator::undefined(sums.columns()));
                consumer.multiplier.multiply(&[Product { sum: &part, factors, accumulates: carries.is_none() }], false);
                if let Some(carries) = carries {
                    sums.update(|sum, row, index| sum.mul_add(carries[row], part.get(row, index)));
                }
            });
        }
        self.lone.iter().for_each(|lone| lone.find(step.tile, step.block, &terms[2]));
    }

    /// Whether each row's peak is a power of two, as that of a weight of 1 is.
    pub fn peaks_are_exact(&self) -> [Pred; 2] {
        self.peaks.map_or([var(false); 2], |peaks| peaks.map(|peak| peak.eq(split::magnitude(peak))))
    }

    /// Leaves the true sums, times `factors`, in `values`.
    pub fn finish(&self, factors: [F32; 2]) {
        let Some(peaks) = self.peaks else { return self.values.scale_rows(factors) };
        self.values.scale_rows(factors.map(|factor| factor * UNSCALE));
        self.values.scale_rows(peaks.map(split::magnitude));
    }
}
