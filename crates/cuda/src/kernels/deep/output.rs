//! Writing a tile's sums, straight from registers.

use rapt_core::{DType, Operand, Operands, Pass};
use rapt_ptx::*;

use super::blend::Blend;
use super::consumer::Consumer;
use super::notes::Summaries;
use super::softmax::Softmax;
use super::tiles::Tile;
use super::{Owner, Sweep};
use crate::kernels::addressing::Elements;
use crate::kernels::results::Results;
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::softmax::Totals;
use crate::kernels::{Call, Structure, dropout, summary};

pub struct Output {
    results: Option<Results>,
    gradients: Operands<Elements>,
    /// Of own queries, in a backward pass.
    summaries: Option<Summaries>,
    /// What dropout multiplies the kept weights by.
    pub gain: F32,
    is_split: bool,
}

impl Output {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, sweep: &Sweep) -> Self {
        let is_forward = sweep.pass == Pass::Forward;
        let sums = sweep.roles.iter().flat_map(|role| &role.sums).filter(|_| !is_forward);
        Self {
            gradients: sums.map(|sum| (sum.operand, Elements::declare(parameters, sum.operand))).collect(),
            results: is_forward.then(|| Results::declare(parameters, structure)),
            summaries: (!is_forward && sweep.owner == Owner::Queries)
                .then(|| Summaries::declare(parameters, structure)),
            gain: if structure.has_dropout { dropout::declare_gain(parameters) } else { var(1.0) },
            is_split: structure.is_single(),
        }
    }

    /// The fields of the thread's two rows, if they are queries.
    pub(super) fn own_summary(&self, consumer: &Consumer, tile: Tile) -> Option<[[F32; 3]; 2]> {
        let (summaries, head) = (self.summaries.as_ref()?, tile.head(consumer.unit));
        let summary = summaries.of(tile, head, tile.first_row(consumer.unit).min(tile.queries().len - 1));
        Some([0, 1].map(|row| summary::Row::fetch(summary, consumer.row(tile, row) & (UNIT_ROWS - 1))))
    }

    /// Float32 has no range to spare, so its dS is scaled before it meets the rows, as in unfused attention.
    pub fn scale_early(&self, ds: &Accumulator, scale: F32) -> Accumulator {
        if self.is_split { ds.map(|ds, _, _| ds * scale) } else { ds.clone() }
    }

    pub(super) fn write_results(&self, consumer: &Consumer, tile: Tile, blend: &Blend, softmax: &Softmax) {
        let (results, out) = (self.results.as_ref().expect("forward has results"), &blend.values);
        let (queries, totals) = ([0, 1].map(|row| consumer.row(tile, row)), softmax.totals());
        let row = |query| results.row_of(tile.sequence(), tile.head(consumer.unit), tile.queries(), query);
        let is_padding = queries.map(|query| query.ge(tile.queries().len));
        totals.clear_blank_rows(out, is_padding, || tile.is_faulty().select(f32::NAN, 0.0));
        let own_row = row(Totals::own_row(queries));
        let (factor, statistics) = results.finish(own_row, Totals::own_row(totals.factors), totals.statistics());
        let factors = [0, 1].map(|row| Totals::of_row(factor, row));
        blend.finish(factors);
        blend
            .lone
            .iter()
            .for_each(|lone| lone.mend(consumer, tile, blend, totals.factors.map(|factor| factor.eq(1.0)), factors));
        for (index, row) in queries.map(row).into_iter().enumerate() {
            when(row.exists, || results.write_elements(row, blend.sum.columns.start, &out.row(index)));
        }
        if blend.sum.columns.start == 0 {
            when((lane() & 2).eq(0) & own_row.exists, || results.write_statistics(own_row, statistics));
        }
    }

    /// The gradient's rows are contiguous, aligned, and made of whole vectors.
    pub(super) fn write_gradient(&self, consumer: &Consumer, tile: Tile, blend: &Blend) {
        let (cta, operand, rows) = (consumer.cta, blend.sum.operand, tile.own(consumer.unit).rows);
        let is_scaled = self.is_split || operand == Operand::DV;
        blend.finish([if is_scaled { self.gain } else { self.gain * cta.scores.scale }; 2]);
        blend.lone.iter().for_each(|lone| lone.mend(consumer, tile, blend, blend.peaks_are_exact(), [self.gain; 2]));
        let (gradient, dtype) = (&self.gradients[operand], cta.structure.working_dtype(operand));
        if cta.structure.is_summed_in_memory(operand) {
            return gradient.write_floats(&blend.values, rows, consumer.first_row(tile), blend.sum.columns.start, true);
        }
        let column = Accumulator::first_column() + blend.sum.columns.start as i32;
        for row in 0..2 {
            let token = consumer.row(tile, row);
            when(token.lt(rows.count), || {
                let first = gradient.token(rows, token).start.plus((column * dtype.bytes() as i32).widen());
                for (offset, &pair) in (0..).step_by(8 * dtype.bytes()).zip(blend.values.row(row).as_chunks::<2>().0) {
                    let at = first.plus(offset);
                    if dtype == DType::F32 {
                        at.store_all(&pair)
                    } else {
                        at.store(U32::pack(cta.structure.half, pair))
                    }
                }
            });
        }
    }
}
