//! The results of some of a row's keys, and how they add up.
//!
//! A *partial* is a normalised row in float32, in vectors as [`Results::write_vector`] takes them, and then its mass.

use std::f32::consts::{LN_2, LOG2_E};

use rapt_ptx::*;

use super::Call;
use super::results::{Results, Row};
use super::schedule::Unit;
use super::softmax::{Scale, Totals};

pub const VECTOR_BYTES: i32 = 16;
/// Keeps weights below one, so that sums overflow no sooner than their values do.
const WEIGHT_UNIT: f32 = 1.0 / (1 << 24) as f32;

/// How the partials of values of some width are laid out.
#[derive(Clone, Copy)]
pub struct Layout {
    pub vectors: i32,
}

impl Layout {
    pub fn of(width: u32) -> Self {
        Self { vectors: 4 * width.div_ceil(16) as i32 }
    }

    pub fn mass_offset(self) -> i32 {
        self.vectors * VECTOR_BYTES
    }

    /// The bytes that are written.
    pub fn bytes(self) -> i32 {
        self.mass_offset() + 8
    }

    /// The distance between partials: whole sectors, and not a multiple of the banks.
    pub fn stride(self) -> i32 {
        self.mass_offset() + 32
    }

    /// The vectors that hold a thread's elements of a row, each with its distance from the thread's first.
    pub fn vectors_of(values: &[F32]) -> impl Iterator<Item = (i32, [F32; 4])> {
        let vectors = values.chunks(4).map(|part| std::array::from_fn(|index| part[index % part.len()]));
        (0..).step_by(4 * VECTOR_BYTES as usize).zip(vectors)
    }

    /// Where the thread's first vector lies, in an accumulator that starts at `first_column`.
    pub fn first_offset(first_column: u32) -> I32 {
        (lane() & 3) * VECTOR_BYTES + 4 * first_column as i32
    }
}

/// A row's reference and log-sum. The reference is −∞ if the row saw no key.
pub type Mass = [F32; 2];

/// The masses of a thread's two rows.
pub fn masses(totals: Totals) -> [Mass; 2] {
    let reference = totals.log_sum.eq(f32::NEG_INFINITY).select(f32::NEG_INFINITY, totals.reference);
    [0, 1].map(|row| [reference, totals.log_sum].map(|value| Totals::of_row(value, row)))
}

/// A sum of masses. Adding one without keys changes no bit, here or in the values that are weighted alongside.
#[derive(Clone, Copy)]
pub struct Fold {
    scale: Scale,
    pub reference: F32,
    pub total: F32,
}

impl Fold {
    pub fn empty(scale: Scale) -> Self {
        Self { scale, reference: var(f32::NEG_INFINITY), total: var(0.0) }
    }

    /// The sum of these masses, and the weight of each one's values.
    pub fn of(scale: Scale, masses: &[Mass]) -> (Self, Vec<F32>) {
        let fold = Self::empty(scale);
        masses.iter().for_each(|mass| fold.reference.set(fold.reference.max(mass[0])));
        (fold, masses.iter().map(|&mass| fold.add(mass)).collect())
    }

    /// Adds some partials' masses, and one vector of each to `sums`. A run of `lanes`, a power of two up to 16, shares the row,
    /// and they end with [`Fold::join_lanes`].
    pub fn add_in_lanes(self, lanes: I32, partials: &[(Mass, [F32; 4])], sums: [F32; 4]) {
        let reference = partials.iter().fold(var(f32::NEG_INFINITY), |most, (mass, _)| most.max(mass[0]));
        across(lanes, &[reference], F32::max);
        let factor = self.raise(reference);
        sums.into_iter().for_each(|sum| sum.set(sum * factor));
        for &(mass, values) in partials {
            let weight = self.add(mass);
            sums.into_iter().zip(values).for_each(|(sum, value)| sum.set(value.mul_add(weight, sum)));
        }
    }

    pub fn join_lanes(self, lanes: I32, [a, b, c, d]: [F32; 4]) {
        across(lanes, &[self.total, a, b, c, d], |a, b| a + b);
    }

    /// The sum as a partial in its turn: its mass, and one of its vectors.
    pub fn partial(self, sums: [F32; 4]) -> (Mass, [F32; 4]) {
        let factor = self.total.eq(0.0).select(0.0, self.total.recip());
        ([self.reference, (self.total * WEIGHT_UNIT.recip()).log2() * LN_2], sums.map(|sum| sum * factor))
    }

    /// Makes `reference` the fold's if it is larger, and returns what that multiplies earlier weights by.
    pub fn raise(self, reference: F32) -> F32 {
        let old = var(self.reference);
        self.reference.set(old.max(reference));
        let factor = (self.distance(old) * self.scale.binary).exp2();
        self.total.set(self.total * factor);
        factor
    }

    /// Adds a mass whose reference is at most the fold's, and returns the weight of its values.
    pub fn add(self, [reference, log_sum]: Mass) -> F32 {
        let weight = self.distance(reference).mul_add(self.scale.binary, log_sum * LOG2_E).exp2() * WEIGHT_UNIT;
        self.total.set(self.total + weight);
        weight
    }

    /// Adds any mass, and returns the function that then adds one of its values to the sum of earlier ones.
    pub fn take(self, mass: Mass) -> impl Fn(F32, F32) -> F32 {
        let (factor, weight) = (self.raise(mass[0]), self.add(mass));
        move |sum, value| value.mul_add(weight, sum * factor)
    }

    /// The LSE, the reference and the log-sum.
    pub fn statistics(self) -> [F32; 3] {
        let (reference, log_sum) = (self.finite_reference(), (self.total * WEIGHT_UNIT.recip()).log2() * LN_2);
        [reference.mul_add(self.scale.natural, log_sum), reference, log_sum]
    }

    /// Writes some vectors of a row that is complete, by their indices. The first vector brings the statistics.
    pub fn write(self, results: &Results, row: Row, vectors: &[(I32, [F32; 4])]) {
        let factor = self.total.eq(0.0).select(0.0, self.total.recip());
        let (factor, statistics) = results.finish(row, factor, self.statistics());
        when(row.exists, || {
            for &(index, sums) in vectors {
                let is_inside = index.lt(Layout::of(results.width).vectors);
                when(is_inside, || results.write_vector(row, index, sums.map(|sum| sum * factor)));
            }
            when(vectors[0].0.eq(0), || results.write_statistics(row, statistics));
        });
    }

    fn finite_reference(self) -> F32 {
        self.reference.eq(f32::NEG_INFINITY).select(0.0, self.reference)
    }

    fn distance(self, reference: F32) -> F32 {
        reference - self.finite_reference()
    }
}

pub fn weighted_sum(vectors: impl IntoIterator<Item = [F32; 4]>, weights: impl IntoIterator<Item = F32>) -> [F32; 4] {
    let terms = vectors.into_iter().zip(weights);
    terms.fold([var(0.0); 4], |sums, (values, weight)| {
        [0, 1, 2, 3].map(|index| values[index].mul_add(weight, sums[index]))
    })
}

/// Combines each of `values` over a run of `lanes`.
fn across(lanes: I32, values: &[F32], combine: impl Fn(F32, F32) -> F32) {
    for distance in [1, 2, 4, 8] {
        when(lanes.gt(distance), || {
            values.iter().for_each(|&own| own.set(combine(own, own.in_lane(lane() ^ distance))))
        });
    }
}

/// The part of the workspace that holds partials: an entry for each unit of each piece of a split tile.
///
/// An entry is the unit's record and then its rows. A tile's pieces have consecutive *slots*, of an entry for each unit.
pub struct Partials {
    start: Global,
    entry_bytes: I64,
    pub entries: I32,
    pub units: i32,
    pub layout: Layout,
}

impl Partials {
    pub fn entry_bytes(width: u32, rows: usize) -> usize {
        Unit::LONG_BYTES as usize + rows * Layout::of(width).stride() as usize
    }

    pub fn declare(parameters: &mut Parameters<Call>, width: u32, units: u32) -> Self {
        Self {
            start: Global(parameters.scalar(|call| call.workspace + call.plan.workspace.ledger as u64)),
            entry_bytes: parameters.scalar(|call| call.grid(0).pieces.entry_bytes as i64),
            entries: parameters.scalar(move |call| (call.grid(0).pieces.slots * units as usize) as i32),
            units: units as i32,
            layout: Layout::of(width),
        }
    }

    pub fn entry(&self, index: I32) -> Global {
        self.start.plus(index.widen() * self.entry_bytes)
    }

    pub fn row(&self, entry: I32, row: I32) -> Global {
        self.entry(entry).plus((row * self.layout.stride() + Unit::LONG_BYTES as i32).widen())
    }
}
