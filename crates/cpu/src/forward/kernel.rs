//! Attention for one tile of query rows.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Simd;
use rapt_core::{Operand, Operands, Problem};

use super::schedule::{BAND_ROWS, FEW_ROWS, reason_to_pack};
use crate::dropout::Dropper;
use crate::grid::{Grid, Scratch};
use crate::isa::{Isa, Vector};
use crate::pack;
use crate::product::{self, Earlier, Product};
use crate::score::{self, Scorer};
use crate::softmax::{Normaliser, Softmax, Summary};
use crate::tensor::{Dense, Element, InPlace, Matrix, Tensor, lists_shape};
use crate::tile::{Blocking, Tile, blocks, pieces};

/// What weights are multiplied by when their row's sums have overflowed. No sequence is long enough to undo it.
const SHRINKING: f32 = 1.0 / (2 * Problem::MAX_AXIS) as f32;

/// The forward pass of one call, for inputs of type `E`.
pub(crate) struct Kernel<'a, I, E> {
    isa: I,
    problem: &'a Problem,
    tensors: &'a Operands<Tensor<'a>>,
    block_keys: usize,
    /// How many weighted values are summed apart.
    value_run: usize,
    scorer: Scorer<'a>,
    softmax: Softmax<I>,
    element: PhantomData<fn() -> E>,
}

/// A tile's rows after some of their keys.
pub(crate) struct Progress<'a, V> {
    /// The weighted sum of each row's values.
    sums: Grid<'a, V>,
    normalisers: &'a mut [Normaliser<V>],
}

/// A [`Progress`] that outlives its thread's scratch memory.
pub(crate) struct Part<V> {
    sums: Vec<V>,
    stride: usize,
    normalisers: Vec<Normaliser<V>>,
}

impl<V: Copy> Progress<'_, V> {
    pub fn to_part(&self) -> Part<V> {
        Part { sums: self.sums.vectors.to_vec(), stride: self.sums.stride, normalisers: self.normalisers.to_vec() }
    }
}

impl<V> Part<V> {
    pub fn progress(&mut self) -> Progress<'_, V> {
        Progress { sums: Grid { vectors: &mut self.sums, stride: self.stride }, normalisers: &mut self.normalisers }
    }
}

/// A tile's working memory.
struct Work<'a, V> {
    queries: Grid<'a, V>,
    /// The block's keys, packed.
    keys: Grid<'a, V>,
    /// The queries' second pieces, and the block's values packed as keys; empty without qv.
    latent: [Grid<'a, V>; 2],
    /// The block's values, packed.
    values: Grid<'a, V>,
    /// The band's scores, and then its weights.
    scores: Grid<'a, V>,
    /// The interpreter's intermediate results.
    registers: Grid<'a, V>,
    dropper: Option<Dropper>,
    /// Which of the band's weights dropout keeps.
    kept: Grid<'a, V>,
    shrinks: bool,
}

/// All that a tile needs: also its progress, and room to list a block's keys and values.
type Allotment<'a, V> = (Work<'a, V>, Progress<'a, V>, Grid<'a, V>);

/// Keys that a tile takes together.
struct Block<'a, I, E> {
    /// The first one's place in the sequence.
    first: usize,
    /// The keys and the values, unless they were packed. A tile of one band sees them all.
    in_place: Option<(InPlace<'a, I, E>, InPlace<'a, I, E>)>,
}

impl<'a, I: Isa, E: Element> Kernel<'a, I, E> {
    pub fn new(isa: I, problem: &'a Problem, tensors: &'a Operands<Tensor<'a>>, blocking: Blocking) -> Self {
        // A cap or a function can erase the products' error, which leaves that of these sums as most of float32's.
        let reshapes_scores = problem.softcap.is_some() || problem.functions.iter().next().is_some();
        Self {
            isa,
            problem,
            tensors,
            block_keys: blocking.keys,
            value_run: if size_of::<E>() == 4 && reshapes_scores { I::SHORT_RUN } else { usize::MAX },
            scorer: Scorer::new(problem, tensors),
            softmax: Softmax::new(isa, score::pending_scale(problem)),
            element: PhantomData,
        }
    }

    /// Attends to part `split` of `splits` of the keys that the tile sees. If it `shrinks`, so do the sums.
    #[inline(never)]
    pub fn attend<'s>(
        &self,
        tile: &Tile,
        [split, splits]: [usize; 2],
        shrinks: bool,
        scratch: &'s mut Scratch,
    ) -> Progress<'s, Vector<I>> {
        self.isa.enter(
            #[inline(always)]
            || {
                let keys = tile.keys(0..tile.rows.len(), &(0..usize::MAX));
                let (mut work, mut progress, mut lists) = self.allot(tile, self.block_keys.min(keys.len()), scratch);
                work.shrinks = shrinks;
                self.load_queries(tile, Operand::Q, &mut work.queries);
                if self.problem.has(Operand::Qv) {
                    self.load_queries(tile, Operand::Qv, &mut work.latent[0]);
                }

                let blocks = blocks(keys, self.block_keys);
                let [first, end] = [split, split + 1].map(|split| blocks.len() * split / splits);
                for keys in blocks.take(end).skip(first) {
                    let (mut block, mut lists) = (None, Some(&mut lists));
                    for band in pieces(0..tile.rows.len(), BAND_ROWS) {
                        let Some(seen) = self.scorer.keys(self.isa, tile, band.clone(), &keys, &mut work.registers)
                        else {
                            continue;
                        };
                        // A block that no band sees is never read.
                        if let Some(lists) = lists.take() {
                            let rows = tile.key_rows(self.tensors, &keys, lists);
                            block = Some(self.load_block(tile, rows, keys.start, &mut work));
                        }
                        if let Some(block) = &block {
                            self.attend_band(tile, band, seen, block, &mut work, &mut progress);
                        }
                    }
                }
                progress
            },
        )
    }

    #[inline(always)]
    fn attend_band(
        &self,
        tile: &Tile,
        band: Range<usize>,
        seen: Range<usize>,
        block: &Block<I, E>,
        work: &mut Work<Vector<I>>,
        progress: &mut Progress<Vector<I>>,
    ) {
        let part = seen.start - block.first..seen.end - block.first;
        let (isa, top, rows, vectors) = (self.isa, band.start, band.len(), seen.len().div_ceil(I::LANES));

        let [latent_queries, latent_keys] = &mut work.latent;
        let (keys, values) = block.in_place.unzip();
        let factors =
            [(Operand::Q, &mut work.queries, &work.keys, keys), (Operand::Qv, latent_queries, latent_keys, values)];
        for (operand, queries, packed, in_place) in factors.into_iter().filter(|factor| self.problem.has(factor.0)) {
            let (left, mut out, adds) = (queries.below(top), work.scores.below(0), operand == Operand::Qv);
            if let Some(right) = in_place {
                product::dot_rows(isa, &left, rows, right, &mut out, adds);
            } else {
                let right = Dense::of_keys(packed, self.words(operand), &part);
                product::dot_packed::<I, E>(isa, left, rows, right, out, adds);
            }
        }

        self.scorer.apply(isa, tile, band.clone(), &seen, &mut work.scores, &mut work.registers);
        if let Some(dropper) = &work.dropper {
            for (row, position) in tile.positions(band.clone()).enumerate() {
                dropper.decide(isa, position, seen.start, seen.len(), &mut work.kept[row]);
            }
        }
        if work.shrinks {
            for factor in work.kept.vectors.iter_mut() {
                let kept = if work.dropper.is_some() { *factor } else { isa.splat(1.0) };
                *factor = isa.simd().mul_f32s(kept, isa.splat(SHRINKING));
            }
        }
        let kept = (work.dropper.is_some() || work.shrinks).then_some(&work.kept);
        let carries = self.softmax.step(&mut progress.normalisers[band], &mut work.scores, vectors, kept);

        let (left, out) = (work.scores.below(0), progress.sums.below(top));
        let (earlier, run) = (Earlier::Scaled(&carries), self.value_run);
        if let Some(right) = values {
            Product::<_, _> { left, right, out, earlier, rows, run }.compute(isa);
        } else {
            let right = Dense::of_values(&work.values, self.value_vectors(), &part);
            Product::<_, _> { left, right, out, earlier, rows, run }.compute(isa);
        }
    }

    /// Adds the keys behind `other` to `progress`.
    pub fn merge(&self, progress: &mut Progress<Vector<I>>, other: &Progress<Vector<I>>) {
        self.isa.enter(
            #[inline(always)]
            || {
                for (row, normaliser) in progress.normalisers.iter_mut().enumerate() {
                    let [carry, other_carry] = self.softmax.merge(normaliser, other.normalisers[row]);
                    for (sum, &other) in progress.sums[row].iter_mut().zip(&other.sums[row]) {
                        *sum = self.isa.mul_add(*sum, carry, self.isa.simd().mul_f32s(other, other_carry));
                    }
                }
            },
        );
    }

    /// Writes the results of a tile that has seen all its keys.
    #[inline(never)]
    pub fn finish(&self, tile: &Tile, progress: &Progress<Vector<I>>) {
        let mut overflowed = Vec::new();
        self.isa.enter(
            #[inline(always)]
            || {
                let (isa, zero) = (self.isa, Vector::<I>::zeroed());
                for row in 0..tile.rows.len() {
                    self.store_row(tile, row, progress, 1.0);
                    // Zero times a sum is zero unless that is not finite.
                    let mut probe = zero;
                    for &sum in &progress.sums[row][..self.value_vectors()] {
                        probe = isa.mul_add(sum, zero, probe);
                    }
                    if isa.simd().reduce_sum_f32s(probe) != 0.0 {
                        overflowed.push(row);
                    }
                }
            },
        );
        if !overflowed.is_empty() {
            self.redo(tile, &overflowed);
        }
    }

    /// A sum of values near the largest float can overflow where their mean does not.
    #[cold]
    fn redo(&self, tile: &Tile, rows: &[usize]) {
        let mut scratch = Scratch::default();
        let progress = self.attend(tile, [0, 1], true, &mut scratch);
        self.isa.enter(|| rows.iter().for_each(|&row| self.store_row(tile, row, &progress, SHRINKING)));
    }

    #[inline(always)]
    fn store_row(&self, tile: &Tile, row: usize, progress: &Progress<Vector<I>>, shrinking: f32) {
        let position = tile.position(row);
        let sink = score::sink(self.tensors, position.head);
        self.store(tile.index(position), &progress.sums[row], shrinking, &progress.normalisers[row], sink);
    }

    /// Gives every head of these query slots, which lie in no sequence, output 0 and LSE −∞.
    #[inline(never)]
    pub fn clear(&self, entry: usize, slots: Range<usize>) {
        self.isa.enter(
            #[inline(always)]
            || {
                for slot in slots {
                    for head in 0..self.problem.heads() {
                        self.store([entry, head, slot], &[], 1.0, &self.softmax.start(), None);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn store(
        &self,
        index: [usize; 3],
        sums: &[Vector<I>],
        shrinking: f32,
        normaliser: &Normaliser<Vector<I>>,
        sink: Option<f32>,
    ) {
        let (isa, with_logs) = (self.isa, self.problem.has(Operand::Lse) || self.problem.has(Operand::Stats));
        let Summary { total, reference, log_sum, lse } = self.softmax.finish(normaliser, sink, with_logs);
        let sums = if total == 0.0 { &[] } else { sums };
        let divisor = isa.splat(
            self.problem.dropout.map_or(total, |dropout| (f64::from(total) / dropout.gain()) as f32) * shrinking,
        );
        self.tensors[Operand::Out].store::<I, E>(
            isa,
            index,
            sums,
            #[inline(always)]
            |sum| isa.simd().div_f32s(sum, divisor),
        );
        if let Some(tensor) = self.tensors.get(Operand::Lse) {
            tensor.row(index).set(0, lse);
        }
        if let Some(stats) = self.tensors.get(Operand::Stats) {
            let row = stats.row(index);
            row.set(0, reference);
            row.set(1, log_sum);
        }
    }

    /// Lays out the memory for a tile that has seen no key, and blocks of up to `keys` keys.
    #[inline(always)]
    fn allot<'s>(&self, tile: &Tile, keys: usize, scratch: &'s mut Scratch) -> Allotment<'s, Vector<I>> {
        let [query_vectors, latent_vectors] = [Operand::Q, Operand::Qv].map(|it| self.words(it).div_ceil(I::LANES));
        let (rows, key_vectors) = (tile.rows.len(), keys.div_ceil(I::LANES));
        let [queries, keys, latent @ .., values, scores, registers, kept, sums, normalisers, lists] = scratch.grids([
            [rows, query_vectors],
            [query_vectors * I::LANES, key_vectors],
            [rows, latent_vectors],
            [latent_vectors * I::LANES, key_vectors],
            [key_vectors * I::LANES / I::PER_WORD, self.value_vectors()],
            [BAND_ROWS, key_vectors],
            [self.problem.score.ops().len(), key_vectors],
            [BAND_ROWS, Dropper::vectors::<I>(keys)],
            [rows, self.value_vectors()],
            [rows * size_of::<Normaliser<Vector<I>>>() / size_of::<Vector<I>>(), 1],
            lists_shape::<I>(keys),
        ]);
        let normalisers = bytemuck::cast_slice_mut(normalisers.vectors);
        normalisers.fill(self.softmax.start());
        sums.vectors.fill(Zeroable::zeroed());
        let dropper = Dropper::new(self.problem, self.tensors, tile);
        (
            Work { queries, keys, latent, values, scores, registers, dropper, kept, shrinks: false },
            Progress { sums, normalisers },
            lists,
        )
    }

    #[inline(always)]
    fn load_queries(&self, tile: &Tile, operand: Operand, queries: &mut Grid<Vector<I>>) {
        for (row, position) in tile.positions(0..tile.rows.len()).enumerate() {
            self.tensors[operand].row::<E>(tile.index(position)).copy_words(self.isa, &mut queries[row]);
        }
    }

    #[inline(always)]
    fn load_block<'m>(
        &self,
        tile: &Tile,
        [k, v]: [Matrix<'m, E>; 2],
        first: usize,
        work: &mut Work<Vector<I>>,
    ) -> Block<'m, I, E> {
        let may_skip_packing = !I::PAIRS && tile.rows.len() <= FEW_ROWS && reason_to_pack(self.problem).is_none();
        let in_place = InPlace::new(k).zip(InPlace::new(v)).filter(|_| may_skip_packing);
        if in_place.is_none() {
            pack::keys(self.isa, k, &mut work.keys);
            pack::values(self.isa, v, &mut work.values);
            if self.problem.has(Operand::Qv) {
                pack::keys(self.isa, v, &mut work.latent[1]);
            }
        }
        Block { first, in_place }
    }

    /// The words in a row of q or of qv; none if the call does not have it.
    #[inline(always)]
    fn words(&self, operand: Operand) -> usize {
        self.problem.views.get(operand).map_or(0, |view| view.shape[3].div_ceil(I::PER_WORD))
    }

    #[inline(always)]
    fn value_vectors(&self) -> usize {
        self.problem.v_width().div_ceil(I::LANES)
    }
}
