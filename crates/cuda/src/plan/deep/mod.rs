//! Plans the problems whose rows are too deep for the other kernels.

mod cost;
mod sweeps;

use rapt_core::{DType, Error, Operand, Pass, Problem, Result, Storage};
use rapt_ptx::device::Properties;

use super::grid::{Grid, long_sequence, most_units};
use super::{Plan, backward};
use crate::Family;
use crate::kernels::deep::split::{self, Split};
use crate::kernels::deep::{Engine, Owner, Sweep};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Kind, Structure, is_tileable, ledger};
use sweeps::Planner;

/// The widest 16-bit heads of the other backward kernels.
const SHALLOW_WIDTH: usize = 256;

/// Whether the problem is one of these.
pub fn suits(problem: &Problem) -> bool {
    let is_wide = problem.qk_width().max(problem.v_width()) > SHALLOW_WIDTH;
    problem.dtype() == DType::F32 || is_wide && problem.pass == Pass::Backward
}

/// The size of each of the ledger's entries, and their number.
pub fn ledger(problem: &Problem) -> [usize; 2] {
    let entries = if problem.pass == Pass::Backward { ledger::slabs(problem) * problem.heads() } else { 0 };
    [ledger::entry_bytes(problem, false), entries]
}

/// The pass's sweeps, each with its grid.
pub fn attention(problem: &Problem, structure: &Structure, device: &Properties) -> Result<Vec<(Kind, Grid)>> {
    let engine = if Family::of(device)? == Family::Hopper { Engine::Warpgroup } else { Engine::Warp };
    let planner = Planner { structure, engine, shared_bytes: device.shared_bytes_each(1) };
    let owners = [(Owner::Keys, &[Operand::DV, Operand::DK][..]), (Owner::Queries, &[Operand::DQ])];
    let owners = if problem.pass == Pass::Forward { &[(Owner::Queries, &[Operand::Out][..])][..] } else { &owners };
    let mut sweeps = Vec::new();
    for &(owner, operands) in owners {
        let operands: Vec<_> = operands.iter().copied().filter(|&operand| structure.has(operand)).collect();
        sweeps.extend(planner.cheapest(owner, &operands).ok_or_else(|| {
            Error::Unsupported(format!("{} has too little shared memory for heads this wide", device.name))
        })?);
    }
    let launch = |(index, sweep): (usize, Sweep)| {
        let grid = grid(problem, structure, &sweep, device);
        (Kind::Deep(structure.clone(), sweep, index), grid)
    };
    Ok(sweeps.into_iter().enumerate().map(launch).collect())
}

/// The kernels that run before the sweeps and that only they need, each with its number of CTAs.
pub fn preludes(plan: &Plan) -> Vec<(Kind, u32)> {
    if !plan.is_deep() {
        return Vec::new();
    }
    // Opening the ledger clears two counters, and a forward pass clears all.
    let clear = (plan.problem.pass == Pass::Backward && plan.attention.len() > 2).then_some((Kind::Clear, 1));
    clear.into_iter().chain(split(plan)).collect()
}

/// The kernel that splits float32 inputs, if there are any.
fn split(Plan { problem, structure, .. }: &Plan) -> Option<(Kind, u32)> {
    let operands = || split::operands(structure).map(|operand| (operand, &problem.views[operand]));
    let splits = operands().map(|(operand, view)| {
        let width = view.shape[3] as u32;
        Split { operand, width, in_vectors: is_tileable(view) && width.is_multiple_of(4) }
    });
    let ctas: usize = operands().map(|(_, view)| split::ctas(view)).sum();
    (ctas > 0).then(|| (Kind::Split(splits.collect()), ctas as u32))
}

fn has_equal_tiles(structure: &Structure) -> bool {
    structure.is_dense() && !structure.has_diagonal() && structure.maps.is_empty()
}

fn grid(problem: &Problem, structure: &Structure, sweep: &Sweep, device: &Properties) -> Grid {
    let most_tiles = match sweep.owner {
        Owner::Keys => backward::most_key_tiles(problem, (sweep.units * UNIT_ROWS as u32) as usize),
        Owner::Queries => most_units(problem),
    };
    // Only streams of equal length are known to fill their tiles.
    let streams = (problem.batch * problem.kv_heads()).max(1) as u128;
    let most_tiles = match (sweep.owner, problem.queries.storage) {
        (Owner::Queries, Storage::Batched) => streams * (most_tiles / streams).div_ceil(sweep.units.into()),
        _ => most_tiles,
    };
    let ctas = most_tiles.min(device.multiprocessors.into()) as u32;
    let interleaved_tiles = (1 + i32::from(problem.visibility.causal)) * ctas as i32;
    // Forward's CTAs take equal tiles in turn.
    let needs_counter = !has_equal_tiles(structure) && most_tiles > ctas.into();
    Grid { ctas, long_sequence: long_sequence(problem), interleaved_tiles, needs_counter, ..Grid::default() }
}

#[test]
fn the_least_shared_memory_holds_every_width() {
    use rapt_core::{Operands, Options, TensorSpec};

    let (device, options) = (crate::Architecture::SM_86.typical(), Options { dropout: 0.1, ..Options::default() });
    let widths = [1, 64, 72, 128, 200, 320, 512];
    for (width, v_width) in widths.into_iter().chain([576]).flat_map(|width| widths.map(|v_width| (width, v_width))) {
        let mut specs = Operands::default();
        let mut add = |operand, dtype, shape: &[usize]| {
            specs.set(operand, TensorSpec::contiguous(operand, dtype, shape).unwrap())
        };
        use Operand::*;
        [Q, K, DQ, DK].into_iter().for_each(|operand| add(operand, DType::F32, &[1, 9, 1, width]));
        [V, Out, DV, DOut].into_iter().for_each(|operand| add(operand, DType::F32, &[1, 9, 1, v_width]));
        [Bias, DBias].into_iter().for_each(|operand| add(operand, DType::F32, &[9, 9]));
        add(Lse, DType::F32, &[1, 1, 9]);
        add(Seed, DType::I64, &[1]);
        let forward = specs.iter().filter(|(operand, _)| operand.primal().is_none());
        for specs in [forward.map(|(operand, spec)| (operand, *spec)).collect(), specs] {
            let plan = Plan::new(&Problem::new(&options, &specs).unwrap(), &device, None).unwrap();
            // `Kind::Clear` zeroes a counter in each lane.
            assert!((1..=32).contains(&plan.attention.len()), "{plan}");
        }
    }
}
