//! Writing a forward pass's results straight from registers.

use rapt_core::{DType, Operand, Sequences, Span};
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::addressing::{ElementRow, Elements, Rows};
use super::schedule::Unit;
use super::sinks::Sinks;
use super::softmax::Totals;
use super::{Call, Structure, dropout};

pub struct Results {
    pub half: Half,
    pub width: u32,
    pub queries: Sequences,
    out: Elements,
    is_single: bool,
    /// Whether two columns can be written at a time.
    paired: bool,
    lse: Option<Elements>,
    stats: Option<Elements>,
    /// What dropout multiplies the kept weights by.
    gain: Option<F32>,
    sinks: Option<Sinks>,
}

/// One of a unit's rows.
#[derive(Clone, Copy)]
pub struct Row {
    /// The slots of its head and sequence, padding included.
    pub rows: Rows,
    query: I32,
    /// Whether it is one of the sequence's queries.
    is_query: Pred,
    /// Whether the outputs have it.
    pub exists: Pred,
}

impl Results {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let [lse, stats] =
            [Operand::Lse, Operand::Stats].map(|operand| Elements::declare_given(parameters, structure, operand));
        Self {
            half: structure.half,
            width: structure.v_width,
            queries: structure.queries,
            out: Elements::declare(parameters, Operand::Out),
            is_single: structure.dtypes[Operand::Out] == DType::F32,
            paired: structure.tileable_out && structure.v_width.is_multiple_of(2),
            lse,
            stats,
            gain: structure.has_dropout.then(|| dropout::declare_gain(parameters)),
            sinks: Sinks::declare(parameters, structure),
        }
    }

    pub fn row(&self, unit: Unit, index: I32) -> Row {
        let row = self.row_of(unit.sequence(), unit.head_of(index), unit.queries(), unit.query_of(index));
        Row { exists: row.exists & unit.has_head_of(index), ..row }
    }

    /// The row of a query of the sequence that lies at `span`.
    pub fn row_of(&self, sequence: I32, head: I32, span: Span<I32>, query: I32) -> Row {
        let rows = Rows { count: span.room, ..Rows::of(self.queries, sequence, head, span) };
        Row { rows, query, is_query: query.lt(span.len), exists: query.lt(span.room) }
    }

    /// A complete row's factor and statistics, once dropout's gain and its sink are counted.
    pub fn finish(&self, row: Row, factor: F32, statistics: [F32; 3]) -> (F32, [F32; 3]) {
        let (share, statistics) = self.join_sink(row, statistics);
        (self.final_factor(factor, share), statistics)
    }

    /// Likewise for a thread's two `rows` of a unit, whose blank ones have been cleared. The whole warp calls it.
    pub fn finish_totals(&self, unit: Unit, rows: [I32; 2], totals: Totals) -> Totals {
        let (share, [lse, reference, log_sum]) =
            self.join_sink(self.row(unit, Totals::own_row(rows)), totals.statistics());
        let shares = [0, 1].map(|row| share.map(|share| Totals::of_row(share, row)));
        let factors = [0, 1].map(|row| self.final_factor(totals.factors[row], shares[row]));
        Totals { factors, lse, reference, log_sum }
    }

    fn join_sink(&self, row: Row, statistics: [F32; 3]) -> (Option<F32>, [F32; 3]) {
        let (share, joined) =
            self.sinks.as_ref().map(|sinks| sinks.join(row.rows.head, row.is_query, statistics)).unzip();
        (share, joined.unwrap_or(statistics))
    }

    fn final_factor(&self, factor: F32, share: Option<F32>) -> F32 {
        self.gain.into_iter().chain(share).fold(factor, |factor, other| factor * other)
    }

    /// Where a row of the output starts.
    pub fn start(&self, row: Row) -> Global {
        self.out.token(row.rows, row.query).start
    }

    /// Writes the thread's elements of an accumulator's row, which starts at `first_column`.
    pub fn write_elements(&self, row: Row, first_column: u32, values: &[F32]) {
        let (to, first) = (self.out.token(row.rows, row.query), Accumulator::first_column() + first_column as i32);
        for (index, pair) in (0..).step_by(2).zip(values.as_chunks().0) {
            let offset = Accumulator::column_offset(index);
            // Only the last eight columns can overhang the true width.
            self.write_pair(to, first, offset, *pair, first_column + offset as u32 + 8 > self.width);
        }
    }

    /// Writes the four values that an accumulator's thread `vector % 4` has of the `vector / 4`th sixteen columns.
    pub fn write_vector(&self, row: Row, vector: I32, [a, b, c, d]: [F32; 4]) {
        let (to, first) = (self.out.token(row.rows, row.query), (vector >> 2) * 16 + (vector & 3) * 2);
        for (offset, pair) in [(0, [a, b]), (8, [c, d])] {
            self.write_pair(to, first, offset, pair, !self.width.is_multiple_of(16));
        }
    }

    pub fn write_statistics(&self, row: Row, [lse, reference, log_sum]: [F32; 3]) {
        if let Some(elements) = &self.lse {
            elements.token(row.rows, row.query).start.store(lse);
        }
        if let Some(elements) = &self.stats {
            let stats = elements.token(row.rows, row.query);
            stats.start.store(reference);
            stats.at(var(1)).store(log_sum);
        }
    }

    fn write_pair(&self, to: ElementRow, first: I32, offset: i32, pair: [F32; 2], may_overhang: bool) {
        let bytes = if self.is_single { 4 } else { 2 };
        for (offset, values) in (offset..).zip(pair.chunks(1 + usize::from(self.paired))) {
            let write = || {
                let address = match self.paired {
                    true => to.start.plus((first * bytes).widen()).plus(i64::from(offset * bytes)),
                    false => to.at(first + offset),
                };
                match self.is_single {
                    true => address.store_all(values),
                    false => address
                        .store_bytes(2 * values.len(), U32::pack(self.half, [values[0], values[values.len() - 1]])),
                }
            };
            if may_overhang { when((first + offset).lt(self.width as i32), write) } else { write() }
        }
    }
}
