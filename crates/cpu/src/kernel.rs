//! Attention for one tile of query rows.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Zeroable;
use pulp::Simd;
use rapt_core::{DType, Operand, Operands, Problem};

use crate::grid::{Grid, Scratch};
use crate::isa::{Isa, Vector};
use crate::pack;
use crate::product::{self, Product};
use crate::schedule::{BAND_ROWS, Blocking, FEW_ROWS, Tile};
use crate::score::Interpreter;
use crate::softmax::{self, Normaliser, Softmax};
use crate::tensor::{Dense, Element, Row, Tensor};

/// The forward pass of one call, for inputs of type `E`.
pub(crate) struct Kernel<'a, I, E> {
    isa: I,
    problem: &'a Problem,
    tensors: &'a Operands<Tensor<'a>>,
    block_keys: usize,
    /// Absent if the softmax can take the products as they are.
    interpreter: Option<Interpreter<'a>>,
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
    /// The block's values, packed.
    values: Grid<'a, V>,
    /// The band's scores, and then its weights.
    scores: Grid<'a, V>,
    /// The interpreter's intermediate results.
    registers: Grid<'a, V>,
}

/// Keys that a tile takes together.
struct Block<'a, I, E> {
    /// Their places in the sequence.
    keys: Range<usize>,
    /// The keys and the values, unless they were packed.
    in_place: Option<(Dense<'a, I, E>, Dense<'a, I, E>)>,
}

/// A row's query head, and its query's place in the sequence.
#[derive(Clone, Copy)]
struct Position {
    head: usize,
    query: usize,
}

impl<'a, I: Isa, E: Element> Kernel<'a, I, E> {
    /// The rounding of `q·k` is most of float32 attention's error, so those sums are kept short.
    const SCORE_RUN: usize = if size_of::<E>() == 4 { I::SHORT_RUN } else { usize::MAX };

    pub fn new(isa: I, problem: &'a Problem, tensors: &'a Operands<Tensor<'a>>, blocking: Blocking) -> Self {
        let is_plain = problem.score.is_identity() && softmax::can_scale_by(problem.scale);
        Self {
            isa,
            problem,
            tensors,
            block_keys: blocking.keys,
            interpreter: (!is_plain).then(|| Interpreter { ops: problem.score.ops(), tensors, scale: problem.scale }),
            softmax: Softmax::new(isa, if is_plain { problem.scale } else { 1.0 }),
            element: PhantomData,
        }
    }

    /// Attends to part `split` of `splits` of the keys that the tile sees.
    #[inline(never)]
    pub fn attend<'s>(
        &self,
        tile: &Tile,
        [split, splits]: [usize; 2],
        scratch: &'s mut Scratch,
    ) -> Progress<'s, Vector<I>> {
        self.isa.enter(
            #[inline(always)]
            || {
                let rows = tile.rows.len();
                let key_end = self.key_end(tile, self.position(tile, rows - 1));
                let (mut work, mut progress) = self.allot(rows, self.block_keys.min(key_end), scratch);
                self.load_queries(tile, &mut work.queries);

                let blocks = key_end.div_ceil(self.block_keys);
                for block in blocks * split / splits..blocks * (split + 1) / splits {
                    let keys = block * self.block_keys..key_end.min((block + 1) * self.block_keys);
                    let block = self.load_block(tile, keys, &mut work);
                    for top in (0..rows).step_by(BAND_ROWS) {
                        self.attend_band(tile, top..rows.min(top + BAND_ROWS), &block, &mut work, &mut progress);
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
        block: &Block<I, E>,
        work: &mut Work<Vector<I>>,
        progress: &mut Progress<Vector<I>>,
    ) {
        let seen = self.visible(tile, self.position(tile, band.end - 1), &block.keys);
        if seen == 0 {
            return;
        }
        let (isa, top, rows, vectors) = (self.isa, band.start, band.len(), seen.div_ceil(I::LANES));

        let (left, mut out) = (work.queries.below(top), work.scores.below(0));
        if let Some((keys, _)) = block.in_place {
            product::dot_rows(isa, &left, rows, keys, &mut out);
        } else {
            let right = Dense::of_grid(&work.keys, self.query_words(), vectors);
            Product::<_, _, false> { left, right, out, carry: None, rows, run: Self::SCORE_RUN }.compute(isa);
        }

        for (row, position) in self.positions(tile, band.clone()).enumerate() {
            let scores = &mut work.scores[row][..vectors];
            if let Some(interpreter) = &self.interpreter {
                let at = [tile.sequence.index, position.head, position.query, block.keys.start];
                interpreter.run(isa, at, scores, &mut work.registers);
            }
            self.softmax.hide(scores, self.visible(tile, position, &block.keys));
        }
        let carries = self.softmax.step(&mut progress.normalisers[band], &mut work.scores, vectors);

        let (left, out, carry, run) = (work.scores.below(0), progress.sums.below(top), Some(&carries[..]), usize::MAX);
        if let Some((_, right)) = block.in_place {
            Product::<_, _, true> { left, right, out, carry, rows, run }.compute(isa);
        } else {
            let right = Dense::of_grid(&work.values, seen.div_ceil(I::PER_WORD), self.value_vectors());
            Product::<_, _, false> { left, right, out, carry, rows, run }.compute(isa);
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

    /// Writes the output and LSE of a tile that has seen all its keys.
    #[inline(never)]
    pub fn finish(&self, tile: &Tile, progress: &Progress<Vector<I>>) {
        self.isa.enter(
            #[inline(always)]
            || {
                for (row, Position { head, query }) in self.positions(tile, 0..tile.rows.len()).enumerate() {
                    let index = [tile.sequence.index, head, tile.sequence.queries.start + query];
                    self.store(index, &progress.sums[row], &progress.normalisers[row]);
                }
            },
        );
    }

    /// Gives every head of these query slots the results of a row that sees no key.
    #[inline(never)]
    pub fn clear(&self, entry: usize, slots: Range<usize>) {
        self.isa.enter(
            #[inline(always)]
            || {
                for slot in slots {
                    for head in 0..self.problem.heads() {
                        self.store([entry, head, slot], &[], &self.softmax.start());
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn store(&self, index: [usize; 3], sums: &[Vector<I>], normaliser: &Normaliser<Vector<I>>) {
        let out = self.tensors[Operand::Out];
        let total = self.softmax.total(normaliser);
        match out.dtype() {
            DType::F32 => self.store_quotients(out.row::<f32>(index), sums, total),
            _ => self.store_quotients(out.row::<E>(index), sums, total),
        }
        if let Some(lse) = self.tensors.get(Operand::Lse) {
            lse.row(index).set(0, self.softmax.lse(normaliser));
        }
    }

    #[inline(always)]
    fn store_quotients(&self, out: Row<impl Element>, sums: &[Vector<I>], total: f32) {
        let isa = self.isa;
        let sums = if total == 0.0 { &[] } else { sums };
        for index in 0..self.value_vectors() {
            let quotient = match sums.get(index) {
                Some(&sum) => isa.simd().div_f32s(sum, isa.splat(total)),
                None => Zeroable::zeroed(),
            };
            out.store(isa, index * I::LANES, quotient);
        }
    }

    /// Lays out the memory for `rows` rows that have seen no key, and blocks of up to `keys` keys.
    #[inline(always)]
    fn allot<'s>(
        &self,
        rows: usize,
        keys: usize,
        scratch: &'s mut Scratch,
    ) -> (Work<'s, Vector<I>>, Progress<'s, Vector<I>>) {
        let (query_vectors, key_vectors) = (self.query_words().div_ceil(I::LANES), keys.div_ceil(I::LANES));
        let [queries, keys, values, scores, registers, sums, normalisers] = scratch.grids([
            [rows, query_vectors],
            [query_vectors * I::LANES, key_vectors],
            [key_vectors * I::LANES / I::PER_WORD, self.value_vectors()],
            [BAND_ROWS, key_vectors],
            [self.problem.score.ops().len(), key_vectors],
            [rows, self.value_vectors()],
            [rows * size_of::<Normaliser<Vector<I>>>() / size_of::<Vector<I>>(), 1],
        ]);
        let normalisers = bytemuck::cast_slice_mut(normalisers.vectors);
        normalisers.fill(self.softmax.start());
        sums.vectors.fill(Zeroable::zeroed());
        (Work { queries, keys, values, scores, registers }, Progress { sums, normalisers })
    }

    #[inline(always)]
    fn load_queries(&self, tile: &Tile, queries: &mut Grid<Vector<I>>) {
        let (q, vectors) = (self.tensors[Operand::Q], self.query_words().div_ceil(I::LANES));
        for (row, Position { head, query }) in self.positions(tile, 0..tile.rows.len()).enumerate() {
            let slot = tile.sequence.queries.start + query;

            let source = q.row::<E>([tile.sequence.index, head, slot]);
            for (index, words) in queries[row][..vectors].iter_mut().enumerate() {
                *words = source.words(self.isa, index);
            }
        }
    }

    #[inline(always)]
    fn load_block(&self, tile: &Tile, keys: Range<usize>, work: &mut Work<Vector<I>>) -> Block<'a, I, E> {
        let (sequence, head) = (tile.sequence, tile.kv_head);
        let slots = sequence.keys.start + keys.start..sequence.keys.start + keys.end;
        let k = self.tensors[Operand::K].matrix::<E>(sequence.index, head, slots.clone());
        let v = self.tensors[Operand::V].matrix::<E>(sequence.index, head, slots);
        let in_place =
            Dense::of_matrix(k).zip(Dense::of_matrix(v)).filter(|_| !I::PAIRS && tile.rows.len() <= FEW_ROWS);
        if in_place.is_none() {
            pack::keys(self.isa, k, &mut work.keys);
            pack::values(self.isa, v, &mut work.values);
        }
        Block { keys, in_place }
    }

    #[inline(always)]
    fn query_words(&self) -> usize {
        self.problem.qk_width().div_ceil(I::PER_WORD)
    }

    #[inline(always)]
    fn value_vectors(&self) -> usize {
        self.problem.v_width().div_ceil(I::LANES)
    }

    #[inline(always)]
    fn group(&self) -> usize {
        self.problem.heads() / self.problem.kv_heads()
    }

    #[inline(always)]
    fn position(&self, tile: &Tile, row: usize) -> Position {
        let (row, group) = (tile.rows.start + row, self.group());
        Position { head: tile.kv_head * group + row % group, query: row / group }
    }

    /// [`Self::position`] of each row, without a division for each.
    #[inline(always)]
    fn positions(&self, tile: &Tile, rows: Range<usize>) -> impl Iterator<Item = Position> + use<I, E> {
        let heads = tile.kv_head * self.group()..(tile.kv_head + 1) * self.group();
        let next = move |&Position { head, query }: &Position| {
            Some(if head + 1 < heads.end {
                Position { head: head + 1, query }
            } else {
                Position { head: heads.start, query: query + 1 }
            })
        };
        std::iter::successors(Some(self.position(tile, rows.start)), next).take(rows.len())
    }

    #[inline(always)]
    fn key_end(&self, tile: &Tile, position: Position) -> usize {
        let (queries, keys) = (tile.sequence.queries.len() as i64, tile.sequence.keys.len() as i64);
        self.problem.visibility.key_end(position.query as i64, queries, keys) as usize
    }

    /// How many of the keys in `block` the row sees.
    #[inline(always)]
    fn visible(&self, tile: &Tile, position: Position, block: &Range<usize>) -> usize {
        self.key_end(tile, position).min(block.end).saturating_sub(block.start)
    }
}
