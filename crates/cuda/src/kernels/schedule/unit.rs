//! The record through which the scheduler describes a unit.

use rapt_core::Span;
use rapt_ptx::*;

use super::{Marks, UNIT_ROWS};
use crate::kernels::lengths::{Extent, Sight};
use crate::kernels::scores::{Patch, PatchRows};

/// A unit's record. In shared memory, fields are read where they are needed, so that they hold no register between.
#[derive(Clone, Copy)]
pub struct Unit {
    words: Words,
    form: Form,
}

/// Which of the optional fields a record has.
#[derive(Clone, Copy)]
pub(super) struct Form {
    /// Those of packed heads and of pieces. Without them a unit has one head, and all its keys.
    pub is_long: bool,
    /// Those that say where keys start. Without them all of a tile's units start with its piece.
    pub has_starts: bool,
    /// The marks of the cells that masks keep whole.
    pub has_marks: bool,
}

impl Form {
    pub fn bytes(self) -> u32 {
        self.field_bytes() + if self.has_marks { Marks::BYTES } else { 0 }
    }

    fn field_bytes(self) -> u32 {
        48 + 16 * (u32::from(self.is_long) + u32::from(self.has_starts))
    }
}

#[derive(Clone, Copy)]
enum Words {
    Shared(Shared),
    Registers([I32; 16]),
}

/// What a record says; [`Unit`]'s methods explain the fields.
pub struct Fields {
    pub sequence: I32,
    pub kv_head: I32,
    pub queries: Span<I32>,
    pub keys: Span<I32>,
    pub first_row: I32,
    pub head: I32,
    pub heads: I32,
    pub packing: I32,
    pub first_key: I32,
    pub key_start: I32,
    pub common_key_start: I32,
    pub key_end: I32,
    pub common_key_end: I32,
    pub tile_key_end: I32,
    pub piece: I32,
    pub pieces: I32,
    pub entry: I32,
}

impl Fields {
    /// The fields in vectors, with their offsets.
    pub(super) fn vectors(&self, form: Form) -> impl Iterator<Item = (i32, [I32; 4])> + use<> {
        let short = [
            [self.tile_key_end, self.key_end, self.first_row, self.head],
            [self.queries.start, self.queries.len, self.queries.room, self.sequence],
            [self.keys.start, self.keys.len, self.common_key_end, self.kv_head],
        ];
        let long = [self.first_key, self.packing | self.heads << 16, self.piece | self.pieces << 16, self.entry];
        let starts = [self.first_key, self.key_start, self.common_key_start, self.first_key];
        (0..)
            .step_by(16)
            .zip(short.into_iter().chain(form.is_long.then_some(long)).chain(form.has_starts.then_some(starts)))
    }
}

impl Unit {
    pub const LONG_BYTES: u32 = 64;
    /// The most pieces that a record can count.
    pub const MOST_PIECES: usize = (1 << 15) - 1;

    /// The form that the workspace holds.
    pub(super) const SAVED: Form = Form { is_long: true, has_starts: false, has_marks: false };

    pub(super) fn at(record: Shared, form: Form) -> Self {
        Self { words: Words::Shared(record), form }
    }

    /// Reads a long record from global memory.
    pub fn fetch(record: Global) -> Self {
        let vectors = [0, 16, 32, 48].map(|offset| record.plus(offset).load_all::<i32, 4>());
        Self { words: Words::Registers(std::array::from_fn(|index| vectors[index / 4][index % 4])), form: Self::SAVED }
    }

    /// The unit that a warp has worked out for itself.
    pub fn of(fields: &Fields) -> Self {
        let vectors: Vec<_> = fields.vectors(Self::SAVED).map(|(_, vector)| vector).collect();
        Self { words: Words::Registers(std::array::from_fn(|index| vectors[index / 4][index % 4])), form: Self::SAVED }
    }

    /// Writes a long record for [`Unit::fetch`].
    pub fn store(self, record: Global) {
        for first in (0..16).step_by(4) {
            record.plus(4 * first as i64).store_all(&[0, 1, 2, 3].map(|index| self.word(first + index)));
        }
    }

    /// Writes a long record of no pieces.
    pub fn store_none(record: Global) {
        (0..i64::from(Self::LONG_BYTES)).step_by(16).for_each(|offset| record.plus(offset).store_all(&[var(0); 4]));
    }

    /// The first key of the first block that the tile has in its piece.
    pub fn first_key(self) -> I32 {
        if self.form.has_starts { self.word(12) } else { self.long_word(12, 0) }
    }

    /// [`Unit::first_key`], which the assembler then knows to be the same across the warp.
    pub fn uniform_first_key(self) -> I32 {
        if self.form.is_long || self.form.has_starts { self.first_key().uniform() } else { self.first_key() }
    }

    /// The first key of this unit's first block.
    pub fn key_start(self) -> I32 {
        self.start_word(1).unwrap_or_else(|| self.first_key())
    }

    pub fn uniform_key_start(self) -> I32 {
        self.start_word(1).map_or_else(|| self.uniform_first_key(), I32::uniform)
    }

    /// The latest start among the tile's units, if they can differ.
    pub fn common_key_start(self) -> Option<I32> {
        self.start_word(2)
    }

    /// One past the piece's last key that any unit of the tile sees. This and the next two are never below the first key.
    pub fn tile_key_end(self) -> I32 {
        self.word(0)
    }

    /// Every unit of the tile sees some keys up to here.
    pub fn common_key_end(self) -> I32 {
        self.word(10)
    }

    /// One past the piece's last key that any of this unit's rows sees.
    pub fn key_end(self) -> I32 {
        self.word(1)
    }

    /// The cells that masks keep whole, if they are mapped.
    pub fn whole(self) -> Option<Marks> {
        let Words::Shared(record) = self.words else { return None };
        self.form.has_marks.then(|| Marks(record.plus(self.form.field_bytes() as i32)))
    }

    /// The first query, counted from the sequence's first.
    pub fn first_row(self) -> I32 {
        self.word(2)
    }

    /// The first head.
    pub fn head(self) -> I32 {
        self.word(3)
    }

    /// The binary logarithm of the rows that each query has.
    pub fn packing(self) -> I32 {
        self.long_word(13, 0) & 0xFFFF
    }

    pub fn query_of(self, row: I32) -> I32 {
        self.first_row() + (row >> self.packing())
    }

    /// The head of a row, or the unit's last if the row has none.
    pub fn head_of(self, row: I32) -> I32 {
        if self.form.is_long { self.head() + self.member(row).min(self.heads() - 1) } else { self.head() }
    }

    pub fn has_head_of(self, row: I32) -> Pred {
        self.member(row).lt(self.heads())
    }

    /// How many of the rows, from the first, belong to query slots of the sequence.
    pub fn rows(self) -> I32 {
        ((self.queries().room - self.first_row()).min(UNIT_ROWS) << self.packing()).min(UNIT_ROWS)
    }

    pub fn queries(self) -> Span<I32> {
        Span { start: self.word(4), len: self.word(5), room: self.word(6) }
    }

    pub fn sequence(self) -> I32 {
        self.word(7)
    }

    pub fn keys(self) -> Span<I32> {
        Span { start: self.word(8), len: self.word(9), room: self.word(9) }
    }

    /// Whether one of the sequence's lengths is out of range. It then has no keys.
    pub fn is_faulty(self) -> Pred {
        self.keys().start.lt(0)
    }

    pub fn extent(self, sight: Sight) -> Extent {
        sight.over(self.queries().len, self.keys().len)
    }

    /// The place of the block at `first_key`, in the 16 rows from `warp_row`.
    pub fn patch(self, sight: Sight, warp_row: I32, first_key: I32) -> Patch {
        let own = [0, 1].map(|row| warp_row + Accumulator::row_in_warp(row));
        let rows = match self.form.is_long {
            true => PatchRows::Packed {
                heads: own.map(|row| self.head_of(row)),
                queries: own.map(|row| self.query_of(row)),
            },
            false => PatchRows::Queries { head: self.head(), first: self.query_of(warp_row) },
        };
        Patch { sequence: self.sequence(), extent: self.extent(sight), rows, first_column: first_key }
    }

    pub fn kv_head(self) -> I32 {
        self.word(11)
    }

    /// Which of its tile's pieces this is.
    pub fn piece(self) -> I32 {
        self.long_word(14, 0) & 0xFFFF
    }

    pub fn pieces(self) -> I32 {
        self.long_word(14, 1 << 16) >> 16
    }

    /// Where in the workspace the unit's partials go, if its tile is split there.
    pub fn entry(self) -> I32 {
        self.long_word(15, 0)
    }

    fn heads(self) -> I32 {
        self.long_word(13, 1 << 16) >> 16
    }

    fn member(self, row: I32) -> I32 {
        row & ((var(1) << self.packing()) - 1)
    }

    fn start_word(self, index: usize) -> Option<I32> {
        self.form.has_starts.then(|| self.word(self.form.field_bytes() as usize / 4 - 4 + index))
    }

    fn long_word(self, index: usize, otherwise: i32) -> I32 {
        if self.form.is_long { self.word(index) } else { var(otherwise) }
    }

    fn word(self, index: usize) -> I32 {
        match self.words {
            Words::Shared(record) => record.plus(4 * index as i32).load(),
            Words::Registers(words) => words[index],
        }
    }
}
