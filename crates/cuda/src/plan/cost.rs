//! Estimates how long a tiling takes, in clocks of a multiprocessor.
//!
//! A tile keeps four things busy: the tensor cores, the issue slots that the softmax needs, the path from the cache,
//! and its longest unit's own chain of waits. They overlap imperfectly, so its time is the length of the vector of the
//! four. The constants were fitted to rank the tilings that the `tune` example times; `docs/kernels.md` says how well.

use rapt_core::{Problem, Storage};
use rapt_ptx::device::Properties;

use super::grid::{Grid, typical_lengths};
use crate::Tiling;
use crate::kernels::Structure;
use crate::kernels::schedule::UNIT_ROWS;

/// Issue clocks for each of a unit's keys, and for the unit itself.
const SOFTMAX_KEY: f64 = 2.5;
const UNIT: f64 = 560.0;
/// What each block adds in a kernel that also has narrow ones, whose descriptors crowd the uniform registers.
const NARROW_BLOCK: f64 = 8.0;
/// What each column of output adds when it is stored straight from registers.
const DIRECT_COLUMN: f64 = 15.0;
/// Clocks that a warpgroup waits in each block, in each unit, and for queries that could not be loaded ahead.
const BLOCK_WAIT: f64 = 30.0;
const UNIT_WAIT: f64 = 1400.0;
const QUERY_WAIT: f64 = 1100.0;
/// The share of the product with values that an overlapping softmax hides.
const HIDDEN_SHARE: f64 = 0.3;
/// The copy engine's bytes in a clock, for rows of whole 32-byte sectors and for others.
const COPY_RATES: [f64; 2] = [72.0, 16.0];

/// Tiles of a stream that stand for all.
const SAMPLES: usize = 12;
/// Packed sequences' lengths are unknown; these multiples of their mean stand for them.
const SPREAD: [f64; 3] = [0.4, 0.9, 1.7];

/// The class that is estimated to finish first.
pub fn cheapest(classes: Vec<Tiling>, problem: &Problem, structure: &Structure, device: &Properties) -> Tiling {
    let timed = classes.into_iter().map(|tiling| (Estimate { problem, structure, tiling }.clocks(device), tiling));
    timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("every structure has a class").1
}

struct Estimate<'a> {
    problem: &'a Problem,
    structure: &'a Structure,
    tiling: Tiling,
}

/// What a unit asks of the multiprocessor, in clocks.
#[derive(Default)]
struct Demand {
    tensor: f64,
    issue: f64,
    cache: f64,
    chain: f64,
}

impl Estimate<'_> {
    fn clocks(&self, device: &Properties) -> f64 {
        let grid = Grid::forward(self.problem, self.structure, self.tiling, device);
        if grid.ctas == 0 {
            return 0.0;
        }
        let (queries, keys) = typical_lengths(self.problem);
        let spread: &[f64] = if self.problem.queries.storage == Storage::Batched { &[1.0] } else { &SPREAD };
        let (mut tiles, mut total, mut shortest, mut longest) = (0.0, 0.0, f64::INFINITY, 0.0_f64);
        for factor in spread {
            let [queries, keys] = [queries, keys].map(|length| (length as f64 * factor).ceil() as usize);
            let ranks = self.units(queries).div_ceil(self.tiling.consumers as usize);
            let samples = ranks.min(SAMPLES);
            let weight = f64::from(grid.streams) * ranks as f64 / (samples * spread.len()) as f64;
            for sample in 0..samples {
                let clocks = self.tile(queries, keys, sample * (ranks - 1) / (samples - 1).max(1));
                (tiles, total) = (tiles + weight, total + weight * clocks);
                (shortest, longest) = (shortest.min(clocks), longest.max(clocks));
            }
        }
        // In the last round some CTAs stand idle. Causal schedules end on their shortest tiles.
        let (ctas, last) =
            (f64::from(grid.ctas), if self.structure.visibility.causal { shortest } else { total / tiles });
        longest.max(total / ctas + ((tiles / ctas).ceil() - tiles / ctas) * last)
    }

    fn units(&self, queries: usize) -> usize {
        queries.div_ceil(UNIT_ROWS as usize) * self.problem.group()
    }

    /// The time of a stream's tile of this rank.
    fn tile(&self, queries: usize, keys: usize, rank: usize) -> f64 {
        let consumers = self.tiling.consumers as usize;
        let mut tile = Demand::default();
        for index in (0..self.units(queries)).rev().skip(rank * consumers).take(consumers) {
            let last_row = ((index / self.problem.group() + 1) * UNIT_ROWS as usize).min(queries) - 1;
            let unit =
                self.unit(self.structure.visibility.key_end(last_row as i64, queries as i64, keys as i64) as u32);
            tile = Demand {
                tensor: tile.tensor + unit.tensor,
                issue: tile.issue + unit.issue,
                cache: tile.cache.max(unit.cache),
                chain: tile.chain.max(unit.chain),
            };
        }
        tile.tensor.hypot(tile.issue).hypot(tile.cache.hypot(tile.chain))
    }

    fn unit(&self, key_end: u32) -> Demand {
        let Tiling { block_keys, narrow_keys, overlap, q_slots, staged_panels, .. } = self.tiling;
        let Structure { qk_width, v_width, .. } = *self.structure;
        let blocks = key_end.div_ceil(block_keys);
        let ends_narrow = blocks > 1 && key_end - (blocks - 1) * block_keys <= narrow_keys;
        let keys = f64::from(blocks * block_keys - if ends_narrow { block_keys - narrow_keys } else { 0 });

        // Below 64 keys, a product waits for its queries to come from shared memory.
        let starved = (0.5 + 32.0 / f64::from(block_keys)).max(1.0);
        let scores = keys * f64::from(qk_width.next_multiple_of(16)) / 32.0 * starved;
        let values = keys * f64::from(v_width.next_multiple_of(8)) / 32.0;
        let crowding = if narrow_keys > 0 { f64::from(blocks) * NARROW_BLOCK } else { 0.0 };
        let stores = if staged_panels == 0 { f64::from(v_width) * DIRECT_COLUMN } else { 0.0 };
        let issue = keys * SOFTMAX_KEY + UNIT + crowding + stores;
        let waits = f64::from(blocks) * BLOCK_WAIT + UNIT_WAIT + if q_slots == 1 { QUERY_WAIT } else { 0.0 };
        let row_clocks =
            [qk_width, v_width].map(|width| f64::from(2 * width) / COPY_RATES[usize::from(width % 16 > 0)]);
        Demand {
            tensor: scores + values,
            issue,
            cache: f64::from(key_end) * (row_clocks[0] + row_clocks[1]),
            chain: scores + values * if overlap { 1.0 - HIDDEN_SHARE } else { 1.0 } + issue + waits,
        }
    }
}
