//! Plans a backward pass.

use rapt_core::{Operand, Problem, Result};
use rapt_ptx::device::Properties;

use crate::Swizzle;
use crate::kernels::ampere::backward::Layout;
use crate::kernels::{Kind, Structure, ledger};
use crate::plan::backward::{check_count, most_key_tiles};
use crate::plan::grid::{Grid, long_sequence, typical_lengths};

/// Seats, blocks of keys and stages, best first. More keys add less to dQ in memory, and read less for each product.
const SHAPES: [[u32; 3]; 8] = [[4, 2, 2], [4, 2, 1], [4, 1, 2], [4, 1, 1], [2, 2, 2], [2, 2, 1], [2, 1, 2], [2, 1, 1]];

/// A step with one block of keys in each warp takes this share of the time of a step with two.
const HALF_STEP: f64 = 0.68;

/// The best layout of each size of tile that fits the device, largest first.
pub fn layouts(structure: &Structure, device: &Properties) -> Vec<Layout> {
    // An expression's loads and slopes take as many registers again as the scores.
    let has_room = !structure.modifies_scores() || structure.qk_width.max(structure.v_width) <= 64;
    let layouts = SHAPES.into_iter().flat_map(|[seats, key_blocks, stages]| {
        [Swizzle::B128, Swizzle::B64].map(|swizzle| Layout { seats, key_blocks, stages, swizzle })
    });
    let mut layouts: Vec<_> =
        layouts.filter(|layout| (has_room || layout.key_blocks == 1) && layout.fits(structure, device)).collect();
    layouts.dedup_by_key(|layout| (layout.seats, layout.key_blocks));
    layouts
}

/// The largest tiles, unless halving them pays by using more multiprocessors.
pub fn layout(problem: &Problem, structure: &Structure, device: &Properties) -> Option<Layout> {
    let layouts = layouts(structure, device);
    let largest = *layouts.first()?;
    // In steps of the longest tile.
    let time = |layout: &Layout| {
        let rounds = most_key_tiles(problem, layout.keys() as usize) as f64 / f64::from(device.multiprocessors);
        let rounds = if problem.visibility.causal { (rounds / 2.0).max(1.0) } else { rounds.ceil() };
        rounds * if layout.key_blocks == 1 { HALF_STEP } else { 1.0 }
    };
    layouts.into_iter().filter(|layout| layout.seats == largest.seats).min_by(|a, b| time(a).total_cmp(&time(b)))
}

/// The sweep, if any gradient needs it, and the kernel that rounds dQ.
pub fn attention(
    problem: &Problem,
    structure: &Structure,
    layout: Layout,
    device: &Properties,
) -> Result<Vec<(Kind, Grid)>> {
    let tiles = most_key_tiles(problem, layout.keys() as usize);
    check_count(tiles)?;
    let ctas = tiles.min(device.multiprocessors.into()) as u32;
    let grid = Grid {
        ctas,
        long_sequence: long_sequence(problem),
        interleaved_tiles: interleaved_tiles(problem, layout, ctas as usize) as i32,
        needs_counter: true,
        ..Grid::default()
    };
    let is_needed = structure.wants_score_gradients() || structure.has(Operand::DV);
    let sweep = is_needed.then(|| (Kind::AmpereBackward(structure.clone(), layout), grid));
    let units = Grid { ctas: units(problem) as u32, ..Grid::default() };
    Ok(sweep.into_iter().chain(structure.has(Operand::DQ).then(|| (Kind::Round(structure.clone()), units))).collect())
}

/// Heads go in groups, longest tile first. The groups are made equal, since a small last one would end with few CTAs busy.
fn interleaved_tiles(problem: &Problem, layout: Layout, ctas: usize) -> usize {
    let ranks = typical_lengths(problem).1.div_ceil(layout.keys() as usize).max(1);
    let heads =
        problem.kv_heads() * if problem.queries.is_dense() && problem.keys.is_dense() { problem.batch } else { 1 };
    // Causal tiles average half the steps, so it takes twice as many to fill the time of the longest.
    let round = (1 + usize::from(problem.visibility.causal)) * ctas;
    let groups = (heads / round.div_ceil(ranks).max(1)).max(1);
    heads.div_ceil(groups) * ranks
}

/// The size of each of the ledger's entries, and their number.
pub fn ledger(problem: &Problem) -> [usize; 2] {
    [ledger::entry_bytes(problem, problem.has(Operand::DQ)), units(problem)]
}

fn units(problem: &Problem) -> usize {
    ledger::slabs(problem) * problem.heads()
}
