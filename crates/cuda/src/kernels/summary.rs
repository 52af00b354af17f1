//! What backward needs to know of each row, and the kernel that works it out first.
//!
//! The *ledger*, in the workspace, has an entry for each unit: its summary, a counter, and room to sum its dQ.

use std::f32::consts::LOG2_E;

use rapt_core::{Operand, Operands, Problem, Span, Storage};
use rapt_ptx::*;

use super::addressing::{ElementRow, Elements, Rows};
use super::lengths::{Extent, Lengths, partition_point};
use super::schedule::UNIT_ROWS;
use super::softmax::Scale;
use super::{Call, Structure, zero};

/// A row's weights are `2^((score − reference) · scale + offset)`, and `delta` is their mean of dP, less dLSE.
#[derive(Clone, Copy)]
enum Field {
    Reference,
    Offset,
    Delta,
}

const FIELD_BYTES: i32 = 4 * UNIT_ROWS;
/// The size of a unit's summary.
pub const BYTES: u32 = 3 * FIELD_BYTES as u32;
/// The size of an entry, up to its sums.
const HEAD_BYTES: usize = 1024;

/// How many slabs, of a unit for each head, the ledger has.
pub fn slabs(problem: &Problem) -> usize {
    match problem.queries.storage {
        Storage::Batched => problem.batch * problem.query_slots().div_ceil(UNIT_ROWS as usize),
        _ if problem.batch == 0 => 0,
        _ => problem.query_slots() / UNIT_ROWS as usize + problem.batch,
    }
}

/// The size of an entry, with or without room for sums.
pub fn entry_bytes(problem: &Problem, has_sums: bool) -> usize {
    HEAD_BYTES + usize::from(has_sums) * FIELD_BYTES as usize * problem.qk_width().next_multiple_of(8)
}

/// Gives each sequence its own run of the ledger's slabs.
pub struct Numbering {
    /// The slabs of a batch entry, unless sequences are packed.
    per_entry: Option<Divisor>,
}

impl Numbering {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let per_entry = |call: &Call| call.problem().query_slots().div_ceil(UNIT_ROWS as usize) as i32;
        Self { per_entry: (structure.queries.storage == Storage::Batched).then(|| parameters.divisor(per_entry)) }
    }

    pub fn first_slab(&self, sequence: I32, queries: Span<I32>) -> I32 {
        self.per_entry
            .map_or_else(|| (queries.start >> UNIT_ROWS.ilog2() as i32) + sequence, |slabs| sequence * slabs.value)
    }

    /// The last sequence that starts at `slab` or before, or else the first.
    fn sequence_at(&self, slab: I32, queries: &Lengths, batch: I32) -> I32 {
        let search = || partition_point(batch, |b| self.first_slab(b, queries.span(b)).le(slab)).max(1) - 1;
        self.per_entry.map_or_else(search, |slabs| slabs.divide(slab).0)
    }
}

pub struct Ledger {
    start: Global,
    heads: Divisor,
    entry_bytes: I64,
}

pub struct Entry(Global);

impl Ledger {
    pub fn declare(parameters: &mut Parameters<Call>) -> Self {
        Self {
            start: Global(parameters.scalar(|call| call.workspace + call.plan.workspace.ledger as u64)),
            heads: parameters.divisor(|call| call.problem().heads() as i32),
            entry_bytes: parameters.scalar(|call| call.plan.workspace.entry_bytes as i64),
        }
    }

    pub fn entry(&self, slab: I32, head: I32) -> Entry {
        Entry(self.start.plus((slab * self.heads.value + head).widen() * self.entry_bytes))
    }
}

impl Entry {
    pub fn summary(&self) -> Global {
        self.0
    }

    pub fn counter(&self) -> Global {
        self.0.plus(i64::from(BYTES))
    }

    pub fn sums(&self) -> Global {
        self.0.plus(HEAD_BYTES as i64)
    }
}

/// A unit's summary in shared memory, for blocks whose columns are the unit's queries.
#[derive(Clone, Copy)]
pub struct Summary(pub Shared);

impl Summary {
    /// The softmax's weights, from scores that are still to be multiplied by `scale`.
    pub fn weights(self, scores: &Accumulator, scale: Scale) -> Accumulator {
        let [references, offsets] = [Field::Reference, Field::Offset].map(|field| self.read(field));
        scores.map(|score, _, index| (score - references[index]).mul_add(scale.binary, offsets[index]).exp2())
    }

    /// The gradients of the scores, from those of the weights.
    pub fn score_gradients(self, weights: &Accumulator, dp: &Accumulator) -> Accumulator {
        let deltas = self.read(Field::Delta);
        dp.map(|dp, row, index| weights.get(row, index) * (dp - deltas[index]))
    }

    /// The field for each of the thread's columns.
    fn read(self, field: Field) -> Vec<F32> {
        let first = self.0.plus((lane() & 3) * 16 + field as i32 * FIELD_BYTES);
        (0..FIELD_BYTES).step_by(64).flat_map(|offset| first.plus(offset).load_all::<f32, 4>()).collect()
    }

    /// Where a row's field lies: of every 16 rows, the four that one thread needs are side by side.
    fn offset(field: Field, row: I32) -> I32 {
        ((row & 48) + (row & 6) * 2 + ((row & 8) >> 2) + (row & 1)) * 4 + field as i32 * FIELD_BYTES
    }
}

/// Each CTA summarises one unit, four threads to a row, and zeroes its dQ if no tile will visit it. The first also clears
/// the tile counters.
pub fn generate(structure: &Structure) -> Program<Call> {
    record("rapt_summarise", 4 * UNIT_ROWS as u32, 1, |parameters, _| {
        let (ledger, numbering) = (Ledger::declare(parameters), Numbering::declare(parameters, structure));
        let (queries, keys) = (Lengths::of_queries(parameters, structure), Lengths::of_keys(parameters, structure));
        let [batch, slabs] = [|problem: &Problem| problem.batch, slabs]
            .map(|size| parameters.scalar(move |call| size(call.problem()) as i32));
        let counters = [0, 1].map(|index| Global(parameters.scalar(move |call| call.counter(index))));
        let operands =
            [Operand::Out, Operand::DOut, Operand::Lse, Operand::Stats, Operand::DLse, Operand::DQ].into_iter();
        let tensors: Operands<_> = operands
            .filter_map(|operand| Some((operand, Elements::declare_given(parameters, structure, operand)?)))
            .collect();
        admit_later_grids();
        await_earlier_grids();
        when((cta_index() | thread_index()).eq(0), || {
            counters.into_iter().for_each(|counter| counter.store(var(0i32)))
        });

        let (slab, head) = ledger.heads.divide(cta_index());
        when(slab.lt(slabs) & ledger.heads.value.gt(0), || {
            let sequence = numbering.sequence_at(slab, &queries, batch);
            let (span, row) = (queries.span(sequence), thread_index() >> 2);
            let first_row = (slab - numbering.first_slab(sequence, span)) * UNIT_ROWS;
            let (query, extent) = (
                first_row + row,
                Extent { visibility: structure.visibility, queries: span.len, keys: keys.span(sequence).len },
            );
            let rows = Rows::of(structure.queries, sequence, head, span);
            let fields @ [reference, offset, delta] = [0.0, f32::NEG_INFINITY, 0.0].map(var);
            when(query.cast::<u32>().lt(rows.count.cast::<u32>()), || {
                let row = tensors.map(|_, tensor| tensor.token(rows, query));
                let (found, log_sum) = statistics(structure, &row);
                let share = share_of_delta(structure, &row);
                when(!log_sum.eq(f32::NEG_INFINITY), || {
                    reference.set(found);
                    offset.set(log_sum * -LOG2_E);
                    delta.set(share);
                });
                if let Some(&dq) = row.get(Operand::DQ) {
                    let clear =
                        || zero::clear_row(dq, structure.working_dtype(Operand::DQ), var(structure.qk_width as i32), 4);
                    rarely(extent.unit_key_end(first_row).eq(0), clear);
                }
            });
            delta.set(delta.reduce_quad(|a, b| a + b));

            let entry = ledger.entry(slab, head);
            when((lane() & 3).eq(0), || {
                for (field, value) in [Field::Reference, Field::Offset, Field::Delta].into_iter().zip(fields) {
                    entry.summary().plus(Summary::offset(field, row).widen()).store(value);
                }
            });
            when(thread_index().eq(0), || entry.counter().store(var(0i32)));
        });
    })
}

/// A row's reference and log-sum.
fn statistics(structure: &Structure, row: &Operands<ElementRow>) -> (F32, F32) {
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

/// What this thread, of the row's four, adds to its delta.
fn share_of_delta(structure: &Structure, row: &Operands<ElementRow>) -> F32 {
    let (quarter, width, half) = (lane() & 3, structure.v_width as i32, structure.half);
    let (out, dout) = (row[Operand::Out], row[Operand::DOut]);
    let sum = row.get(Operand::DLse).map_or(var(0.0), |dlse| quarter.eq(0).select(-dlse.start.load::<f32>(), 0.0));
    if structure.can_stage_out() {
        // Loads are clamped instead of skipped, so that all are in flight at once.
        for first in (0..width).step_by(32) {
            let column = quarter * 8 + first;
            let [out, dout] =
                [out, dout].map(|row| row.start.plus((column.min(width - 8) * 2).widen()).load_all::<u32, 4>());
            let pairs = out.into_iter().zip(dout).flat_map(|(a, b)| a.unpack(half).into_iter().zip(b.unpack(half)));
            sum.set(column.lt(width).select(pairs.fold(sum, |sum, (a, b)| a.mul_add(b, sum)), sum));
        }
    } else {
        let dtypes = [Operand::Out, Operand::DOut].map(|operand| structure.working_dtype(operand));
        for_each(quarter, width, 4, |column| {
            sum.set(out.read(column, dtypes[0]).mul_add(dout.read(column, dtypes[1]), sum))
        });
    }
    sum
}
