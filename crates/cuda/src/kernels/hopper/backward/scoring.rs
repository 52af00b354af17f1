//! What a consumer's warp does to a step's products before the softmax, and with their gradients after it.

use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::*;

use super::record::{Field, KeyTile};
use super::step::Consumer;
use super::tables::Entries;
use crate::kernels::scores::{Patch, PatchRows, ScoreBlock, Slopes};
use crate::kernels::sparsity::stencils::Stencil;

/// One step's.
#[derive(Clone, Copy)]
pub(super) struct Scoring<'a> {
    pub consumer: &'a Consumer<'a>,
    pub tile: KeyTile<'a>,
    pub index: I32,
}

/// What may hide some of a step's scores.
pub(super) struct Hiding {
    /// Whether masks may, unless they always may; and whether position may.
    is_masked: Option<Pred>,
    is_boundary: Pred,
    stencil: Option<Stencil>,
}

/// Some of a step's columns, with the loads that their expression needs under way.
pub(super) struct Part<'a> {
    pub first: i32,
    block: ScoreBlock<'a>,
}

impl<'a> Scoring<'a> {
    /// Where the warp's scores lie.
    fn patch(self) -> Patch {
        let (tile, step) = (self.tile, self.tile.step(self.index));
        let rows = PatchRows::Keys { head: step.head, first: tile.first_key() + self.consumer.warp_row };
        Patch { sequence: tile.sequence(), extent: tile.extent(), rows, first_column: step.first_query }
    }

    /// Position hides nothing in the `plain` steps.
    pub fn hiding(self, plain: &Range<I32>) -> Hiding {
        let (Self { tile, index, .. }, Consumer { cta, half, .. }) = (self, self.consumer);
        let Some(stop) = tile.stop(index) else {
            let is_late = index.ge(plain.end);
            let is_boundary = if self.has_two_edges() { is_late | index.lt(plain.start) } else { is_late };
            return Hiding { is_masked: None, is_boundary, stencil: None };
        };
        let is_masked = stop.is_masked_for(*half).any_in_warp();
        let stencil = cta.stencils.as_ref().map(|stencils| {
            let (stencil, first_query) = (Stencil::undefined(), tile.step(index).first_query);
            when(is_masked, || {
                stencils.fetch(stencils.slab(tile.sequence(), tile.queries(), first_query), self.first_key(), stencil)
            });
            stencil
        });
        Hiding { is_masked: Some(is_masked), is_boundary: stop.is_boundary_for(*half).any_in_warp(), stencil }
    }

    /// Starts on the first `queries`, in parts of so many columns.
    pub fn parts(self, entries: &'a Entries, queries: u32, columns: u32) -> Vec<Part<'a>> {
        let part = |first| Part { first, block: self.block(Operand::Bias, entries, first, columns).fetch(false) };
        (0..queries as i32).step_by(columns as usize).map(part).collect()
    }

    /// Turns a part's products into the softmax's input.
    pub fn modify(self, part: &Part, products: &Accumulator, entries: &Entries, hiding: &Hiding) -> Slopes {
        let slopes = part.block.modify_with_slopes(products);
        let evaluate = || self.block(Operand::Mask, entries, part.first, products.columns()).mask(products);
        let mask = || match hiding.stencil {
            Some(stencil) => {
                let apply = || stencil.columns_from(part.first).apply(products, self.first_key(), var(false));
                branch(stencil.is_usable().any_in_warp(), apply, evaluate);
            }
            None => evaluate(),
        };
        match hiding.is_masked {
            Some(is_masked) => when(is_masked, mask),
            None if self.consumer.cta.structure.mask.is_some() => mask(),
            None => {}
        }
        when(hiding.is_boundary, || {
            let patch = self.patch().shifted(part.first);
            if self.has_two_edges() { patch.hide(products) } else { patch.hide_early_queries(products) }
        });
        slopes
    }

    /// Takes the gradients of the softmax's inputs back to the bias and to the tables that functions read.
    pub fn feed_tables(self, products: &Accumulator, ds: &Accumulator) {
        let Consumer { cta, dropout, carried, .. } = self.consumer;
        let block = cta.scores.block(self.patch(), ds.columns());
        let gradients = if dropout.is_some() { ds.map(|ds, _, _| ds * cta.gain) } else { ds.clone() };
        if cta.dbias.is_some() {
            let terms = block.bias_gradients(products, &gradients);
            match carried {
                Some(sums) => {
                    sums.registers().iter().zip(terms.registers()).for_each(|(&sum, &term)| sum.set(sum + term))
                }
                None => self.add_to_bias(&terms),
            }
        }
        block.add_table_gradients(products, &gradients);
    }

    /// Hands the gradients of the bias's entries on.
    pub fn add_to_bias(self, block: &Accumulator) {
        let cta = self.consumer.cta;
        let part = if cta.sweep.has_runs { self.tile.get(Field::Part) } else { var(0) };
        cta.dbias.iter().for_each(|dbias| dbias.add_to_part(block, self.patch(), part));
    }

    /// So many columns from `first` on, which read `table` from shared memory if it is there.
    fn block<'b>(self, table: Operand, entries: &'b Entries, first: i32, columns: u32) -> ScoreBlock<'b>
    where
        'a: 'b,
    {
        let block = self.consumer.cta.scores.block(self.patch().shifted(first), columns);
        match entries.supply(table, self.tile, self.index, [var(first), self.consumer.warp_row]) {
            Some(read) => block.supplied(table, read),
            None => block,
        }
    }

    fn first_key(self) -> I32 {
        self.tile.first_key() + self.consumer.warp_row
    }

    /// Whether position may hide a key's last queries as well as its first.
    fn has_two_edges(self) -> bool {
        let structure = self.consumer.cta.structure;
        structure.score.is_some() || structure.has_first_key()
    }
}
