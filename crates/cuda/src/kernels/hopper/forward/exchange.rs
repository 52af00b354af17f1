//! Adding up partials inside a cluster. Rows are dealt round its CTAs, each of which is sent all partials of its rows.

use rapt_ptx::device::CLUSTER_SIZES;
use rapt_ptx::*;

use super::Tiling;
use crate::kernels::delivery::Seat;
use crate::kernels::partial::{Fold, Layout, Mass, VECTOR_BYTES, weighted_sum};
use crate::kernels::results::Results;
use crate::kernels::schedule::{UNIT_ROWS, Unit};
use crate::kernels::softmax::Scale;
use crate::kernels::{Call, Structure};

/// An inbox for each unit: the partials from CTA 0, then from CTA 1, and so on. They take the place of the rings.
pub struct Exchange {
    inboxes: Shared,
    full: Barrier,
    layout: Layout,
    scale: Scale,
    /// The threads that compute a unit.
    threads: i32,
    size: Divisor,
    rows_each: I32,
}

/// The most rows that a CTA of a cluster of this size owns.
fn rows_each(size: u32) -> i32 {
    (UNIT_ROWS as u32).div_ceil(size) as i32
}

fn inbox_rows() -> i32 {
    CLUSTER_SIZES.into_iter().fold(0, |most, size| most.max(size as i32 * rows_each(size)))
}

impl Exchange {
    pub fn inbox_bytes(structure: &Structure) -> u32 {
        (inbox_rows() * Layout::of(structure.v_width).stride()) as u32
    }

    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        tiling: Tiling,
        rings: Shared,
        scale: Scale,
    ) -> Self {
        Self {
            inboxes: rings,
            size: parameters.divisor(|call| call.grid(0).cluster() as i32),
            rows_each: parameters.scalar(|call| rows_each(call.grid(0).cluster())),
            full: shared.barriers(&vec![1; tiling.consumers as usize]),
            layout: Layout::of(structure.v_width),
            scale,
            threads: (WARPGROUP as usize * tiling.columns(structure).len()) as i32,
        }
    }

    /// Sends the warp's rows, and writes the results of the CTA's. All consumers have arrived in the cluster.
    pub fn combine(&self, results: &Results, unit: Unit, seat: &Seat, out: &Accumulator, masses: [Mass; 2]) {
        let (rank, size, rows, stride) = (unit.piece(), self.size.value, unit.rows(), self.layout.stride());

        let (inbox, full) = (self.inboxes.plus(seat.unit * (inbox_rows() * stride)), self.full.nth(seat.unit));
        let thread = (thread_index() - WARPGROUP as i32) & (self.threads - 1);
        let own_rows = self.size.divide_up(rows - rank);
        when(thread.eq(0), || full.arrive_expecting((own_rows * size * self.layout.bytes()).cast::<u32>()));

        await_cluster();
        for (index, mass) in masses.into_iter().enumerate() {
            let row = seat.row(index);
            when(row.lt(rows), || {
                let (own_row, owner) = self.size.divide(row);
                let place = inbox.plus((rank * self.rows_each + own_row) * stride);
                let to = |place| Remote::new(place, full, owner);
                let vectors = to(place.plus(Layout::first_offset(seat.columns.start)));
                Layout::vectors_of(&out.row(index)).for_each(|(offset, vector)| vectors.send(offset, &vector));
                if seat.columns.start == 0 {
                    when((lane() & 3).eq(0), || to(place).send(self.layout.mass_offset(), &mass));
                }
            });
        }
        for known_size in CLUSTER_SIZES.map(|size| size as i32) {
            let lanes = (self.threads << known_size.ilog2()) / UNIT_ROWS;
            let (own_row, vector) = (thread >> lanes.ilog2() as i32, thread & (lanes - 1));
            when(size.eq(known_size) & own_row.lt(own_rows), || {
                let row = results.row(unit, own_row * known_size + rank);
                let first = inbox.plus(own_row * stride);
                let partials: Vec<_> =
                    (0..known_size).map(|rank| first.plus(rank * rows_each(known_size as u32) * stride)).collect();
                let vectors = (0..self.layout.vectors).step_by(lanes as usize).map(|first| vector + first);
                full.wait(0);
                let (fold, sums) = self.add(&partials, vectors);
                fold.write(results, row, &sums);
            });
        }
    }

    /// The sums of some vectors of a row's partials.
    fn add(&self, partials: &[Shared], vectors: impl Iterator<Item = I32>) -> (Fold, Vec<(I32, [F32; 4])>) {
        let masses: Vec<Mass> = partials.iter().map(|at| at.plus(self.layout.mass_offset()).load_all()).collect();
        let (fold, weights) = Fold::of(self.scale, &masses);
        let sum = |vector: I32| {
            let offset = vector.min(self.layout.vectors - 1) * VECTOR_BYTES;
            weighted_sum(partials.iter().map(|partial| partial.plus(offset).load_all()), weights.iter().copied())
        };
        (fold, vectors.map(|vector| (vector, sum(vector))).collect())
    }
}
