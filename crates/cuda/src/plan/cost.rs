//! Estimates how long a tiling takes, in clocks of a multiprocessor.
//!
//! A tile keeps four things busy: the tensor cores, the issue slots that the softmax needs, the path from the cache,
//! and its longest unit's own chain of waits. They overlap imperfectly, so its time is the length of the vector of the
//! four. Likewise a call takes about the longer of its tiles and of reading its keys, plus what starts and ends it.
//!
//! The constants were fitted to rank the tilings that the `tune` example times; `docs/kernels.md` says how well.

use std::ops::Range;

use rapt_core::{Operand, Problem};
use rapt_ptx::device::{CLUSTER_SIZES, Properties};

use super::batches::{self, Alike};
use super::grid::{Grid, Pieces};
use crate::kernels::Structure;
use crate::kernels::schedule::pieces::{SEGMENT_KEYS, Survey, longest_piece};
use crate::kernels::schedule::{UNIT_ROWS, packing};
use crate::kernels::tables::Route;
use crate::{Split, Tiling};

/// Issue clocks for each of a unit's keys, and for the unit itself.
const SOFTMAX_KEY: f64 = 2.5;
const UNIT: f64 = 560.0;
/// What dropout's draws add for each key.
const DROPOUT_KEY: f64 = 4.0;
/// What each step of a score expression adds for each key, and an eager softmax.
const STEP_KEY: f64 = 0.4;
const EAGER_KEY: f64 = 2.2;
/// What a lazy softmax adds for each of a band's first keys, whose blocks it mostly exponentiates twice.
const REDONE_KEY: f64 = 5.5;
const REDONE_KEYS: f64 = 300.0;
/// What a table adds for each key, by its route or without one; and what the one warp that loads it takes.
const TABLE_KEY: [f64; 3] = [0.5, 2.0, 12.0];
const LOADED_ROWS_KEY: f64 = 10.0;
/// What a tile costs the warps that schedule and load it, which shows where each unit is a tile.
const CROWDED_TILE: f64 = 400.0;
/// How many tiles are under way at once if they fill at most half of the consumers, who then take turns.
const ALTERNATION: f64 = 1.5;
/// What each block adds in a kernel that also has narrow ones, whose descriptors crowd the uniform registers.
const NARROW_BLOCK: f64 = 8.0;
/// What each column of output adds when it is stored straight from registers.
const DIRECT_COLUMN: f64 = 15.0;
/// Clocks that a warpgroup waits in each block, in each unit, and for queries that could not be loaded ahead.
const BLOCK_WAIT: f64 = 30.0;
const TABLE_WAIT: f64 = 200.0;
const UNIT_WAIT: f64 = 1400.0;
const QUERY_WAIT: f64 = 1100.0;
/// The share of the product with values that an overlapping softmax hides.
const HIDDEN_SHARE: f64 = 0.3;
/// The copy engine's bytes in a clock, for rows of whole 32-byte sectors and for others.
const COPY_RATES: [f64; 2] = [72.0, 16.0];

/// What a lone consumer, whose waits nothing hides, adds for each block; and each idle one that must release it.
const LONE_BLOCK: f64 = 150.0;

/// The bytes in a clock that memory delivers for each multiprocessor, and that reach each group of 16 of them.
const MEMORY_RATE: f64 = 10.0;
const GROUP_RATE: f64 = 280.0;
/// Memory slows by this share for each multiple of the cache's size that is asked of it at once.
const QUEUEING: f64 = 0.021;
/// Every call, and each row of each panel of its first block.
const CALL: f64 = 3600.0;
const FIRST_ROW: f64 = 2.4;
/// Starting CTAs, where those of the call before leave no room to do so early.
const LATE_START: f64 = 98.0;
/// What each CTA in a cluster adds to the start.
const CLUSTERED_CTA: f64 = 8.9;
/// The gap between one CTA and the next that takes its multiprocessor.
const NEXT_CTA: f64 = 1500.0;
/// How much longer a CTA needs its multiprocessor if it has to share it.
const SHARING: f64 = 1.9;
/// Walking the batch, clearing the counter, and combining: for the kernel, and times the root of a tile's pieces.
const WALK: f64 = 2800.0;
const CLEAR: f64 = 1800.0;
const COMBINE: f64 = 200.0;
const COMBINED_PIECE: f64 = 780.0;
/// Starting that kernel, where the one before leaves no room to do so early.
const LATE_COMBINE: f64 = 1500.0;
/// Passing on partials, and their bytes in a clock in a cluster and through the workspace.
const EXCHANGE: f64 = 130.0;
const SENDING_RATE: f64 = 9.4;
const SAVING_RATE: f64 = 8.3;
/// Tiles by which a batch of equal sequences ends unevenly, if CTAs draw them long before they need them.
const EARLY_DRAWS: f64 = 2.0;
/// What a kernel that can split through the workspace loses on tiles that need neither.
const GENERALITY: f64 = 1.05;

/// Tiles of a stream that stand for all.
const SAMPLES: usize = 12;

/// The estimate for a tiling. Where lengths are unknown, it is the geometric mean over some likely batches.
pub fn clocks(problem: &Problem, structure: &Structure, tiling: Tiling, device: &Properties) -> f64 {
    let grid = Grid::forward(problem, structure, tiling, device);
    if grid.ctas == 0 {
        return 0.0;
    }
    let (estimate, batches) = (Estimate { problem, structure, tiling, grid, device }, batches::likely(problem));
    let product: f64 = batches.iter().map(|batch| estimate.batch(batch) + estimate.overhead()).product();
    product.powf((batches.len() as f64).recip())
}

struct Estimate<'a> {
    problem: &'a Problem,
    structure: &'a Structure,
    tiling: Tiling,
    grid: Grid,
    device: &'a Properties,
}

/// What a unit asks of the multiprocessor, in clocks.
#[derive(Default)]
struct Demand {
    tensor: f64,
    issue: f64,
    cache: f64,
    loading: f64,
    chain: f64,
}

impl Estimate<'_> {
    fn overhead(&self) -> f64 {
        // The classes that never split were fitted to each other without regard to their first block.
        let first_keys = if self.tiling.split == Split::Never { 128 } else { self.tiling.block_keys };
        let panels: u32 = self.loaded_widths().map(|width| width.div_ceil(self.tiling.swizzle.columns())).sum();
        let costs = [
            (true, CALL + f64::from(first_keys * panels) * FIRST_ROW),
            (2 * self.grid.ctas > self.places(), LATE_START),
            (matches!(self.tiling.split, Split::Workspace(_)), WALK),
            (self.grid.cluster() > 1, f64::from(self.grid.ctas) * CLUSTERED_CTA),
            (self.grid.needs_counter, CLEAR),
            (self.grid.pieces.slots > 0, COMBINE),
            (self.grid.pieces.slots > 0 && self.tiling.residents == 1, LATE_COMBINE),
        ];
        costs.into_iter().filter(|(applies, _)| *applies).map(|(_, clocks)| clocks).sum()
    }

    /// How many CTAs run at once, at most.
    fn places(&self) -> u32 {
        let size = CLUSTER_SIZES.iter().position(|&size| size == self.grid.cluster());
        let alone = size.map_or(self.device.multiprocessors, |size| self.device.clusters[size] * self.grid.cluster());
        (alone * self.tiling.residents).max(1)
    }

    fn batch(&self, batch: &[Alike]) -> f64 {
        let ctas = self.grid.ctas.min(self.places());
        // CTAs share a multiprocessor once there are more of them.
        let sharing = match self.tiling.split {
            Split::Never => f64::from(ctas.div_ceil(self.device.multiprocessors)),
            _ if self.tiling.residents > 1 && 2 * ctas > self.places() => SHARING,
            _ => 1.0,
        };
        let (longest_piece, mut most_pieces) = (self.longest_piece(batch), 0);
        let (mut tiles, mut total, mut shortest, mut longest) = (0.0, 0.0, f64::INFINITY, 0.0_f64);
        for &alike in batch {
            let (ranks, pieces) = (self.ranks(alike), self.pieces(alike, longest_piece));
            most_pieces = most_pieces.max(pieces);
            let samples = ranks.min(SAMPLES);
            let alternates =
                self.tiling.split == Split::Never && 2 * self.units(alike) <= self.tiling.consumers as usize;
            let at_once = if alternates && self.streams(alike) >= f64::from(2 * ctas) { ALTERNATION } else { 1.0 };
            let weight = self.streams(alike) * (ranks * pieces) as f64 / samples as f64;
            for sample in 0..samples {
                let clocks =
                    self.tile(alike, sample * (ranks - 1) / (samples - 1).max(1), pieces, sharing * at_once) / at_once;
                (tiles, total) = (tiles + weight, total + weight * clocks);
                (shortest, longest) = (shortest.min(clocks), longest.max(clocks));
            }
        }
        // In the last round some CTAs stand idle. Persistent causal schedules end on their shortest tiles.
        let ends_short = self.structure.visibility.causal && !matches!(self.tiling.split, Split::Cluster(_));
        let (ctas, last) = (f64::from(ctas), if ends_short { shortest } else { total / tiles });
        let computing = longest.max(total / ctas + ((tiles / ctas).ceil() - tiles / ctas) * last);
        let computing = match self.tiling.split {
            // Tiles are then drawn late.
            Split::Never if !self.structure.maps.is_empty() => computing,
            // Packed batches end on their short sequences.
            Split::Never if self.grid.needs_counter && batch[0].count == self.problem.batch as f64 => {
                computing + EARLY_DRAWS * total / tiles
            }
            Split::Never => computing,
            Split::Cluster(_) => computing + ((tiles / ctas).ceil() - 1.0) * NEXT_CTA,
            Split::Workspace(_) => computing * GENERALITY,
        };
        let combining = if self.grid.pieces.slots > 0 { most_pieces.isqrt() as f64 * COMBINED_PIECE } else { 0.0 };
        // A last round of few CTAs cannot keep memory busy, however slow memory made the rounds before.
        let stragglers = (tiles / ctas).fract();
        let reading = self.reading(batch, ctas);
        let is_static = matches!(self.tiling.split, Split::Cluster(_)) && tiles > ctas && stragglers > 0.0;
        let reading = if is_static { reading.max(reading * (1.0 - stragglers * ctas / tiles) + last) } else { reading };
        (computing.powi(8) + reading.powi(8)).powf(0.125) + combining
    }

    /// The time to read the keys and values once.
    fn reading(&self, batch: &[Alike], ctas: f64) -> f64 {
        let (key_bytes, cache_bytes) = (f64::from(self.key_bytes()), self.device.l2_bytes as f64);
        let keys = |&alike: &Alike| self.streams(alike) * self.keys_of(alike, 0..alike.queries).len() as f64;
        let bytes = key_bytes * batch.iter().map(keys).sum::<f64>();
        let asked = ctas * key_bytes * f64::from(self.tiling.stages * self.tiling.block_keys);
        let rate = MEMORY_RATE * f64::from(self.device.multiprocessors) / (1.0 + QUEUEING * asked / cache_bytes);
        // A cluster lies in one group, so a few large ones load the groups unevenly.
        let (groups, clusters) =
            (f64::from(self.places() / self.tiling.residents) / 16.0, f64::from(self.grid.ctas / self.grid.cluster()));
        let busiest_share =
            if self.grid.cluster() > 1 { (clusters / groups).ceil() / clusters } else { groups.recip() };
        (if bytes < cache_bytes { 0.0 } else { bytes / rate }).max(bytes * busiest_share / GROUP_RATE)
    }

    /// From the first key that these queries see by position to the last.
    fn keys_of(&self, Alike { queries, keys, .. }: Alike, rows: Range<usize>) -> Range<usize> {
        let of =
            |row: usize| self.problem.visibility.keys_of(self.problem.band, row as i64, queries as i64, keys as i64);
        of(rows.start).start as usize..of(rows.end.saturating_sub(1)).end as usize
    }

    /// Of a key and its value.
    fn key_bytes(&self) -> u32 {
        self.loaded_widths().map(|width| 2 * width).sum()
    }

    fn loaded_widths(&self) -> impl Iterator<Item = u32> {
        [self.structure.qk_width].into_iter().chain((!self.structure.v_in_k).then_some(self.structure.v_width))
    }

    fn streams(&self, alike: Alike) -> f64 {
        alike.count * self.problem.kv_heads() as f64
    }

    fn packing(&self, alike: Alike) -> u32 {
        packing::if_worthwhile(alike.queries, self.problem.group(), self.grid.packing)
    }

    fn units(&self, alike: Alike) -> usize {
        packing::units(alike.queries, self.problem.group(), self.packing(alike))
    }

    fn ranks(&self, alike: Alike) -> usize {
        self.units(alike).div_ceil(self.tiling.consumers as usize)
    }

    fn blocks(&self, keys: usize) -> usize {
        keys.div_ceil(self.tiling.block_keys as usize)
    }

    /// The keys that a sequence's longest tile is taken to have, where the device cuts it.
    fn reach(&self, alike: Alike) -> usize {
        alike.keys.min(self.grid.pieces.reach)
    }

    fn longest_piece(&self, batch: &[Alike]) -> usize {
        let sum = |each: &dyn Fn(Alike) -> usize| {
            batch.iter().map(|&alike| self.streams(alike) * self.ranks(alike) as f64 * each(alike) as f64).sum::<f64>()
        };
        let (tiles, blocks) = (sum(&|_| 1) as usize, sum(&|alike| self.blocks(self.reach(alike))) as usize);
        let most = batch.iter().map(|&alike| self.blocks(self.reach(alike))).max().unwrap_or(0);
        let Pieces { wanted, overhead, .. } = self.grid.pieces;
        longest_piece(Survey { tiles, blocks, most }, self.grid.ctas as usize, wanted, overhead)
    }

    fn pieces(&self, alike: Alike, longest: usize) -> usize {
        match self.blocks(self.reach(alike)).div_ceil(longest) {
            pieces if pieces <= 1 || self.grid.pieces.slots == 0 => self.grid.cluster() as usize,
            _ if self.structure.batch_invariant => self.reach(alike).div_ceil(SEGMENT_KEYS as usize),
            pieces => pieces,
        }
    }

    /// The time of the first piece of a stream's tile of this rank, whose demands are multiplied by `sharing`.
    fn tile(&self, alike: Alike, rank: usize, pieces: usize, sharing: f64) -> f64 {
        let (queries, packing, block_keys) = (alike.queries, self.packing(alike), self.tiling.block_keys as usize);
        let (consumers, packs) = (self.tiling.consumers as usize, self.problem.group().div_ceil(1 << packing));
        let (slab_rows, rows) = (UNIT_ROWS as usize >> packing, (queries << packing).min(UNIT_ROWS as usize));
        let is_lone = consumers == 1 || self.tiling.split != Split::Never && self.units(alike) == 1;
        let (mut tile, mut piece_keys, mut partial_bytes) = (Demand::default(), None, 0.0);
        for index in (0..self.units(alike)).rev().skip(rank * consumers).take(consumers) {
            let seen = self.keys_of(alike, index / packs * slab_rows..((index / packs + 1) * slab_rows).min(queries));
            let keys = (seen.start / block_keys * block_keys..seen.end).len();
            let most = *piece_keys
                .get_or_insert((self.blocks(keys) + usize::from(seen.start > 0)).div_ceil(pieces) * block_keys);
            let is_direct = pieces == 1 && (self.tiling.staged_panels == 0 || packing > 0);
            let direct_rows = if is_direct { rows.min(16) } else { 0 };
            let unit = self.unit(keys.min(most) as u32, direct_rows as f64 / 16.0, is_lone);
            partial_bytes += 4.0 * rows as f64 * f64::from(self.structure.v_width);
            tile = Demand {
                tensor: tile.tensor + unit.tensor,
                issue: tile.issue + unit.issue,
                cache: tile.cache.max(unit.cache),
                loading: tile.loading + unit.loading,
                chain: tile.chain.max(unit.chain),
            };
        }
        let rate = if self.grid.pieces.slots > 0 { SAVING_RATE } else { SENDING_RATE };
        let meeting = if pieces > 1 { EXCHANGE + partial_bytes / rate } else { 0.0 };
        (sharing * tile.tensor.hypot(tile.issue).hypot(tile.cache)).hypot(tile.chain).hypot(tile.loading) + meeting
    }

    /// How each table that every block reads reaches its threads.
    fn routes(&self) -> impl Iterator<Item = Option<Route>> {
        let is_read =
            |&table: &Operand| self.structure.has(table) && (table == Operand::Bias || self.structure.maps.is_empty());
        let route = |table| self.structure.table_routes.get(table).copied().filter(|_| self.tiling.table_stages > 0);
        [Operand::Bias, Operand::Mask].into_iter().filter(is_read).map(route)
    }

    /// The issue clocks for each of a unit's keys.
    fn key_issue(&self) -> f64 {
        let steps = self.structure.score.as_ref().map_or(0, |score| score.ops().len());
        let tables = self.routes().map(|route| TABLE_KEY[route.map_or(2, |route| usize::from(route != Route::Tensor))]);
        let extras = [(self.structure.has_dropout, DROPOUT_KEY), (self.tiling.is_eager, EAGER_KEY)];
        let extras = extras.into_iter().filter_map(|(applies, clocks)| applies.then_some(clocks));
        SOFTMAX_KEY + steps as f64 * STEP_KEY + tables.chain(extras).sum::<f64>()
    }

    /// `direct_share` is that of a warp's rows which it stores from registers.
    fn unit(&self, key_end: u32, direct_share: f64, is_lone: bool) -> Demand {
        let Tiling { block_keys, narrow_keys, overlap, q_slots, split, is_eager, residents, .. } = self.tiling;
        let Structure { qk_width, v_width, .. } = *self.structure;
        let blocks = key_end.div_ceil(block_keys);
        let ends_narrow = blocks > 1 && key_end - (blocks - 1) * block_keys <= narrow_keys;
        let keys = f64::from(blocks * block_keys - if ends_narrow { block_keys - narrow_keys } else { 0 });

        // Below 64 keys, a product waits for its queries to come from shared memory.
        let starved = (0.5 + 32.0 / f64::from(block_keys)).max(1.0);
        let depth = qk_width + if self.structure.has(Operand::Qv) { v_width } else { 0 };
        let scores = keys * f64::from(depth.next_multiple_of(16)) / 32.0 * starved;
        let values = keys * f64::from(v_width.next_multiple_of(8)) / 32.0;
        let crowding = if narrow_keys > 0 { f64::from(blocks) * NARROW_BLOCK } else { 0.0 };
        let redone = if self.structure.has_first_key() && !is_eager {
            (keys - f64::from(block_keys)).clamp(0.0, REDONE_KEYS) * REDONE_KEY
        } else {
            0.0
        };
        let own_tile = if split == Split::Never && residents > 1 { CROWDED_TILE } else { 0.0 };
        let issue = keys * self.key_issue()
            + UNIT
            + redone
            + own_tile
            + crowding
            + direct_share * f64::from(v_width) * DIRECT_COLUMN;
        let waits_for_queries = q_slots == 1 && !matches!(split, Split::Cluster(_));
        let block_wait = BLOCK_WAIT
            + self.routes().count() as f64 * TABLE_WAIT
            + if is_lone { LONE_BLOCK * f64::from(self.tiling.consumers) } else { 0.0 };
        let waits = f64::from(blocks) * block_wait + UNIT_WAIT + if waits_for_queries { QUERY_WAIT } else { 0.0 };
        let row_clocks =
            self.loaded_widths().map(|width| f64::from(2 * width) / COPY_RATES[usize::from(width % 16 > 0)]);
        Demand {
            tensor: scores + values,
            issue,
            cache: f64::from(key_end) * row_clocks.sum::<f64>(),
            loading: keys * LOADED_ROWS_KEY * self.routes().filter(|&route| route == Some(Route::Rows)).count() as f64,
            chain: scores + values * if overlap { 1.0 - HIDDEN_SHARE } else { 1.0 } + issue + waits,
        }
    }
}
