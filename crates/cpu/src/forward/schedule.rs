//! Cuts a call into tiles, heaviest first, so that threads which claim them in turn finish together.

use std::cmp::Reverse;
use std::ops::Range;

use rapt_core::{Operand, Operands, Problem, Result};

use crate::isa::MAX_LANES;
use crate::pool;
use crate::product::TILE_ROWS;
use crate::sequence::{self, Sequence};
use crate::tensor::Tensor;
use crate::tile::{Blocking, Tile};

/// How many rows go through both products and the softmax together, their scores staying in the first-level cache.
pub(crate) const BAND_ROWS: usize = 2 * TILE_ROWS;
const _: () = assert!(FEW_ROWS <= BAND_ROWS && BAND_ROWS <= MAX_LANES);

/// Up to this many rows, a tile reads keys and values in place, as packing them would not pay.
pub(crate) const FEW_ROWS: usize = 8;

/// The largest tile that keeps its working memory in the second-level cache.
pub(crate) fn blocking(problem: &Problem) -> Blocking {
    const FLOATS_FOR_ROWS: usize = 1 << 16;
    const FLOATS_FOR_KEYS: usize = 1 << 15;
    Blocking::fitting(problem, [FLOATS_FOR_ROWS, FLOATS_FOR_KEYS], BAND_ROWS, 4..=48)
}

/// Whether a typical sequence has only [`FEW_ROWS`] for each key head, as when decoding.
pub(crate) fn has_few_rows(problem: &Problem) -> bool {
    let [entries, heads, slots, _] = problem.views[Operand::Q].shape;
    entries * heads * slots <= FEW_ROWS * problem.batch * problem.kv_heads()
}

/// Why even a few rows may not read keys in place, which sums in another order.
pub(crate) fn reason_to_pack(problem: &Problem) -> Option<&'static str> {
    if problem.batch_invariant {
        return Some("a row has the same bits in any batch");
    }
    problem.has(Operand::Stats).then_some("the backward pass finds the same scores")
}

/// The work of one call.
pub(crate) struct Schedule {
    sequences: Vec<Sequence>,
    /// The number of each sequence's first tile.
    first_tiles: Vec<usize>,
    group: usize,
    tile_rows: usize,
    pub tiles: usize,
    /// Into how many parts each tile's keys are split, when there are too few tiles to go round.
    pub splits: usize,
    pub workers: usize,
}

impl Schedule {
    /// Plans the call, passing each batch entry's runs of query slots that lie in no sequence to `unused`.
    pub fn new(
        problem: &Problem,
        tensors: &Operands<Tensor>,
        blocking: Blocking,
        unused: impl FnMut(usize, Range<usize>),
    ) -> Result<Self> {
        let mut sequences = sequence::locate(problem, tensors, unused)?;
        sequences.sort_by_key(|sequence| Reverse(sequence.queries.len() * sequence.breadth()));

        let (kv_heads, group) = (problem.kv_heads(), problem.group());
        let rows: usize = sequences.iter().map(|sequence| problem.heads() * sequence.queries.len()).sum();
        let (workers, wanted) = pool::workers_and_tasks(sequence::work(problem, &sequences));
        let tile_rows = rows.div_ceil(wanted).next_multiple_of(BAND_ROWS).clamp(4 * BAND_ROWS, blocking.rows);

        let (mut tiles, mut first_tiles) = (0, Vec::with_capacity(sequences.len()));
        for sequence in &sequences {
            first_tiles.push(tiles);
            tiles += kv_heads * (group * sequence.queries.len()).div_ceil(tile_rows);
        }
        let longest = sequences.iter().map(Sequence::breadth).max().unwrap_or(0);
        // Where keys are split depends on the whole call.
        let most_splits = if problem.batch_invariant { 1 } else { longest / (2 * blocking.keys) };
        let splits = (wanted / tiles.max(1)).min(most_splits).max(1);
        Ok(Self { sequences, first_tiles, group, tile_rows, tiles, splits, workers })
    }

    /// Tile `number`. A head's tiles are neighbours, to share its keys in cache, and its last queries come first.
    pub fn tile(&self, number: usize) -> Tile<'_> {
        let place = self.first_tiles.partition_point(|&first| first <= number) - 1;
        let (sequence, number) = (&self.sequences[place], number - self.first_tiles[place]);
        let rows = self.group * sequence.queries.len();
        let per_head = rows.div_ceil(self.tile_rows);
        let (kv_head, from_end) = (number / per_head, number % per_head);
        let bands = rows.div_ceil(BAND_ROWS);
        let boundary = |tile: usize| (bands * tile / per_head * BAND_ROWS).min(rows);
        Tile::of_group(sequence, kv_head, self.group, boundary(per_head - from_end - 1)..boundary(per_head - from_end))
    }
}
