//! Query rows that go through a kernel together.

use std::ops::{Range, RangeInclusive};

use bytemuck::Pod;
use rapt_core::{Operand, Operands, Problem};

use crate::grid::Grid;
use crate::isa::MAX_LANES;
use crate::sequence::Sequence;
use crate::tensor::{Matrix, Tensor};

/// Leading keys are skipped in multiples of this, so that each key keeps its lane and its partner in every sum.
const KEY_STEP: usize = 2 * MAX_LANES;

/// How much a kernel takes at a time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocking {
    /// The most rows in a tile.
    pub rows: usize,
    /// How many keys are packed at a time.
    pub keys: usize,
}

impl Blocking {
    /// As many whole bands of rows, within `bands`, and as many keys as fit in these numbers of floats.
    pub fn fitting(
        problem: &Problem,
        [for_rows, for_keys]: [usize; 2],
        band_rows: usize,
        bands: RangeInclusive<usize>,
    ) -> Self {
        let width = (problem.qk_width() + problem.v_width()).max(1);
        Self {
            rows: (for_rows / width / band_rows).clamp(*bands.start(), *bands.end()) * band_rows,
            keys: (for_keys / width / 64).clamp(1, 4) * 64,
        }
    }
}

/// Query rows that share a key head. Rows count through `heads`, then through the sequence's queries.
pub(crate) struct Tile<'a> {
    pub sequence: &'a Sequence,
    pub kv_head: usize,
    pub heads: Range<usize>,
    pub rows: Range<usize>,
}

/// A row's query head, and its query's place in the sequence.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub head: usize,
    pub query: usize,
}

impl<'a> Tile<'a> {
    /// Rows of all the `group` query heads that read `kv_head`.
    pub fn of_group(sequence: &'a Sequence, kv_head: usize, group: usize, rows: Range<usize>) -> Self {
        Self { sequence, kv_head, heads: kv_head * group..(kv_head + 1) * group, rows }
    }

    /// Rows of one query head, where `group` of them share a key head.
    pub fn of_head(sequence: &'a Sequence, head: usize, group: usize, rows: Range<usize>) -> Self {
        Self { sequence, kv_head: head / group, heads: head..head + 1, rows }
    }

    /// Rows count from the tile's first, here and below.
    #[inline(always)]
    pub fn position(&self, row: usize) -> Position {
        let (row, heads) = (self.rows.start + row, self.heads.len());
        Position { head: self.heads.start + row % heads, query: row / heads }
    }

    /// [`Self::position`] of each row, without a division for each.
    #[inline(always)]
    pub fn positions(&self, rows: Range<usize>) -> impl Iterator<Item = Position> + use<> {
        let heads = self.heads.clone();
        let next = move |&Position { head, query }: &Position| {
            Some(if head + 1 < heads.end {
                Position { head: head + 1, query }
            } else {
                Position { head: heads.start, query: query + 1 }
            })
        };
        std::iter::successors(Some(self.position(rows.start)), next).take(rows.len())
    }

    /// Where a row lies in q, and in every tensor shaped like it.
    #[inline(always)]
    pub fn index(&self, Position { head, query }: Position) -> [usize; 3] {
        [self.sequence.index, head, self.sequence.queries.start + query]
    }

    /// The keys of `block` that any of `rows` sees by position, from a multiple of [`KEY_STEP`] on, as `block` starts.
    #[inline(always)]
    pub fn keys(&self, rows: Range<usize>, block: &Range<usize>) -> Range<usize> {
        let first = self.sequence.keys_of(self.position(rows.start).query);
        let last = self.sequence.keys_of(self.position(rows.end - 1).query);
        let (start, end) = (first.start.max(block.start), last.end.min(block.end));
        if start < end { start - start % KEY_STEP..end } else { 0..0 }
    }

    /// Which of `keys` a row sees by position, counted from their first.
    #[inline(always)]
    pub fn visible(&self, position: Position, keys: &Range<usize>) -> Range<usize> {
        let (seen, within) =
            (self.sequence.keys_of(position.query), |key: usize| key.min(keys.end).saturating_sub(keys.start));
        within(seen.start)..within(seen.end)
    }

    /// The rows of k and of v that hold the keys in `block`, which is not empty. They are listed in `lists`.
    #[inline(always)]
    pub fn key_rows<'l, T: Pod>(
        &self,
        tensors: &Operands<Tensor>,
        block: &Range<usize>,
        lists: &'l mut Grid<impl Pod>,
    ) -> [Matrix<'l, T>; 2] {
        let Sequence { index, ref keys, .. } = *self.sequence;
        // An unpaged batch entry is one page.
        let (table, size) = (tensors.get(Operand::PageTable), tensors[Operand::K].tokens());
        let first = keys.start + block.start;
        let runs = (first / size..).take_while(|column| column * size < keys.end).map(|column| {
            let page = table.map_or(index, |table| table.integer_at(index, column) as usize);
            (page, first.saturating_sub(column * size)..size.min(keys.end - column * size))
        });
        let (of_k, of_v) = lists.vectors.split_at_mut(lists.stride);
        [
            Matrix::new(tensors[Operand::K], self.kv_head, block.len(), runs.clone(), bytemuck::cast_slice_mut(of_k)),
            Matrix::new(tensors[Operand::V], self.kv_head, block.len(), runs, bytemuck::cast_slice_mut(of_v)),
        ]
    }
}

/// `keys`, cut at the multiples of `size`. Fixed cuts make a row's sums the same in any tile.
#[inline(always)]
pub(crate) fn blocks(keys: Range<usize>, size: usize) -> impl ExactSizeIterator<Item = Range<usize>> {
    (keys.start / size..keys.end.div_ceil(size)).map(move |n| keys.start.max(n * size)..keys.end.min((n + 1) * size))
}

/// `range` in consecutive pieces of `size`, of which the last may be shorter.
#[inline(always)]
pub(crate) fn pieces(range: Range<usize>, size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}
