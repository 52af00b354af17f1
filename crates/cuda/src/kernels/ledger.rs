//! Backward's scratch. It has an entry for each unit: its summary, two counters, its shares of its sink's gradient,
//! and room to sum its dQ.

use rapt_core::{Problem, Span, Storage};
use rapt_ptx::*;

use super::addressing::Rows;
use super::lengths::{Lengths, Sight, partition_point};
use super::schedule::UNIT_ROWS;
use super::sink_gradient::{self, SinkGradient};
use super::sparsity::Sparsity;
use super::summary::{self, COLUMN_BYTES, Summariser};
use super::{Call, Structure};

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
    HEAD_BYTES + usize::from(has_sums) * COLUMN_BYTES as usize * problem.qk_width().next_multiple_of(8)
}

/// Gives each sequence its own run of the ledger's slabs.
pub struct Numbering {
    /// The slabs of a batch entry, unless sequences are packed.
    per_entry: Option<Divisor>,
    /// The entries in a slab.
    pub heads: Divisor,
}

impl Numbering {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let per_entry = |call: &Call| call.problem().query_slots().div_ceil(UNIT_ROWS as usize) as i32;
        Self {
            per_entry: (structure.queries.storage == Storage::Batched).then(|| parameters.divisor(per_entry)),
            heads: parameters.divisor(|call| call.problem().heads() as i32),
        }
    }

    /// The entry of a head's first unit.
    pub fn first_entry(&self, sequence: I32, queries: Span<I32>, head: I32) -> I32 {
        self.first_slab(sequence, queries) * self.heads.value + head
    }

    pub fn first_slab(&self, sequence: I32, queries: Span<I32>) -> I32 {
        self.per_entry
            .map_or_else(|| (queries.start >> UNIT_ROWS.ilog2() as i32) + sequence, |slabs| sequence * slabs.value)
    }

    /// The last sequence that starts at `slab` or before, or else the first.
    pub fn sequence_at(&self, slab: I32, queries: &Lengths, batch: I32) -> I32 {
        let search = || partition_point(batch, |b| self.first_slab(b, queries.span(b)).le(slab)).max(1) - 1;
        self.per_entry.map_or_else(search, |slabs| slabs.divide(slab).0)
    }
}

pub struct Ledger {
    start: Global,
    entry_bytes: I32,
}

#[derive(Clone, Copy)]
pub struct Entry(Global);

impl Ledger {
    pub fn declare(parameters: &mut Parameters<Call>) -> Self {
        Self {
            start: Global(parameters.scalar(|call| call.workspace + call.plan.workspace.ledger as u64)),
            entry_bytes: parameters.scalar(|call| call.plan.workspace.entry_bytes as i32),
        }
    }

    pub fn entry(&self, index: I32) -> Entry {
        Entry(self.start.plus(index.widen() * self.entry_bytes.widen()))
    }
}

impl Entry {
    pub fn summary(self) -> Global {
        self.0
    }

    /// The first of the two.
    pub fn counter(self) -> Global {
        self.0.plus(i64::from(summary::BYTES))
    }

    pub fn sink_shares(self) -> Global {
        self.counter().plus(16)
    }

    /// Where the sums of the columns from `first` on start.
    pub fn sums(self, first: u32) -> Global {
        self.0.plus(HEAD_BYTES as i64 + i64::from(first * COLUMN_BYTES))
    }
}

/// Finds the queries that an entry is for.
pub struct Units {
    ledger: Ledger,
    numbering: Numbering,
    queries: Lengths,
    batch: I32,
}

impl Units {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self {
            ledger: Ledger::declare(parameters),
            numbering: Numbering::declare(parameters, structure),
            queries: Lengths::of_queries(parameters, structure),
            batch: parameters.scalar(|call| call.problem().batch as i32),
        }
    }

    /// The unit of the `index`th entry, which must exist.
    pub fn nth(&self, index: I32) -> Listed {
        let (slab, head) = self.numbering.heads.divide(index);
        let sequence = self.numbering.sequence_at(slab, &self.queries, self.batch);
        let span = self.queries.span(sequence);
        let first_row = (slab - self.numbering.first_slab(sequence, span)) * UNIT_ROWS;
        Listed {
            entry: self.ledger.entry(index),
            sequence,
            span,
            rows: Rows::of(self.queries.sequences, sequence, head, span),
            first_row,
            has_queries: first_row.cast::<u32>().lt(span.len.cast::<u32>()),
        }
    }
}

/// An entry, and where its unit lies.
pub struct Listed {
    pub entry: Entry,
    sequence: I32,
    span: Span<I32>,
    pub rows: Rows,
    pub first_row: I32,
    pub has_queries: Pred,
}

/// The kernel that opens the ledger. Each CTA fills in one entry, four threads to a row, and the first also clears the
/// tile counters.
pub fn generate(structure: &Structure) -> Program<Call> {
    record("rapt_summarise", sink_gradient::SHARES * WARP, 1, |parameters, _| {
        let (units, keys) = (Units::declare(parameters, structure), Lengths::of_keys(parameters, structure));
        let entries = parameters.scalar(|call| (slabs(call.problem()) * call.problem().heads()) as i32);
        let counters = [0, 1].map(|index| Global(parameters.scalar(move |call| call.counter(index))));
        let (sight, sparsity) = (Sight::declare(parameters, structure), Sparsity::declare(parameters, structure));
        let (summariser, sinks) =
            (Summariser::declare(parameters, structure), SinkGradient::declare(parameters, structure));
        let cleared_bytes = parameters.scalar(|call| {
            if call.plan.adds_to_ledger() { (call.plan.workspace.entry_bytes - HEAD_BYTES) as i32 } else { 0 }
        });
        admit_later_grids();
        await_earlier_grids();
        when((cta_index() | thread_index()).eq(0) & counters[0].0.gt(0), || {
            counters.into_iter().for_each(|counter| counter.store(var(0i32)))
        });

        when(cta_index().lt(entries), || {
            let Listed { entry, sequence, span, rows, first_row, has_queries } = units.nth(cta_index());
            let (head, sink_term) = (rows.head, var(0.0));
            // Bad boundaries can lead a tile to an entry that seems unused, and it must not wait there for ever.
            when(thread_index().eq(0), || entry.counter().store_all(&[var(0i32); 2]));
            when(has_queries, || {
                let extent = sight.over(span.len, keys.span(sequence).len);
                let (index, query) = (thread_index() >> 2, first_row + (thread_index() >> 2));
                let (statistics, product) = (summariser.statistics(rows, query), summariser.product(rows, query));
                sinks.iter().for_each(|sinks| sink_term.set(sinks.term(head, statistics, product)));
                let row = summariser.finish(statistics.start(), product);
                when((lane() & 3).eq(0), || {
                    row.store(index, |offset, value| entry.summary().plus(offset.widen()).store(value))
                });
                let seen = extent.unit_keys(first_row);
                let is_visited = sparsity.as_ref().map_or(seen.start.lt(seen.end), |sparsity| {
                    let blocks =
                        sparsity.blocks(sequence, span, extent.keys, head, first_row >> UNIT_ROWS.ilog2() as i32);
                    let (words, any) = (Sparsity::words_of(&seen), var(0));
                    for_each(words.start + lane(), words.end, WARP as i32, |word| {
                        any.set(any | blocks.words(word)[0] & Sparsity::bits_of(&seen, word))
                    });
                    any.gt(0).any_in_warp()
                });
                rarely(!is_visited, || summariser.clear_dq(rows, query, 4));
                for_each(thread_index() * 16, cleared_bytes, 4 * UNIT_ROWS * 16, |offset| {
                    entry.sums(0).plus(offset.widen()).store_all(&[var(0u32); 4]);
                });
            });
            if sinks.is_some() {
                let share = (lane() & 3).eq(0).select(sink_term, 0.0).reduce_warp(|a, b| a + b);
                when(lane().eq(0), || entry.sink_shares().plus((thread_index() >> 3).widen()).store(share));
            }
        });
    })
}
