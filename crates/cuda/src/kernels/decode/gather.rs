//! Adds up the partials of a CTA's warps, and passes the sums on. An *item* is one vector of one of the unit's rows.

use rapt_ptx::device::CLUSTER_SIZES;
use rapt_ptx::*;

use super::{Buffers, Decoding, ROWS, Sharing};
use crate::kernels::partial::{Fold, Layout, Mass, Partials, VECTOR_BYTES, masses, weighted_sum};
use crate::kernels::results::Results;
use crate::kernels::schedule::Unit;
use crate::kernels::scores::remaining_scale;
use crate::kernels::softmax::{Scale, Totals};
use crate::kernels::{Call, Structure};

const MASS_BYTES: i32 = 8;

/// The most items that a CTA of a cluster is sent. .
fn inbox_items(structure: &Structure) -> i32 {
    ROWS as i32 * Layout::of(structure.v_width).vectors
}

pub fn inbox_bytes(structure: &Structure) -> u32 {
    ((inbox_items(structure) * (VECTOR_BYTES + MASS_BYTES)) as u32).next_multiple_of(SharedMemory::ALIGNMENT)
}

pub struct Gather {
    results: Results,
    layout: Layout,
    scale: Scale,
    buffers: Buffers,
    warps: i32,
    meeting: Meeting,
}

/// Where the pieces of a split tile meet.
enum Meeting {
    /// Each CTA owns an equal share of the items. Its inbox has their vectors from each CTA in turn, and then their masses.
    Cluster { vectors: Shared, masses: Shared, full: Barrier, shift: I32, items_each: Divisor },
    /// Each CTA has two entries: for a tile that an earlier one began, and for one that a later one ends.
    Workspace(Partials),
}

impl Gather {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        decoding: Decoding,
        buffers: Buffers,
    ) -> Self {
        let layout = Layout::of(structure.v_width);
        let meeting = match decoding.sharing {
            Sharing::Cluster(_) => {
                let vectors = shared.reserve(inbox_bytes(structure));
                let items = move |call: &Call| {
                    (call.problem().query_slots() as u32 * layout.vectors as u32) << call.grid(0).packing
                };
                Meeting::Cluster {
                    vectors,
                    masses: vectors.plus(inbox_items(structure) * VECTOR_BYTES),
                    full: shared.barriers(&[1]),
                    shift: parameters.scalar(|call| call.grid(0).cluster().ilog2() as i32),
                    items_each: parameters.divisor(move |call| items(call).div_ceil(call.grid(0).cluster()) as i32),
                }
            }
            Sharing::Runs(_) => Meeting::Workspace(Partials::declare(parameters, structure.v_width, 2)),
        };
        let (results, scale) = (Results::declare(parameters, structure), remaining_scale(parameters, structure));
        Self { results, layout, scale, buffers, warps: decoding.warps as i32, meeting }
    }

    /// What a CTA does before its first piece.
    pub fn open(&self, shared: &SharedMemory) {
        match &self.meeting {
            Meeting::Cluster { shift, .. } => when(shift.gt(0), || {
                when(thread_index().eq(0), || shared.initialise_barriers());
                sync_warp();
                arrive_in_cluster();
            }),
            Meeting::Workspace(partials) => when(thread_index().eq(0), || {
                await_earlier_grids();
                (0..2).for_each(|entry| Unit::store_none(partials.entry(cta_index() * 2 + entry)));
            }),
        }
        sync_warp();
    }

    /// Every warp calls it with what it has found.
    pub fn deliver(&self, unit: Unit, out: &Accumulator, totals: Totals) {
        self.leave(unit, out, totals);
        sync_cta(self.warps as u32 * WARP);
        let (is_split, items) = (unit.pieces().gt(1), unit.rows() * self.layout.vectors);
        await_earlier_grids();
        when(is_split, || match &self.meeting {
            Meeting::Cluster { .. } => await_cluster(),
            Meeting::Workspace(partials) => when(thread_index().eq(0), || unit.store(partials.entry(unit.entry()))),
        });
        for_each(thread_index(), items, self.warps * WARP as i32, |item| {
            let (fold, sums) = self.add_warps(item);
            branch(is_split, || self.pass_on(unit, item, fold.partial(sums)), || self.write(unit, item, fold, sums));
        });
        sync_warp();
        match self.meeting {
            Meeting::Cluster { .. } => when(is_split, || self.add_inbox(unit)),
            Meeting::Workspace(_) => sync_cta(self.warps as u32 * WARP),
        }
    }

    /// Leaves the warp's rows in its buffer, as they are. What would normalise each follows its mass.
    fn leave(&self, unit: Unit, out: &Accumulator, totals: Totals) {
        let (rows, buffer) = ([0, 1].map(Accumulator::row_in_warp), self.buffers.of(warp_index()));
        let is_padding = rows.map(|row| unit.query_of(row).ge(unit.queries().len) & row.lt(unit.rows()));
        totals.clear_blank_rows(out, is_padding, || unit.is_faulty().select(f32::NAN, 0.0));
        for (index, [reference, log_sum]) in masses(totals).into_iter().enumerate() {
            when(rows[index].lt(unit.rows()), || {
                let partial = buffer.plus(rows[index] * self.layout.stride());
                let (first, factor) = (partial.plus(Layout::first_offset(0)), totals.factors[index]);
                Layout::vectors_of(&out.row(index)).for_each(|(at, vector)| first.plus(at).store_all(&vector));
                when((lane() & 3).eq(0), || {
                    partial.plus(self.layout.mass_offset()).store_all(&[reference, log_sum, factor, factor])
                });
            });
        }
    }

    fn add_warps(&self, item: I32) -> (Fold, [F32; 4]) {
        let (row, vector) = self.split(item);
        let load = |offset: I32| {
            let offset = row * self.layout.stride() + offset;
            (0..self.warps).map(|warp| self.buffers.of(warp).plus(offset).load_all::<f32, 4>()).collect::<Vec<_>>()
        };
        let (ends, vectors) = (load(var(self.layout.mass_offset())), load(vector * VECTOR_BYTES));
        let (fold, weights) = Fold::of(self.scale, &ends.iter().map(|end| [end[0], end[1]]).collect::<Vec<_>>());
        (fold, weighted_sum(vectors, weights.into_iter().zip(ends).map(|(weight, end)| weight * end[2])))
    }

    /// Adds up and writes the CTA's items.
    fn add_inbox(&self, unit: Unit) {
        let Meeting::Cluster { vectors, masses, full, shift, items_each } = self.meeting else { return };
        let first = unit.piece() * items_each.value;
        let own = (unit.rows() * self.layout.vectors - first).min(items_each.value);
        when(thread_index().eq(0) & own.gt(0), || {
            full.arrive_expecting(((own << shift) * (VECTOR_BYTES + MASS_BYTES)).cast::<u32>())
        });
        for size in CLUSTER_SIZES.into_iter().filter(|size| size.is_power_of_two()).map(|size| size as i32) {
            when(unit.pieces().eq(size), || {
                for_each(thread_index(), own, self.warps * WARP as i32, |index| {
                    let places: Vec<_> = (0..size).map(|rank| items_each.value * rank + index).collect();
                    full.wait(0);
                    let masses: Vec<Mass> =
                        places.iter().map(|&place| masses.plus(place * MASS_BYTES).load_all()).collect();
                    let (fold, weights) = Fold::of(self.scale, &masses);
                    let vectors = places.iter().map(|&place| vectors.plus(place * VECTOR_BYTES).load_all());
                    self.write(unit, first + index, fold, weighted_sum(vectors, weights));
                })
            });
        }
    }

    fn pass_on(&self, unit: Unit, item: I32, (mass, values): (Mass, [F32; 4])) {
        match &self.meeting {
            Meeting::Cluster { vectors, masses, full, items_each, .. } => {
                let (owner, index) = items_each.divide(item);
                let place = unit.piece() * items_each.value + index;
                Remote::new(vectors.plus(place * VECTOR_BYTES), *full, owner).send(0, &values);
                Remote::new(masses.plus(place * MASS_BYTES), *full, owner).send(0, &mass);
            }
            Meeting::Workspace(partials) => {
                let (row, vector) = self.split(item);
                let partial = partials.row(unit.entry(), row);
                partial.plus((vector * VECTOR_BYTES).widen()).store_all(&values);
                when(vector.eq(0), || partial.plus(i64::from(self.layout.mass_offset())).store_all(&mass));
            }
        }
    }

    fn write(&self, unit: Unit, item: I32, fold: Fold, sums: [F32; 4]) {
        let (row, vector) = self.split(item);
        fold.write(&self.results, self.results.row(unit, row), &[(vector, sums)]);
    }

    /// An item's row and vector.
    fn split(&self, item: I32) -> (I32, I32) {
        Divisor::constant(self.layout.vectors).divide(item)
    }
}
