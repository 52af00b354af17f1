//! Cuts a call into tiles, heaviest first, so that threads which claim them in turn finish together.

use std::cmp::Reverse;
use std::ops::Range;

use rapt_core::{Error, Operand, Operands, Problem, Result, Sequences, Storage};

use crate::isa::MAX_LANES;
use crate::product::TILE_ROWS;
use crate::tensor::Tensor;

/// How many rows go through both products and the softmax together, their scores staying in the first-level cache.
pub(crate) const BAND_ROWS: usize = 2 * TILE_ROWS;
const _: () = assert!(FEW_ROWS <= BAND_ROWS && BAND_ROWS <= MAX_LANES);

/// Up to this many rows, a tile reads keys and values in place, as packing them would not pay.
pub(crate) const FEW_ROWS: usize = 8;

/// The multiply-adds that make waking another thread worth its cost.
const WORK_PER_THREAD: usize = 1 << 22;
/// Reading and packing a key costs about as much as this many rows attending to it.
const PACKING_ROWS: usize = 8;
/// The tiles that each thread should get, for the last ones to even out the load.
const TILES_PER_THREAD: usize = 4;

/// The largest tile that keeps its working memory in the second-level cache.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Blocking {
    /// The most rows in a tile.
    pub rows: usize,
    /// How many keys are packed at a time.
    pub keys: usize,
}

impl Blocking {
    pub fn new(problem: &Problem) -> Self {
        const FLOATS_FOR_ROWS: usize = 1 << 16;
        const FLOATS_FOR_KEYS: usize = 1 << 15;
        let width = (problem.qk_width() + problem.v_width()).max(1);
        Self {
            rows: (FLOATS_FOR_ROWS / width / BAND_ROWS).clamp(4, 48) * BAND_ROWS,
            keys: (FLOATS_FOR_KEYS / width / 64).clamp(1, 4) * 64,
        }
    }
}

/// Whether a typical sequence has only [`FEW_ROWS`] for each key head, as when decoding.
pub(crate) fn has_few_rows(problem: &Problem) -> bool {
    let [entries, heads, slots, _] = problem.views[Operand::Q].shape;
    entries * heads * slots <= FEW_ROWS * problem.batch * problem.kv_heads()
}

/// A sequence that has queries.
pub(crate) struct Sequence {
    /// Its place in the batch.
    pub index: usize,
    /// The slots of its queries.
    pub queries: Range<usize>,
    /// The slots of its keys.
    pub keys: Range<usize>,
    /// The number of its first tile.
    first_tile: usize,
}

/// Query rows that share a key head. Rows count through the heads of the group, then through the sequence's queries.
pub(crate) struct Tile<'a> {
    pub sequence: &'a Sequence,
    pub kv_head: usize,
    pub rows: Range<usize>,
}

/// The work of one call.
pub(crate) struct Schedule {
    sequences: Vec<Sequence>,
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
        threads: usize,
        unused: impl FnMut(usize, Range<usize>),
    ) -> Result<Self> {
        let mut sequences = locate(problem, tensors);
        find_unused(problem, &mut sequences, unused)?;
        sequences.sort_by_key(|sequence| Reverse(sequence.queries.len() * sequence.keys.len()));

        let (kv_heads, group) = (problem.kv_heads(), problem.heads() / problem.kv_heads());
        let (mut rows, mut work) = (0, 0_usize);
        for Sequence { queries, keys, .. } in &sequences {
            rows += kv_heads * group * queries.len();
            let per_key = kv_heads * (group * queries.len() + PACKING_ROWS) * (problem.qk_width() + problem.v_width());
            work = work.saturating_add(per_key.saturating_mul(keys.len()));
        }
        let workers = (work / WORK_PER_THREAD).clamp(1, threads);
        let wanted = if workers == 1 { 1 } else { workers * TILES_PER_THREAD };
        let tile_rows = rows.div_ceil(wanted).next_multiple_of(BAND_ROWS).clamp(4 * BAND_ROWS, blocking.rows);

        let mut tiles = 0;
        for sequence in &mut sequences {
            sequence.first_tile = tiles;
            tiles += kv_heads * (group * sequence.queries.len()).div_ceil(tile_rows);
        }
        let longest = sequences.iter().map(|sequence| sequence.keys.len()).max().unwrap_or(0);
        let splits = (wanted / tiles.max(1)).min(longest / (2 * blocking.keys)).max(1);
        Ok(Self { sequences, group, tile_rows, tiles, splits, workers: workers.min(tiles * splits) })
    }

    /// Tile `number`. A head's tiles are neighbours, to share its keys in cache, and its last queries come first.
    pub fn tile(&self, number: usize) -> Tile<'_> {
        let sequence = &self.sequences[self.sequences.partition_point(|sequence| sequence.first_tile <= number) - 1];
        let rows = self.group * sequence.queries.len();
        let per_head = rows.div_ceil(self.tile_rows);
        let (kv_head, from_end) =
            ((number - sequence.first_tile) / per_head, (number - sequence.first_tile) % per_head);
        let bands = rows.div_ceil(BAND_ROWS);
        let boundary = |tile: usize| (bands * tile / per_head * BAND_ROWS).min(rows);
        Tile { sequence, kv_head, rows: boundary(per_head - from_end - 1)..boundary(per_head - from_end) }
    }
}

fn locate(problem: &Problem, tensors: &Operands<Tensor>) -> Vec<Sequence> {
    let slots = |sequences: &Sequences, index: usize, slots: usize| {
        let span = sequences.span(index as i64, slots as i64, |operand, at| tensors[operand].integer(at as usize));
        span.start as usize..(span.start + span.len) as usize
    };
    let sequence = |index| Sequence {
        index,
        queries: slots(&problem.queries, index, problem.query_slots()),
        keys: slots(&problem.keys, index, problem.key_slots()),
        first_tile: 0,
    };
    (0..problem.batch).map(sequence).filter(|sequence| !sequence.queries.is_empty()).collect()
}

/// Also refuses sequences that share query slots, whose outputs two threads would write at once.
fn find_unused(
    problem: &Problem,
    sequences: &mut [Sequence],
    mut unused: impl FnMut(usize, Range<usize>),
) -> Result<()> {
    let is_batched = problem.queries.storage == Storage::Batched;
    let entry_of = |sequence: &Sequence| if is_batched { sequence.index } else { 0 };
    sequences.sort_by_key(|sequence| (entry_of(sequence), sequence.queries.start));
    let mut sequences = sequences.iter().peekable();
    for entry in 0..if is_batched { problem.batch } else { 1 } {
        let mut end = 0;
        while let Some(Sequence { index, queries, .. }) = sequences.next_if(|sequence| entry_of(sequence) == entry) {
            if queries.start < end {
                return Err(Error::Invalid(format!(
                    "sequence {index} starts at query {}, inside another that ends at {end}; they must not overlap",
                    queries.start
                )));
            }
            unused(entry, end..queries.start);
            end = queries.end;
        }
        unused(entry, end..problem.query_slots());
    }
    Ok(())
}
