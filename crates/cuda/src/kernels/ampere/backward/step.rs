//! What a warp does in a step.

use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::warp::{Left, Window, add_product, add_product_transposed};
use rapt_ptx::*;

use super::Cta;
use super::gradients::places_of_sums;
use super::tile::{KeyTile, Stage, Step};
use crate::kernels::dropout::Seeded;
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::scores::{Patch, PatchRows};
use crate::kernels::summary::Summary;

/// A warp's share of a tile under way. Its *seat* decides its keys, and its rows of dQ. Its *side* decides which half
/// of a step's queries it weighs, whether it sums dV or dK, and its columns of dQ.
pub(super) struct Warp<'a> {
    cta: &'a Cta<'a>,
    tile: &'a KeyTile<'a>,
    seat: I32,
    side: I32,
    /// The queries that see all of its keys.
    shared: Range<I32>,
    dropout: Option<Seeded>,
    /// One for each block of 16 keys, wide enough for either side.
    sums: Vec<Accumulator>,
}

impl<'a> Warp<'a> {
    pub fn new(cta: &'a Cta<'a>, tile: &'a KeyTile<'a>) -> Self {
        let (layout, index) = (cta.layout, warp_index());
        let (seat, keys) = (index & (layout.seats as i32 - 1), 16 * layout.key_blocks as i32);
        let [first, last] = [0, keys - 1].map(|key| tile.extent.queries_of(tile.first_key + seat * keys + key));
        let columns = cta.shapes.k.columns.max(cta.shapes.v.columns);
        Self {
            cta,
            tile,
            seat,
            side: index >> layout.seats.ilog2() as i32,
            shared: last.start..first.end,
            dropout: cta.dropout.as_ref().map(|dropout| dropout.seeded()),
            sums: (0..layout.key_blocks).map(|_| Accumulator::zeros(columns)).collect(),
        }
    }

    /// Leaves the weights of the warp's keys and queries in shared memory, and the gradients of their scores.
    pub fn weigh(&self, step: Step, stage: Stage, is_whole: Pred) {
        let (cta, half, shapes) = (self.cta, self.cta.structure.half, self.cta.shapes);
        let queries = cta.layout.queries() / 2;
        let column = self.side * queries as i32;
        let product = |keys: SharedTile, rows: SharedTile| {
            let sums: Vec<_> = self.sums.iter().map(|_| Accumulator::zeros(queries)).collect();
            add_product_transposed(half, &sums, Left::Rows(keys.rows_from(self.row(0)).into()), rows.rows_from(column));
            sums
        };
        let first_column = step.first_query + column;
        let patch = |block: usize| {
            let rows = PatchRows::Keys { head: step.head, first: self.tile.first_key + self.row(block) };
            Patch { sequence: self.tile.tile.sequence, extent: self.tile.extent, rows, first_column }
        };
        let summary = Summary(stage.summary.0.plus((first_column & (UNIT_ROWS - 1)) * 4));

        let scores = product(shapes.k.at(&cta.k.1), shapes.q.at(&stage.q));
        let products: Vec<_> = scores.iter().map(|scores| scores.map(|product, _, _| var(product))).collect();
        let expressions: Vec<_> = (0..scores.len()).map(|block| cta.scores.block(patch(block), queries)).collect();
        let each = || expressions.iter().zip(&scores);
        let slopes: Vec<_> = each().map(|(expression, scores)| expression.modify_with_slopes(scores)).collect();
        if cta.structure.mask.is_some() {
            when(!is_whole, || each().for_each(|(expression, scores)| expression.mask(scores)));
        }
        when(first_column.lt(self.shared.start) | (first_column + queries as i32).gt(self.shared.end), || {
            scores.iter().enumerate().for_each(|(block, scores)| patch(block).hide(scores));
        });
        rarely(stage.summary.has_references(), || {
            let references = summary.references(queries);
            scores.iter().for_each(|scores| scores.update(|score, _, index| score - references[index]));
        });

        let needs_ds = cta.structure.wants_score_gradients();
        let dp = needs_ds.then(|| product(shapes.v.at(&cta.v.1), shapes.dout.at(&stage.dout)));
        let (offsets, deltas) = (summary.offsets(queries), summary.deltas(queries));
        let dropout = self.dropout.map(|seeded| seeded.of_head(self.tile.tile.sequence, step.head));
        for (block, scores) in scores.iter().enumerate() {
            let write = |to: Shared, values: &Accumulator| {
                let rows = Window::from(shapes.weights.at(&to).rows_from(self.row(block)));
                rows.columns(column, queries).write(&values.round(half));
            };
            let scale = cta.scores.remaining_scale.binary;
            let weights = scores.map(|score, _, index| score.mul_add(scale, offsets[index]).exp2());
            let kept = dropout.as_ref().map(|dropout| {
                let mut keeps = dropout.keeps_transposed(self.tile.first_key + self.row(block), first_column);
                weights.map(|weight, row, index| keeps(row, index).select(weight, 0.0))
            });
            if cta.dv.is_some() {
                write(cta.p, kept.as_ref().unwrap_or(&weights));
            }
            let Some(dp) = &dp else { continue };
            let ds = dp[block].map(|dp, row, index| match &kept {
                None => weights.get(row, index) * (dp - deltas[index]),
                Some(kept) => kept.get(row, index).mul_add(dp, -(weights.get(row, index) * deltas[index])),
            });
            if cta.structure.modifies_scores() {
                let (expression, gradients) = (&expressions[block], ds.map(|ds, _, _| ds * cta.gain));
                if let Some(dbias) = &cta.dbias {
                    dbias.add(&expression.bias_gradients(&products[block], &gradients), expression.patch);
                }
                expression.add_table_gradients(&products[block], &gradients);
            }
            write(cta.ds, &slopes[block].apply(&ds));
        }
    }

    /// Adds the step's share to dV or dK.
    pub fn add_to_keys(&self, stage: Stage) {
        let (cta, shapes) = (self.cta, self.cta.shapes);
        self.by_side(|side| {
            let (gradient, weights, rows) = match side {
                0 => (&cta.dv, cta.p, shapes.dout.at(&stage.dout)),
                _ => (&cta.dk, cta.ds, shapes.q.at(&stage.q)),
            };
            if gradient.is_some() {
                let weights = Left::Rows(shapes.weights.at(&weights).rows_from(self.row(0)).into());
                add_product(cta.structure.half, &self.sums_of(rows.shape()), weights, rows);
            }
        });
    }

    /// Adds the tile's share of the step's dQ to the ledger.
    pub fn add_to_queries(&self, step: Step) {
        let (cta, shapes) = (self.cta, self.cta.shapes);
        if !cta.structure.has(Operand::DQ) {
            return;
        }
        let (entry, first_row) = (self.tile.entry(step), step.first_query & (UNIT_ROWS - 1));
        let counter = entry.counter().plus(((first_row >> 5) * 4).widen());
        let middle = shapes.k.columns.div_ceil(16) * 8;
        self.by_side(|side| {
            let columns = if side == 0 { 0..middle } else { middle..shapes.k.columns };
            let dq = [Accumulator::zeros(columns.len() as u32)];
            if !columns.is_empty() {
                let ds = Window::from(shapes.weights.at(&cta.ds)).columns(self.seat * 16, 16);
                let keys = Window::from(shapes.k.at(&cta.k.1)).columns(var(columns.start as i32), dq[0].columns());
                add_product(cta.structure.half, &dq, Left::Columns(ds), keys);
            }
            rarely(cta.keeps_order, || {
                counter.await_count(self.tile.predecessors(step) * (2 * cta.layout.seats) as i32)
            });
            let places = places_of_sums(entry, (first_row >> 4) + self.seat, columns.start);
            places.zip(dq[0].registers()).for_each(|(place, &term)| place.add_float(term));
        });
        rarely(cta.keeps_order, || {
            sync_warp();
            when(lane().eq(0), || counter.raise_count());
            sync_warp();
        });
    }

    /// Stores dV or dK, through the place of the warp's values or keys.
    pub fn store(&self) {
        let (cta, shapes) = (self.cta, self.cta.shapes);
        self.by_side(|side| {
            let (gradient, buffer, factor) = match side {
                0 => (&cta.dv, shapes.v.at(&cta.v.1), cta.dropout.as_ref().map(|_| cta.gain)),
                _ => (&cta.dk, shapes.k.at(&cta.k.1), Some(cta.scores.scale * cta.gain)),
            };
            let Some(gradient) = gradient else { return };
            for (block, sums) in self.sums_of(buffer.shape()).iter().enumerate() {
                factor.into_iter().for_each(|factor| sums.scale_rows([factor; 2]));
                let row = self.row(block);
                gradient.store(sums, self.tile.key_rows(), self.tile.first_key + row, buffer.rows_from(row));
            }
        });
    }

    /// The first key of one of the warp's blocks, in its tile.
    fn row(&self, block: usize) -> I32 {
        self.seat * (16 * self.cta.layout.key_blocks as i32) + 16 * block as i32
    }

    /// The sums, as wide as this shape.
    fn sums_of(&self, shape: TileShape) -> Vec<Accumulator> {
        self.sums.iter().filter_map(|sums| sums.split(shape.columns).next()).collect()
    }

    fn by_side(&self, body: impl Fn(usize)) {
        branch(self.side.eq(0), || body(0), || body(1));
    }
}
