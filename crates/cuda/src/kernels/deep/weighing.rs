//! From a block's dots to its weights: the softmax's, and dS.

use rapt_core::Pass;
use rapt_ptx::*;

use super::Owner;
use super::consumer::{Consumer, Step};
use super::notes::Note;
use super::softmax::{Progress, Softmax};
use crate::kernels::scores::{Patch, PatchRows, ScoreBlock, Slopes};
use crate::kernels::summary::Summary;

/// What turns a tile's scores into weights.
pub(super) enum Weigher {
    Softmax(Softmax),
    /// The reference, offset and delta of each of the thread's queries.
    OwnSummary([[F32; 3]; 2]),
    /// The notes have those of each block's.
    StreamedSummary,
}

impl Consumer<'_> {
    /// Whether position hides some of the block.
    pub(super) fn is_at_an_edge(&self, Step { block, unhidden, .. }: &Step) -> Pred {
        block.first.lt(unhidden.start) | (block.first + self.cta.sweep.block as i32).gt(unhidden.end)
    }

    /// Starts reading what the block's expression needs, and its masks unless maps may spare that.
    pub(super) fn scores(&self, step: &Step) -> ScoreBlock<'_> {
        let for_masks = self.cta.sweep.pass == Pass::Forward && step.block.is_whole.is_none();
        self.cta.scores.block(self.patch(step), self.cta.sweep.block).fetch(for_masks)
    }

    /// Forward's weights for each side.
    pub(super) fn weigh(
        &self,
        step: &Step,
        scores: Option<&ScoreBlock>,
        softmax: &Softmax,
        dots: [Option<Accumulator>; 2],
    ) -> ([Option<Accumulator>; 2], Option<Progress>) {
        let products = dots.into_iter().flatten().reduce(|a, b| a.map(|dot, row, index| dot + b.get(row, index)));
        let block = products.zip(scores).map(|(products, scores)| {
            self.modify(step, scores, &products);
            self.link.send(&products);
            products
        });
        let block = block.unwrap_or_else(|| self.link.receive(self.cta.sweep.block));
        let (weights, progress) = softmax.step(&block);
        ([None, Some(self.drop(step, &weights))], Some(progress))
    }

    /// Backward's weights for each side that the role blends: dS, and the softmax's.
    pub(super) fn differentiate(
        &self,
        step: &Step,
        weigher: &Weigher,
        note: Option<Note>,
        [products, dp]: [Option<Accumulator>; 2],
    ) -> [Option<Accumulator>; 2] {
        let (cta, columns) = (self.cta, self.cta.sweep.block);
        let field = |field: usize| -> Box<dyn Fn(usize, usize) -> F32> {
            if let Weigher::OwnSummary(rows) = weigher {
                return Box::new(move |row, _| rows[row][field]);
            }
            let summary = note.expect("streamed queries have notes").summary(step.block);
            let entries = [Summary::references, Summary::offsets, Summary::deltas][field](summary, columns);
            Box::new(move |_, index| entries[index])
        };
        let exponentiate = |scores: &Accumulator| {
            let (reference, offset, scale) = (field(0), field(1), cta.scores.remaining_scale.binary);
            scores.map(|score, row, index| (score - reference(row, index)).mul_add(scale, offset(row, index)).exp2())
        };

        dp.iter().filter(|_| products.is_none()).for_each(|dp| self.link.send(dp));
        let (weights, chain) = if cta.structure.score.is_some() {
            // An expression's derivative needs the products, so both roles evaluate it.
            let products = products.inspect(|products| self.link.send(products));
            let products = products.unwrap_or_else(|| self.link.receive(columns));
            let (block, scores) = (products.map(|product, _, _| var(product)), self.scores(step));
            let slopes = self.modify(step, &scores, &block);
            (exponentiate(&block), Some((scores, products, slopes)))
        } else {
            let weights = products.map(|products| {
                self.modify(step, &self.scores(step), &products);
                exponentiate(&products)
            });
            (weights.inspect(|weights| self.link.send(weights)).unwrap_or_else(|| self.link.receive(columns)), None)
        };

        let ds = self.role.needs_ds().then(|| {
            let (dp, delta) = (self.drop(step, &dp.unwrap_or_else(|| self.link.receive(columns))), field(2));
            // Deltas have been divided by dropout's gain, which the sums get in the end.
            let ds = weights.map(|weight, row, index| weight * (dp.get(row, index) - delta(row, index)));
            let ds = chain.map_or_else(
                || ds.clone(),
                |(scores, products, slopes)| {
                    self.feed_tables(&scores, &products, &ds);
                    slopes.apply(&ds)
                },
            );
            cta.output.scale_early(&ds, cta.scores.scale)
        });
        [ds, self.role.sums.iter().any(|sum| sum.side() == 1).then(|| self.drop(step, &weights))]
    }

    fn feed_tables(&self, scores: &ScoreBlock, products: &Accumulator, ds: &Accumulator) {
        if self.role.feeds_tables {
            let gradients = ds.map(|ds, _, _| ds * self.cta.output.gain);
            self.cta
                .dbias
                .iter()
                .for_each(|dbias| dbias.add(&scores.bias_gradients(products, &gradients), scores.patch));
            scores.add_table_gradients(products, &gradients);
        }
    }

    fn patch(&self, Step { tile, block, .. }: &Step) -> Patch {
        let first = self.first_row(*tile);
        let rows = match self.cta.sweep.owner {
            Owner::Queries => PatchRows::Queries { head: tile.head(self.unit), first },
            Owner::Keys => PatchRows::Keys { head: block.head, first },
        };
        Patch { sequence: tile.sequence(), extent: tile.extent(), rows, first_column: block.first }
    }

    /// Turns products into scores, with −∞ for those that are hidden.
    fn modify(&self, step: &Step, scores: &ScoreBlock, block: &Accumulator) -> Slopes {
        let slopes = scores.modify_with_slopes(block);
        match step.block.is_whole {
            Some(_) if step.is_plain => {}
            Some(is_whole) => when(!is_whole, || scores.mask(block)),
            None => scores.mask(block),
        }
        if !step.is_plain {
            when(self.is_at_an_edge(step), || self.patch(step).hide(block));
        }
        slopes
    }

    /// The block, with zeros where dropout drops a weight.
    fn drop(&self, step: &Step, block: &Accumulator) -> Accumulator {
        let Some(dropout) = step.dropout else { return block.clone() };
        let apply =
            |keeps: &mut dyn FnMut(usize, usize) -> Pred| block.map(|x, row, index| keeps(row, index).select(x, 0.0));
        match self.cta.sweep.owner {
            Owner::Queries => apply(&mut dropout.keeps(self.first_row(step.tile), step.block.first)),
            Owner::Keys => apply(&mut dropout.keeps_transposed(self.first_row(step.tile), step.block.first)),
        }
    }
}
