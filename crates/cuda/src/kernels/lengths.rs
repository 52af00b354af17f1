//! The core's definitions of sequences and visibility, run on the device.

use std::ops::{Add, Mul, Range, Sub};

use rapt_core::{Band, Capacity, DType, Entry, Integer, Operand, Operands, Sequences, Span, Storage, Visibility};
use rapt_ptx::*;

use super::addressing::Elements;
use super::faults::Watch;
use super::schedule::UNIT_ROWS;
use super::{Call, Structure};

#[derive(Clone, Copy)]
pub struct Int(pub I32);

impl Add for Int {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }
}

impl Sub for Int {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 - other.0)
    }
}

impl Mul for Int {
    type Output = Self;
    fn mul(self, other: Self) -> Self {
        Self(self.0 * other.0)
    }
}

impl Integer for Int {
    fn constant(value: i32) -> Self {
        Self(var(value))
    }

    fn clamped(self, low: Self, high: Self) -> Self {
        Self(self.0.max(low.0).min(high.0))
    }

    fn quotient(self, divisor: Self) -> Self {
        Self(self.0 / divisor.0)
    }
}

/// Which keys a query sees by position, in a sequence of any lengths.
#[derive(Clone, Copy)]
pub struct Sight {
    visibility: Visibility,
    band: Band<Int>,
}

impl Sight {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let mut declare = |is_present: Option<()>, size: fn(Band<i64>) -> Option<i64>| {
            is_present.map(|()| Int(parameters.scalar(move |call| size(call.problem().band).unwrap_or(0) as i32)))
        };
        let band = Band {
            left: declare(structure.band.left, |band| band.left),
            right: declare(structure.band.right, |band| band.right),
            chunk: declare(structure.band.chunk, |band| band.chunk),
        };
        Self { visibility: structure.visibility, band }
    }

    /// Whether a query may miss its sequence's first keys.
    pub fn has_first_key(self) -> bool {
        self.band.left.or(self.band.chunk).is_some()
    }

    pub fn over(self, queries: I32, keys: I32) -> Extent {
        Extent { sight: self, queries, keys }
    }
}

/// A sequence's scores: how many there are each way, and which are visible.
#[derive(Clone, Copy)]
pub struct Extent {
    pub sight: Sight,
    pub queries: I32,
    pub keys: I32,
}

impl Extent {
    /// The keys that `query` sees. Neither end falls as it rises.
    pub fn keys_of(self, query: I32) -> Range<I32> {
        let Range { start, end } =
            self.sight.visibility.keys_of(self.sight.band, Int(query), Int(self.queries), Int(self.keys));
        start.0..end.0
    }

    /// The queries that see `key`; for a key past the end, none, at the number of queries. Neither end falls as it rises.
    pub fn queries_of(self, key: I32) -> Range<I32> {
        let Range { start, end } =
            self.sight.visibility.queries_of(self.sight.band, Int(key), Int(self.queries), Int(self.keys));
        let [start, end] = [start, end].map(|query| key.lt(self.keys).select(query.0, self.queries));
        start..end
    }

    /// One past the last key that `query` sees.
    pub fn key_end(self, query: I32) -> I32 {
        self.keys_of(query).end
    }

    /// The first query that sees `key`.
    pub fn first_query(self, key: I32) -> I32 {
        self.queries_of(key).start
    }

    /// The keys that any query of the unit from `first_row` sees.
    pub fn unit_keys(self, first_row: I32) -> Range<I32> {
        self.keys_of(first_row).start..self.unit_key_end(first_row)
    }

    /// One past the last key that any query of the unit from `first_row` sees.
    pub fn unit_key_end(self, first_row: I32) -> I32 {
        self.run_key_end(first_row, var(UNIT_ROWS))
    }

    /// One past the last key that any of `count` queries from `first_row` sees.
    pub fn run_key_end(self, first_row: I32, count: I32) -> I32 {
        let last_row = (first_row + count).min(self.queries) - 1;
        first_row.lt(self.queries).select(self.key_end(last_row), 0)
    }
}

/// The first index below `end` at which `is_before` is false, or else `end`. It must never turn true again.
pub fn partition_point(end: I32, is_before: impl FnOnce(I32) -> Pred) -> I32 {
    let (low, high) = (var(0), var(end));
    repeat(|exit| {
        exit.when(low.ge(high));
        let middle = low + ((high - low) >> 1);
        let is_before = is_before(middle);
        low.set(is_before.select(middle + 1, low));
        high.set(is_before.select(high, middle));
    });
    low
}

/// The queries' or the keys' side of a batch.
pub struct Lengths {
    pub sequences: Sequences,
    capacity: Capacity<I32>,
    tables: Operands<(Elements, DType)>,
}

impl Lengths {
    pub fn of_queries(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self::declare(parameters, structure, structure.queries, Operand::Q)
    }

    pub fn of_keys(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self::declare(parameters, structure, structure.keys, Operand::K)
    }

    fn declare(parameters: &mut Parameters<Call>, structure: &Structure, sequences: Sequences, side: Operand) -> Self {
        let capacity = Capacity {
            entries: parameters.scalar(move |call| call.problem().capacity(side).entries as i32),
            page: parameters.scalar(move |call| call.problem().capacity(side).page as i32),
        };
        let tables = [boundaries(sequences), sequences.skipped, sequences.used].into_iter().flatten();
        let tables = tables.map(|table| (table, (Elements::declare(parameters, table), structure.dtypes[table])));
        Self { sequences, capacity, tables: tables.collect() }
    }

    /// Where `sequence` lies.
    pub fn span(&self, sequence: I32) -> Span<I32> {
        self.watched_span(sequence, Watch::new())
    }

    /// Likewise, and has `watch` note any length that is out of range.
    pub fn watched_span(&self, sequence: I32, watch: Watch) -> Span<I32> {
        let read = |entry: Entry<Int>| Int(watch.check(entry, sequence, self.read(entry.operand, entry.index.0)));
        let span = self.sequences.span(Int(sequence), self.capacity.map(Int), read);
        Span { start: span.start.0, len: span.len.0, room: span.room.0 }
    }

    /// How many runs of slots may belong to no sequence: when packed, one before the first and one after the last.
    pub fn gaps(&self) -> i32 {
        if boundaries(self.sequences).is_some() { 2 } else { 0 }
    }

    /// One of those runs, as a sequence without tokens.
    pub fn gap(&self, is_first: Pred, batch: I32) -> Span<I32> {
        let table = boundaries(self.sequences).expect("only packed sequences leave gaps");
        let boundary = self.read(table, is_first.select(0, batch)).max(0).min(self.capacity.entries);
        let room = is_first.select(boundary, self.capacity.entries - boundary);
        Span { start: is_first.select(0, boundary), len: var(0), room }
    }

    fn read(&self, table: Operand, index: I32) -> I32 {
        let (elements, dtype) = &self.tables[table];
        elements.vector().integer(index, *dtype)
    }
}

fn boundaries(sequences: Sequences) -> Option<Operand> {
    match sequences.storage {
        Storage::Packed(boundaries) => Some(boundaries),
        Storage::Batched | Storage::Pooled => None,
    }
}
