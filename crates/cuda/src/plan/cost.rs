//! Estimates how long a tiling takes, in clocks of a multiprocessor.
//!
//! A tile keeps four things busy: the tensor cores, the issue slots that the softmax needs, the path from the cache,
//! and its longest unit's own chain of waits. Its time is a smooth maximum of the four. The constants were fitted to
//! what the `tune` example measures on an H100.

use rapt_core::{Problem, Storage};
use rapt_ptx::device::Properties;

use super::grid::{Grid, typical_lengths};
use crate::Tiling;
use crate::kernels::Structure;
use crate::kernels::schedule::UNIT_ROWS;

/// Issue clocks for each key, block and output column of a unit, and for the unit itself.
const SOFTMAX_KEY: f64 = 4.6;
const SOFTMAX_BLOCK: f64 = 50.0;
const OUTPUT_COLUMN: f64 = 2.0;
const UNIT: f64 = 400.0;
/// What a column costs in addition when it is stored straight from registers.
const DIRECT_COLUMN: f64 = 10.0;
/// Clocks that a warpgroup waits in each block, in each unit, and for queries that could not be loaded ahead.
const BLOCK_WAIT: f64 = 150.0;
const UNIT_WAIT: f64 = 1200.0;
const QUERY_WAIT: f64 = 600.0;
/// The share of the product with values that an overlapping softmax hides.
const HIDDEN_SHARE: f64 = 0.5;
const CACHE_BYTES_A_CLOCK: f64 = 36.0;
/// The higher, the better the four overlap.
const SHARPNESS: i32 = 4;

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
        let powers = [tile.tensor, tile.issue, tile.cache, tile.chain].map(|clocks| clocks.powi(SHARPNESS));
        powers.iter().sum::<f64>().powf(1.0 / f64::from(SHARPNESS))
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
        let column = OUTPUT_COLUMN + if staged_panels == 0 { DIRECT_COLUMN } else { 0.0 };
        let issue = keys * SOFTMAX_KEY + f64::from(blocks) * SOFTMAX_BLOCK + f64::from(v_width) * column + UNIT;
        let waits = f64::from(blocks) * BLOCK_WAIT + UNIT_WAIT + if q_slots == 1 { QUERY_WAIT } else { 0.0 };
        // Rows that start in the middle of a 32-byte sector cost twice the sectors.
        let row_bytes = [qk_width, v_width].map(|width| 2 * width * if width.is_multiple_of(16) { 1 } else { 2 });
        Demand {
            tensor: scores + values,
            issue,
            cache: f64::from(key_end) * f64::from(row_bytes[0] + row_bytes[1]) / CACHE_BYTES_A_CLOCK,
            chain: scores + values * if overlap { 1.0 - HIDDEN_SHARE } else { 1.0 } + issue + waits,
        }
    }
}
