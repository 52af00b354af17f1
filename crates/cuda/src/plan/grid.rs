//! How many tiles a problem has, and how many CTAs share them.

use rapt_core::{Problem, Storage};
use rapt_ptx::device::Properties;

use crate::Tiling;
use crate::kernels::Structure;

use crate::kernels::schedule::{Pairing, UNIT_ROWS};

/// The sizes that a kernel's scheduler works from.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    pub ctas: u32,
    pub streams: i32,
    /// When lengths are read on the device, that of a sequence of average length.
    pub tiles_per_stream: i32,
    pub pairing: Pairing,
    /// The keys from which a sequence is started before others.
    pub long_sequence: i32,
    /// About how many tiles the heads that take turns should have between them.
    pub interleaved_tiles: i32,
    /// Whether CTAs draw tiles from a counter.
    pub needs_counter: bool,
}

/// The most units that a problem can have, whatever its lengths.
pub fn most_units(problem: &Problem) -> u128 {
    let (batch, slabs) = (problem.batch as u128, problem.query_slots().div_ceil(UNIT_ROWS as usize) as u128);
    let slabs = match problem.queries.storage {
        Storage::Batched => batch * slabs,
        // Each sequence, and each of the two gaps, may end in a partial slab.
        _ => (slabs + batch + 1).min(problem.query_slots() as u128),
    };
    slabs * problem.heads() as u128
}

/// The queries and keys of an average sequence, if every slot is used.
pub fn typical_lengths(problem: &Problem) -> (usize, usize) {
    let share =
        |storage, slots: usize| if storage == Storage::Batched { slots } else { slots.div_ceil(problem.batch.max(1)) };
    (share(problem.queries.storage, problem.query_slots()), share(problem.keys.storage, problem.key_slots()))
}

impl Grid {
    pub fn forward(problem: &Problem, structure: &Structure, tiling: Tiling, device: &Properties) -> Self {
        let units = most_units(problem) as usize;
        if units == 0 {
            return Self::default();
        }
        let (queries, _) = typical_lengths(problem);
        let (group, tile_units) = (problem.group(), tiling.consumers as usize);
        let streams = problem.batch * problem.kv_heads();
        let tiles_per_stream = (queries.div_ceil(UNIT_ROWS as usize) * group).div_ceil(tile_units);
        let most_tiles = match problem.queries.storage {
            Storage::Batched => streams * tiles_per_stream,
            _ => (units / tile_units + streams + 2 * problem.kv_heads()).min(units),
        };
        let workers = most_tiles.min(device.multiprocessors as usize);
        let mut grid = Self {
            ctas: workers as u32,
            streams: streams.min(units) as i32,
            tiles_per_stream: tiles_per_stream as i32,
            ..Self::default()
        };
        if structure.is_dense() {
            // Dealing more tiles evens out the end, but rereads keys from memory, which short streams cannot hide.
            let spare_rounds = i32::from(tiles_per_stream >= 6);
            grid.pairing = Pairing::new(grid.streams, grid.tiles_per_stream, workers as i32, spare_rounds);
        } else {
            grid.long_sequence = long_sequence(problem);
            grid.interleaved_tiles = 2 * workers as i32;
            grid.needs_counter = most_tiles > 2 * workers;
        }
        grid
    }
}

/// Packed sequences reach far above their mean; padded ones only lie below their slots.
pub fn long_sequence(problem: &Problem) -> i32 {
    let (_, keys) = typical_lengths(problem);
    (if problem.keys.storage == Storage::Batched { keys / 2 } else { (2 * keys).min(Problem::MAX_AXIS) }) as i32
}
