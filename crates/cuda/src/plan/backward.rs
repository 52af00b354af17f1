//! Plans a backward pass.

use rapt_core::{Error, Operand, Problem, Result, Storage};
use rapt_ptx::device::Properties;

use super::grid::{Grid, long_sequence};
use super::{Plan, sweeps};
use crate::kernels::hopper::backward::{Skew, Sweep};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Kind, Structure, ledger, zero};

/// A step takes the first number of clocks, and the second more for each column of a key and of a value.
const STEP_CLOCKS: [f64; 2] = [700.0, 11.0];
/// From one tile's packing a sum until the next can have fetched it.
const HANDOVER_CLOCKS: f64 = 7000.0;
/// From claiming a tile until its first loads can start.
const CLAIM_CLOCKS: f64 = 4500.0;
/// The share of a step that is saved when one consumer is idle.
const IDLE_SAVING: f64 = 0.2;
/// In steps: what starting and ending a tile costs, and summarising a unit before the sweeps.
const TILE_STEPS: f64 = 1.5;
const SUMMARY_STEPS: f64 = 0.75;

/// The pass's sweeps, each with its grid.
pub fn attention(problem: &Problem, structure: &Structure, device: &Properties) -> Vec<(Kind, Grid)> {
    let work = Work::of(problem, device);
    let solo = work.is_better_solo().then(|| sweeps::solo(structure)).flatten();
    let sweeps = solo.map_or_else(|| sweeps::of(structure), |solo| vec![solo]);
    let kind = |index, sweep| Kind::Backward(structure.clone(), sweep, index);
    sweeps.into_iter().enumerate().map(|(index, sweep)| (kind(index, sweep), work.grid(sweep))).collect()
}

/// The kernels that run before the sweeps, each with its number of CTAs.
pub fn preludes(plan: &Plan) -> Vec<(Kind, u32)> {
    let Plan { problem, structure, .. } = plan;
    let zero = zero::gradients(structure).next().map(|_| (Kind::Zero(structure.clone()), 4 * plan.multiprocessors));
    let units = (ledger::slabs(problem) * problem.heads()).max(1) as u32;
    let has_sinks = structure.has(Operand::DSinks) && problem.heads() > 0;
    let needs_summary = has_sinks
        || plan.is_deep()
        || plan.adds_to_ledger()
        || sweeps(&plan.attention).any(|(sweep, _)| !sweep.is_solo);
    let summary = needs_summary.then(|| (Kind::Summary(structure.clone()), units));
    let sinks = has_sinks.then(|| (Kind::SinkGradient(structure.clone()), problem.heads() as u32));
    zero.into_iter().chain(summary).chain(sinks).collect()
}

/// The size of each of the ledger's entries, and their number.
pub fn ledger(problem: &Problem, attention: &[(Kind, Grid)]) -> [usize; 2] {
    let every_unit = ledger::slabs(problem) * problem.heads();
    let Some((sweep, grid)) = sweeps(attention).next() else {
        return [ledger::entry_bytes(problem, false), usize::from(problem.has(Operand::DSinks)) * every_unit];
    };
    let has_sums = sweep.dq && problem.key_slots() > grid.tile_keys as usize;
    let entries = match sweep.is_solo {
        true => usize::from(has_sums) * grid.ctas as usize * Sweep::stream_units(problem),
        false => every_unit,
    };
    [ledger::entry_bytes(problem, has_sums), entries]
}

fn sweeps(attention: &[(Kind, Grid)]) -> impl Iterator<Item = (Sweep, Grid)> {
    attention
        .iter()
        .filter_map(|(kind, grid)| if let Kind::Backward(_, sweep, _) = kind { Some((*sweep, *grid)) } else { None })
}

/// The size of a pass, if every slot is used.
#[derive(Clone, Copy)]
struct Work<'a> {
    problem: &'a Problem,
    device: &'a Properties,
    streams: usize,
    /// Of a stream.
    ranks: usize,
    units: usize,
    /// How many steps' time an average tile takes.
    tile: f64,
    step_clocks: f64,
}

impl<'a> Work<'a> {
    fn of(problem: &'a Problem, device: &'a Properties) -> Self {
        let (ranks, units) = (problem.key_slots().div_ceil(Sweep::TILE_KEYS as usize), Sweep::stream_units(problem));
        let seen = if problem.visibility.causal { 0.5 + 0.5 / ranks.max(1) as f64 } else { 1.0 };
        Self {
            problem,
            device,
            streams: problem.batch * problem.kv_heads(),
            ranks,
            units,
            tile: seen * units as f64 + TILE_STEPS,
            step_clocks: STEP_CLOCKS[0] + STEP_CLOCKS[1] * (problem.qk_width() + problem.v_width()) as f64,
        }
    }

    /// A solo sweep saves a launch, the summaries' own pass and the handovers, but has fewer pieces of work to spread.
    fn is_better_solo(&self) -> bool {
        let Self { problem, streams, ranks, units, .. } = *self;
        let workers = self.device.multiprocessors as usize;
        // Between tiles, each CTA's queries, dO and sums wait in the cache, where passing data takes as much again.
        let row_bytes = 6 * (problem.qk_width() + problem.v_width());
        let is_cached = ranks == 1 || workers * units * UNIT_ROWS as usize * row_bytes <= self.device.l2_bytes as usize;
        let (share, stream) = (streams as f64 / workers as f64, ranks as f64 * self.tile);
        let shared = (units as f64 + TILE_STEPS).max(share * stream)
            + share * units as f64 * SUMMARY_STEPS
            + HANDOVER_CLOCKS / self.step_clocks;
        ranks > 0
            && (1..=Sweep::SOLO_UNITS as usize).contains(&units)
            && is_cached
            && (ranks == 1 || share.ceil() * stream < shared)
    }

    fn grid(&self, sweep: Sweep) -> Grid {
        let (Self { problem, streams, .. }, workers) = (*self, self.device.multiprocessors as usize);
        // Where there are multiprocessors to spare, quicker steps may be worth more handovers.
        let pays = !problem.deterministic && self.tile * self.step_clocks * IDLE_SAVING > HANDOVER_CLOCKS;
        let is_sparse = pays && !sweep.is_solo && most_key_tiles(problem, UNIT_ROWS as usize) <= workers as u128;
        let tile_keys = if is_sparse { UNIT_ROWS as usize } else { Sweep::TILE_KEYS as usize };
        let ranks = problem.key_slots().div_ceil(tile_keys).max(1);
        let ctas = if sweep.is_solo { streams } else { most_key_tiles(problem, tile_keys) as usize }.min(workers);
        // In the time of a handover, all CTAs together get through this many streams.
        let pitch = HANDOVER_CLOCKS / self.step_clocks * ctas as f64 / (ranks as f64 * self.tile);
        // Causal tiles average half the steps, so it takes twice as many to fill the time of the longest.
        let round = (1 + usize::from(problem.visibility.causal)) * ctas;
        let last_streams = if streams * ranks <= round { streams } else { round.div_ceil(2 * ranks) };
        Grid {
            ctas: ctas as u32,
            streams: streams as i32,
            tiles_per_stream: ranks as i32,
            tile_keys: tile_keys as i32,
            skew: Skew::new(streams as i32, ranks as i32, pitch, last_streams as i32),
            lead: (CLAIM_CLOCKS / self.step_clocks) as i32,
            long_sequence: long_sequence(problem),
            interleaved_tiles: (round / problem.group().max(1)) as i32,
            needs_counter: !sweep.is_solo,
            ..Grid::default()
        }
    }
}

/// The most tiles of this many keys that a problem can have, whatever its lengths.
pub fn most_key_tiles(problem: &Problem, tile_keys: usize) -> u128 {
    let (batch, tiles) = (problem.batch as u128, problem.key_slots().div_ceil(tile_keys) as u128);
    problem.kv_heads() as u128 * if problem.keys.storage == Storage::Batched { batch * tiles } else { batch + tiles }
}

/// Refuses what a GPU cannot do.
pub fn check(problem: &Problem, structure: &Structure) -> Result<()> {
    let rows = |operand: Operand| problem.views[operand].shape[..3].iter().map(|&size| size.max(1) as u128).product();
    let blocks =
        [most_key_tiles(problem, Sweep::TILE_KEYS as usize), ledger::slabs(problem) as u128 * problem.heads() as u128];
    if let Some(count) =
        zero::gradients(structure).map(rows).chain(blocks).find(|&count| count > Problem::MAX_AXIS as u128)
    {
        return Err(Error::Unsupported(format!(
            "the gradients have {count} blocks, or rows that must be zeroed; on a GPU at most 2^30 are accepted"
        )));
    }

    // Only sums of several terms depend on their order.
    let scores = [problem.batch, problem.heads(), problem.query_slots(), problem.key_slots()];
    let has_several_terms = |operand: Operand| match operand {
        Operand::DBias => problem.views[operand].shape.into_iter().zip(scores).any(|(own, all)| own == 1 && all > 1),
        _ => problem.batch > 1,
    };
    let mut unordered = zero::gradients(structure)
        .filter(|&operand| structure.is_summed_in_memory(operand) && has_several_terms(operand));
    match unordered.next().filter(|_| problem.deterministic) {
        Some(operand) => Err(Error::Unsupported(format!(
            "deterministic is set, but on a GPU {operand} is summed in no fixed order where a bias is broadcast or keys are pooled"
        ))),
        None => Ok(()),
    }
}
