//! Where a unit's rows go. Each warp stores its own 16, so none waits for another.

use rapt_core::Operand;
use rapt_ptx::*;

use super::Tiling;
use super::consumer::Seat;
use super::exchange::Exchange;
use crate::kernels::addressing::{Rows, Tiles};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::partial::{Layout, Partials, masses};
use crate::kernels::results::Results;
use crate::kernels::schedule::{Split, Unit};
use crate::kernels::softmax::{Scale, Totals};
use crate::kernels::{Call, Structure};

/// Where the pieces of a split tile meet.
enum Meeting {
    Cluster(Exchange),
    Workspace(Partials),
}

pub struct Output {
    results: Results,
    /// A buffer for each warp, through which the copy engine stores units of one head.
    staging: Option<(Tiles, Shared)>,
    meeting: Option<Meeting>,
    may_be_faulty: bool,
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
            results: Results::declare(parameters, structure),
            staging: (tiling.staged_panels > 0)
                .then(|| (Tiles::declare(parameters, Operand::Out, shape), shared.reserve(warps * shape.bytes()))),
            meeting: match tiling.split {
                Split::Never => None,
                Split::Cluster(_) => Some(Meeting::Cluster(Exchange::declare(shared, structure, tiling, rings, scale))),
                Split::Workspace(_) => {
                    Some(Meeting::Workspace(Partials::declare(parameters, structure.v_width, tiling.consumers)))
                }
            },
            may_be_faulty: !structure.is_dense(),
        }
    }

    pub fn warm(&self) {
        self.staging.iter().for_each(|(tiles, _)| tiles.warm());
    }

    /// Normalises the warp's rows and passes them on. Padding, and rows that saw no key, get zeros.
    pub fn deliver(&self, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
        let Some(meeting) = &self.meeting else { return self.store(unit, seat, out, totals) };
        let share = || {
            if let Meeting::Cluster(_) = meeting {
                arrive_in_cluster();
            }
            self.clear_blank_rows(unit, seat, out, totals);
            out.scale_rows(totals.factors);
            match meeting {
                Meeting::Cluster(exchange) => exchange.combine(&self.results, unit, seat, out, masses(totals)),
                Meeting::Workspace(partials) => save(partials, unit, seat, out, totals),
            }
        };
        branch(unit.pieces().uniform().eq(1), || self.store(unit, seat, out, totals), share);
    }

    /// Shared memory must outlive the copies out of it.
    pub fn finish(&self) {
        if self.staging.is_some() {
            await_store_sources();
        }
    }

    fn clear_blank_rows(&self, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
        let is_padding = |row| unit.query_of(seat.row(row)).ge(unit.queries().len);
        let is_padding = [0, 1].map(|row| self.results.queries.used.map_or(var(false), |_| is_padding(row)));
        let filler = || if self.may_be_faulty { unit.is_faulty().select(f32::NAN, 0.0) } else { var(0.0) };
        totals.clear_blank_rows(out, is_padding, filler);
    }

    fn store(&self, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
        let (results, first) = (&self.results, unit.query_of(seat.first_row));
        when(first.lt(unit.queries().room).any_in_warp(), || {
            self.clear_blank_rows(unit, seat, out, totals);
            let totals = results.finish_totals(unit, [0, 1].map(|index| seat.row(index)), totals);
            out.scale_rows(totals.factors);
            let direct = || {
                for index in 0..2 {
                    let row = results.row(unit, seat.row(index));
                    when(row.exists, || results.write_elements(row, seat.columns.start, &out.row(index)));
                }
            };
            match &self.staging {
                None => direct(),
                Some((tiles, buffers)) => {
                    let staged = || {
                        let buffer = buffers.plus(seat.warp * tiles.shape.bytes() as i32);
                        let rows = results.row(unit, seat.first_row).rows;
                        for (column, part) in
                            (0..).step_by(tiles.shape.columns as usize).zip(out.split(tiles.shape.columns))
                        {
                            store_through(buffer, tiles, &part.round(results.half), rows, first, column);
                        }
                    };
                    if self.meeting.is_some() {
                        branch(unit.packing().uniform().eq(0), staged, direct)
                    } else {
                        staged()
                    }
                }
            }
            if seat.columns.start == 0 {
                let row = results.row(unit, Totals::own_row([0, 1].map(|index| seat.row(index))));
                when((lane() & 2).eq(0) & row.exists, || results.write_statistics(row, totals.statistics()));
            }
        });
    }
}

/// Writes the warp's rows to the unit's entry.
fn save(partials: &Partials, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
    for (index, mass) in masses(totals).into_iter().enumerate() {
        when(seat.row(index).lt(unit.rows()), || {
            let partial = partials.row(unit.entry(), seat.row(index));
            let first = partial.plus(Layout::first_offset(seat.columns.start).widen());
            Layout::vectors_of(&out.row(index)).for_each(|(at, vector)| first.plus(i64::from(at)).store_all(&vector));
            if seat.columns.start == 0 {
                when((lane() & 3).eq(0), || partial.plus(i64::from(partials.layout.mass_offset())).store_all(&mass));
            }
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
        tiles.store(tile, rows, first_row, first_column);
        commit_stores();
    });
}
