//! How many tiles a problem has, and how many CTAs share them.

use rapt_core::{Band, Operand, Problem, Storage};
use rapt_ptx::device::Properties;

use crate::kernels::partial::{Layout, Partials};
use crate::kernels::schedule::pieces::{FEW_TILES, SEGMENT_KEYS};
use crate::kernels::schedule::{Pairing, UNIT_ROWS, Unit, packing};
use crate::kernels::segments::Segments;
use crate::kernels::{Structure, combine};
use crate::{Split, Tiling};

use crate::kernels::hopper::backward::{Runs, Skew};

/// The most workspace that partials may take.
const MOST_PARTIAL_BYTES: usize = 64 << 20;

/// The sizes that a kernel's scheduler works from.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    pub ctas: u32,
    pub streams: i32,
    /// When lengths are read on the device, that of a sequence of average length.
    pub tiles_per_stream: i32,
    pub pairing: Pairing,
    /// Whether all sequences of a head come before the next head, so that a bias which they share stays in the cache.
    pub heads_lead: bool,
    /// The streams that go through a narrow band together; it divides their number.
    pub abreast: i32,
    /// The keys from which a sequence is started before others.
    pub long_sequence: i32,
    /// About how many tiles the heads that take turns should have between them.
    pub interleaved_tiles: i32,
    /// The keys in a backward tile.
    pub tile_keys: i32,
    /// How many steps before the end of one the next is claimed.
    pub lead: i32,
    pub skew: Skew,
    pub runs: Runs,
    /// Whether CTAs draw tiles from a counter.
    pub needs_counter: bool,
    /// The CTAs in a cluster, beside the first.
    pub partners: u32,
    /// The binary logarithm of the heads that a unit may hold.
    pub packing: u32,
    /// Whether most keys are read by one tile only.
    pub streams_keys: bool,
    pub pieces: Pieces,
}

/// The room that a forward kernel has for the pieces of split tiles.
#[derive(Clone, Copy, Default)]
pub struct Pieces {
    pub slots: usize,
    /// The most keys that a tile can have or, under batch invariance, enough to make as many segments as it can.
    pub reach: usize,
    /// About how many pieces a large batch should make.
    pub wanted: usize,
    /// What a piece costs beyond its keys, in blocks.
    pub overhead: usize,
    pub entry_bytes: usize,
    /// The jobs that each entry makes for the kernel that combines them.
    pub shares: usize,
    /// Of all entries, and of those and the sums that batch invariance keeps between segments.
    pub partial_bytes: usize,
    pub bytes: usize,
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

/// The most keys from the first that a tile sees to the last.
pub fn reach(problem: &Problem, tiling: Tiling) -> usize {
    let Band { left, right, chunk } = problem.band.map(|size| size as usize);
    let further_rows = problem.query_slots().min(tiling.consumers as usize * UNIT_ROWS as usize).saturating_sub(1);
    let window = left
        .zip(if problem.visibility.causal { Some(0) } else { right })
        .map(|(left, right)| left + right + 1 + further_rows);
    let chunks = chunk.map(|size| size * (1 + further_rows.div_ceil(size)));
    [window, chunks].into_iter().flatten().fold(problem.key_slots(), usize::min)
}

pub fn packing_of(problem: &Problem, tiling: Tiling) -> u32 {
    // Dropout's draws, and the tiles of tables, are those of one head's queries.
    if tiling.split == Split::Never || problem.dropout.is_some() || tiling.table_stages > 0 {
        return 0;
    }
    packing::best(
        if problem.queries.storage == Storage::Batched { problem.query_slots() } else { 1 },
        problem.group(),
        tiling.most_packing,
    )
}

/// How a stream's queries become tiles.
#[derive(Clone, Copy)]
struct Cutting {
    group: usize,
    packing: u32,
    tile_units: usize,
}

impl Cutting {
    fn of(problem: &Problem, tiling: Tiling) -> Self {
        Self { group: problem.group(), packing: packing_of(problem, tiling), tile_units: tiling.consumers as usize }
    }

    fn tiles(self, queries: usize) -> usize {
        let packing = packing::if_worthwhile(queries, self.group, self.packing);
        packing::units(queries, self.group, packing).div_ceil(self.tile_units)
    }

    /// The most tiles that so many sequences can have, with so many queries between them.
    fn most_tiles(self, sequences: usize, queries: usize) -> usize {
        // A sequence has the tiles of one query, and at most `slope` for each further one. Short ones are tried, where
        // a new slab starts. Longer ones have no more units than without packing, of which one slab is partial.
        let (first, rows) = (self.tiles(1), UNIT_ROWS as usize);
        let (slab, tried) = (rows >> self.packing, 2 * self.tile_units * rows);
        let slopes = (slab..=tried).step_by(slab).map(|more| (self.tiles(1 + more) - first) as f64 / more as f64);
        let slope =
            slopes.fold((self.group * (tried + rows)) as f64 / (self.tile_units * rows * tried) as f64, f64::max);
        let starts = if first as f64 > slope { sequences.min(queries) } else { 0 };
        starts * first + ((queries - starts) as f64 * slope).ceil() as usize
    }
}

/// The most tiles that a problem can have, whatever its lengths. Clusters rely on it: each computes only one.
pub fn most_tiles(problem: &Problem, tiling: Tiling) -> usize {
    let (cutting, units) = (Cutting::of(problem, tiling), most_units(problem) as usize);
    if units == 0 {
        return 0;
    }
    if problem.queries.storage == Storage::Batched {
        return problem.batch * problem.kv_heads() * cutting.tiles(problem.query_slots());
    }
    // Two gaps count as sequences.
    let by_units = units / cutting.tile_units + (problem.batch + 2) * problem.kv_heads();
    units.min(by_units).min(problem.kv_heads() * cutting.most_tiles(problem.batch + 2, problem.query_slots()))
}

impl Grid {
    pub fn forward(problem: &Problem, structure: &Structure, tiling: Tiling, device: &Properties) -> Self {
        let (most_tiles, packing) = (most_tiles(problem, tiling), packing_of(problem, tiling));
        if most_tiles == 0 {
            return Self::default();
        }
        let tiles_per_stream = Cutting::of(problem, tiling).tiles(typical_lengths(problem).0);
        // Where two CTAs of a class that splits fit on a multiprocessor, the second place is for the next call.
        let places = device.multiprocessors as usize;
        let mut grid = Self {
            streams: (problem.batch * problem.kv_heads()).min(most_tiles) as i32,
            tiles_per_stream: tiles_per_stream as i32,
            long_sequence: long_sequence(problem),
            packing,
            streams_keys: tiling.split != Split::Never && tiles_per_stream == 1,
            ..Self::default()
        };
        let workers = match tiling.split {
            Split::Never => {
                let mut workers = most_tiles.min(places * tiling.residents as usize);
                // Each CTA then stays with one head, and keeps its tile of a bias that the sequences share.
                let is_shared = problem.views.get(Operand::Bias).is_some_and(|bias| bias.strides[0] == 0);
                if is_shared && tiling.residents > 2 && tiles_per_stream == 1 && problem.heads() <= workers / 8 {
                    workers -= workers % problem.heads();
                }
                // Dealing more tiles evens out the end, but rereads keys from memory, which short streams cannot hide.
                let spare_rounds = i32::from(tiles_per_stream >= 6);
                if structure.has_known_tiles() {
                    grid.pairing = Pairing::new(grid.streams, grid.tiles_per_stream, workers as i32, spare_rounds);
                }
                let outgrows_cache = |bytes: usize| bytes as u64 > device.l2_bytes / 2;
                let bias = problem.views.get(Operand::Bias);
                grid.heads_lead =
                    bias.is_some_and(|bias| bias.strides[0] == 0 && outgrows_cache(bias.byte_range().len()));
                // In a narrow band tiles are about equally long, and all heads' keys fit the cache.
                let (reach, key_bytes) = (reach(problem, tiling), 2 * (problem.qk_width() + problem.v_width()));
                let is_narrow =
                    2 * reach <= problem.key_slots() && !outgrows_cache(problem.kv_heads() * reach * key_bytes);
                grid.abreast = if is_narrow && !grid.heads_lead { problem.kv_heads() as i32 } else { 1 };
                grid.needs_counter = !structure.has_known_tiles() && most_tiles > 2 * workers;
                workers
            }
            Split::Cluster(size) => {
                grid.partners = size - 1;
                most_tiles * size as usize
            }
            Split::Workspace(rounds) => {
                let has_one_round = most_tiles * FEW_TILES as usize <= places && !structure.batch_invariant;
                let wanted = rounds as usize * places;
                grid.pieces = Pieces::new(
                    problem,
                    tiling,
                    most_tiles,
                    if has_one_round { wanted.min(places) } else { 2 * wanted },
                    wanted,
                );
                let most_pieces =
                    if has_one_round { most_tiles.max(grid.pieces.slots) } else { most_tiles + grid.pieces.slots };
                let (workers, are_equal) =
                    (most_pieces.min(places), structure.has_known_tiles() && tiles_per_stream == 1);
                grid.needs_counter = !are_equal && most_pieces > 2 * workers;
                if structure.batch_invariant && problem.key_slots() > SEGMENT_KEYS as usize {
                    grid.pieces.bytes += workers * Segments::cta_bytes(structure, tiling);
                }
                workers
            }
        };
        Self { ctas: workers as u32, interleaved_tiles: 2 * workers.min(places) as i32, ..grid }
    }

    /// The CTAs in a cluster.
    pub fn cluster(&self) -> u32 {
        1 + self.partners
    }
}

impl Pieces {
    /// A split tile has under twice its share of the `wanted` pieces, which bounds those that are `needed`.
    fn new(problem: &Problem, tiling: Tiling, tiles: usize, needed: usize, wanted: usize) -> Self {
        let shortest = if problem.batch_invariant { SEGMENT_KEYS as usize } else { tiling.block_keys as usize };
        // The first key may lie anywhere in its block or segment.
        let reach = (reach(problem, tiling) + shortest - 1).min(problem.key_slots());
        let each = reach.div_ceil(shortest);
        if wanted == 0 || each < 2 {
            return Self { reach, ..Self::default() };
        }
        let width = problem.v_width() as u32;
        let rows = (problem.query_slots() << packing_of(problem, tiling)).min(UNIT_ROWS as usize);
        let entry_bytes = Partials::entry_bytes(width, rows);
        let slot_bytes = tiling.consumers as usize * entry_bytes;
        let room = (MOST_PARTIAL_BYTES / slot_bytes).min(Unit::MOST_PIECES);
        // Segments are as many as the keys make them.
        let slots = (tiles * each).min(room).min(if problem.batch_invariant { room } else { needed });
        let shares = (rows * Layout::of(width).vectors as usize).div_ceil(2 * combine::THREADS as usize);
        let bytes = slots * slot_bytes;
        // A piece loads its queries again, and its partials are written and read.
        let block_bytes =
            2 * tiling.block_keys as usize * (problem.qk_width() + if problem.v_in_k { 0 } else { problem.v_width() });
        let overhead = (3 * slot_bytes).div_ceil(block_bytes).max(128 / tiling.block_keys as usize);
        Self { slots, reach, wanted: wanted.min(room / 2), overhead, entry_bytes, shares, partial_bytes: bytes, bytes }
    }
}

/// Packed sequences reach far above their mean; padded ones only lie below their slots.
pub fn long_sequence(problem: &Problem) -> i32 {
    let (_, keys) = typical_lengths(problem);
    (if problem.keys.storage == Storage::Batched { keys / 2 } else { (2 * keys).min(Problem::MAX_AXIS) }) as i32
}

#[test]
fn no_batch_has_more_tiles_than_the_bound() {
    for (group, tile_units) in
        [1, 2, 3, 6, 7, 8, 16, 64, 71, 128].into_iter().flat_map(|g| (1..=4).map(move |u| (g, u)))
    {
        let cutting = Cutting { group, packing: packing::best(1, group, Tiling::ANY_PACKING), tile_units };
        for (queries, [long, single, empty]) in
            (1..1000).zip([[1, 0, 0], [9, 0, 9], [1, 30, 0], [3, 3, 3]].into_iter().cycle())
        {
            for queries in queries..queries + 4 {
                let tiles = long * cutting.tiles(queries) + single * cutting.tiles(1);
                assert!(
                    tiles <= cutting.most_tiles(long + single + empty, long * queries + single),
                    "{group}, {queries}"
                );
            }
        }
    }
}
