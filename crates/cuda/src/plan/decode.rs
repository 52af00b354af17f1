//! Plans a forward pass for the decoding kernel. Its costs are in clocks, and were fitted with the `tune` example.

use rapt_core::{Problem, Storage};
use rapt_ptx::device::{CLUSTER_SIZES, Properties};

use super::batches::{self, Alike};
use super::grid::{Grid, Pieces};
use crate::Split;
use crate::kernels::decode::{Decoding, ROWS, Sharing};
use crate::kernels::partial::Partials;
use crate::kernels::{Kind, Structure};

/// What every CTA takes beside its rounds, and what each further tile adds to a run.
const START: f64 = 3000.0;
const NEXT_TILE: f64 = 3000.0;
/// How much of that other CTAs fail to hide.
const EXPOSED_TILE: f64 = 1600.0;
const LONE_START: f64 = 1000.0;
/// Adding up in a cluster, with more for each CTA; and in a second kernel, with more for each piece of a tile.
const EXCHANGE: f64 = 1100.0;
const PARTNER: f64 = 40.0;
const COMBINE: f64 = 3600.0;
const COMBINED_PIECE: f64 = 12.0;
/// The least time of a round. Pairs are for keys in the cache, and in memory.
const ROUND: [f64; 2] = [1600.0, 2100.0];
/// The bytes in a clock that a multiprocessor and a group of them can take, and that the cache and memory deliver for each.
const INTAKE: [f64; 2] = [45.0, 32.0];
const GROUP_INTAKE: [f64; 2] = [460.0, 330.0];
const SUPPLY: [f64; 2] = [27.0, 11.0];
/// The share of the longest piece for which memory is idle, where pieces end at different times.
const TAIL: f64 = 0.2;
/// From this many rounds in a run, a tile counts for one more than it has.
const LONG_RUN: usize = 8;
const MOST_RUNS: u32 = 4096;

/// The decoding to run, unless a tiled kernel is better. Only those have clusters for packed queries.
pub fn choose(problem: &Problem, structure: &Structure, device: &Properties) -> Option<Decoding> {
    let (decoding, clocks) = *ranked(problem, structure, device).first()?;
    let loses = || {
        let tiled = super::forward::ranked(problem, structure, device);
        tiled.first().is_some_and(|&(tiling, theirs)| matches!(tiling.split, Split::Cluster(2..)) && theirs < clocks)
    };
    (problem.queries.storage == Storage::Batched || !loses()).then_some(decoding)
}

/// The decodings that suit the problem, each with its estimated clocks; the cheapest first.
fn ranked(problem: &Problem, structure: &Structure, device: &Properties) -> Vec<(Decoding, f64)> {
    let sizes = CLUSTER_SIZES.into_iter().zip(device.clusters).filter(|&(_, at_once)| at_once > 0);
    let clusters: Vec<_> = sizes.map(|(size, _)| size).chain([1]).map(Sharing::Cluster).collect();
    let best_forms = [4, 8].into_iter().filter_map(|warps| class(warps, structure, device)).flat_map(|class| {
        let runs = [1, 2, 4, 4 * class.residents].map(|quarters| Sharing::Runs(quarters * device.multiprocessors / 4));
        [&clusters[..], &runs].map(|sharings| {
            let forms = sharings.iter().map(|&sharing| Decoding { sharing, ..class });
            let forms = forms.filter(|&form| fits(form, problem, structure, device));
            forms.map(|form| (form, clocks(form, problem, device))).min_by(|a, b| a.1.total_cmp(&b.1))
        })
    });
    let mut ranked: Vec<_> = best_forms.flatten().collect();
    ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
    ranked
}

/// CTAs of this many warps, with the widest block that fits, and as many to a multiprocessor as it holds.
fn class(warps: u32, structure: &Structure, device: &Properties) -> Option<Decoding> {
    let most_warps = if structure.v_width <= 64 { 16 } else { 8 };
    let choices = [32, 16].into_iter().flat_map(|block_keys| {
        let residents = (1..=most_warps / warps).rev();
        residents.map(move |residents| Decoding { warps, block_keys, residents, sharing: Sharing::Cluster(2) })
    });
    let mut choices = choices.filter(|class| class.block_keys == 16 || structure.qk_width + structure.v_width <= 256);
    choices.find(|class| class.shared_bytes(structure) <= device.shared_bytes_each(class.residents))
}

/// Whether a kernel can be generated and launched with this decoding.
pub fn fits(decoding: Decoding, problem: &Problem, structure: &Structure, device: &Properties) -> bool {
    let is_batched = problem.queries.storage == Storage::Batched;
    let shares_soundly = match decoding.sharing {
        Sharing::Cluster(size) => {
            is_batched
                && device.clusters[0] > 0
                && size.is_power_of_two()
                && (size == 1 || CLUSTER_SIZES.contains(&size))
        }
        Sharing::Runs(runs) => (1..=MOST_RUNS).contains(&runs),
    };
    // Rounds, and the CTAs of clusters, are counted in 32 bits.
    let most_rounds = || {
        let each = problem.key_slots().div_ceil(decoding.round_keys() as usize) as u128 + 16;
        // Bad boundaries could give each packed sequence all queries.
        let tiles = if is_batched {
            1
        } else {
            3 * (problem.query_slots() * problem.group().next_power_of_two()).div_ceil(ROWS as usize)
        };
        (problem.batch * problem.kv_heads()) as u128 * tiles as u128 * each
    };
    Decoding::serves(problem, structure)
        && [4, 8].contains(&decoding.warps)
        && [16, 32].contains(&decoding.block_keys)
        && (1..=16 / decoding.warps).contains(&decoding.residents)
        && shares_soundly
        && (1..=Problem::MAX_AXIS as u128).contains(&most_rounds())
        && decoding.shared_bytes(structure) <= device.shared_bytes_each(decoding.residents)
}

/// The pass's kernels.
pub fn attention(problem: &Problem, structure: &Structure, decoding: Decoding) -> Vec<(Kind, Grid)> {
    let (kind, tiles) = (Kind::Decode(structure.clone(), decoding.class()), problem.batch * problem.kv_heads());
    let grid = Grid { packing: problem.group().next_power_of_two().ilog2(), ..Grid::default() };
    match decoding.sharing {
        Sharing::Cluster(size) => vec![(kind, Grid { ctas: tiles as u32 * size, partners: size - 1, ..grid })],
        Sharing::Runs(runs) => {
            let (slots, rounds) = (runs as usize, tiles * problem.key_slots() / decoding.round_keys() as usize);
            let entry_bytes =
                Partials::entry_bytes(structure.v_width, (problem.query_slots() << grid.packing).min(ROWS as usize));
            let (overhead, bytes) = (usize::from(rounds >= LONG_RUN * slots), 2 * slots * entry_bytes);
            let pieces = Pieces { slots, overhead, entry_bytes, shares: 1, bytes, ..Pieces::default() };
            let combine = (Kind::CombineRuns(structure.clone()), Grid { ctas: 2 * runs, ..Grid::default() });
            vec![(kind, Grid { ctas: runs, pieces, ..grid }), combine]
        }
    }
}

/// Why this kernel runs, and what it was chosen among.
pub fn explain(problem: &Problem, structure: &Structure, chosen: Decoding, device: &Properties) -> String {
    let estimates = super::forward::estimates(ranked(problem, structure, device), chosen);
    format!("A key head's queries are so few that one warp holds them all, so the decoding kernel runs.\n{estimates}")
}

/// Where lengths are unknown, the geometric mean over some likely batches.
fn clocks(decoding: Decoding, problem: &Problem, device: &Properties) -> f64 {
    let batches = batches::likely(problem);
    let product: f64 = batches.iter().map(|batch| batch_clocks(decoding, batch, problem, device)).product();
    product.powf((batches.len() as f64).recip())
}

fn batch_clocks(decoding: Decoding, batch: &[Alike], problem: &Problem, device: &Properties) -> f64 {
    let (key_bytes, round_keys) =
        (2.0 * (problem.qk_width() + problem.v_width()) as f64, f64::from(decoding.round_keys()));
    let (multiprocessors, residents) = (f64::from(device.multiprocessors), f64::from(decoding.residents));
    let sum = |each: &dyn Fn(f64) -> f64| {
        batch.iter().map(|alike| alike.count * problem.kv_heads() as f64 * each(alike.keys as f64)).sum::<f64>()
    };
    let (tiles, bytes) = (sum(&|_| 1.0), sum(&|keys| keys * key_bytes));
    let (source, most_keys) = (usize::from(bytes > device.l2_bytes as f64), batch[0].keys as f64);
    let reading = bytes / (SUPPLY[source] * multiprocessors);
    let round =
        |sharers: f64, keys: f64| ROUND[source].max(keys.min(round_keys) * key_bytes * sharers / INTAKE[source]);
    // Limits that are nearly reached add to each other.
    let slower = |a: f64, b: f64| (a.powi(6) + b.powi(6)).powf(1.0 / 6.0);
    match decoding.sharing {
        Sharing::Cluster(size) => {
            let at_once = CLUSTER_SIZES.iter().position(|&it| it == size).map(|index| device.clusters[index] * size);
            let (size, alone) = (f64::from(size), at_once.map_or(multiprocessors, f64::from));
            let (ctas, places) = (tiles * size, alone * residents);
            let exchange = if size > 1.0 { EXCHANGE + size * PARTNER } else { 0.0 };
            let start = START + exchange;
            let rounds = |keys: f64| {
                (keys / size / round_keys).ceil() * round((ctas / alone).ceil().min(residents), keys / size)
            };
            let waves = sum(&|keys| size * (start + rounds(keys))) / places;
            let is_ragged = ctas > places || !problem.keys.is_dense() && problem.batch > 1;
            // Nothing hides the start of a CTA that has a multiprocessor to itself.
            let exposed = exchange + if residents > 1.0 { 0.0 } else { LONE_START };
            let tail = if is_ragged { TAIL * rounds(most_keys) } else { 0.0 };
            let longest = (start + rounds(most_keys)) * if ctas > places { 2.0 } else { 1.0 };
            // A cluster lies in one group of about 16 multiprocessors, so a few large ones load the groups unevenly.
            let busiest = bytes / tiles * (tiles / (alone / 16.0)).ceil() / GROUP_INTAKE[source];
            slower(waves.max(longest), START + (ctas / places).ceil() * exposed + reading.max(busiest) + tail)
        }
        Sharing::Runs(runs) => {
            let (runs, rounds) = (f64::from(runs), sum(&|keys| (keys / round_keys).ceil()));
            // CTAs that may share a multiprocessor sometimes do, though others are free.
            let sharers = (4.0 * runs / multiprocessors).clamp(1.0, residents);
            let own = (rounds / runs).ceil() * round(sharers, most_keys) + tiles / runs * NEXT_TILE;
            slower(START + own, START + reading) + COMBINE + runs / tiles * COMBINED_PIECE + tiles / runs * EXPOSED_TILE
        }
    }
}
