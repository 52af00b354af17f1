//! Choosing a forward pass's tiling, and saying why.

use std::fmt::Display;

use rapt_core::{BlockMap, Pass, Problem, Storage};
use rapt_ptx::device::{CLUSTER_SIZES, Properties};

use super::grid::{Grid, most_tiles, packing_of, reach, typical_lengths};
use super::{ampere, classes, cost};
use crate::kernels::pages::Paging;
use crate::kernels::schedule::packing;
use crate::kernels::schedule::pieces::SEGMENT_KEYS;
use crate::kernels::sparsity::stencils;
use crate::kernels::{Kind, Structure, combine};
use crate::{Family, Split, Tiling};

/// Pieces for each CTA of a large batch. With more it ends more evenly, and has more partials to combine.
const ROUNDS: u32 = 2;
/// Clusters are not persistent, so they suit problems of at most this many CTAs for each multiprocessor.
const CLUSTER_ROUNDS: usize = 4;
/// A kernel that goes first takes about as long as this many blocks on each multiprocessor.
const BRIEF_ROUNDS: usize = 4;
/// Only for showing estimates.
const CLOCKS_PER_MICROSECOND: f64 = 2100.0;

/// The best form of each class that suits the problem, with its estimated clocks; the cheapest first.
pub fn ranked(problem: &Problem, structure: &Structure, device: &Properties) -> Vec<(Tiling, f64)> {
    let (classes, clocks): (_, fn(_, _, _, _) -> _) = match Family::of(device) {
        Ok(Family::Ampere) => (ampere::forward::classes(structure, device), ampere::forward::clocks),
        _ => (classes::of(structure), cost::clocks),
    };
    let best_form = |class: Tiling| {
        forms(problem, class, device)
            .into_iter()
            .map(|form| (form, clocks(problem, structure, form, device)))
            .min_by(|a, b| a.1.total_cmp(&b.1))
    };
    let mut ranked: Vec<_> = classes.into_iter().filter_map(best_form).collect();
    ranked.sort_by(|a, b| a.1.total_cmp(&b.1));
    ranked
}

/// The class, with each set of launch arguments that is worth an estimate.
fn forms(problem: &Problem, class: Tiling, device: &Properties) -> Vec<Tiling> {
    match class.split {
        Split::Never => vec![class],
        Split::Workspace(_) => [0, ROUNDS].map(|rounds| Tiling { split: Split::Workspace(rounds), ..class }).into(),
        // A device without clusters may also lack their instructions.
        Split::Cluster(_) if device.clusters[0] == 0 => Vec::new(),
        Split::Cluster(_) => {
            let lighter =
                packing_of(problem, class).checked_sub(1).filter(|_| problem.queries.storage == Storage::Batched);
            let packings = [class].into_iter().chain(lighter.map(|most_packing| Tiling { most_packing, ..class }));
            packings.flat_map(|class| in_clusters(problem, class, device)).collect()
        }
    }
}

fn in_clusters(problem: &Problem, class: Tiling, device: &Properties) -> impl Iterator<Item = Tiling> {
    let most = CLUSTER_ROUNDS * device.multiprocessors as usize / most_tiles(problem, class).max(1);
    let most = most.min(reach(problem, class).div_ceil(class.block_keys as usize).next_power_of_two());
    let sizes = CLUSTER_SIZES.into_iter().zip(device.clusters).filter(|&(_, at_once)| at_once > 0);
    let sizes = [1].into_iter().chain(sizes.map(|(size, _)| size)).filter(move |&size| size as usize <= most);
    sizes.map(move |size| Tiling { split: Split::Cluster(size), ..class })
}

/// Whether a call has too few blocks for a kernel that looks at its masks first to pay.
pub fn is_brief(problem: &Problem, device: &Properties) -> bool {
    let ((queries, keys), group) = (typical_lengths(problem), problem.group());
    let units = packing::units(queries, group, packing::best(queries, group, Tiling::ANY_PACKING));
    let blocks = [problem.batch, problem.kv_heads(), keys.div_ceil(BlockMap::SIDE)]
        .into_iter()
        .fold(units, usize::saturating_mul);
    problem.pass == Pass::Forward && !problem.only_maps && blocks <= BRIEF_ROUNDS * device.multiprocessors as usize
}

/// Stencils are laid out for units of one head, and whole blocks of a map.
pub fn has_stencils(problem: &Problem, structure: &Structure, tiling: Tiling, device: &Properties) -> bool {
    let is_suited = tiling.split == Split::Never && tiling.block_keys as usize >= BlockMap::SIDE;
    is_suited && !is_brief(problem, device) && stencils::are_worthwhile(problem, structure)
}

/// The kernels of a forward pass.
pub fn attention(problem: &Problem, structure: &Structure, tiling: Tiling, device: &Properties) -> Vec<(Kind, Grid)> {
    let grid = Grid::forward(problem, structure, tiling, device);
    let jobs = grid.pieces.slots * tiling.consumers as usize * grid.pieces.shares;
    let ctas = jobs.min((combine::RESIDENTS * device.multiprocessors) as usize) as u32;
    let combine =
        (ctas > 0).then(|| (Kind::Combine(structure.clone(), tiling.consumers), Grid { ctas, ..Grid::default() }));
    [(Kind::Forward(structure.clone(), tiling.class()), grid)].into_iter().chain(combine).collect()
}

/// What is notable about a tiling, a line for each thing, and then what it was chosen among.
pub fn explain(problem: &Problem, structure: &Structure, chosen: Tiling, grid: &Grid, device: &Properties) -> String {
    let paging = structure.paging.filter(|_| Family::of(device) == Ok(Family::Hopper));
    let (heads, cluster, slots) = (problem.group().min(1 << grid.packing), grid.cluster(), grid.pieces.slots);
    let notes = [
        (heads > 1, format!("Up to {heads} heads share a unit's 64 rows, since their queries are too few to fill it.")),
        (cluster > 1, format!("Tiles are few, so {cluster} CTAs share each one's keys and add up in shared memory.")),
        (
            slots > 0,
            format!("The device cuts long sequences into up to {slots} pieces, which a second kernel adds up."),
        ),
        (grid.needs_counter, "CTAs draw tiles from a counter, which a first kernel clears.".into()),
        (paging == Some(Paging::Runs), "The copy engine loads the pages.".into()),
        (
            paging == Some(Paging::Rows),
            "Pages are loaded row by row; a page size that 8 divides, without k_start, is faster.".into(),
        ),
        (!structure.maps.is_empty(), "Blocks that the masks hide are skipped.".into()),
        (structure.has_stencils, "A kernel evaluates mask_mod once for all heads.".into()),
        (chosen.table_stages > 0, "The mask or the bias passes through shared memory.".into()),
        (structure.is_latent(), "Values are loaded once, for both products.".into()),
        (structure.batch_invariant, format!("For batch invariance, keys are summed in segments of {SEGMENT_KEYS}.")),
    ];
    let mut text: String = notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note + "\n").collect();
    text += &estimates(ranked(problem, structure, device), chosen);
    text
}

/// What a plan was `chosen` among, a line for each.
pub fn estimates<T: Display + PartialEq>(ranked: Vec<(T, f64)>, chosen: T) -> String {
    ranked.into_iter().fold("Estimated times:".into(), |text, (choice, clocks)| {
        let mark = if choice == chosen { '*' } else { ' ' };
        format!("{text}\n{mark} {:9.1} µs  {choice}", clocks / CLOCKS_PER_MICROSECOND)
    })
}
