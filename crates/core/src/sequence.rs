//! Where each sequence lies, and which keys a query sees. Written once, over any kind of integer.

use std::ops::{Add, Sub};

use crate::Operand;

/// A signed integer: a number on the CPU, a register in a GPU kernel.
pub trait Integer: Copy + Add<Output = Self> + Sub<Output = Self> {
    /// The integer `value`.
    fn constant(value: i32) -> Self;
    /// The nearest value from `low` to `high`.
    fn clamped(self, low: Self, high: Self) -> Self;
}

impl Integer for i64 {
    fn constant(value: i32) -> Self {
        value.into()
    }

    fn clamped(self, low: Self, high: Self) -> Self {
        self.clamp(low, high)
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

impl Sequences {
    /// Whether every sequence fills its batch entry, so that the host knows all lengths.
    pub fn is_dense(&self) -> bool {
        self.storage == Storage::Batched && self.skipped.is_none() && self.used.is_none()
    }

    /// Locates sequence `b` on a token axis of `slots` entries; `read` gives one entry of a length operand.
    ///
    /// A device cannot refuse a bad length without stalling the host, so the span is clamped into the tensor.
    pub fn span<I: Integer>(&self, b: I, slots: I, read: impl Fn(Operand, I) -> I) -> Span<I> {
        let zero = I::constant(0);
        let (first, end) = match self.storage {
            Storage::Packed(boundaries) => {
                let first = read(boundaries, b).clamped(zero, slots);
                (first, read(boundaries, b + I::constant(1)).clamped(first, slots))
            }
            Storage::Batched | Storage::Pooled => (zero, slots),
        };
        let start = self.skipped.map_or(first, |skipped| first + read(skipped, b).clamped(zero, end - first));
        let room = end - start;
        Span { start, len: self.used.map_or(room, |used| read(used, b).clamped(zero, room)), room }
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
        let diagonal = match self.align {
            Align::BottomRight => query - queries + keys,
            Align::TopLeft => query,
        };
        (diagonal + I::constant(1)).clamped(I::constant(0), keys)
    }
}
