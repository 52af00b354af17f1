//! Cuts a backward call into tasks, each of which owns some elements of the gradients.

use std::cmp::Reverse;
use std::ops::Range;

use rapt_core::Operand::{DK, DQ, DSinks, DV, K};
use rapt_core::{Operand, Operands, Problem, Result};

use super::bias::Patch;
use super::tables;
use crate::pool;
use crate::product::TILE_ROWS;
use crate::sequence::{self, Run, Sequence};
use crate::tensor::Tensor;
use crate::tile::{Blocking, pieces};

/// About how many rows go through the products together. It is the depth of those that give dK and dV.
const BAND_ROWS: usize = 12 * TILE_ROWS;

/// The products that a head takes in one task, and when its dQ is split from its dK and dV.
const FUSED_PRODUCTS: usize = 5;
const SPLIT_PRODUCTS: usize = 7;

/// Tiles are tall, since each one packs its keys three ways.
pub(crate) fn blocking(problem: &Problem) -> Blocking {
    const FLOATS_FOR_ROWS: usize = 1 << 18;
    const FLOATS_FOR_KEYS: usize = 1 << 17;
    Blocking::fitting(problem, [FLOATS_FOR_ROWS, FLOATS_FOR_KEYS], BAND_ROWS, 1..=10)
}

/// How many of a tile's rows go in each band. They are evened out, as a thin band costs nearly as much as a full one.
pub(super) fn band_rows(rows: usize) -> usize {
    rows.div_ceil(((rows + BAND_ROWS / 2) / BAND_ROWS).max(1)).next_multiple_of(TILE_ROWS)
}

/// Sequences are named by their places in [`Schedule::sequences`].
#[derive(Clone)]
pub(super) enum Task {
    /// dK and dV of some key slots, from all the sequences that use them. Where those are all their keys, dQ can come
    /// from the same weights.
    Keys { members: Range<usize>, kv_head: usize, slots: Range<usize>, with_queries: bool },
    /// dQ of one tile.
    Queries { sequence: usize, kv_head: usize, rows: Range<usize> },
    /// Part of the bias's gradient.
    Bias(Patch),
    /// The gradient of one head's sink.
    Sink { head: usize },
    /// The terms that one part of the tiles adds to the tables' gradients.
    Tables { part: usize },
}

/// The work of one call.
pub(super) struct Schedule {
    pub sequences: Vec<Sequence>,
    /// The heaviest come first.
    pub tasks: Vec<Task>,
    pub workers: usize,
}

impl Schedule {
    /// Plans the call, passing each gradient's stretches of slots that lie in no sequence to `unused`.
    pub fn new(
        problem: &Problem,
        tensors: &Operands<Tensor>,
        blocking: Blocking,
        unused: impl Fn(Operand, usize, Range<usize>),
    ) -> Result<Self> {
        let mut sequences = sequence::locate(problem, tensors, |entry, slots| unused(DQ, entry, slots))?;
        let mut runs = sequence::runs(problem, K, &mut sequences, |entry, slots| {
            [DK, DV].into_iter().for_each(|operand| unused(operand, entry, slots.clone()));
        });
        let work_of = |run: &Run| sequence::work(problem, &sequences[run.members.clone()]);
        runs.sort_by_key(|run| Reverse(work_of(run)));

        let total = sequence::work(problem, &sequences);
        // Backward takes over twice forward's work.
        let (workers, wanted) = pool::workers_and_tasks(total.saturating_mul(2));
        let (has_queries, has_keys) = (problem.has(DQ), problem.has(DK) || problem.has(DV));

        let mut tasks = Vec::new();
        for run @ Run { members, slots } in &runs {
            // The fraction of the call that each of the run's heads is.
            let share = work_of(run) as f64 / problem.kv_heads().max(1) as f64 / total.max(1) as f64;
            let outlasts_the_rest = share * (workers * FUSED_PRODUCTS) as f64 > SPLIT_PRODUCTS as f64;
            let is_fused = has_queries && has_keys && !outlasts_the_rest;
            let cuts = ((share * wanted as f64).ceil() as usize).max(1);
            // Blocks of keys count from each sequence's first, so slots that several share cannot be cut.
            let key_cuts = if is_fused || members.len() > 1 { 1 } else { cuts };
            let step = slots.len().div_ceil(key_cuts).max(1).next_multiple_of(blocking.keys);

            for kv_head in 0..problem.kv_heads() {
                let keys = |slots| Task::Keys { members: members.clone(), kv_head, slots, with_queries: is_fused };
                if is_fused {
                    tasks.push(keys(slots.clone()));
                    continue;
                }
                if has_keys {
                    tasks.extend(pieces(slots.clone(), step).map(keys));
                }
                for sequence in members.clone().filter(|_| has_queries) {
                    let rows = problem.group() * sequences[sequence].queries.len();
                    let step = rows.div_ceil(cuts).next_multiple_of(BAND_ROWS).clamp(BAND_ROWS, blocking.rows);
                    tasks.extend(pieces(0..rows, step).rev().map(|rows| Task::Queries { sequence, kv_head, rows }));
                }
            }
        }
        tasks.extend(Patch::all(problem, blocking).into_iter().map(Task::Bias));
        tasks.extend((0..tables::parts(problem)).map(|part| Task::Tables { part }));
        if problem.has(DSinks) {
            tasks.extend((0..problem.heads()).map(|head| Task::Sink { head }));
        }
        Ok(Self { sequences, tasks, workers })
    }
}
