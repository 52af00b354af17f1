//! The cost model of Hopper's backward pass: whether a sweep goes solo, and how CTAs share its tiles.

use rapt_core::{Align, Band, Operand, Problem};
use rapt_ptx::device::Properties;

use super::backward::most_key_tiles;
use super::grid::{Grid, long_sequence};
use crate::kernels::hopper::backward::{Runs, Skew, Sweep};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Structure, bias_gradient};

/// A step takes the first number of clocks, and the second more for each column of a key and of a value.
const STEP_CLOCKS: [f64; 2] = [700.0, 11.0];
/// From one tile's packing a sum until the next can have fetched it.
const HANDOVER_CLOCKS: f64 = 7000.0;
/// From claiming a tile until its first loads can start.
const CLAIM_CLOCKS: f64 = 4500.0;
/// What listing its itinerary adds to that.
const ITINERARY_CLOCKS: f64 = 6000.0;
/// The share of its units that a tile is taken to visit where there is a map. Tiles that start too close together wait
/// for each other, which costs far more than starting them too far apart.
const MAPPED_SHARE: f64 = 0.12;
/// The share of a step that is saved when one consumer is idle.
const IDLE_SAVING: f64 = 0.2;
/// In steps: what starting and ending a tile costs, and summarising a unit before the sweeps.
const TILE_STEPS: f64 = 1.5;
const SUMMARY_STEPS: f64 = 0.75;

/// With no more tiles in a stream, a map of its mask has too little to skip to be worth giving up a solo sweep.
const MOST_UNMAPPED_RANKS: usize = 2;
/// The most workspace that further parts of a bias's sums may take.
const MOST_PART_BYTES: usize = 64 << 20;

/// The size of a pass, if every slot is used.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    problem: &'a Problem,
    device: &'a Properties,
    streams: usize,
    /// Of a stream.
    ranks: usize,
    units: usize,
    /// The most units that a tile visits.
    reach: usize,
    /// Whether a tile misses the last units, and whether maps may let it skip any.
    is_banded: bool,
    is_mapped: bool,
    /// How many steps' time an average tile takes.
    tile: f64,
    step_clocks: f64,
}

impl<'a> Work<'a> {
    pub fn of(problem: &'a Problem, structure: &Structure, device: &'a Properties) -> Self {
        let (ranks, units) = (problem.key_slots().div_ceil(Sweep::TILE_KEYS as usize), Sweep::stream_units(problem));
        let seen = if problem.visibility.causal { 0.5 + 0.5 / ranks.max(1) as f64 } else { 1.0 };
        let reach = band_slabs(problem).map_or(units, |slabs| units.min(slabs * problem.group()));
        Self {
            problem,
            device,
            streams: problem.batch * problem.kv_heads(),
            ranks,
            units,
            reach,
            is_banded: structure.has_first_key(),
            is_mapped: !structure.maps.is_empty(),
            tile: (seen * units as f64).min(reach as f64) + TILE_STEPS,
            step_clocks: STEP_CLOCKS[0] + STEP_CLOCKS[1] * (problem.qk_width() + problem.v_width()) as f64,
        }
    }

    /// Whether each stream has one tile, which visits one unit.
    pub fn has_single_steps(&self) -> bool {
        self.units == 1 && self.ranks == 1
    }

    fn workers(&self) -> usize {
        self.device.multiprocessors as usize
    }

    /// A solo sweep saves a launch, the summaries' own pass and the handovers, but has fewer pieces of work to spread.
    pub fn is_better_solo(&self) -> bool {
        let Self { problem, streams, ranks, units, reach, .. } = *self;
        // Between tiles, each CTA's queries, dO and sums wait in the cache, where passing data takes as much again.
        let row_bytes = 6 * (problem.qk_width() + problem.v_width());

        let is_cached = ranks == 1
            || self.workers() * self.waiting_units() * UNIT_ROWS as usize * row_bytes <= self.device.l2_bytes as usize;
        let share = streams as f64 / self.workers() as f64;
        let shared = (reach as f64 + TILE_STEPS).max(share * ranks as f64 * self.tile)
            + share * units as f64 * SUMMARY_STEPS
            + HANDOVER_CLOCKS / self.step_clocks;
        ranks > 0
            && (1..=Sweep::SOLO_UNITS as usize).contains(&reach)
            && is_cached
            && (ranks <= MOST_UNMAPPED_RANKS || !self.is_mapped)
            // Nothing would zero the dQ of a unit that sees no key.
            && (!self.is_banded || problem.query_slots() <= problem.key_slots())
            && (ranks == 1 || self.solo_steps(self.stretch()) < shared)
    }

    /// The units that a tile leaves to the next.
    fn waiting_units(&self) -> usize {
        if self.reach < self.units { self.reach - 2 * self.problem.group() } else { self.units }
    }

    /// The best number of tiles for a solo CTA to take from a stream at once.
    fn stretch(&self) -> usize {
        let lengths =
            (1..=if self.is_banded { self.workers() } else { 1 }).map(|cuts| self.ranks.div_ceil(cuts).max(1));
        lengths.min_by(|&a, &b| self.solo_steps(a).total_cmp(&self.solo_steps(b))).unwrap_or(1)
    }

    /// The time that a solo sweep takes with stretches of this length. All but a stream's first borrow some tiles.
    fn solo_steps(&self, length: usize) -> f64 {
        let stretches = self.ranks.div_ceil(length);
        let borrowed = if stretches > 1 { self.waiting_units() as f64 + TILE_STEPS } else { 0.0 };
        (self.streams * stretches).div_ceil(self.workers()) as f64 * (length as f64 * self.tile + borrowed)
    }

    fn runs(&self, sweep: Sweep) -> Runs {
        let Self { problem, streams, .. } = *self;
        let [by_sequence, by_head, _, by_key] =
            bias_gradient::broadcast_axes(problem).map(|is_broadcast| !is_broadcast);
        let has_parts = sweep.dbias && problem.deterministic && bias_gradient::broadcast_axes(problem).contains(&true);
        // Packed sequences are no longer than their bias.
        let keys =
            problem.views.get(Operand::DBias).filter(|_| by_key).map_or(problem.key_slots(), |view| view.shape[3]);
        let ranks = keys.div_ceil(Sweep::TILE_KEYS as usize).max(1);
        let length = if sweep.is_solo {
            self.stretch()
        } else if by_key {
            1
        } else {
            ranks
        };
        let runs = Runs {
            count: streams as i32,
            classes: 1,
            is_by_sequence: false,
            parts: 1,
            stretches: ranks.div_ceil(length) as i32,
            length: length as i32,
            sums: if self.is_banded { self.reach.next_power_of_two().max(2) } else { self.units } as i32,
        };
        if !(has_parts || sweep.carries_bias) || streams == 0 {
            return runs;
        }
        let classes = if by_sequence { problem.batch } else { 1 } * if by_head { problem.kv_heads() } else { 1 };
        let (members, pieces) = (streams / classes, classes * runs.stretches as usize);
        let part_bytes = 4 * bias_gradient::sums(problem, 1).shape.iter().product::<usize>();
        let most = if has_parts { 1 + MOST_PART_BYTES / part_bytes.max(1) } else { usize::MAX };
        let time = |each: &usize| (each * pieces).div_ceil(self.workers()) * (members.div_ceil(*each) + 1);
        let each = (1..=members.min(most).min(self.workers())).min_by_key(time).unwrap_or(1);
        Runs {
            count: (each * classes) as i32,
            classes: classes as i32,
            is_by_sequence: by_sequence && !by_head,
            parts: if has_parts { each as i32 } else { 1 },
            ..runs
        }
    }

    pub fn grid(&self, sweep: Sweep) -> Grid {
        let (Self { problem, streams, .. }, workers) = (*self, self.workers());
        // Where there are multiprocessors to spare, quicker steps may be worth more handovers.
        let pays = !problem.deterministic && self.tile * self.step_clocks * IDLE_SAVING > HANDOVER_CLOCKS;
        let is_sparse =
            pays && !sweep.is_solo && !self.is_mapped && most_key_tiles(problem, UNIT_ROWS as usize) <= workers as u128;
        let tile_keys = if is_sparse { UNIT_ROWS as usize } else { Sweep::TILE_KEYS as usize };
        let ranks = problem.key_slots().div_ceil(tile_keys).max(1);
        let runs = if sweep.has_runs { self.runs(sweep) } else { Runs::default() };
        let pieces = match sweep.has_runs {
            true => runs.count as usize * runs.stretches as usize,
            false => most_key_tiles(problem, tile_keys) as usize,
        };
        let ctas = pieces.min(workers);
        // In the time of a handover, all CTAs together get through this many streams.
        let tile = if self.is_mapped { (self.tile - TILE_STEPS) * MAPPED_SHARE + TILE_STEPS } else { self.tile };
        let pitch = HANDOVER_CLOCKS / self.step_clocks * ctas as f64 / (ranks as f64 * tile);
        // Causal tiles average half the steps, so it takes twice as many to fill the time of the longest.
        let is_uneven = (problem.visibility.causal || self.is_mapped) && self.reach == self.units;
        let round = (1 + usize::from(is_uneven)) * ctas;
        let last_streams = if streams * ranks <= round { streams } else { round.div_ceil(2 * ranks) };
        Grid {
            ctas: ctas as u32,
            streams: streams as i32,
            tiles_per_stream: ranks as i32,
            tile_keys: tile_keys as i32,
            skew: Skew::new(streams as i32, ranks as i32, pitch, last_streams as i32),
            runs,
            lead: ((CLAIM_CLOCKS + f64::from(self.is_mapped) * ITINERARY_CLOCKS) / self.step_clocks) as i32,
            long_sequence: long_sequence(problem),
            interleaved_tiles: (round / problem.group().max(1)) as i32,
            needs_counter: !sweep.is_solo,
            ..Grid::default()
        }
    }
}

/// The most slabs that see a tile of a dense batch, if the band limits both sides.
fn band_slabs(problem: &Problem) -> Option<usize> {
    let Band { left, right, chunk } = problem.band;
    let within_chunk = |side: Option<i64>| side.into_iter().chain(chunk.map(|size| size - 1)).min();
    let (left, right) = (within_chunk(left)?, within_chunk(if problem.visibility.causal { Some(0) } else { right })?);
    let offset = match problem.visibility.align {
        Align::BottomRight => problem.key_slots() as i64 - problem.query_slots() as i64,
        Align::TopLeft => 0,
    };
    let first_row = (-offset - right).rem_euclid(UNIT_ROWS.into());
    Some(((first_row + right + i64::from(Sweep::TILE_KEYS) + left) as usize).div_ceil(UNIT_ROWS as usize))
}
