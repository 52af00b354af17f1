//! Plans a backward pass.

use rapt_core::{Error, Operand, Problem, Result, Storage};
use rapt_ptx::device::Properties;

use super::grid::Grid;
use super::sweeps::Manner;
use super::work::Work;
use super::{Plan, sweeps};
use crate::kernels::bias_gradient::{self, Folding};
use crate::kernels::hopper::backward::Sweep;
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::sparsity::stencils;
use crate::kernels::tally::Tally;
use crate::kernels::{Kind, Structure, is_tileable, ledger, zero};

/// The pass's sweeps, each with its grid. It settles which maps, stencils and exact sums the structure needs.
pub fn attention(problem: &Problem, structure: &mut Structure, device: &Properties) -> Vec<(Kind, Grid)> {
    structure.bias_tally = Tally::Float;
    let (work, unmapped) = (Work::of(problem, structure, device), Structure { maps: Vec::new(), ..structure.clone() });
    let manner = Manner {
        orders_bias: problem.deterministic && structure.broadcasts_bias,
        tiles_bias: problem.views.get(Operand::DBias).is_some_and(|view| {
            is_tileable(view)
                && view.shape[3].is_multiple_of(8)
                && view.dtype == problem.dtype()
                && !structure.broadcasts_bias
        }),
        has_single_steps: work.has_single_steps(),
        has_few_keys: problem.key_slots() <= UNIT_ROWS as usize,
    };
    let solo = work.is_better_solo().then(|| sweeps::solo(&unmapped, manner)).flatten();
    if solo.is_some() {
        *structure = unmapped;
    }
    structure.has_stencils = stencils::are_worthwhile(problem, structure);
    let sweeps = solo.map_or_else(|| sweeps::of(structure, manner), |solo| vec![solo]);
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
        true => usize::from(has_sums) * grid.ctas as usize * grid.runs.sums as usize,
        false => every_unit,
    };
    [ledger::entry_bytes(problem, has_sums), entries]
}

/// The parts of a broadcast bias's sums.
pub fn bias_parts(problem: &Problem, attention: &[(Kind, Grid)]) -> Result<usize> {
    let parts = sweeps(attention).map(|(_, grid)| grid.runs.parts as usize).fold(1, usize::max);
    check_count(Folding::of(problem, &bias_gradient::sums(problem, parts)).pieces as u128).map(|()| parts)
}

fn sweeps(attention: &[(Kind, Grid)]) -> impl Iterator<Item = (Sweep, Grid)> {
    attention
        .iter()
        .filter_map(|(kind, grid)| if let Kind::Backward(_, sweep, _) = kind { Some((*sweep, *grid)) } else { None })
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
    zero::gradients(structure).map(rows).chain(blocks).try_for_each(check_count)?;

    let is_unordered = |gradient: &Operand| structure.has(*gradient) && structure.is_summed_in_memory(*gradient);
    match [Operand::DK, Operand::DV]
        .into_iter()
        .find(is_unordered)
        .filter(|_| problem.deterministic && problem.batch > 1)
    {
        Some(gradient) => Err(Error::Unsupported(format!(
            "deterministic is set, but on a GPU {gradient} is summed in no fixed order where keys are pooled"
        ))),
        None => Ok(()),
    }
}

pub fn check_count(count: u128) -> Result<()> {
    match count <= Problem::MAX_AXIS as u128 {
        true => Ok(()),
        false => Err(Error::Unsupported(format!(
            "the gradients have {count} blocks, or rows that must be zeroed; on a GPU at most 2^30 are accepted"
        ))),
    }
}
