//! The backward pass: a CTA holds a tile of keys and values, and streams the units of queries that see them past it.
//!
//! Scores are computed transposed, so that each consumer sums dK and dV for its own 64 keys in registers. A unit's dQ
//! is a sum over key tiles, which [`courier`]s hand from CTA to CTA.

mod consumer;
mod courier;
mod dq;
mod gradient;
mod itinerary;
mod loaders;
mod mirror;
mod order;
mod outbox;
mod record;
mod runs;
mod scoring;
mod solo;
mod step;
mod sweep;
mod tables;
mod tiles;

use rapt_core::Operand;
use rapt_ptx::*;

pub use order::Skew;
pub use runs::Runs;
pub use sweep::{Sweep, Timing};

use super::{Feed, WARPS_PER_GROUP};
use crate::kernels::addressing::Tiles;
use crate::kernels::bias_gradient::BiasGradient;
use crate::kernels::dropout::{self, Dropout};
use crate::kernels::ledger::Ledger;
use crate::kernels::scores::Scores;
use crate::kernels::sparsity::stencils::Stencils;
use crate::kernels::{Call, Structure};
use mirror::Mirror;
use outbox::Outbox;
use solo::Solo;
use sweep::Shapes;
use tables::Tables;
use tiles::Scheduler;

/// What all of a CTA's warps share.
struct Cta<'a> {
    structure: &'a Structure,
    sweep: Sweep,
    shapes: Shapes,
    scheduler: Scheduler,
    k: Feed,
    /// Absent if only dV is wanted.
    v: Option<Feed>,
    /// A slot holds a unit's queries, and then its rows of dO.
    q: Feed,
    dout: Tiles,
    /// The summary of the unit in each of those slots or, in a solo sweep, of each unit of two streams.
    summaries: Shared,
    solo: Option<Solo<'a>>,
    ledger: Ledger,
    /// Comes free when the loader turns to the latest tile's step that has `lead` more after it.
    pace: Ring,
    lead: I32,
    /// The gradients of a step's scores, on their way to whoever computes dQ.
    ds: Option<Ring>,
    outbox: Outbox,
    /// The most tiles that one waits for before it adds to a unit's sum.
    patience: I32,
    scores: Scores,
    tables: Tables,
    stencils: Option<Stencils>,
    /// The gradient of the bias leaves through one of these, if it is wanted.
    dbias: Option<BiasGradient>,
    mirror: Option<Mirror>,
    dropout: Option<Dropout>,
    /// Dropout's. The gradients of the scores are divided by it, which spares each a product.
    gain: F32,
}

/// Generates the call's `index`th sweep.
pub fn generate(structure: &Structure, sweep: Sweep, index: usize) -> Program<Call> {
    let crew = sweep.crew(structure);
    record("rapt_backward", crew.threads(), 1, |parameters, shared| {
        let cta = Cta::declare(parameters, shared, structure, sweep, index);
        let produce = |warp: I32| {
            let copy = || branch(warp.eq(1), || cta.load(), || when(elect(), || cta.send(warp - 2)));
            branch(warp.eq(0), || cta.schedule(), copy);
        };
        crew.assign_roles(shared, [&produce, &|warp| cta.consume(warp), &|warp| cta.assist(warp)]);
    })
}

impl<'a> Cta<'a> {
    fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &'a Structure,
        sweep: Sweep,
        index: usize,
    ) -> Self {
        let (shapes, warps) = (sweep.shapes(structure), sweep.sharers() * WARPS_PER_GROUP);
        let all_warps = warps + WARPS_PER_GROUP * u32::from(sweep.has_assistant);
        let has_one_reader = sweep.has_assistant || sweep.chunks(structure).len() == 1;
        let ds_readers =
            if has_one_reader { WARPS_PER_GROUP } else { warps } + u32::from(sweep.mirrors_bias) * Sweep::CONSUMERS;
        let mut feed = |operand, shape: TileShape, slots, bytes| Feed {
            tiles: Tiles::declare(parameters, operand, shape),
            ring: Ring::new(shared, slots, bytes, if operand == Operand::K { all_warps } else { warps }),
        };
        Self {
            k: feed(Operand::K, shapes.k, sweep.key_slots, shapes.k.bytes()),
            v: sweep.needs_ds().then(|| feed(Operand::V, shapes.v, sweep.value_slots(), shapes.v.bytes())),
            q: feed(Operand::Q, shapes.q, sweep.stages, shapes.q.bytes() + shapes.dout.bytes()),
            dout: Tiles::declare(parameters, Operand::DOut, shapes.dout),
            summaries: shared.reserve(sweep.summary_bytes()),
            solo: sweep.is_solo.then(|| Solo::declare(parameters, shared, structure, sweep)),
            lead: parameters.scalar(move |call| call.grid(index).lead),
            ledger: Ledger::declare(parameters),
            pace: Ring::new(shared, 1, 0, 1),
            ds: sweep.dq.then(|| Ring::written_by(warps, shared, sweep.ds_slots, shapes.ds.bytes(), ds_readers)),
            outbox: Outbox::declare(parameters, shared, structure, sweep),
            patience: parameters.scalar(|call| if call.problem().deterministic { i32::MAX } else { 1 }),
            scheduler: Scheduler::declare(
                parameters,
                shared,
                structure,
                sweep,
                index,
                all_warps - warps + Sweep::CONSUMERS * WARPS_PER_GROUP + 1 + Sweep::CONSUMERS,
            ),
            scores: Scores::declare(parameters, structure),
            tables: Tables::declare(parameters, shared, structure, sweep),
            stencils: Stencils::declare(parameters, structure),
            dbias: (sweep.dbias && structure.has(Operand::DBias) && !sweep.mirrors_bias)
                .then(|| BiasGradient::declare(parameters, structure)),
            mirror: sweep.mirrors_bias.then(|| Mirror::declare(parameters, shapes.ds)),
            dropout: Dropout::declare(parameters, structure),
            gain: dropout::declare_gain(parameters),
            structure,
            sweep,
            shapes,
        }
    }
}
