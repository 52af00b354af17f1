//! The backward pass: a CTA holds a tile of keys and values, and copies the queries that see them past it.
//!
//! In each *step*, all warps compute transposed weights and their gradients into shared memory. Half of them then add
//! to dV and the others to dK, both in registers, and all add their part of dQ to the ledger. A last kernel rounds that.

mod gradients;
mod itinerary;
mod layout;
mod step;
mod tile;

use rapt_core::{Operand, Span};
use rapt_ptx::*;

pub use gradients::generate_rounding;
pub use layout::Layout;

use super::loader::Loader;
use super::reserve;
use crate::kernels::bias_gradient::BiasGradient;
use crate::kernels::dropout::{self, Dropout};
use crate::kernels::ledger::{Ledger, Numbering};
use crate::kernels::schedule::{Batch, Lockstep, ragged};
use crate::kernels::scores::Scores;
use crate::kernels::sparsity::Sparsity;
use crate::kernels::{Call, Structure};
use gradients::Gradient;
use layout::Shapes;

/// What all of a CTA's warps share.
struct Cta<'a> {
    structure: &'a Structure,
    layout: Layout,
    shapes: Shapes,
    batch: Batch,
    numbering: Numbering,
    ledger: Ledger,
    k: (Loader, Shared),
    v: (Loader, Shared),
    /// A stage holds a step's queries, and then its rows of dO.
    q: Loader,
    dout: Loader,
    stages: Shared,
    /// The summary of each stage's unit.
    summaries: Shared,
    /// A step's weights and the gradients of its scores, with a row for each key.
    p: Shared,
    ds: Shared,
    dk: Option<Gradient>,
    dv: Option<Gradient>,
    /// Whether tiles add to dQ in the order of their keys.
    keeps_order: Pred,
    scores: Scores,
    sparsity: Option<Sparsity>,
    dbias: Option<BiasGradient>,
    dropout: Option<Dropout>,
    /// Dropout's. The gradients of the scores are divided by it, which spares each a product.
    gain: F32,
}

pub fn generate(structure: &Structure, layout: Layout) -> Program<Call> {
    record("rapt_backward", layout.threads(), 1, |parameters, shared| {
        let cta = Cta::declare(parameters, shared, structure, layout);
        let order = ragged::Order::declare(parameters, structure, 0).in_step(Lockstep::new(shared, layout.threads()));
        admit_later_grids();
        let tiles = |_, keys: Span<I32>| Divisor::constant(layout.keys() as i32).divide_up(keys.len);
        order.each(&cta.batch, tiles, |tile| cta.differentiate(&tile));
    })
}

impl<'a> Cta<'a> {
    fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &'a Structure,
        layout: Layout,
    ) -> Self {
        let [k, v, stages, summaries, p, ds] = layout.buffers(structure).map(|bytes| reserve(shared, bytes));
        let [dk, dv] = [Operand::DK, Operand::DV].map(|operand| Gradient::declare(parameters, structure, operand));
        Self {
            structure,
            layout,
            shapes: layout.shapes(structure),
            batch: Batch::declare(parameters, structure),
            numbering: Numbering::declare(parameters, structure),
            ledger: Ledger::declare(parameters),
            k: (Loader::of(parameters, structure, Operand::K, structure.qk_width), k),
            v: (Loader::of(parameters, structure, Operand::V, structure.v_width), v),
            q: Loader::of(parameters, structure, Operand::Q, structure.qk_width),
            dout: Loader::of(parameters, structure, Operand::DOut, structure.v_width),
            stages,
            summaries,
            p,
            ds,
            dk,
            dv,
            keeps_order: parameters.scalar(|call| i32::from(call.problem().deterministic)).gt(0),
            scores: Scores::declare(parameters, structure),
            sparsity: Sparsity::declare(parameters, structure),
            dbias: structure.has(Operand::DBias).then(|| BiasGradient::declare(parameters, structure)),
            dropout: Dropout::declare(parameters, structure),
            gain: dropout::declare_gain(parameters),
        }
    }
}
