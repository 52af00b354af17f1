//! The forward pass: a CTA holds one or two units of queries, and copies their keys and values past them.

mod blocks;
mod layout;
mod rows;

use rapt_core::Operand;
use rapt_ptx::*;

pub use layout::Layout;

use super::loader::{Loader, Team};
use super::reserve;
use crate::Tiling;
use crate::kernels::addressing::Rows;
use crate::kernels::delivery::Delivery;
use crate::kernels::dropout::Dropout;
use crate::kernels::partial::Partials;
use crate::kernels::schedule::{Scheduler, Split, UNIT_ROWS};
use crate::kernels::scores::Scores;
use crate::kernels::segments::Segments;
use crate::kernels::tiling::Part;
use crate::kernels::{Call, Structure};
use blocks::Blocks;

/// What all of a CTA's warps share.
struct Cta<'a> {
    layout: Layout<'a>,
    scheduler: Scheduler,
    /// The units' queries, one under another.
    q: Shared,
    q_parts: Vec<(Loader, Part)>,
    blocks: Blocks<'a>,
    scores: Scores,
    dropout: Option<Dropout>,
    segments: Option<Segments>,
    delivery: Delivery,
    partials: Option<Partials>,
}

pub fn generate(structure: &Structure, tiling: Tiling) -> Program<Call> {
    let layout = Layout { structure, tiling };
    record("rapt_forward", layout.threads(), tiling.residents, |parameters, shared| {
        let cta = Cta::declare(parameters, shared, layout);
        admit_later_grids();
        await_earlier_grids();
        cta.scheduler.run_with(|tile| cta.attend(tile));
    })
}

impl<'a> Cta<'a> {
    fn declare(parameters: &mut Parameters<Call>, shared: &mut SharedMemory, layout: Layout<'a>) -> Self {
        let Layout { structure, tiling } = layout;
        let parts = tiling.parts(structure, layout.q(), [Operand::Qv, Operand::Q]).into_iter();
        Self {
            layout,
            q_parts: parts.map(|part| (Loader::of(parameters, structure, part.operand, part.width), part)).collect(),
            scheduler: Scheduler::declare_in_step(parameters, shared, structure, tiling.division(), layout.threads()),
            q: reserve(shared, layout.q().bytes()),
            blocks: Blocks::declare(parameters, shared, layout),
            scores: Scores::declare(parameters, structure),
            dropout: Dropout::declare(parameters, structure),
            segments: structure.batch_invariant.then(|| Segments::declare(parameters, structure, tiling)),
            delivery: Delivery::declare(parameters, structure),
            partials: (tiling.split != Split::Never)
                .then(|| Partials::declare(parameters, structure.v_width, tiling.consumers)),
        }
    }

    /// Starts copying the queries of the tile announced at `tile`.
    fn load_queries(&self, tile: &Shared) {
        let Layout { structure, tiling } = self.layout;
        for index in 0..tiling.consumers as i32 {
            let unit = self.scheduler.unit(tile, index);
            let rows = Rows::of(structure.queries, unit.sequence(), unit.head(), unit.queries());
            for (loader, part) in &self.q_parts {
                let (start, to) = (loader.start(rows), self.q.plus(part.offset));
                let to = part.shape.at(&to).rows_from(var(index * UNIT_ROWS));
                loader.gather(Team::cta(self.layout.threads()), to, UNIT_ROWS as u32, |row| {
                    let (query, further_heads) = (unit.query_of(row), unit.head_of(row) - rows.head);
                    let from = loader.token(start, query).plus(further_heads.widen() * loader.elements.stride(1));
                    (from, query.ge(rows.count))
                });
            }
        }
    }
}
