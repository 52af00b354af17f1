//! Plans a backward pass.

use rapt_core::{Error, Operand, Problem, Result, Storage};
use rapt_ptx::device::Properties;

use super::grid::{Grid, long_sequence};
use super::sweeps;
use crate::kernels::hopper::backward::Sweep;
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Kind, Structure, summary, zero};

/// The pass's sweeps, each with its grid.
pub fn attention(problem: &Problem, structure: &Structure, device: &Properties) -> Vec<(Kind, Grid)> {
    let sweeps = sweeps::of(structure).into_iter().enumerate();
    sweeps
        .map(|(index, sweep)| (Kind::Backward(structure.clone(), sweep, index), grid(problem, sweep, device)))
        .collect()
}

/// The kernels that run before the sweeps, each with its number of CTAs.
pub fn preludes(problem: &Problem, structure: &Structure, multiprocessors: u32) -> Vec<(Kind, u32)> {
    let zero = zero::gradients(structure).next().map(|_| (Kind::Zero(structure.clone()), 4 * multiprocessors));
    let units = (summary::slabs(problem) * problem.heads()).max(1) as u32;
    zero.into_iter().chain([(Kind::Summary(structure.clone()), units)]).collect()
}

/// The size of each of the ledger's entries, and their number.
pub fn ledger(problem: &Problem, attention: &[(Kind, Grid)]) -> [usize; 2] {
    let mut sweeps = attention
        .iter()
        .filter_map(|(kind, _)| if let Kind::Backward(_, sweep, _) = kind { Some(sweep) } else { None });
    let entries = sweeps.clone().next().map_or(0, |_| summary::slabs(problem) * problem.heads());
    let has_sums = sweeps.any(|sweep| sweep.dq && problem.key_slots() > sweep.tile_keys() as usize);
    [summary::entry_bytes(problem, has_sums), entries]
}

fn grid(problem: &Problem, sweep: Sweep, device: &Properties) -> Grid {
    let ctas = most_key_tiles(problem, sweep.tile_keys()).min(device.multiprocessors.into()) as u32;
    // A tile should start about two steps after the one before it: enough not to wait for it, and few enough to find
    // its queries and sums in the cache. Causal tiles average half the steps.
    let rounds = 1 + usize::from(problem.visibility.causal);
    let interleaved_tiles = (rounds * ctas as usize / problem.group().max(1)) as i32;
    Grid { ctas, long_sequence: long_sequence(problem), interleaved_tiles, needs_counter: true, ..Grid::default() }
}

/// The most tiles of this many keys that a problem can have, whatever its lengths.
fn most_key_tiles(problem: &Problem, tile_keys: u32) -> u128 {
    let (batch, tiles) = (problem.batch as u128, problem.key_slots().div_ceil(tile_keys as usize) as u128);
    problem.kv_heads() as u128 * if problem.keys.storage == Storage::Batched { batch * tiles } else { batch + tiles }
}

/// Refuses what a GPU cannot do.
pub fn check(problem: &Problem, structure: &Structure) -> Result<()> {
    let rows = |operand: Operand| problem.views[operand].shape[..3].iter().map(|&size| size.max(1) as u128).product();
    let blocks = [most_key_tiles(problem, UNIT_ROWS as u32), summary::slabs(problem) as u128 * problem.heads() as u128];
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
