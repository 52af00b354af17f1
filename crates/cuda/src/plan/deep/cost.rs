//! What a sweep takes of a multiprocessor's registers and time. The figures are an H200's.

use rapt_core::Pass;

use crate::kernels::Structure;
use crate::kernels::deep::{Engine, Role, Sweep, depth, split};
use crate::kernels::schedule::UNIT_ROWS;

/// What a consumer needs for addresses, counters and each row's state, and what dropout adds.
const SPARE_REGISTERS: u32 = 32;
const DROPOUT_REGISTERS: u32 = 12;

/// What a multiprocessor gets from the second-level cache in a clock, and in how many clocks it arrives.
const CACHE_BYTES: f64 = 36.0;
const LATENCY_CLOCKS: f64 = 1000.0;
/// What shared memory delivers in a clock.
const SHARED_BYTES: f64 = 128.0;
/// The instructions that a warp spends on each block, and on each piece, whatever their size.
const BLOCK_INSTRUCTIONS: f64 = 130.0;
const PIECE_INSTRUCTIONS: f64 = 30.0;
/// How much longer a warp takes over its instructions when nothing fills its stalls.
const STALL_FACTOR: f64 = 2.5;

/// What each of a role's threads needs.
pub fn registers(structure: &Structure, sweep: &Sweep, role: &Role) -> u32 {
    let (block, sums) = (sweep.block / 2, role.sums.len() as u32);
    let widths = || role.sums.iter().map(|sum| sum.columns.len() as u32);
    // In blocks of scores: the dots, and what is read or derived beside them.
    let dots = 1 + u32::from(role.needs_ds() || role.dots[1]);
    let expression = u32::from(structure.modifies_scores()) * if sweep.pass == Pass::Forward { 1 } else { 2 };
    let weighing = (dots + expression + u32::from(structure.is_single() || structure.modifies_scores())) * block;
    let blending = match structure.is_single() {
        true => (2 * sums + 1) * block / 2 + widths().max().unwrap_or(0).min(sweep.piece) / 2,
        false => (sums + 2) * block / 2,
    };
    let spare = SPARE_REGISTERS + u32::from(structure.has_dropout) * DROPOUT_REGISTERS;
    widths().sum::<u32>() / 2 + weighing.max(blending) + spare
}

/// One warpgroup's work on one block.
struct Work {
    tensor_clocks: f64,
    instructions: f64,
    shared_bytes: f64,
}

impl Work {
    fn of(structure: &Structure, sweep: &Sweep, role: &Role) -> Self {
        let depths: Vec<_> = (0..2).filter(|&side| role.dots[side]).map(|side| depth(structure, side)).collect();
        let widths: Vec<_> = role.sums.iter().map(|sum| sum.columns.len() as u32).collect();
        let [dotted, blended] = [&depths, &widths].map(|columns| f64::from(columns.iter().sum::<u32>()));
        let pieces: u32 = depths.iter().chain(&widths).map(|columns| columns.div_ceil(sweep.piece)).sum();
        let (block, products) = (f64::from(sweep.block), f64::from(2 * split::terms(structure) - 1));
        // Each score's exponential and dS, and what splitting adds to each of its dots and weights.
        let splitting = if structure.is_single() { 3 * depths.len() + 7 * widths.len() } else { 0 };
        let each_score = (4 + 3 * usize::from(role.needs_ds()) + splitting + sweep.roles.len()) as f64;
        // Without `wgmma`, each warp reads the block for itself.
        let readers = if sweep.engine == Engine::Warp { 4.0 } else { 1.0 };
        // Reading the own rows holds the tensor cores up in a short block.
        let dot_rows = (block + f64::from(UNIT_ROWS)) / 2.0;
        Self {
            tensor_clocks: products * (dotted * dot_rows + blended * block) / 32.0,
            instructions: BLOCK_INSTRUCTIONS + PIECE_INSTRUCTIONS * f64::from(pieces) + each_score * block / 2.0,
            shared_bytes: 2.0 * products * ((dotted + blended) * block * readers + dotted * f64::from(UNIT_ROWS)),
        }
    }
}

/// The clocks that a multiprocessor takes for 64 × 64 scores.
pub fn clocks(structure: &Structure, sweep: &Sweep) -> f64 {
    let works: Vec<_> = sweep.roles.iter().map(|role| Work::of(structure, sweep, role)).collect();
    let total = |each: fn(&Work) -> f64| f64::from(sweep.units) * works.iter().map(each).sum::<f64>();
    let rings: Vec<_> = (0..sweep.rings() as usize).map(|ring| sweep.pieces(structure, ring)).collect();
    let loaded = f64::from(rings.iter().flatten().map(|piece| sweep.piece_bytes(structure, piece)).sum::<u32>());
    // A slot that is being read has nothing on its way.
    let slots_in_use = 0.5 + f64::from(sweep.warpgroups() / sweep.rings()) / 2.0 + f64::from(u8::from(sweep.holds));
    let slots_ahead = (f64::from(sweep.slots) - slots_in_use).max(0.25);
    let limits = [
        // Measured, the two add up, however the warpgroups take turns.
        total(|work| work.tensor_clocks + work.instructions),
        works.iter().map(|work| work.tensor_clocks + STALL_FACTOR * work.instructions).fold(0.0, f64::max),
        (total(|work| work.shared_bytes) + loaded) / SHARED_BYTES,
        loaded / CACHE_BYTES,
        rings.iter().map(|pieces| pieces.len() as f64 * LATENCY_CLOCKS / slots_ahead).fold(0.0, f64::max),
    ];
    // Limits that lie close together delay each other.
    let block = limits.iter().map(|clocks| clocks.powi(6)).sum::<f64>().powf(1.0 / 6.0);
    block * f64::from(UNIT_ROWS) / f64::from(sweep.block * sweep.units)
}
