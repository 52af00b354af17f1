//! Which queries a tile of keys visits, and how they reach shared memory.
//!
//! Steps go from the last rows upwards, query heads side by side, so that a stream's tiles meet in the cache.

use rapt_ptx::*;

use super::Cta;
use super::itinerary::Itinerary;
use super::step::Warp;
use crate::kernels::addressing::Rows;
use crate::kernels::ampere::loader::Team;
use crate::kernels::ampere::meet;
use crate::kernels::ledger::Entry;
use crate::kernels::lengths::Extent;
use crate::kernels::schedule::{Tile, UNIT_ROWS};
use crate::kernels::summary::{self, Summary};

/// A tile under way.
pub(super) struct KeyTile<'a> {
    pub cta: &'a Cta<'a>,
    pub tile: &'a Tile,
    pub extent: Extent,
    pub first_key: I32,
    /// The first query of the first step.
    last_queries: I32,
    pub steps: I32,
}

/// The queries of one step.
#[derive(Clone, Copy)]
pub(super) struct Step {
    pub head: I32,
    pub first_query: I32,
}

/// Where they have arrived.
#[derive(Clone, Copy)]
pub(super) struct Stage {
    pub q: Shared,
    pub dout: Shared,
    /// That of the whole unit.
    pub summary: Summary,
}

impl Cta<'_> {
    /// Computes a tile's dK and dV, and its share of dQ.
    pub(super) fn differentiate(&self, tile: &Tile) {
        let (tile, threads) = (KeyTile::new(self, tile), self.layout.threads());
        let itinerary = Itinerary::new(&tile);
        let (stop, slot) = (itinerary.from(var(0)), var(0));
        when(stop.index.lt(tile.steps), || {
            for ((loader, to), shape) in [(&self.k, self.shapes.k), (&self.v, self.shapes.v)] {
                let start = loader.start(tile.key_rows());
                loader.load(Team::cta(threads), shape.at(to), start, tile.first_key, tile.extent.keys);
            }
            tile.load(stop.index, self.stage(slot));
        });
        let warp = Warp::new(self, &tile);
        repeat(|exit| {
            exit.when(stop.index.ge(tile.steps));
            let (step, stage, next) = (tile.step(stop.index), self.stage(slot), itinerary.from(stop.index + 1));
            slot.set(slot ^ (self.layout.stages as i32 - 1));
            let load_next = || when(next.index.lt(tile.steps), || tile.load(next.index, self.stage(slot)));
            meet(threads);
            if self.layout.stages == 2 {
                load_next();
            }
            warp.weigh(step, stage, stop.is_whole);
            sync_cta(threads);
            warp.add_to_keys(stage);
            if self.layout.stages == 1 {
                sync_cta(threads);
                load_next();
            }
            warp.add_to_queries(step);
            stop.index.set(next.index);
            stop.is_whole.set(next.is_whole);
        });
        meet(threads);
        warp.store();
    }

    fn stage(&self, slot: I32) -> Stage {
        let q = self.stages.plus(slot * self.shapes.stage_bytes() as i32);
        Stage { q, dout: q.plus(self.shapes.q.bytes() as i32), summary: Summary::nth(self.summaries, slot) }
    }
}

impl<'a> KeyTile<'a> {
    fn new(cta: &'a Cta<'a>, tile: &'a Tile) -> Self {
        let (keys, queries) = (cta.layout.keys() as i32, cta.layout.queries() as i32);
        let (extent, first_key) = (cta.scores.sight.over(tile.queries.len, tile.keys.len), tile.rank * keys);
        let last_key = (first_key + keys).min(extent.keys) - 1;
        let (start, end) = (extent.queries_of(first_key).start, extent.queries_of(last_key).end);
        let last_queries = (end - 1) & -queries;
        let runs = ((last_queries - (start & -queries)) >> queries.ilog2() as i32) + 1;
        Self {
            cta,
            tile,
            extent,
            first_key,
            last_queries,
            steps: start.lt(end).select(runs, 0) * cta.batch.group.value,
        }
    }

    pub fn key_rows(&self) -> Rows {
        Rows::of(self.cta.structure.keys, self.tile.sequence, self.tile.kv_head, self.tile.keys)
    }

    /// The ledger's entry for the unit that holds a step's queries.
    pub fn entry(&self, step: Step) -> Entry {
        let Cta { numbering, ledger, .. } = self.cta;
        let first = numbering.first_entry(self.tile.sequence, self.tile.queries, step.head);
        ledger.entry(first + (step.first_query >> UNIT_ROWS.ilog2() as i32) * numbering.heads.value)
    }

    /// How many tiles of earlier keys visit a step's queries.
    pub fn predecessors(&self, step: Step) -> I32 {
        self.tile.rank - (self.extent.keys_of(step.first_query).start >> self.cta.layout.keys().ilog2() as i32)
    }

    pub fn step(&self, index: I32) -> Step {
        let group = self.cta.batch.group;
        let (run, member) = group.divide(index);
        let first_query = self.last_queries - run * self.cta.layout.queries() as i32;
        Step { head: self.tile.kv_head * group.value + member, first_query }
    }

    /// Starts copying what the `index`th step needs.
    fn load(&self, index: I32, stage: Stage) {
        let (cta, step) = (self.cta, self.step(index));
        let rows = Rows::of(cta.structure.queries, self.tile.sequence, step.head, self.tile.queries);
        for (loader, shape, to) in [(&cta.q, cta.shapes.q, stage.q), (&cta.dout, cta.shapes.dout, stage.dout)] {
            let team = Team::cta(cta.layout.threads());
            loader.load(team, shape.at(&to), loader.start(rows), step.first_query, rows.count);
        }
        let (offset, summary) = (thread_index() * CHUNK_BYTES, self.entry(step).summary());
        when(offset.lt(summary::BYTES as i32), || {
            copy_whole(CHUNK_BYTES as u32, stage.summary.0.plus(offset), summary.plus(offset.widen()), None);
        });
    }
}
