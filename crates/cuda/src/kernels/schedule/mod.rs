//! Which rows each warpgroup computes, and when.
//!
//! A *unit* is 64 rows: queries of one head or, [packed](packing), fewer queries of several. A *stream* is one key head
//! of one sequence, and a *tile* is a few units of one stream, which share its keys and values. A stream's units are
//! listed last rows first with its query heads side by side, so that a tile's units see about the same keys and tile 0,
//! its first in *rank*, is the longest. Several CTAs may each take a *piece* of a tile's keys.

mod board;
mod dense;
mod forward;
mod lockstep;
mod marks;
pub mod packing;
pub mod pieces;
pub mod ragged;
mod unit;
mod walk;

use rapt_core::{Operand, Pass, Span};
use rapt_ptx::*;

pub use board::{Board, Poster};
pub use dense::Pairing;
pub use forward::{Division, Scheduler, Split};
pub use lockstep::Lockstep;
pub use marks::Marks;
pub use unit::{Fields, Unit};
pub use walk::Walk;

use super::faults::{Watch, declare_status};
use super::lengths::Lengths;
use super::{Call, Structure};

/// Queries in a unit.
pub const UNIT_ROWS: i32 = 64;

/// How many units it takes to hold `rows`.
pub fn slabs(rows: I32) -> I32 {
    (rows + (UNIT_ROWS - 1)) >> UNIT_ROWS.ilog2() as i32
}

/// A tile, as the same values in every lane.
pub struct Tile {
    pub sequence: I32,
    pub kv_head: I32,
    pub rank: I32,
    pub queries: Span<I32>,
    pub keys: Span<I32>,
}

/// The sequences and heads that tiles are cut from.
pub struct Batch {
    pub queries: Lengths,
    pub keys: Lengths,
    /// Query heads for each key head.
    pub group: Divisor,
    checks: Option<Checks>,
}

/// What forward holds lengths to, if it reads any.
struct Checks {
    status: Option<Global>,
    /// The most queries and keys that each table of scores covers.
    covered: Vec<(Operand, [I32; 2])>,
}

impl Batch {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let is_checked = Pass::of(&structure.dtypes) == Pass::Forward && !structure.is_dense();
        Self {
            queries: Lengths::of_queries(parameters, structure),
            keys: Lengths::of_keys(parameters, structure),
            group: parameters.divisor(|call| call.problem().group() as i32),
            checks: is_checked.then(|| Checks::declare(parameters, structure)),
        }
    }

    /// Waits for whatever may have written the lengths.
    pub fn await_lengths(&self) {
        if self.checks.is_some() {
            await_earlier_grids();
        }
    }

    /// A sequence's queries and keys. In a forward pass, a bad length leaves it no keys, which start at −1.
    pub fn spans(&self, sequence: I32) -> (Span<I32>, Span<I32>) {
        let Some(checks) = &self.checks else { return (self.queries.span(sequence), self.keys.span(sequence)) };
        let watch = Watch::new();
        let [queries, keys] = [&self.queries, &self.keys].map(|side| side.watched_span(sequence, watch));
        for &(operand, covered) in &checks.covered {
            for (length, covered) in [queries.len, keys.len].into_iter().zip(covered) {
                watch.note(length.gt(covered), operand, sequence, length);
            }
        }
        checks.status.into_iter().for_each(|status| watch.report(status));
        let is_faulty = !watch.is_sound();
        (queries, Span { start: is_faulty.select(-1, keys.start), len: is_faulty.select(0, keys.len), ..keys })
    }
}

impl Checks {
    fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let covered = |call: &Call, table: Operand, axis: usize| match call.problem().views[table].shape[axis] {
            1 => i32::MAX,
            size => size as i32,
        };
        let tables = [Operand::Mask, Operand::Bias].into_iter().filter(|&table| structure.has(table));
        let covered =
            tables.map(|table| (table, [2, 3].map(|axis| parameters.scalar(move |call| covered(call, table, axis)))));
        Self { covered: covered.collect(), status: declare_status(parameters, structure) }
    }
}
