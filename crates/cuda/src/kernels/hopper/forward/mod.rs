//! The forward pass: a CTA holds a few units of queries, and streams their keys and values past them.

mod blocks;
mod consumer;
mod exchange;
mod output;
mod queries;
mod relay;
mod scoring;
mod tables;
mod tiling;

use rapt_ptx::*;

use super::WARPS_PER_GROUP;
use crate::kernels::dropout::Dropout;
use crate::kernels::schedule::{Scheduler, Split};
use crate::kernels::scores::Scores;
use crate::kernels::segments::Segments;
use crate::kernels::sparsity::stencils::Stencils;
use crate::kernels::tiling::Tiling;
use crate::kernels::{Call, Structure};
use blocks::Blocks;
use output::Output;
use queries::Queries;
use relay::Relay;
use tables::Table;

/// What all of a CTA's warps share.
struct Cta<'a> {
    structure: &'a Structure,
    tiling: Tiling,
    scheduler: Scheduler,
    q: Queries,
    k: Blocks,
    /// Absent if the values are in the keys' buffers.
    v: Option<Blocks>,
    tables: Vec<Table>,
    scores: Scores,
    stencils: Option<Stencils>,
    dropout: Option<Dropout>,
    relay: Option<Relay>,
    segments: Option<Segments>,
    output: Output,
}

pub fn generate(structure: &Structure, tiling: Tiling) -> Program<Call> {
    let crew = tiling.crew(structure);
    record("rapt_forward", crew.threads(), tiling.residents, |parameters, shared| {
        let cta = Cta::declare(parameters, shared, structure, tiling);
        let produce = |warp: I32| branch(warp.eq(0), || cta.scheduler.run(), || cta.load(warp - 1));
        crew.assign_roles_among(tiling.residents, shared, [&produce, &|warp| cta.consume(warp), &|_| {}]);
    })
}

fn has_one_loader(structure: &Structure, tiling: Tiling) -> bool {
    structure.paging.is_none() && matches!(tiling.split, Split::Cluster(_))
}

impl<'a> Cta<'a> {
    fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &'a Structure,
        tiling: Tiling,
    ) -> Self {
        let consumer_warps = tiling.crew(structure).consumers * WARPS_PER_GROUP;
        // The rings lie side by side, from the queries' on.
        let q = Queries::declare(parameters, shared, structure, tiling);
        let (k, v) = Blocks::declare(parameters, shared, structure, tiling);
        let tables = Table::declare(parameters, shared, structure, tiling);
        let loaders = match has_one_loader(structure, tiling) {
            true => 1 + u32::from(!tables.is_empty()),
            false => 2 + u32::from(v.is_some() || !tables.is_empty()),
        };
        let readers = consumer_warps + loaders;
        let scores = Scores::declare(parameters, structure);
        Self {
            structure,
            tiling,
            scheduler: Scheduler::declare(parameters, shared, structure, tiling.division(), readers),
            dropout: Dropout::declare(parameters, structure),
            stencils: Stencils::declare(parameters, structure),
            relay: (tiling.columns(structure).len() > 1).then(|| Relay::declare(shared, tiling.block_keys)),
            segments: structure.batch_invariant.then(|| Segments::declare(parameters, structure, tiling)),
            output: Output::declare(parameters, shared, structure, tiling, q.ring.start(), scores.remaining_scale),
            scores,
            q,
            k,
            v,
            tables,
        }
    }

    /// The whole job of one of the three loading warps.
    fn load(&self, warp: I32) {
        let queries = || self.load_queries(|_, _| || {});
        let blocks = |load: &dyn Fn(&Blocks, bool)| {
            branch(warp.eq(0), || load(&self.k, true), || self.v.iter().for_each(|values| load(values, false)));
        };
        let contiguous = |blocks: &Blocks, paces| self.load_contiguous(&[blocks], paces);
        // Only a thread that is elected before anything else diverges gets uniform registers.
        match self.structure.paging {
            None if has_one_loader(self.structure, self.tiling) => {
                when(warp.eq(0), || when(elect(), || self.load_in_order()));
                if !self.tables.is_empty() {
                    when(warp.eq(2), || self.load_tables());
                }
            }
            None if self.tables.is_empty() => when(elect(), || branch(warp.eq(1), queries, || blocks(&contiguous))),
            None => {
                let both: Vec<_> = [&self.k].into_iter().chain(&self.v).collect();
                let others = || when(elect(), || branch(warp.eq(1), queries, || self.load_contiguous(&both, true)));
                branch(warp.eq(2), || self.load_tables(), others);
            }
            Some(_) => branch(
                warp.eq(1),
                || when(elect(), queries),
                || blocks(&|blocks, paces| self.load_paged(blocks, paces)),
            ),
        }
    }
}
