//! What a CTA's warps know of a tile: its record in shared memory.
//!
//! Fields are read where they are needed, so that they hold no register between.

use std::ops::Range;

use rapt_core::{Sequences, Span};
use rapt_ptx::*;

use super::Sweep;
use super::itinerary::Stop;
use super::tiles::Scheduler;
use crate::kernels::addressing::Rows;
use crate::kernels::lengths::Extent;
use crate::kernels::schedule::UNIT_ROWS;

/// The words of a record. The first is never negative.
#[derive(Clone, Copy)]
pub enum Field {
    Steps,
    /// How many steps, from the first on, visit a unit that a later tile visits too; and one that no earlier tile does.
    SharedSteps,
    FreshSteps,
    /// The slab of the first step, unless an itinerary skips it.
    TopSlab,
    QueryStart,
    Queries,
    KeyStart,
    Keys,
    Sequence,
    KvHead,
    /// The ledger's entry for the stream's first unit, or a solo CTA's first.
    FirstEntry,
    Rank,
    FirstKey,
    KeyEnd,
    /// In a solo sweep, the first step's number among the units that the CTA has met. Numbers fall from tile to tile.
    Origin,
    /// The [`Flag`]s that are set.
    Flags,
    /// Which part of the bias's sums the tile adds to.
    Part,
    /// Where its itinerary lies.
    Stops,
    /// Each of these has a word for each consumer. They bound the steps that see any of its keys, and those in which
    /// position hides nothing.
    OwnStart,
    OwnEnd = Self::OwnStart as isize + Sweep::CONSUMERS as isize,
    PlainStart = Self::OwnEnd as isize + Sweep::CONSUMERS as isize,
    PlainEnd = Self::PlainStart as isize + Sweep::CONSUMERS as isize,
}

pub const RECORD_BYTES: u32 = (4 * (Field::PlainEnd as u32 + Sweep::CONSUMERS)).next_multiple_of(16);

#[derive(Clone, Copy)]
pub enum Flag {
    /// Another CTA stores its dK and dV. This one needs its share of dQ.
    Borrowed = 1,
    /// The last of the tiles of its stream that the CTA takes at once, and the last of its run.
    EndsStretch = 2,
    EndsRun = 4,
}

#[derive(Clone, Copy)]
pub struct KeyTile<'a> {
    pub scheduler: &'a Scheduler,
    pub record: Shared,
}

/// The unit that a tile visits in one step.
#[derive(Clone, Copy)]
pub struct Step {
    pub head: I32,
    pub first_query: I32,
}

impl KeyTile<'_> {
    pub fn get(self, field: Field) -> I32 {
        self.get_for(field, 0)
    }

    /// All lanes write the same value.
    pub fn set(self, field: Field, value: I32) {
        self.set_for(field, 0, value);
    }

    pub fn set_for(self, field: Field, consumer: i32, value: I32) {
        self.record.plus(4 * (field as i32 + consumer)).store_all(&[value]);
    }

    fn get_for(self, field: Field, consumer: impl Value<i32>) -> I32 {
        self.record.plus(var(consumer) * 4).plus(4 * field as i32).load()
    }

    pub fn is(self, flag: Flag) -> Pred {
        (self.get(Field::Flags) & flag as i32).gt(0)
    }

    pub fn steps(self) -> I32 {
        self.get(Field::Steps)
    }

    /// The steps that see any of a consumer's keys, judging by position alone.
    pub fn own_steps(self, consumer: I32) -> Range<I32> {
        self.get_for(Field::OwnStart, consumer)..self.get_for(Field::OwnEnd, consumer)
    }

    /// Those in which position hides none of them.
    pub fn plain_steps(self, consumer: I32) -> Range<I32> {
        self.get_for(Field::PlainStart, consumer)..self.get_for(Field::PlainEnd, consumer)
    }

    /// The itinerary's word on the `index`th step, if there is an itinerary.
    pub fn stop(self, index: I32) -> Option<Stop> {
        let place = || self.scheduler.batch.group.divide(index).0;
        self.scheduler.itinerary.as_ref().map(|_| Stop::nth(Shared(self.get(Field::Stops)), place()))
    }

    /// Whether a later tile visits the `index`th step's unit.
    pub fn is_shared(self, index: I32) -> Pred {
        self.stop(index).map_or_else(|| index.lt(self.get(Field::SharedSteps)), Stop::is_shared)
    }

    /// Whether an earlier tile does.
    pub fn follows(self, index: I32) -> Pred {
        self.stop(index).map_or_else(|| index.ge(self.get(Field::FreshSteps)), |stop| stop.earlier_tiles().gt(0))
    }

    /// How many do.
    pub fn earlier_tiles(self, index: I32) -> I32 {
        let by_position = || {
            let first_key = self.extent().keys_of(self.step(index).first_query).start;
            self.get(Field::Rank) - self.scheduler.tile_keys.divide(first_key).0
        };
        self.stop(index).map_or_else(by_position, Stop::earlier_tiles)
    }

    pub fn sequence(self) -> I32 {
        self.get(Field::Sequence)
    }

    pub fn first_key(self) -> I32 {
        self.get(Field::FirstKey)
    }

    pub fn extent(self) -> Extent {
        self.scheduler.sight.over(self.get(Field::Queries), self.get(Field::Keys))
    }

    pub fn step(self, index: I32) -> Step {
        let (slab, member) = self.unit(index);
        Step { head: self.get(Field::KvHead) * self.scheduler.group() + member, first_query: slab * UNIT_ROWS }
    }

    /// A number for the `index`th step's unit. In a solo sweep it is the same in all tiles that visit the unit.
    pub fn turn(self, index: I32) -> I32 {
        let is_numbered = self.scheduler.sum_mask.is_some() || self.scheduler.takes_turns;
        if is_numbered { self.get(Field::Origin) + index } else { index }
    }

    /// Whether the `group`th consumer has a share in the tile.
    pub fn is_taken_by(self, group: I32) -> Pred {
        // The first tile's origin is −1.
        if self.scheduler.takes_turns { ((self.get(Field::Origin) ^ group) & 1).eq(1) } else { var(true) }
    }

    /// The place in the ledger of the `index`th step's unit. A solo CTA keeps to the same few, which stay in the cache.
    pub fn entry(self, index: I32) -> I32 {
        self.get(Field::FirstEntry)
            + match (&self.scheduler.numbering, self.scheduler.sum_mask) {
                (Some(numbering), _) => {
                    let (slab, member) = self.unit(index);
                    slab * numbering.heads.value + member
                }
                (None, Some(mask)) => self.turn(index) & mask,
                (None, None) => index,
            }
    }

    pub fn queries(self) -> Span<I32> {
        let len = self.get(Field::Queries);
        Span { start: self.get(Field::QueryStart), len, room: len }
    }

    /// Where the step's sequence and head lie in q, and in the tensors shaped like it.
    pub fn query_rows(self, step: Step) -> Rows {
        self.rows(self.scheduler.batch.queries.sequences, step.head, self.queries())
    }

    /// Where the stream lies, up to the tile's end, in k and v.
    pub fn key_rows(self) -> Rows {
        let (start, len) = (self.get(Field::KeyStart), self.get(Field::KeyEnd));
        self.rows(self.scheduler.batch.keys.sequences, self.get(Field::KvHead), Span { start, len, room: len })
    }

    /// Likewise in their gradients, of which a borrowed tile has no rows.
    pub fn stored_rows(self) -> Rows {
        let rows = self.key_rows();
        let may_borrow = self.scheduler.sum_mask.is_some();
        if may_borrow { Rows { count: self.is(Flag::Borrowed).select(0, rows.count), ..rows } } else { rows }
    }

    /// The slab of the `index`th step's unit, and which of the stream's query heads it has.
    fn unit(self, index: I32) -> (I32, I32) {
        let (from_top, member) = self.scheduler.batch.group.divide(index);
        (self.stop(index).map_or_else(|| self.get(Field::TopSlab) - from_top, Stop::slab), member)
    }

    fn rows(self, sequences: Sequences, head: I32, span: Span<I32>) -> Rows {
        Rows::of(sequences, self.sequence(), head, span)
    }
}
