//! Attention on rows that are too deep for the other kernels' tiles: float32 of any width, and wide 16-bit heads.
//!
//! Every pass is a few [`Sweep`]s of one form. A CTA *owns* some queries or keys, and the other kind streams past it
//! in blocks. For each block it takes [`dots`] of its rows with the block's, turns them into weights, and [`blend`]s
//! the block's rows by those. Rows travel in pieces of some columns, so no width needs more room than another.

mod blend;
mod consumer;
mod dots;
mod engine;
mod loaders;
mod lone;
mod notes;
mod output;
mod relay;
mod softmax;
mod source;
pub mod split;
mod stream;
mod sweep;
mod tiles;
mod weighing;

use rapt_core::Operand;
use rapt_ptx::*;

pub use engine::Engine;
pub use sweep::{Owner, Role, Sum, Sweep, depth};

use super::bias_gradient::BiasGradient;
use super::dropout::Dropout;
use super::scores::Scores;
use super::{Call, Structure};
use notes::Notes;
use output::Output;
use relay::Relay;
use source::Source;
use tiles::Scheduler;

const WARPS_PER_GROUP: u32 = WARPGROUP / WARP;

/// What all of a CTA's warps share.
struct Cta<'a> {
    structure: &'a Structure,
    sweep: &'a Sweep,
    scheduler: Scheduler,
    /// For each side, the operand that the CTA owns, if it takes that side's dots, and the one that streams past.
    own: [Option<Source>; 2],
    streamed: [Option<Source>; 2],
    /// Holds all of a tile's own rows, if they stay.
    resident: Option<Ring>,
    /// The rings of pieces.
    rings: Vec<Ring>,
    notes: Option<Notes>,
    relay: Relay,
    scores: Scores,
    dbias: Option<BiasGradient>,
    dropout: Option<Dropout>,
    output: Output,
}

/// Generates the call's `index`th sweep.
pub fn generate(structure: &Structure, sweep: &Sweep, index: usize) -> Program<Call> {
    record("rapt_deep", sweep.threads(), 1, |parameters, shared| {
        let (cta, warp) = (Cta::declare(parameters, shared, structure, sweep, index), warp_index());
        admit_later_grids();
        when(thread_index().eq(0), || shared.initialise_barriers());
        sync_cta(sweep.threads());
        await_earlier_grids();
        let trade = sweep.traded_registers();
        let produce = || {
            trade.into_iter().for_each(|[producer, _]| shrink_registers(producer));
            cta.produce(warp);
        };
        let consume = || {
            trade.into_iter().for_each(|[_, consumer]| grow_registers(consumer));
            cta.consume(warp - WARPS_PER_GROUP as i32);
        };
        branch(warp.lt(WARPS_PER_GROUP as i32), produce, consume);
    })
}

impl<'a> Cta<'a> {
    fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &'a Structure,
        sweep: &'a Sweep,
        index: usize,
    ) -> Self {
        let (warps, rings) = (sweep.warpgroups() * WARPS_PER_GROUP, sweep.rings());
        let scores = Scores::declare(parameters, structure);
        let notes = Notes::declare(parameters, shared, structure, sweep, warps);
        let readers = warps + rings + u32::from(notes.is_some());
        let mut source = |side: usize, is_own: bool| Source::declare(parameters, structure, sweep, side, is_own);
        let has_dbias = sweep.roles.iter().any(|role| role.feeds_tables) && structure.has(Operand::DBias);
        Self {
            own: [0, 1].map(|side| sweep.has_dots(side).then(|| source(side, true))),
            streamed: [0, 1].map(|side| sweep.streams(side).then(|| source(side, false))),
            scheduler: Scheduler::declare(parameters, shared, structure, sweep, index, scores.sight, readers),
            resident: sweep.is_resident.then(|| Ring::new(shared, 1, sweep.resident_bytes(structure), warps)),
            rings: (0..rings)
                .map(|_| Ring::new(shared, sweep.slots, sweep.slot_bytes(structure), warps / rings))
                .collect(),
            relay: Relay::declare(shared, sweep),
            dbias: has_dbias.then(|| BiasGradient::declare(parameters, structure)),
            dropout: Dropout::declare(parameters, structure),
            output: Output::declare(parameters, structure, sweep),
            notes,
            scores,
            structure,
            sweep,
        }
    }

    fn own(&self, side: usize) -> &Source {
        self.own[side].as_ref().expect("the sweep takes this side's dots")
    }

    fn streamed(&self, side: usize) -> &Source {
        self.streamed[side].as_ref().expect("the sweep streams this side")
    }
}
