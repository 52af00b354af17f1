//! Windows and chunks: with causality, one function from a query to its keys, and its inverse.

use std::ops::Range;

use crate::{Integer, Visibility};

/// How far from the diagonal a query sees. Which limits are present is structure; their sizes are run-time scalars.
///
/// Validation keeps `left` and `right` below 2³⁰ and `chunk` from 1 to 2³⁰, so 32-bit arithmetic does not overflow.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Band<I> {
    /// How many keys before the diagonal are visible; all if absent.
    pub left: Option<I>,
    /// How many keys past it are.
    pub right: Option<I>,
    /// Keys are cut into chunks of this size, and only the chunk that holds the diagonal is visible.
    pub chunk: Option<I>,
}

impl<I> Band<I> {
    /// The same limits, in another kind of integer.
    pub fn map<J>(self, mut convert: impl FnMut(I) -> J) -> Band<J> {
        let [left, right, chunk] = [self.left, self.right, self.chunk].map(|size| size.map(&mut convert));
        Band { left, right, chunk }
    }

    /// Whether either side has a limit.
    pub fn has_window(&self) -> bool {
        self.left.is_some() || self.right.is_some()
    }
}

impl Visibility {
    /// The keys that `query` sees, in a sequence of these lengths. Neither end falls as `query` rises.
    #[inline(always)]
    pub fn keys_of<I: Integer>(&self, band: Band<I>, query: I, queries: I, keys: I) -> Range<I> {
        let (zero, one, diagonal) = (I::constant(0), I::constant(1), query + self.offset(queries, keys));
        // A diagonal that lies before the first key is in a chunk that ends at 0.
        let chunk = band.chunk.map(|size| {
            let end = (diagonal + size).clamped(zero, I::constant(i32::MAX)).quotient(size) * size;
            end - size..end
        });
        let window = (band.left.map(|left| diagonal - left), band.right.map(|right| diagonal + right + one));
        narrowed(self.key_end(query, queries, keys), window, chunk)
    }

    /// The queries that see `key`: the inverse of [`Visibility::keys_of`]. Neither end falls as `key` rises.
    #[inline(always)]
    pub fn queries_of<I: Integer>(&self, band: Band<I>, key: I, queries: I, keys: I) -> Range<I> {
        let offset = self.offset(queries, keys);
        let (diagonal, right) = (key - offset, if self.causal { Some(I::constant(0)) } else { band.right });
        let chunk = band.chunk.map(|size| {
            let start = key.quotient(size) * size - offset;
            start..start + size
        });
        let window = (right.map(|right| diagonal - right), band.left.map(|left| diagonal + left + I::constant(1)));
        narrowed(queries, window, chunk)
    }
}

/// The part of `0..end` that lies inside the window's bounds and the chunk. Its start never exceeds its end.
#[inline(always)]
fn narrowed<I: Integer>(end: I, window: (Option<I>, Option<I>), chunk: Option<Range<I>>) -> Range<I> {
    let (zero, (chunk_start, chunk_end)) = (I::constant(0), chunk.map(|chunk| (chunk.start, chunk.end)).unzip());
    let end = [window.1, chunk_end].into_iter().flatten().fold(end, |end, bound| bound.clamped(zero, end));
    [window.0, chunk_start].into_iter().flatten().fold(zero, |start, bound| bound.clamped(start, end))..end
}
