//! Finishing a warp's 16 rows of a unit: as results, or as partials in the workspace.

use std::ops::Range;

use rapt_ptx::*;

use super::partial::{Layout, Partials, masses};
use super::results::Results;
use super::schedule::Unit;
use super::softmax::Totals;
use super::{Call, Structure};

/// The part of a tile that a warp's accumulator holds.
pub struct Seat {
    /// The warp's index among those that compute.
    pub warp: I32,
    pub unit: I32,
    /// The first of its 16 rows in that unit.
    pub first_row: I32,
    pub columns: Range<u32>,
}

impl Seat {
    /// The thread's first or second row of the unit.
    pub fn row(&self, index: usize) -> I32 {
        self.first_row + Accumulator::row_in_warp(index)
    }
}

pub struct Delivery {
    pub results: Results,
    may_be_faulty: bool,
}

impl Delivery {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self { results: Results::declare(parameters, structure), may_be_faulty: !structure.is_dense() }
    }

    /// Makes complete rows final, and stores their statistics. `write` then stores `out`, in its own way or by calling
    /// what it is given. Padding, and rows that saw no key, get zeros.
    pub fn store(&self, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals, write: impl FnOnce(&dyn Fn())) {
        let (results, rows) = (&self.results, || [0, 1].map(|index| seat.row(index)));
        when(unit.query_of(seat.first_row).lt(unit.queries().room).any_in_warp(), || {
            self.clear_blank_rows(unit, seat, out, totals);
            let totals = results.finish_totals(unit, rows(), totals);
            out.scale_rows(totals.factors);
            write(&|| {
                for index in 0..2 {
                    let row = results.row(unit, seat.row(index));
                    when(row.exists, || results.write_elements(row, seat.columns.start, &out.row(index)));
                }
            });
            if seat.columns.start == 0 {
                let row = results.row(unit, Totals::own_row(rows()));
                when((lane() & 2).eq(0) & row.exists, || results.write_statistics(row, totals.statistics()));
            }
        });
    }

    /// Makes partials of the rows of a piece.
    pub fn normalise(&self, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
        self.clear_blank_rows(unit, seat, out, totals);
        out.scale_rows(totals.factors);
    }

    /// Likewise, and writes them to the unit's entry.
    pub fn save(&self, partials: &Partials, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
        self.normalise(unit, seat, out, totals);
        for (index, mass) in masses(totals).into_iter().enumerate() {
            when(seat.row(index).lt(unit.rows()), || {
                let partial = partials.row(unit.entry(), seat.row(index));
                let first = partial.plus(Layout::first_offset(seat.columns.start).widen());
                Layout::vectors_of(&out.row(index))
                    .for_each(|(at, vector)| first.plus(i64::from(at)).store_all(&vector));
                if seat.columns.start == 0 {
                    when((lane() & 3).eq(0), || {
                        partial.plus(i64::from(partials.layout.mass_offset())).store_all(&mass)
                    });
                }
            });
        }
    }

    fn clear_blank_rows(&self, unit: Unit, seat: &Seat, out: &Accumulator, totals: Totals) {
        let is_padding = |row| unit.query_of(seat.row(row)).ge(unit.queries().len);
        let is_padding = [0, 1].map(|row| self.results.queries.used.map_or(var(false), |_| is_padding(row)));
        let filler = || if self.may_be_faulty { unit.is_faulty().select(f32::NAN, 0.0) } else { var(0.0) };
        totals.clear_blank_rows(out, is_padding, filler);
    }
}
