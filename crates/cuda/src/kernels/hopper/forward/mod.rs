//! The forward pass: a CTA holds a few units of queries, and streams their keys and values past them.

mod consumer;
mod loaders;
mod output;
mod tiling;

use rapt_core::Operand;
use rapt_ptx::*;

pub use tiling::Tiling;

use super::{Feed, LOOKAHEAD, WARPS_PER_GROUP};
use crate::kernels::addressing::Tiles;
use crate::kernels::dropout::Dropout;
use crate::kernels::schedule::Scheduler;
use crate::kernels::scores::Scores;
use crate::kernels::{Call, Structure};
use output::Output;

/// One warp each loads queries, keys and values.
const LOADERS: u32 = 3;

/// What all of a CTA's warps share.
struct Cta<'a> {
    structure: &'a Structure,
    tiling: Tiling,
    scheduler: Scheduler,
    /// The first consumer's ring; each has its own.
    q: Feed,
    k: Feed,
    v: Feed,
    scores: Scores,
    dropout: Option<Dropout>,
    output: Output,
}

pub fn generate(structure: &Structure, tiling: Tiling) -> Program<Call> {
    record("rapt_forward", tiling.crew().threads(), 1, |parameters, shared| {
        let cta = Cta::declare(parameters, shared, structure, tiling);
        let produce = |warp: I32| branch(warp.eq(0), || cta.scheduler.run(), || when(elect(), || cta.load(warp - 1)));
        tiling.crew().assign_roles(shared, [&produce, &|warp| cta.consume(warp), &|_| {}]);
    })
}

impl<'a> Cta<'a> {
    fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &'a Structure,
        tiling: Tiling,
    ) -> Self {
        let (shapes, consumer_warps) = (tiling.shapes(structure), tiling.consumers * WARPS_PER_GROUP);
        let q = Feed {
            tiles: Tiles::declare(parameters, Operand::Q, shapes.q),
            ring: Ring::several(shared, tiling.consumers, tiling.q_slots, shapes.q.bytes(), WARPS_PER_GROUP),
        };
        let [k, v] = [(Operand::K, shapes.k), (Operand::V, shapes.v)].map(|(operand, shape)| Feed {
            tiles: Tiles::declare(parameters, operand, shape),
            ring: Ring::new(shared, tiling.stages, shape.bytes(), consumer_warps),
        });
        let readers = consumer_warps + LOADERS;
        Self {
            structure,
            tiling,
            q,
            k,
            v,
            scheduler: Scheduler::declare(parameters, shared, structure, tiling.consumers, LOOKAHEAD, readers),
            scores: Scores::declare(parameters, structure),
            dropout: Dropout::declare(parameters, structure),
            output: Output::declare(
                parameters,
                shared,
                structure,
                (tiling.staged_panels > 0).then_some(shapes.out),
                consumer_warps,
            ),
        }
    }

    /// Runs `body` on the first key of each block from `start` up to `end`.
    fn each_block(&self, start: impl Value<i32>, end: I32, body: impl FnOnce(I32)) {
        for_each(start, end, self.tiling.block_keys as i32, body);
    }
}
