//! Where each sequence lies, and which keys a query sees. Written once, over any kind of integer.

use std::ops::{Add, Mul, Sub};

use crate::{Operand, Operands, View};

/// A signed integer: a number on the CPU, a register in a GPU kernel.
pub trait Integer: Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {
    /// The integer `value`.
    fn constant(value: i32) -> Self;
    /// The nearest value from `low` to `high`.
    fn clamped(self, low: Self, high: Self) -> Self;
    /// The quotient of a value that is not negative by one that is positive, rounded down.
    fn quotient(self, divisor: Self) -> Self;
}

impl Integer for i64 {
    #[inline]
    fn constant(value: i32) -> Self {
        value.into()
    }

    #[inline]
    fn clamped(self, low: Self, high: Self) -> Self {
        self.clamp(low, high)
    }

    #[inline]
    fn quotient(self, divisor: Self) -> Self {
        self / divisor
    }
}

/// Which token slots belong to sequence `b`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// All of batch entry `b`.
    Batched,
    /// Those between entries `b` and `b + 1` of this operand.
    Packed(Operand),
    /// Any: all sequences share one run of slots, and each has a start and a length.
    Pooled,
}

/// How the queries, or the keys, of a batch are divided into sequences.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sequences {
    /// The slots that a sequence may use.
    pub storage: Storage,
    /// How many of those slots come before its first token; none if absent.
    pub skipped: Option<Operand>,
    /// How many tokens it has; all the remaining slots if absent.
    pub used: Option<Operand>,
    /// Whether the slots are those of the pages that [`Operand::PageTable`] lists, laid end to end.
    ///
    /// Slot `s` of sequence `b` is then row `s % page` of the page whose number is at `[0, 0, b, s / page]` in the
    /// table's view. A table with a row for each sequence is batched; one list is packed, with boundaries in pages.
    pub paged: bool,
}

/// One sequence's place along the token axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<I> {
    /// The slot of its first token.
    pub start: I,
    /// How many tokens it has.
    pub len: I,
    /// How many slots it owns from `start` on, padding included.
    pub room: I,
}

/// How many slots a batch entry has along the token axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity<I> {
    /// The length of that axis or, if sequences are paged, of the page table's last axis.
    pub entries: I,
    /// The slots in a page; 1 unless sequences are paged.
    pub page: I,
}

impl<I> Capacity<I> {
    /// The same capacity, in another kind of integer.
    pub fn map<J>(self, convert: impl Fn(I) -> J) -> Capacity<J> {
        Capacity { entries: convert(self.entries), page: convert(self.page) }
    }
}

impl Capacity<usize> {
    /// The capacity of one of these tensors. Only k is ever paged.
    pub fn of(views: &Operands<View>, side: Operand) -> Self {
        let tokens = views[side].shape[2];
        match views.get(Operand::PageTable).filter(|_| side == Operand::K) {
            Some(table) => Self { entries: table.shape[3], page: tokens },
            None => Self { entries: tokens, page: 1 },
        }
    }
}

/// One entry of a length operand, and the values that it may have. Any other is a [`Fault`](crate::Fault).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry<I> {
    /// Which operand.
    pub operand: Operand,
    /// Which of its entries.
    pub index: I,
    /// The least sound value.
    pub low: I,
    /// The greatest.
    pub high: I,
}

impl Sequences {
    /// Whether every sequence fills its batch entry, so that the host knows all lengths and places.
    pub fn is_dense(&self) -> bool {
        self.storage == Storage::Batched && self.skipped.is_none() && self.used.is_none() && !self.paged
    }

    /// Locates sequence `b`. `read` gives an entry's value, and is the place to notice that it is out of range.
    ///
    /// A device cannot refuse a bad length without stalling the host, so the span is clamped into the capacity.
    pub fn span<I: Integer>(&self, b: I, capacity: Capacity<I>, mut read: impl FnMut(Entry<I>) -> I) -> Span<I> {
        let zero = I::constant(0);
        let mut entry = |operand, index, low, high| read(Entry { operand, index, low, high }).clamped(low, high);
        let (first, end) = match self.storage {
            Storage::Packed(boundaries) => {
                let first = entry(boundaries, b, zero, capacity.entries);
                (first, entry(boundaries, b + I::constant(1), first, capacity.entries))
            }
            Storage::Batched | Storage::Pooled => (zero, capacity.entries),
        };
        let (first, end) = if self.paged { (first * capacity.page, end * capacity.page) } else { (first, end) };
        let start = self.skipped.map_or(first, |skipped| first + entry(skipped, b, zero, end - first));
        let room = end - start;
        Span { start, len: self.used.map_or(room, |used| entry(used, b, zero, room)), room }
    }
}

/// Where a sequence's diagonal lies when it has more keys than queries, or fewer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Align {
    /// The last query meets the last key.
    #[default]
    BottomRight,
    /// The first query meets the first key.
    TopLeft,
}

/// Which keys a query sees, judging by position alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Visibility {
    /// Whether keys past the diagonal are hidden.
    pub causal: bool,
    /// Where the diagonal lies.
    pub align: Align,
}

impl Visibility {
    /// One past the last key that `query` sees, in a sequence of these lengths. It never falls as `query` rises.
    pub fn key_end<I: Integer>(&self, query: I, queries: I, keys: I) -> I {
        if !self.causal {
            return keys;
        }
        (query + self.offset(queries, keys) + I::constant(1)).clamped(I::constant(0), keys)
    }

    /// The key on the first query's diagonal.
    #[inline(always)]
    pub(crate) fn offset<I: Integer>(&self, queries: I, keys: I) -> I {
        match self.align {
            Align::BottomRight => keys - queries,
            Align::TopLeft => I::constant(0),
        }
    }
}
