//! Where a unit's rows go. Each warp stores its own 16, so none waits for another.

use rapt_core::Operand;
use rapt_ptx::*;

use super::Tiling;
use super::exchange::Exchange;
use crate::kernels::addressing::{Rows, Tiles};
use crate::kernels::delivery::{Delivery, Seat};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::partial::{Partials, masses};
use crate::kernels::schedule::{Split, Unit};
use crate::kernels::softmax::{Scale, Totals};
use crate::kernels::{Call, Structure};

/// Where the pieces of a split tile meet.
enum Meeting {
    Cluster(Exchange),
    Workspace(Partials),
}

pub struct Output {
    delivery: Delivery,
    /// A buffer for each warp, through which the copy engine stores units of one head.
    staging: Option<(Tiles, Shared)>,
    meeting: Option<Meeting>,
}

impl Output {
    /// The buffers from `rings` on are free once all consumers are done with them.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        tiling: Tiling,
        rings: Shared,
        scale: Scale,
    ) -> Self {
        let (shape, warps) = (tiling.shapes(structure).out, tiling.consumers * WARPS_PER_GROUP);
        Self {
            delivery: Delivery::declare(parameters, structure),
            staging: (tiling.staged_panels > 0)
                .then(|| (Tiles::declare(parameters, Operand::Out, shape), shared.reserve(warps * shape.bytes()))),
            meeting: match tiling.split {
                Split::Never => None,
                Split::Cluster(_) => {
                    Some(Meeting::Cluster(Exchange::declare(parameters, shared, structure, tiling, rings, scale)))
                }
                Split::Workspace(_) => {
                    Some(Meeting::Workspace(Partials::declare(parameters, structure.v_width, tiling.consumers)))
                }
            },
        }
    }

    pub fn warm(&self) {
        self.staging.iter().for_each(|(tiles, _)| tiles.warm());
    }

    /// Normalises the warp's rows and passes them on.
    pub fn deliver(&self, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
        let (delivery, store) = (&self.delivery, || self.store(unit, seat, out, totals));
        let Some(meeting) = &self.meeting else { return store() };
        branch(unit.pieces().uniform().eq(1), store, || match meeting {
            Meeting::Cluster(exchange) => {
                arrive_in_cluster();
                delivery.normalise(unit, seat, out, totals);
                exchange.combine(&delivery.results, unit, seat, out, masses(totals));
            }
            Meeting::Workspace(partials) => delivery.save(partials, unit, seat, out, totals),
        });
    }

    /// Shared memory must outlive the copies out of it.
    pub fn finish(&self) {
        if self.staging.is_some() {
            await_store_sources();
        }
    }

    fn store(&self, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
        let results = &self.delivery.results;
        self.delivery.store(unit, seat, out, totals, |direct| {
            let Some((tiles, buffers)) = &self.staging else { return direct() };
            let staged = || {
                let (buffer, columns) = (buffers.plus(seat.warp * tiles.shape.bytes() as i32), tiles.shape.columns);
                let (rows, first) = (results.row(unit, seat.first_row).rows, unit.query_of(seat.first_row));
                for (column, part) in (0..).step_by(columns as usize).zip(out.split(columns)) {
                    store_through(buffer, tiles, &part.round(results.half), rows, first, column);
                }
            };
            if self.meeting.is_some() { branch(unit.packing().uniform().eq(0), staged, direct) } else { staged() }
        });
    }
}

/// Stores some columns of a warp's 16 rows through its own `buffer`.
///
/// The warp must call [`await_store_sources`] before it ends.
fn store_through(buffer: Shared, tiles: &Tiles, part: &Fragments, rows: Rows, first_row: I32, first_column: u32) {
    let tile = TileShape { columns: part.columns(), ..tiles.shape }.at(&buffer);
    await_store_sources();
    sync_warp();
    tile.write(var(0), part);
    sync_warp();
    when(elect(), || {
        tiles.store(tile, rows, first_row, first_column as i32);
        commit_stores();
    });
}
