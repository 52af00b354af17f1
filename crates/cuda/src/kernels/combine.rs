//! The kernel that adds up the partials which a forward kernel has left in the workspace.

use rapt_ptx::*;

use super::partial::{Fold, Partials, VECTOR_BYTES};
use super::results::Results;
use super::schedule::Unit;
use super::scores::remaining_scale;
use super::softmax::Scale;
use super::{Call, Structure};

pub const THREADS: u32 = 256;
pub const RESIDENTS: u32 = 4;
/// Partials that a thread has in flight; more where it must add all of them itself.
const BATCH: i32 = 5;
const ORDERED_BATCH: i32 = 8;
/// The most lanes that share a vector. With more, a load would use half of its sector.
const MOST_LANES: i32 = 16;

/// A *job* is one share of an entry. The jobs of all the pieces of a unit divide its vectors among them.
pub fn generate(structure: &Structure, units: u32) -> Program<Call> {
    generate_with(structure, units, 0)
}

/// Likewise where each CTA has two entries, of which a tile's first piece takes the second and its others the first.
pub fn generate_for_runs(structure: &Structure) -> Program<Call> {
    generate_with(structure, 2, 1)
}

fn generate_with(structure: &Structure, units: u32, first_shift: i32) -> Program<Call> {
    record("rapt_combine", THREADS, RESIDENTS, |parameters, _| {
        let combiner = Combiner {
            partials: Partials::declare(parameters, structure.v_width, units),
            results: Results::declare(parameters, structure),
            scale: remaining_scale(parameters, structure),
            shares: parameters.divisor(|call| call.grid(0).pieces.shares as i32),
            keeps_order: structure.batch_invariant,
            first_shift,
        };
        admit_later_grids();
        await_earlier_grids();
        let job = cta_index();
        repeat(|exit| {
            let (entry, share) = combiner.shares.divide(job);
            exit.when(entry.ge(combiner.partials.entries));
            let unit = Unit::fetch(combiner.partials.entry(entry));
            exit.when(unit.pieces().eq(0));
            combiner.combine(unit, entry, share);
            job.set(job + cta_count());
        });
    })
}

struct Combiner {
    partials: Partials,
    results: Results,
    scale: Scale,
    shares: Divisor,
    /// Whether pieces must be added one by one, from the first.
    keeps_order: bool,
    /// How many entries past its regular place a first piece lies.
    first_shift: i32,
}

impl Combiner {
    fn combine(&self, unit: Unit, entry: I32, share: I32) {
        let (pieces, vectors) = (unit.pieces(), Divisor::constant(self.partials.layout.vectors));
        let first_entry = entry - self.place(unit.piece());
        // Many pieces are dealt to several neighbouring lanes.
        let doublings = if self.keeps_order { 0 } else { MOST_LANES.ilog2() };
        let spread = (0..doublings).fold(var(0), |bits, bit| bits + pieces.gt(BATCH << bit).select(1, 0));
        let lanes = var(1) << spread;
        let (items, own_piece) = (unit.rows() * vectors.value, lane() & (lanes - 1));
        // Neighbouring warps lie in different jobs, so that a few rows of many pieces are read by many multiprocessors.
        let thread = ((warp_index() * pieces + unit.piece()) * self.shares.value + share) * WARP as i32 + lane();
        repeat(|exit| {
            let item = thread >> spread;
            exit.when(!item.lt(items).any_in_warp());
            let (row, vector) = vectors.divide(item.min(items - 1));
            let (fold, sums) = (Fold::empty(self.scale), [(); 4].map(|()| var(0.0)));
            let (piece, at_once) = (var(own_piece), if self.keeps_order { ORDERED_BATCH } else { BATCH });
            repeat(|exit| {
                let batch = (0..at_once).map(|step| self.load(first_entry, piece + lanes * step, pieces, row, vector));
                let batch: Vec<_> = batch.collect();
                if self.keeps_order {
                    for (mass, values) in batch {
                        let add = fold.take(mass);
                        sums.into_iter().zip(values).for_each(|(sum, value)| sum.set(add(sum, value)));
                    }
                } else {
                    fold.add_in_lanes(lanes, &batch, sums);
                }
                piece.set(piece + lanes * at_once);
                exit.when((piece - own_piece).ge(pieces));
            });
            (!self.keeps_order).then(|| fold.join_lanes(lanes, sums));
            when(item.lt(items) & own_piece.eq(0), || {
                fold.write(&self.results, self.results.row(unit, row), &[(vector, sums)]);
            });
            sync_warp();
            thread.set(thread + pieces * self.shares.value * THREADS as i32);
        });
    }

    fn place(&self, piece: I32) -> I32 {
        piece.eq(0).select(self.first_shift, piece * self.partials.units)
    }

    /// A piece's mass and vector. Past the last piece, the mass is that of no keys.
    fn load(&self, first_entry: I32, piece: I32, pieces: I32, row: I32, vector: I32) -> ([F32; 2], [F32; 4]) {
        let (mass, values) = ([(); 2].map(|()| var(f32::NEG_INFINITY)), [(); 4].map(|()| var(0.0)));
        let partial = self.partials.row(first_entry + self.place(piece), row);
        let [mass_at, values_at] =
            [var(self.partials.layout.mass_offset()), vector * VECTOR_BYTES].map(|offset| partial.plus(offset.widen()));
        when(piece.lt(pieces), || {
            let loaded = mass_at.load_all::<f32, 2>().into_iter().chain(values_at.load_all::<f32, 4>());
            mass.into_iter().chain(values).zip(loaded).for_each(|(own, value)| own.set(value));
        });
        (mass, values)
    }
}
