//! What backward needs to know of each row of a unit, and how it is worked out.

use std::f32::consts::LOG2_E;

use rapt_core::{Operand, Operands};
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::addressing::{ElementRow, Elements, Rows};
use super::schedule::UNIT_ROWS;
use super::scores::remaining_scale;
use super::softmax::Scale;
use super::{Call, Structure, dropout, zero};

/// A row's weights are `2^((score − reference) · scale + offset)`, and `delta` is their mean of dP, less dLSE,
/// over dropout's gain.
#[derive(Clone, Copy)]
enum Field {
    Reference,
    Offset,
    Delta,
}

impl Field {
    const ALL: [Self; 3] = [Self::Reference, Self::Offset, Self::Delta];
}

/// The size of a float for each of a unit's rows.
pub const COLUMN_BYTES: u32 = 4 * UNIT_ROWS as u32;
/// The size of a unit's summary.
pub const BYTES: u32 = 3 * COLUMN_BYTES;

/// Up to this size, an offset takes in the reference at a loss far below a weight's rounding.
const MODERATE_OFFSET: f32 = 256.0;

/// A unit's summary in shared memory, for blocks whose columns are the unit's queries.
///
/// Products crowd shared memory, so each field is best read while one is awaited.
#[derive(Clone, Copy)]
pub struct Summary(pub Shared);

impl Summary {
    /// One of the summaries that start at `first`.
    pub fn nth(first: Shared, index: I32) -> Self {
        Self(first.plus(index * BYTES as i32))
    }

    /// The summary from a multiple of 16 columns on, to read the fields of columns from.
    pub fn columns_from(self, first: i32) -> Self {
        Self(self.0.plus(4 * first))
    }

    /// Whether any row's reference is not zero.
    pub fn has_references(self) -> Pred {
        let [first, second] = self.field(Field::Reference).plus(lane() * 8).load_all::<f32, 2>();
        (!(first.eq(0.0) & second.eq(0.0))).any_in_warp()
    }

    /// The references, like the fields below, of each of the thread's columns among the first `columns`.
    pub fn references(self, columns: u32) -> Vec<F32> {
        self.read(Field::Reference, columns)
    }

    pub fn offsets(self, columns: u32) -> Vec<F32> {
        self.read(Field::Offset, columns)
    }

    pub fn deltas(self, columns: u32) -> Vec<F32> {
        self.read(Field::Delta, columns)
    }

    pub fn row(self, index: I32) -> Row {
        Row(Field::ALL.map(|field| self.0.plus(place(field, index)).load()))
    }

    pub fn write(self, index: I32, row: &Row) {
        row.store(index, |offset, value| self.0.plus(offset).store_all(&[value]));
    }

    fn read(self, field: Field, columns: u32) -> Vec<F32> {
        let first = self.field(field).plus((lane() & 3) * 16);
        (0..4 * columns as i32).step_by(64).flat_map(|offset| first.plus(offset).load_all::<f32, 4>()).collect()
    }

    fn field(self, field: Field) -> Shared {
        self.0.plus(field as i32 * COLUMN_BYTES as i32)
    }
}

/// Where a row's field lies in a summary: of every 16 rows, the four that one thread reads are side by side.
fn place(field: Field, row: I32) -> I32 {
    ((row & 48) + (row & 6) * 2 + ((row & 8) >> 2) + (row & 1)) * 4 + field as i32 * COLUMN_BYTES as i32
}

/// One row's fields.
pub struct Row([F32; 3]);

impl Row {
    /// The reference, offset and delta of the `index`th row of a summary in global memory.
    pub fn fetch(summary: Global, index: I32) -> [F32; 3] {
        Field::ALL.map(|field| summary.plus(place(field, index).widen()).load())
    }

    /// Gives `store` each field, with its offset in the summary of which this is the `index`th row.
    pub fn store(&self, index: I32, store: impl Fn(I32, F32)) {
        Field::ALL.into_iter().zip(self.0).for_each(|(field, value)| store(place(field, index), value));
    }
}

/// What forward saved of a row, and the gradient of its LSE.
#[derive(Clone, Copy)]
pub struct Statistics {
    pub reference: F32,
    /// What scores are multiplied by, once the reference is subtracted.
    pub scale: Scale,
    pub log_sum: F32,
    pub dlse: F32,
    /// Whether the row lies past the end, so that all these are another's.
    pub is_absent: Pred,
    moderate_offset: f32,
}

impl Statistics {
    /// The row's fields, but for `dO·O`.
    pub fn start(self) -> Row {
        let offset = self.log_sum * -LOG2_E;
        let folded = (-self.reference).mul_add(self.scale.binary, offset);
        let is_blank = self.is_absent | self.log_sum.eq(f32::NEG_INFINITY);
        let is_moderate = folded.abs().le(self.moderate_offset);
        let offset = is_blank.select(f32::NEG_INFINITY, is_moderate.select(folded, offset));
        Row([(is_blank | is_moderate).select(0.0, self.reference), offset, -self.dlse])
    }
}

pub struct Summariser<'a> {
    structure: &'a Structure,
    tensors: Operands<Elements>,
    scale: Scale,
    gain: Option<F32>,
}

impl<'a> Summariser<'a> {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &'a Structure) -> Self {
        let operands = [Operand::Out, Operand::DOut, Operand::Lse, Operand::Stats, Operand::DLse, Operand::DQ];
        let given = |operand| Some((operand, Elements::declare_given(parameters, structure, operand)?));
        Self {
            structure,
            tensors: operands.into_iter().filter_map(given).collect(),
            scale: remaining_scale(parameters, structure),
            gain: structure.has_dropout.then(|| dropout::declare_gain(parameters)),
        }
    }

    /// Those of a query, which may lie past the end of `rows`. It takes no branch, so that other loads can be in
    /// flight with its own.
    pub fn statistics(&self, rows: Rows, query: I32) -> Statistics {
        let row = self.row(rows, query);
        let (reference, log_sum) = saved(self.structure, &row);
        let dlse = row.get(Operand::DLse).map_or(var(0.0), |dlse| dlse.start.load());
        // No offset is so moderate that float32 weights would not show the loss.
        let moderate_offset = if self.structure.is_single() { -1.0 } else { MODERATE_OFFSET };
        Statistics { reference, scale: self.scale, log_sum, dlse, is_absent: query.ge(rows.count), moderate_offset }
    }

    /// Completes a row with its `dO·O`.
    pub fn finish(&self, Row([reference, offset, delta]): Row, product: F32) -> Row {
        let delta = self.gain.map_or(delta + product, |gain| (delta + product) * gain.recip());
        Row([reference, offset, offset.eq(f32::NEG_INFINITY).select(0.0, delta)])
    }

    /// A query's `dO·O`, in four neighbouring lanes.
    pub fn product(&self, rows: Rows, query: I32) -> F32 {
        share_of_product(self.structure, &self.row(rows, query)).reduce_quad(|a, b| a + b)
    }

    /// Zeroes a query's dQ, which no tile will write, in a run of `lanes`.
    pub fn clear_dq(&self, rows: Rows, query: I32, lanes: i32) {
        let Some(dq) = self.tensors.get(Operand::DQ) else { return };
        let (dtype, width) = (self.structure.working_dtype(Operand::DQ), self.structure.qk_width as i32);
        when(query.lt(rows.count), || zero::clear_row(dq.token(rows, query), dtype, var(width), lanes));
    }

    fn row(&self, rows: Rows, query: I32) -> Operands<ElementRow> {
        self.tensors.map(|_, tensor| tensor.token(rows, query.min(rows.count - 1)))
    }
}

/// Adds the products of eight 16-bit elements of out with those of dO to `sum`.
pub fn add_products(half: Half, [out, dout]: [[U32; 4]; 2], sum: F32) -> F32 {
    let pairs = out.into_iter().zip(dout).flat_map(|(a, b)| a.unpack(half).into_iter().zip(b.unpack(half)));
    pairs.fold(sum, |sum, (a, b)| a.mul_add(b, sum))
}

/// A row's reference and log-sum.
fn saved(structure: &Structure, row: &Operands<ElementRow>) -> (F32, F32) {
    if let Some(stats) = row.get(Operand::Stats) {
        return (stats.start.load(), stats.at(var(1)).load());
    }
    let lse: F32 = row[Operand::Lse].start.load();
    match structure.score {
        None => (var(0.0), lse),
        // A bias may leave an LSE that would overflow when it is multiplied by log₂e.
        Some(_) => (lse, lse.eq(f32::NEG_INFINITY).select(lse, 0.0)),
    }
}

/// What this thread, of the row's four, adds to its `dO·O`.
fn share_of_product(structure: &Structure, row: &Operands<ElementRow>) -> F32 {
    let (quarter, width, half) = (lane() & 3, structure.v_width as i32, structure.half);
    let (out, dout) = (row[Operand::Out], row[Operand::DOut]);
    let sum = var(0.0);
    if structure.can_stage_out() {
        // Loads are clamped instead of skipped, so that all are in flight at once.
        for first in (0..width).step_by(32) {
            let column = quarter * 8 + first;
            let vectors = [out, dout].map(|row| row.start.plus((column.min(width - 8) * 2).widen()).load_all());
            sum.set(column.lt(width).select(add_products(half, vectors, sum), sum));
        }
    } else if structure.is_single() && structure.tileable_out && width % 4 == 0 {
        for first in (0..width).step_by(16) {
            let column = quarter * 4 + first;
            let [a, b] =
                [out, dout].map(|row| row.start.plus((column.min(width - 4) * 4).widen()).load_all::<f32, 4>());
            sum.set(column.lt(width).select(a.into_iter().zip(b).fold(sum, |sum, (a, b)| a.mul_add(b, sum)), sum));
        }
    } else {
        let dtypes = [Operand::Out, Operand::DOut].map(|operand| structure.working_dtype(operand));
        for_each(quarter, width, 4, |column| {
            sum.set(out.read(column, dtypes[0]).mul_add(dout.read(column, dtypes[1]), sum))
        });
    }
    sum
}
