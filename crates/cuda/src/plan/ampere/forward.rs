//! The tile classes of a forward pass, and what each is expected to cost.

use rapt_core::{Operand, Problem};
use rapt_ptx::WARPGROUP;
use rapt_ptx::device::Properties;

use crate::kernels::ampere::forward::Layout;
use crate::kernels::schedule::pieces::{SEGMENT_KEYS, Survey, longest_piece};
use crate::kernels::schedule::{UNIT_ROWS, packing};
use crate::kernels::{Kind, Structure};
use crate::plan::batches::{self, Alike};
use crate::plan::forward;
use crate::plan::grid::{Grid, packing_of, reach};
use crate::{Split, Swizzle, Tiling};

/// The registers that a thread needs beside its matrices, if it is not to spill.
const SPARE_REGISTERS: i32 = 44;
/// Keys in a block and stages, best first.
const BUFFERINGS: [(u32, u32); 7] = [(64, 2), (64, 1), (48, 2), (32, 2), (32, 1), (16, 2), (16, 1)];

/// A multiprocessor's multiply-adds in a clock, with one block of rows in each warp and with two.
const RATES: [f64; 2] = [810.0, 1100.0];
/// The softmax takes as long as this many more columns.
const SOFTMAX_COLUMNS: f64 = 48.0;
/// Meeting, starting copies and waiting for the first operands take as long as this many more keys.
const BLOCK_KEYS: f64 = 10.0;
/// The share of that rate which four warps reach on their own.
const LONE_SHARE: f64 = 0.55;
/// What a multiprocessor can read in a clock while all do.
const BYTES_PER_CLOCK: f64 = 40.0;
/// Starting and ending a tile, and running the kernel that combines pieces.
const TILE_CLOCKS: f64 = 2500.0;
const COMBINE_CLOCKS: f64 = 7000.0;
/// Surveying the batch, in a class that can split.
const SURVEY_CLOCKS: f64 = 5000.0;
/// The share of the longest tile by which CTAs end unevenly: where tiles are paired or equal, and where they are drawn.
const UNEVENNESS: [f64; 2] = [0.1, 0.5];

/// The classes of `structure` that fit the device: tiles of two units or one, whole or split.
pub fn classes(structure: &Structure, device: &Properties) -> Vec<Tiling> {
    let shapes = [(2, Split::Never), (1, Split::Never), (2, Split::Workspace(0)), (1, Split::Workspace(0))];
    shapes.into_iter().filter_map(|(units, split)| fit(structure, device, units, split)).collect()
}

/// A CTA's warps wait for the same things at the same time, so a second CTA is worth more than any buffering.
fn fit(structure: &Structure, device: &Properties, units: u32, split: Split) -> Option<Tiling> {
    let sharing = BUFFERINGS[..5].iter().map(|&buffering| (2, buffering));
    let choices = sharing.chain(BUFFERINGS.map(|buffering| (1, buffering)));
    let swizzles = [Swizzle::B128, Swizzle::B64];
    let tilings = choices.flat_map(|(residents, (block_keys, stages))| {
        swizzles.map(|swizzle| Tiling {
            consumers: units,
            block_keys,
            stages,
            residents,
            swizzle,
            split,
            most_packing: Tiling::ANY_PACKING,
            narrow_keys: 0,
            q_slots: 1,
            table_stages: 0,
            staged_panels: 0,
            is_eager: false,
            takes_turns: false,
            overlap: false,
        })
    });
    tilings.into_iter().find(|&tiling| {
        let layout = Layout { structure, tiling };
        // A block's entries of a table are all in flight at once.
        let tables = [Operand::Bias, Operand::Mask].into_iter().filter(|&table| structure.has(table)).count() as u32;
        let entries = tables.max(structure.modifies_scores().into()) * layout.row_blocks() * tiling.block_keys / 2;
        layout.fits(device) && layout.spare_registers() >= SPARE_REGISTERS + entries as i32
    })
}

/// The kernels of a forward pass.
pub fn attention(problem: &Problem, structure: &Structure, tiling: Tiling, device: &Properties) -> Vec<(Kind, Grid)> {
    // Every place takes part in this call.
    let places = Properties { multiprocessors: device.multiprocessors * tiling.residents, ..device.clone() };
    let mut kernels = forward::attention(problem, structure, Tiling { residents: 1, ..tiling }, &places);
    kernels[0].0 = Kind::AmpereForward(structure.clone(), tiling.class());
    kernels
}

/// The mean over the batches that the problem is likely to have.
pub fn clocks(problem: &Problem, structure: &Structure, tiling: Tiling, device: &Properties) -> f64 {
    let grid = attention(problem, structure, tiling, device)[0].1;
    let batches = batches::likely(problem);
    let each = batches.iter().map(|batch| batch_clocks(problem, Layout { structure, tiling }, &grid, device, batch));
    each.sum::<f64>() / batches.len() as f64
}

/// The tiles of some equal sequences.
struct Tiles {
    count: f64,
    /// The blocks of an average one, and of the longest.
    blocks: f64,
    most_blocks: f64,
    /// A multiprocessor's time for each block.
    block_clocks: f64,
}

impl Tiles {
    fn of(problem: &Problem, layout: Layout, Alike { count, queries, keys }: Alike) -> Self {
        let (tiling, group) = (layout.tiling, problem.group());
        let packing = packing::if_worthwhile(queries, group, packing_of(problem, tiling));
        let per_stream = packing::units(queries, group, packing).div_ceil(tiling.consumers as usize);
        let (rows, block) = (f64::from(tiling.consumers * UNIT_ROWS as u32), f64::from(tiling.block_keys));
        let longest = keys.min(reach(problem, tiling)) as f64;
        let hidden =
            if problem.visibility.causal { (queries as f64 - rows).clamp(0.0, keys as f64) / 2.0 } else { 0.0 };
        // Warps without rows compute nothing.
        let warp_rows = f64::from(16 * layout.row_blocks());
        let used_rows = ((queries * group) as f64 / per_stream.max(1) as f64 / warp_rows).ceil() * warp_rows;
        let columns = (layout.columns().len() as u32 * layout.k().columns + layout.v().columns) as f64;
        let share = if layout.threads() * tiling.residents > WARPGROUP { 1.0 } else { LONE_SHARE };
        let rate = share * RATES[layout.row_blocks() as usize - 1];
        let products = used_rows * (block + BLOCK_KEYS) * (columns + SOFTMAX_COLUMNS) / rate;
        Self {
            count: count * (per_stream * problem.kv_heads()) as f64,
            blocks: ((keys as f64 - hidden).min(longest) / block).ceil(),
            most_blocks: (longest / block).ceil(),
            block_clocks: products.max(f64::from(layout.stage_bytes()) / BYTES_PER_CLOCK),
        }
    }
}

fn batch_clocks(problem: &Problem, layout: Layout, grid: &Grid, device: &Properties, batch: &[Alike]) -> f64 {
    let all: Vec<_> = batch.iter().map(|&alike| Tiles::of(problem, layout, alike)).collect();
    let sum = |term: &dyn Fn(&Tiles) -> f64| all.iter().map(|tiles| tiles.count * term(tiles)).sum::<f64>();
    let most = |term: &dyn Fn(&Tiles) -> f64| all.iter().map(term).fold(0.0, f64::max);
    let [tiles, blocks, longest] =
        [sum(&|_| 1.0), sum(&|tiles| tiles.most_blocks), most(&|tiles| tiles.most_blocks)].map(|size| size as usize);
    let Grid { ctas, pieces, .. } = *grid;
    let piece = match pieces.slots {
        0 => f64::INFINITY,
        _ if problem.batch_invariant => f64::from(SEGMENT_KEYS as u32 / layout.tiling.block_keys),
        _ => {
            longest_piece(Survey { tiles, blocks, most: longest }, ctas as usize, pieces.wanted, pieces.overhead) as f64
        }
    };
    let work = sum(&|tiles| {
        tiles.blocks * tiles.block_clocks + (tiles.most_blocks / piece).ceil().max(1.0) * TILE_CLOCKS / 2.0
    });
    let own_share = if layout.tiling.residents > 1 { LONE_SHARE } else { 1.0 };
    let slowest = most(&|tiles| tiles.most_blocks.min(piece) * tiles.block_clocks) / own_share + TILE_CLOCKS;
    let spread = work / f64::from(device.multiprocessors);
    let can_split = layout.tiling.split != Split::Never;
    let is_uneven = can_split && problem.visibility.causal || !layout.structure.is_dense();
    let extras = [(can_split, SURVEY_CLOCKS), (pieces.slots > 0, COMBINE_CLOCKS)];
    spread.max(slowest)
        + spread.min(slowest) * UNEVENNESS[usize::from(is_uneven)]
        + extras.into_iter().map(|(applies, clocks)| f64::from(applies) * clocks).sum::<f64>()
}
