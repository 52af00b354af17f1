//! What a warp does with its rows of a tile.

use std::ops::Range;

use rapt_ptx::warp::{Left, Window, add_product, add_product_transposed};
use rapt_ptx::*;

use super::Cta;
use super::blocks::Block;
use crate::kernels::addressing::Rows;
use crate::kernels::ampere::storer::store_rows;
use crate::kernels::delivery::Seat;
use crate::kernels::dropout::HeadDropout;
use crate::kernels::schedule::{UNIT_ROWS, Unit};
use crate::kernels::softmax::{Softmax, Totals};

/// A warp's share of a tile under way. It has an entry of each list for each block of 16 rows.
struct Warp<'a> {
    cta: &'a Cta<'a>,
    index: I32,
    /// The first of its rows in the tile.
    first_row: I32,
    unit: Unit,
    /// The keys that any of its rows sees, and those that all see.
    seen: Range<I32>,
    shared: Range<I32>,
    dropout: Option<HeadDropout>,
    out: Vec<Accumulator>,
    softmax: Vec<Softmax>,
    /// Whether the softmax has seen a block.
    started: Pred,
}

impl Cta<'_> {
    /// Computes the tile announced at `tile`.
    pub(super) fn attend(&self, tile: &Shared) {
        let (structure, any) = (self.layout.structure, self.scheduler.unit(tile, 0));
        let (first_key, key_end) = (any.uniform_first_key(), any.tile_key_end().uniform());
        let has_keys = key_end.gt(first_key);
        when(has_keys, || self.load_queries(tile));
        let (warp, walk) = (Warp::new(self, tile), self.scheduler.walk(tile));
        let totals: Vec<_> = warp.out.iter().map(|_| Totals::blank()).collect();
        let attend = |keys: Range<I32>| {
            let rows = Rows::of(structure.keys, any.sequence(), any.kv_head(), any.keys());
            // A page table has a row for each sequence, or one list in which faults are told by sequence.
            let rows = if structure.keys.paged { Rows { entry: any.sequence(), ..rows } } else { rows };
            self.blocks.each(rows, keys, walk, |block| warp.step(block));
            when(warp.started, || {
                totals.iter().zip(&warp.softmax).for_each(|(own, softmax)| own.set(softmax.totals()))
            });
        };
        when(has_keys, || match &self.segments {
            None => attend(first_key..key_end),
            Some(segments) => {
                let segment = |first_key, key_end| {
                    warp.out[0].update(|_, _, _| var(0.0));
                    warp.started.set(false);
                    totals[0].set(Totals::blank());
                    sync_cta(self.layout.threads());
                    attend(first_key..key_end);
                    totals[0]
                };
                totals[0].set(segments.attend(
                    self.scores.remaining_scale,
                    any,
                    walk,
                    warp.index,
                    &warp.out[0],
                    segment,
                ));
            }
        });
        warp.deliver(&totals);
    }
}

impl<'a> Warp<'a> {
    fn new(cta: &'a Cta<'a>, tile: &Shared) -> Self {
        let (layout, index) = (cta.layout, warp_index());
        let rows = 16 * layout.row_blocks() as i32;
        let first_row = (index & (layout.seats() as i32 - 1)) * rows;
        let unit = cta.scheduler.unit(tile, first_row >> UNIT_ROWS.ilog2() as i32);
        let extent = unit.extent(cta.scores.sight);
        let [first, last] = [0, rows - 1].map(|row| unit.query_of((first_row & (UNIT_ROWS - 1)) + row));
        let [early, late] = [first, last.min(extent.queries - 1)].map(|query| extent.keys_of(query));
        let blocks = 0..layout.row_blocks();
        Self {
            cta,
            index,
            first_row,
            unit,
            seen: early.start.max(unit.uniform_key_start()).uniform()
                ..first.lt(extent.queries).select(late.end.min(unit.key_end()), 0).uniform(),
            shared: late.start.uniform()..early.end.uniform(),
            dropout: cta.dropout.as_ref().map(|dropout| dropout.seeded().of_head(unit.sequence(), unit.head())),
            out: blocks.clone().map(|_| Accumulator::zeros(layout.columns()[0].end)).collect(),
            softmax: blocks.map(|_| Softmax::undefined(layout.structure.half, cta.scores.remaining_scale)).collect(),
            started: var(false),
        }
    }

    /// The first of a block's rows in the unit.
    fn unit_row(&self, block: usize) -> I32 {
        (self.first_row & (UNIT_ROWS - 1)) + 16 * block as i32
    }

    /// Whether the block at `first_key` has any of `keys` or, if `wholly`, no others.
    fn is_among(&self, first_key: I32, keys: &Range<I32>, wholly: bool) -> Pred {
        let last_key = first_key + (self.cta.layout.tiling.block_keys as i32 - 1);
        let [low, high] = if wholly { [first_key, last_key] } else { [last_key, first_key] };
        let is_early_enough = high.lt(keys.end);
        let starts_late = self.cta.scores.sight.has_first_key() || self.unit.whole().is_some();
        if starts_late { is_early_enough & low.ge(keys.start) } else { is_early_enough }
    }

    fn step(&self, block: Block) {
        let compute = || {
            let scores = self.scores(&block);
            let weights = self.weights(&scores, block.first_key);
            let (layout, values) = (self.cta.layout, block.stage.plus(self.cta.layout.v_offset() as i32));
            self.with_columns(|columns, out| {
                add_product(
                    layout.structure.half,
                    out,
                    Left::Registers(&weights),
                    layout.v().at(&values).columns(columns),
                )
            });
        };
        branch(self.is_among(block.first_key, &self.seen, false), compute, block.turn_to_values);
    }

    /// The softmax's input.
    fn scores(&self, block: &Block) -> Vec<Accumulator> {
        let (cta, keys) = (self.cta, self.cta.layout.tiling.block_keys);
        let patch = |rows: usize| self.unit.patch(cta.scores.sight, self.unit_row(rows), block.first_key);
        let is_whole = self.unit.whole().map(|whole| whole.cover(block.first_key, keys));
        let expressions: Vec<_> =
            (0..self.out.len()).map(|rows| cta.scores.block(patch(rows), keys).fetch(is_whole.is_none())).collect();
        let scores: Vec<_> = self.out.iter().map(|_| Accumulator::zeros(keys)).collect();
        for ((_, q_part), k_part) in cta.q_parts.iter().zip(cta.blocks.parts()) {
            let (q, k) = (cta.q.plus(q_part.offset), block.stage.plus(k_part.offset));
            let q = Left::Rows(q_part.shape.at(&q).rows_from(self.first_row).into());
            add_product_transposed(cta.layout.structure.half, &scores, q, Window::from(k_part.shape.at(&k)));
        }
        (block.turn_to_values)();
        expressions.iter().zip(&scores).for_each(|(expression, scores)| expression.modify(scores));
        let mask = || expressions.iter().zip(&scores).for_each(|(expression, scores)| expression.mask(scores));
        is_whole.map_or_else(mask, |is_whole| when(!is_whole, mask));
        when(!self.is_among(block.first_key, &self.shared, true), || {
            scores.iter().enumerate().for_each(|(rows, scores)| patch(rows).hide(scores));
        });
        scores
    }

    fn weights(&self, scores: &[Accumulator], first_key: I32) -> Vec<Fragments> {
        let weights: Vec<_> = scores.iter().map(|scores| Fragments::undefined(scores.columns())).collect();
        let each = || self.softmax.iter().zip(scores).zip(&weights).zip(&self.out);
        branch(
            self.started,
            || each().for_each(|(((softmax, s), p), out)| softmax.step(s, p, |factors| out.scale_rows(factors))),
            || each().for_each(|(((softmax, s), p), _)| softmax.restart(s, p)),
        );
        self.started.set(true);
        if let Some(dropout) = &self.dropout {
            for (rows, weights) in weights.iter().enumerate() {
                weights.retain(dropout.keeps(self.unit.first_row() + self.unit_row(rows), first_key));
            }
        }
        weights
    }

    /// Runs `body` on the warp's columns of the output, and its sums of them.
    fn with_columns(&self, body: impl Fn(Range<u32>, &[Accumulator])) {
        let run = |columns: &Range<u32>| {
            let sums = self.out.iter().filter_map(|out| out.split(columns.len() as u32).next());
            body(columns.clone(), &sums.collect::<Vec<_>>());
        };
        match &self.cta.layout.columns()[..] {
            [first, second] => branch(self.index.lt(self.cta.layout.seats() as i32), || run(first), || run(second)),
            all => all.iter().for_each(run),
        }
    }

    fn deliver(&self, totals: &[Totals]) {
        let (Cta { layout, delivery, partials, .. }, unit) = (self.cta, self.unit);
        // Rows leave through the place of their queries, unless another warp shares that.
        let is_staged = layout.structure.can_stage_out() && layout.columns().len() == 1;
        let buffer = TileShape { columns: layout.q().panels() * layout.q().panel_columns(), ..layout.q() };
        self.with_columns(|columns, out| {
            for (rows, (out, &totals)) in out.iter().zip(totals).enumerate() {
                let seat = Seat {
                    warp: self.index,
                    unit: self.first_row >> UNIT_ROWS.ilog2() as i32,
                    first_row: self.unit_row(rows),
                    columns: columns.clone(),
                };
                let staged = || {
                    let buffer = buffer.at(&self.cta.q).rows_from(self.first_row + 16 * rows as i32);
                    store_rows(layout.structure.half, out, buffer, |row| {
                        let row = delivery.results.row(unit, seat.first_row + row);
                        (delivery.results.start(row), row.exists)
                    });
                };
                let store = || {
                    delivery.store(unit, &seat, out, totals, |direct| if is_staged { staged() } else { direct() });
                };
                match partials {
                    None => store(),
                    Some(partials) => branch(unit.pieces().uniform().eq(1), store, || {
                        delivery.save(partials, unit, &seat, out, totals)
                    }),
                }
            }
        });
    }
}
