//! The dots of a warp's own rows with a block's.
//!
//! Split rows are scaled as wholes, so a dot can hinge on elements that were too small to keep: when large columns of
//! one row meet small ones of the other. A lossy row's dot that is also small for its magnitudes is therefore computed
//! again from the caller's elements. That decision is each dot's own, and comes out the same in every sweep.

use rapt_ptx::*;

use super::Owner;
use super::consumer::{Consumer, Step};
use super::engine::Product;
use super::notes::Note;
use super::source::Source;
use super::split::{self, SECOND_TERM, UNSCALE};
use super::stream::Stream;
use super::sweep::{depth, width};
use super::tiles::{Tile, lowest_bit};

/// A scaled element is within 2⁻³⁶ of its terms and its partner is below 2¹⁵, so from here up a dot has lost no more
/// than a rounding.
const LEAST_TRUSTED: f32 = 8.0;
/// A dot times an own magnitude up to this, 2¹⁰⁰, cannot overflow before the other magnitude brings it back.
const MODERATE_MAGNITUDE: f32 = (1u128 << 100) as f32;

/// The magnitudes of a thread's own split rows of one side.
pub(super) struct Magnitudes {
    signed: [F32; 2],
    /// Whether any of the warp's rows is lossy or immoderate.
    pub needs_care: Pred,
}

impl Consumer<'_> {
    /// Starts reading the magnitudes of a tile's own rows of `side`, if the workspace has them.
    pub(super) fn own_magnitudes(&self, tile: Tile, side: usize) -> Option<[F32; 2]> {
        let (source, tokens) = (self.cta.own(side), tile.own(self.unit));
        Some([source.magnitude(tokens, self.row(tile, 0))?, source.magnitude(tokens, self.row(tile, 1))?])
    }

    /// The magnitudes of split rows, once any that are `resident` have arrived. Raw rows are split here.
    pub(super) fn own(&self, side: usize, mut read: Option<[F32; 2]>, resident: Option<&Shared>) -> Option<Magnitudes> {
        if let Some(resident) = resident.filter(|_| self.cta.own(side).is_raw()) {
            let terms = self.resident_terms(resident, side);
            read = Some(split::split_in_place(Source::raw_tile(&terms), &terms, self.multiplier.warp_row));
            publish_shared();
            sync_some(self.unit + 1, WARPGROUP);
        }
        read.map(|signed| {
            let is_plain = signed.map(|magnitude| magnitude.ge(0.0) & magnitude.le(MODERATE_MAGNITUDE));
            Magnitudes { signed, needs_care: (!(is_plain[0] & is_plain[1])).any_in_warp() }
        })
    }

    /// The terms of the unit's resident rows of `side`.
    fn resident_terms<'a>(&self, resident: &'a Shared, side: usize) -> Vec<SharedTile<'a>> {
        let (structure, sweep) = (self.cta.structure, self.cta.sweep);
        self.own_terms(resident, sweep.resident_offset(structure, side), side, depth(structure, side))
    }

    /// The terms of so many columns of the unit's rows, where all units' start at `offset`.
    fn own_terms<'a>(&self, slot: &'a Shared, offset: u32, side: usize, columns: u32) -> Vec<SharedTile<'a>> {
        let unit_bytes = self.cta.sweep.tile_bytes(self.cta.structure, true, columns);
        self.cta.own(side).terms(slot, self.unit * unit_bytes as i32 + offset as i32, columns)
    }

    /// A side's dots, which are still to be [restored](Consumer::restore).
    pub(super) fn multiply(&self, step: &Step, stream: &mut Stream, side: usize) -> Accumulator {
        let (structure, sweep) = (self.cta.structure, self.cta.sweep);
        let dots = Accumulator::undefined(sweep.block);
        for columns in sweep.cut(0..depth(structure, side)) {
            stream.lend(side, |piece| {
                let count = columns.len() as u32;
                let streamed = self.cta.streamed(side).terms(piece, 0, count);
                let tiles: Vec<_> = match step.resident {
                    Some(resident) => self
                        .resident_terms(resident, side)
                        .into_iter()
                        .map(|tile| tile.columns(columns.clone()))
                        .collect(),
                    None => self.own_terms(piece, sweep.tile_bytes(structure, false, count), side, count),
                };
                let left = |term: usize| Lhs::Shared(tiles[term]);
                let accumulates = columns.start > 0;
                if !structure.is_single() {
                    let factors = vec![(left(0), streamed[0])];
                    return self.multiplier.multiply(&[Product { sum: &dots, factors, accumulates }], true);
                }
                // The queries' second term comes first whoever owns them, so that backward gets forward's bits.
                let mut factors = vec![(left(1), streamed[0]), (left(0), streamed[1])];
                factors.rotate_left(usize::from(sweep.owner == Owner::Keys));
                // The tensor cores truncate what they add, which would build up over the pieces.
                let [small, large] = [(); 2].map(|()| Accumulator::undefined(sweep.block));
                let products = [(&small, factors), (&large, vec![(left(0), streamed[0])])];
                self.multiplier
                    .multiply(&products.map(|(sum, factors)| Product { sum, factors, accumulates: false }), true);
                dots.update(|sum, row, index| {
                    let part = small.get(row, index).mul_add(SECOND_TERM, large.get(row, index));
                    if accumulates { sum + part } else { part }
                });
            });
        }
        dots
    }

    /// Undoes the scaling of split rows.
    pub(super) fn restore(&self, step: &Step, note: Option<Note>, side: usize, scaled: &Accumulator) -> Accumulator {
        let (Some(own), Some(note)) = (&step.own[side], note) else { return scaled.clone() };
        let others = note.magnitudes(side, scaled.columns());
        let factors = own.signed.map(|magnitude| magnitude.abs().min(MODERATE_MAGNITUDE) * UNSCALE);
        let restore = || scaled.update(|dot, row, index| dot * factors[row] * others[index].abs());
        let restore_with_care = || {
            let mut doubts = var(0u32);
            scaled.map(|dot, row, index| {
                let [a, b] = [own.signed[row], others[index]];
                let is_doubtful = a.min(b).lt(0.0) & a.abs().gt(0.0) & b.abs().gt(0.0) & !dot.abs().ge(LEAST_TRUSTED);
                doubts = is_doubtful.select(doubts | 1 << (2 * index + row), doubts);
                dot
            });
            restore();
            scaled.scale_rows(own.signed.map(|magnitude| (magnitude.abs() * MODERATE_MAGNITUDE.recip()).max(1.0)));
            self.recompute(step, side, scaled, doubts);
        };
        if step.is_plain {
            restore();
        } else {
            branch((own.needs_care | note.has_lossy_row(side)).any_in_warp(), restore_with_care, restore);
        }
        scaled.clone()
    }

    /// Computes the dots that have a bit in any lane's `doubts`, one at a time with the whole warp.
    fn recompute(&self, step: &Step, side: usize, dots: &Accumulator, doubts: U32) {
        let (cta, Step { tile, block, .. }) = (self.cta, *step);
        repeat(|exit| {
            let lanes = (!doubts.eq(0)).ballot();
            exit.when(lanes.eq(0));
            let (holder, is_holder) = (lowest_bit(lanes), lowest_bit(lanes).eq(lane()));
            let bit = lowest_bit(doubts.in_lane(holder));
            let own = tile.first_row(self.unit) + self.multiplier.warp_row + (holder >> 2) + (bit & 1) * 8;
            let other = block.first + (holder & 3) * 2 + (bit >> 2) * 8 + ((bit >> 1) & 1);
            let rows = [
                cta.own(side).exact_row(tile.own(self.unit), own),
                cta.streamed(side).exact_row(tile.streamed(block), other),
            ];
            let (sum, width) = (var(0.0), width(cta.structure, side) as i32);
            for_each(0, width, WARP as i32, |first| {
                let [a, b] = rows.map(|row| row.at((first + lane()).min(width - 1)).load::<f32>());
                sum.set((first + lane()).lt(width).select(a.mul_add(b, sum), sum));
            });
            let (sum, bit) = (sum.reduce_warp(|a, b| a + b), is_holder.select(bit, -1));
            dots.update(|dot, row, index| bit.eq((2 * index + row) as i32).select(sum, dot));
            doubts.set(is_holder.select(doubts & (doubts - 1), doubts));
        });
    }
}
