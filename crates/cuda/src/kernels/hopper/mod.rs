//! Attention on Hopper: a persistent CTA whose first warpgroup schedules and loads, and whose others compute.

mod consumer;
mod loaders;
mod output;
mod tiling;

use rapt_core::Operand;
use rapt_ptx::*;

pub use tiling::Tiling;

use super::addressing::Tiles;
use super::schedule::Scheduler;
use super::scores::Scores;
use super::{Call, Structure};
use output::Output;

/// Tiles that the scheduler may have announced at once.
const LOOKAHEAD: u32 = 3;
/// One warp each loads queries, keys and values.
const LOADERS: u32 = 3;
const WARPS_PER_GROUP: u32 = WARPGROUP / WARP;

/// A tensor, and the ring through which its tiles reach the consumers.
struct Feed {
    tiles: Tiles,
    ring: Ring,
}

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
    output: Output,
}

pub fn generate(structure: &Structure, tiling: Tiling) -> Program<Call> {
    record("rapt_forward", tiling.threads(), tiling.cluster, |parameters, shared| {
        let cta = Cta::declare(parameters, shared, structure, tiling);
        let sync = || if tiling.cluster > 1 { sync_cluster() } else { sync_cta(tiling.threads()) };
        let warp = warp_index();
        admit_later_grids();
        when(thread_index().eq(0), || shared.initialise_barriers());
        sync();

        let registers = tiling.registers();
        branch(
            warp.lt(WARPS_PER_GROUP as i32),
            || {
                registers.inspect(|registers| shrink_registers(registers.producer));
                branch(warp.eq(0), || cta.scheduler.run(), || when(elect(), || cta.load(warp - 1)));
            },
            || {
                registers.inspect(|registers| grow_registers(registers.consumer));
                cta.consume(warp - WARPS_PER_GROUP as i32);
            },
        );
        if tiling.cluster > 1 {
            // A CTA must outlive the arrivals that its peer sends it.
            sync_cluster();
        }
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
            tiles: Tiles::declare(parameters, Operand::Q, shapes.q, 1),
            ring: Ring::several(shared, tiling.consumers, tiling.q_slots, shapes.q.bytes(), WARPS_PER_GROUP),
        };
        let [k, v] = [(Operand::K, shapes.k), (Operand::V, shapes.v)].map(|(operand, shape)| Feed {
            tiles: Tiles::declare(parameters, operand, shape, tiling.cluster),
            ring: Ring::clustered(shared, tiling.cluster, tiling.stages, shape.bytes(), consumer_warps),
        });
        let readers = consumer_warps + LOADERS;
        Self {
            structure,
            tiling,
            q,
            k,
            v,
            scheduler: Scheduler::declare(parameters, shared, structure, tiling.crew(), LOOKAHEAD, readers),
            scores: Scores::declare(parameters, structure),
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
