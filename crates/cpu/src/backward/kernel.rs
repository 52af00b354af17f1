//! The gradients that one tile of query rows gives.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Simd;
use rapt_core::Operand::{DK, DQ, DV, K, V};
use rapt_core::{Derivative, Dropout, Operand, Operands, Problem, ScoreOp};

use super::bias::BiasSums;
use super::rows::{self, Query};
use super::schedule::band_rows;
use super::tables::TableSums;
use crate::dropout::Dropper;
use crate::grid::{Grid, Scratch};
use crate::isa::{Isa, Vector};
use crate::pack;
use crate::product::{self, Earlier, Product};
use crate::score::{self, Interpreter, Run, Scorer};
use crate::softmax::Softmax;
use crate::tensor::{Dense, Element, Tensor, lists_shape};
use crate::tile::{Blocking, Tile, blocks, pieces};

/// The backward pass of one call, for inputs of type `E`.
pub(super) struct Kernel<'a, I, E> {
    isa: I,
    problem: &'a Problem,
    tensors: &'a Operands<Tensor<'a>>,
    block_keys: usize,
    scorer: Scorer<'a>,
    /// None where the scaled product and the bias both get the score's own gradient.
    derivative: Option<(Derivative, Interpreter<'a>)>,
    softmax: Softmax<I>,
    /// What dropout multiplies the kept weights by.
    gain: f32,
    element: PhantomData<fn() -> E>,
}

/// The gradients that a sweep computes.
pub(super) struct Targets<'a, V> {
    /// Whether it stores the tile's dQ, for which it has to cover all the keys.
    pub dq: bool,
    /// Sums with a row for each key slot from `first_slot` on.
    pub dk: Option<Grid<'a, V>>,
    pub dv: Option<Grid<'a, V>>,
    pub first_slot: usize,
    pub dbias: Option<&'a mut BiasSums>,
    pub dtables: Option<&'a mut TableSums>,
}

impl<V> Targets<'_, V> {
    pub fn none() -> Self {
        Self { dq: false, dk: None, dv: None, first_slot: 0, dbias: None, dtables: None }
    }

    /// Only dV does without the scores' gradients.
    fn need_dscores(&self) -> bool {
        self.dq || self.dk.is_some() || self.dbias.is_some() || self.dtables.is_some()
    }
}

/// A tile's working memory.
struct Work<'a, V> {
    rows: Vec<Query>,
    /// The tile's rows of q and dout, as words.
    queries: Grid<'a, V>,
    douts: Grid<'a, V>,
    dq: Grid<'a, V>,
    /// The block's keys and values, transposed.
    keys: Grid<'a, V>,
    values: Grid<'a, V>,
    /// The block's keys again, as rows.
    key_rows: Grid<'a, V>,
    /// Where the block's keys and values lie.
    lists: Grid<'a, V>,
    /// The band's scores, and then the weights that dropout keeps.
    weights: Grid<'a, V>,
    /// The band's products, where the score program's derivative needs them.
    products: Grid<'a, V>,
    /// The gradients of the band's weights, and then of its scores.
    gradients: Grid<'a, V>,
    /// The interpreter's intermediate results.
    registers: Grid<'a, V>,
    dropper: Option<Dropper>,
    /// Which of one row's weights dropout keeps.
    kept: Grid<'a, V>,
    /// Room for both sides of a product over the band's rows.
    spare: [Grid<'a, V>; 2],
}

impl<'a, I: Isa, E: Element> Kernel<'a, I, E> {
    pub fn new(isa: I, problem: &'a Problem, tensors: &'a Operands<Tensor<'a>>, blocking: Blocking) -> Self {
        let is_wanted = |operand: Operand| operand.gradient().is_some_and(|gradient| problem.has(gradient));
        // A program that only adds and hides passes the gradient on as it is.
        let derivative = Some(problem.score.derivative(is_wanted)).filter(|derivative| {
            derivative.bias.is_some() != is_wanted(Operand::Bias)
                || !derivative.tables.is_empty()
                || derivative.program.ops() != [ScoreOp::Gradient]
        });
        Self {
            isa,
            problem,
            tensors,
            block_keys: blocking.keys,
            scorer: Scorer::new(problem, tensors),
            derivative: derivative.map(|derivative| {
                let interpreter = Interpreter::new(derivative.program.clone(), problem, tensors);
                (derivative, interpreter)
            }),
            softmax: Softmax::new(isa, score::pending_scale(problem)),
            gain: problem.dropout.map_or(1.0, Dropout::gain) as f32,
            element: PhantomData,
        }
    }

    /// Zeroed sums for these key slots, for whichever of dK and dV the call has.
    pub fn key_targets<'s>(&self, slots: Range<usize>, memory: &'s mut Scratch) -> Targets<'s, Vector<I>> {
        let shape = |operand, side| [if self.problem.has(operand) { slots.len() } else { 0 }, self.vectors(side)];
        let [dk, dv] = memory.grids([shape(DK, K), shape(DV, V)]).map(|sums| {
            sums.vectors.fill(Zeroable::zeroed());
            Some(sums).filter(|sums| !sums.vectors.is_empty())
        });
        Targets { dk, dv, first_slot: slots.start, ..Targets::none() }
    }

    /// Adds what the tile's scores with `keys` give to each target. `keys` starts at a multiple of the block size.
    #[inline(never)]
    pub fn sweep(&self, tile: &Tile, keys: Range<usize>, targets: &mut Targets<Vector<I>>, scratch: &mut Scratch) {
        let (isa, keys) = (self.isa, tile.keys(0..tile.rows.len(), &keys));
        if keys.is_empty() && !targets.dq {
            return;
        }
        isa.enter(
            #[inline(always)]
            || {
                let mut work = self.load_tile(tile, self.block_keys.min(keys.len()), scratch);
                for block in blocks(keys, self.block_keys) {
                    let mut is_packed = false;
                    for band in pieces(0..tile.rows.len(), band_rows(tile.rows.len())) {
                        let Some(seen) = self.scorer.keys(isa, tile, band.clone(), &block, &mut work.registers) else {
                            continue;
                        };
                        // A block that no band sees is never read.
                        if !std::mem::replace(&mut is_packed, true) {
                            self.pack_block(tile, &block, &mut work, targets);
                        }
                        self.sweep_band(tile, band, seen, block.start, &mut work, targets);
                    }
                }
                for (row, query) in work.rows.iter().enumerate().filter(|_| targets.dq) {
                    self.store(DQ, tile.index(query.position), if query.is_blind() { &[] } else { &work.dq[row] });
                }
            },
        );
    }

    /// What the rows of a tile of one head give that head's sink.
    #[inline(never)]
    pub fn sink_gradient(&self, tile: &Tile, scratch: &mut Scratch) -> f64 {
        let Some(sink) = score::sink(self.tensors, tile.heads.start) else { return 0.0 };
        // The sink of a row that sees no key is its LSE.
        let term = |query: &Query| match query.is_blind() {
            true => f64::from(query.dlse),
            false => -self.softmax.recall_sink(sink, query.stats) * f64::from(query.mean),
        };
        self.load_tile(tile, 0, scratch).rows.iter().map(term).sum()
    }

    #[inline(always)]
    fn pack_block(&self, tile: &Tile, block: &Range<usize>, work: &mut Work<Vector<I>>, targets: &Targets<Vector<I>>) {
        let [k, v] = tile.key_rows::<E>(self.tensors, block, &mut work.lists);
        pack::keys(self.isa, k, &mut work.keys);
        if targets.need_dscores() {
            pack::keys(self.isa, v, &mut work.values);
        }
        if targets.dq {
            pack::values(self.isa, k, &mut work.key_rows);
        }
    }

    /// Takes a band past the keys that it has `seen` of the packed block, which starts at `first_key`.
    #[inline(always)]
    fn sweep_band(
        &self,
        tile: &Tile,
        band: Range<usize>,
        seen: Range<usize>,
        first_key: usize,
        work: &mut Work<Vector<I>>,
        targets: &mut Targets<Vector<I>>,
    ) {
        let part = seen.start - first_key..seen.end - first_key;
        let (isa, top, rows, vectors) = (self.isa, band.start, band.len(), seen.len().div_ceil(I::LANES));
        let (need_dscores, earlier, run) = (targets.need_dscores(), Earlier::Kept, usize::MAX);

        let keys = Dense::of_keys(&work.keys, self.words(K), &part);
        product::dot_packed::<I, E>(isa, work.queries.below(top), rows, keys, work.weights.below(0), false);
        let derivative = self.derivative.as_ref().filter(|_| need_dscores);
        if derivative.is_some() {
            let end = rows * work.weights.stride;
            work.products.vectors[..end].copy_from_slice(&work.weights.vectors[..end]);
        }
        self.scorer.apply(isa, tile, band.clone(), &seen, &mut work.weights, &mut work.registers);
        if need_dscores {
            let values = Dense::of_keys(&work.values, self.words(V), &part);
            product::dot_packed::<I, E>(isa, work.douts.below(top), rows, values, work.gradients.below(0), false);
        }

        for (row, query) in work.rows[band].iter().enumerate() {
            let (weights, gradients) = (&mut work.weights[row][..vectors], &mut work.gradients[row][..vectors]);
            if !need_dscores {
                // Whatever the scratch held could be slow to multiply.
                gradients.fill(Zeroable::zeroed());
            }
            // Each arm gets a loop of its own.
            match &work.dropper {
                Some(dropper) => {
                    dropper.decide(isa, query.position, seen.start, seen.len(), &mut work.kept[0]);
                    self.differentiate(query, weights, gradients, Some(&work.kept[0][..vectors]));
                }
                None => self.differentiate(query, weights, gradients, None),
            }
            if let Some((derivative, interpreter)) = derivative {
                let run = Run {
                    products: &work.products[row],
                    gradients,
                    ..Run::new::<I>(tile.sequence, query.position, &seen)
                };
                interpreter.run(isa, run, &mut work.registers);
                let terms = |step: usize| &bytemuck::cast_slice(&work.registers[step])[..seen.len()];
                if let (Some(dbias), Some(step)) = (&mut targets.dbias, derivative.bias) {
                    dbias.add(query.position.query, seen.start, terms(step));
                }
                if let Some(dtables) = &mut targets.dtables {
                    for &(lookup, step) in &derivative.tables {
                        dtables.add(lookup.table, interpreter.indices(lookup, &work.registers), terms(step));
                    }
                }
                gradients.copy_from_slice(&work.registers[derivative.score][..vectors]);
            } else if let Some(dbias) = &mut targets.dbias {
                dbias.add(query.position.query, seen.start, &bytemuck::cast_slice(gradients)[..seen.len()]);
            }
            pack::words(isa, weights);
            pack::words(isa, gradients);
        }

        if targets.dq {
            let right = Dense::of_values(&work.key_rows, self.vectors(K), &part);
            let (left, out) = (work.gradients.below(0), work.dq.below(top));
            Product::<_, _> { left, right, out, earlier, rows, run }.compute(isa);
        }
        let first_row = tile.sequence.keys.start + seen.start - targets.first_slot;
        for (sums, left, right, width) in [
            (&mut targets.dk, &mut work.gradients, &mut work.queries, self.vectors(K)),
            (&mut targets.dv, &mut work.weights, &mut work.douts, self.vectors(V)),
        ] {
            let (Some(sums), [spare_left, spare_right]) = (sums, &mut work.spare) else { continue };
            let left = pack::columnwise(isa, left.below(0), [rows, vectors], spare_left.below(0));
            let right = pack::columnwise(isa, right.below(top), [rows, width], spare_right.below(0));
            let (right, out) = (Dense::of_grid(&right, rows.div_ceil(I::PER_WORD), width), sums.below(first_row));
            Product::<_, _, true> { left, right, out, earlier, rows: seen.len(), run }.compute(isa);
        }
    }

    /// Turns one row's scores into the weights that dropout keeps, and the gradients of those into the scores'.
    #[inline(always)]
    fn differentiate(
        &self,
        query: &Query,
        scores: &mut [Vector<I>],
        gradients: &mut [Vector<I>],
        kept: Option<&[Vector<I>]>,
    ) {
        let (isa, simd, Query { stats, mean, .. }) = (self.isa, self.isa.simd(), *query);
        let (softmax, gain) = (self.softmax, isa.splat(self.gain));
        for (index, (score, gradient)) in scores.iter_mut().zip(gradients).enumerate() {
            let weight = softmax.recall(*score, stats);
            *score = weight;
            if let Some(kept) = kept {
                *score = simd.mul_f32s(weight, kept[index]);
                *gradient = simd.mul_f32s(*gradient, simd.mul_f32s(gain, kept[index]));
            }
            *gradient = simd.mul_f32s(weight, simd.sub_f32s(*gradient, isa.splat(mean)));
        }
    }

    /// Writes dK or dV of these slots of one batch entry's head.
    #[inline(never)]
    pub fn store_keys(&self, operand: Operand, [entry, head]: [usize; 2], slots: Range<usize>, sums: &Grid<Vector<I>>) {
        self.isa.enter(
            #[inline(always)]
            || {
                for (row, slot) in slots.enumerate() {
                    self.store(operand, [entry, head, slot], &sums[row]);
                }
            },
        );
    }

    /// Zeroes every head of these slots of a gradient, if the call has it.
    #[inline(never)]
    pub fn clear(&self, operand: Operand, entry: usize, slots: Range<usize>) {
        let Some(view) = self.problem.views.get(operand) else { return };
        self.isa.enter(
            #[inline(always)]
            || {
                for slot in slots {
                    for head in 0..view.shape[1] {
                        self.store(operand, [entry, head, slot], &[]);
                    }
                }
            },
        );
    }

    /// Applies the factor that all of a gradient's terms share.
    #[inline(always)]
    fn store(&self, operand: Operand, index: [usize; 3], sums: &[Vector<I>]) {
        let isa = self.isa;
        let factor = isa.splat(if operand == DV { self.gain } else { self.problem.scale as f32 });
        self.tensors[operand].prefetch(isa, index);
        self.tensors[operand].store::<I, E>(
            isa,
            index,
            sums,
            #[inline(always)]
            |sum| isa.simd().mul_f32s(sum, factor),
        );
    }

    /// Lays out the memory for a tile and blocks of up to `keys` keys, and reads the tile's rows.
    #[inline(always)]
    fn load_tile<'s>(&self, tile: &Tile, keys: usize, scratch: &'s mut Scratch) -> Work<'s, Vector<I>> {
        let (height, key_vectors) = (tile.rows.len(), keys.div_ceil(I::LANES));
        let band = band_rows(height);
        let derivative_steps = self.derivative.as_ref().map_or(0, |(_, interpreter)| interpreter.steps());
        let spare_rows = if I::PAIRS { band.div_ceil(2) } else { 0 };
        let [
            lists,
            mut queries,
            mut douts,
            mut out,
            dq,
            keys,
            values,
            key_rows,
            weights,
            products,
            gradients,
            registers,
            kept,
            spare @ ..,
        ] = scratch.grids([
            lists_shape::<I>(keys),
            [height, self.vectors(K)],
            [height, self.vectors(V)],
            [1, self.vectors(V)],
            [height, self.vectors(K)],
            [self.words(K).next_multiple_of(I::LANES), key_vectors],
            [self.words(V).next_multiple_of(I::LANES), key_vectors],
            [keys.div_ceil(I::PER_WORD), self.vectors(K)],
            [band, key_vectors],
            [if derivative_steps > 0 { band } else { 0 }, key_vectors],
            [band, key_vectors],
            [self.problem.score.ops().len().max(derivative_steps), key_vectors],
            [1, Dropper::vectors::<I>(keys)],
            [spare_rows, key_vectors],
            [spare_rows, self.vectors(K).max(self.vectors(V))],
        ]);
        dq.vectors.fill(Zeroable::zeroed());
        let rows =
            rows::load::<I, E>(self.isa, self.problem, self.tensors, tile, [&mut queries, &mut douts], &mut out[0]);
        let dropper = Dropper::new(self.problem, self.tensors, tile);
        Work {
            rows,
            queries,
            douts,
            dq,
            keys,
            values,
            key_rows,
            weights,
            products,
            gradients,
            registers,
            dropper,
            kept,
            spare,
            lists,
        }
    }

    /// How many words a row of k or v makes.
    #[inline(always)]
    fn words(&self, side: Operand) -> usize {
        self.problem.views[side].shape[3].div_ceil(I::PER_WORD)
    }

    /// How many vectors of floats a row of k or v makes.
    #[inline(always)]
    fn vectors(&self, side: Operand) -> usize {
        self.problem.views[side].shape[3].div_ceil(I::LANES)
    }
}
