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

/// A row's query head, and its query's place in the sequence.
#[derive(Clone, Copy)]
struct Position {
    head: usize,
    query: usize,
}

impl<'a, I: Isa, E: Element> Kernel<'a, I, E> {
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
                let (isa, rows) = (self.isa, tile.rows.len());
                let key_end = self.key_end(tile, self.position(tile, rows - 1));
                let blocks = key_end.div_ceil(self.block_keys);
                let blocks = blocks * split / splits..blocks * (split + 1) / splits;

                let depth = self.problem.qk_width().div_ceil(I::PER_WORD);
                let (query_vectors, value_vectors) = (depth.div_ceil(I::LANES), self.value_vectors());
                let key_vectors = self.block_keys.min(key_end).div_ceil(I::LANES);
                let [mut queries, mut keys, mut values, mut scores, mut registers, mut sums, normalisers] = scratch
                    .grids([
                        [rows, query_vectors],
                        [query_vectors * I::LANES, key_vectors],
                        [key_vectors * I::LANES / I::PER_WORD, value_vectors],
                        [BAND_ROWS, key_vectors],
                        [self.problem.score.ops().len(), key_vectors],
                        [rows, value_vectors],
                        [2 * rows, 1],
                    ]);
                let normalisers: &mut [Normaliser<Vector<I>>] = bytemuck::cast_slice_mut(normalisers.vectors);
                normalisers.fill(self.softmax.start());
                sums.vectors.fill(Zeroable::zeroed());
                self.load_queries(tile, &mut queries, query_vectors);

                for block in blocks {
                    let block = block * self.block_keys..key_end.min((block + 1) * self.block_keys);
                    let slots = tile.sequence.keys.start + block.start..tile.sequence.keys.start + block.end;
                    let (sequence, head) = (tile.sequence.index, tile.kv_head);
                    let k = self.tensors[Operand::K].matrix::<E>(sequence, head, slots.clone());
                    let v = self.tensors[Operand::V].matrix::<E>(sequence, head, slots);
                    let in_place =
                        Dense::of_matrix(k).zip(Dense::of_matrix(v)).filter(|_| !I::PAIRS && rows <= FEW_ROWS);
                    if in_place.is_none() {
                        pack::keys(isa, k, &mut keys);
                        pack::values(isa, v, &mut values);
                    }

                    for top in (0..rows).step_by(BAND_ROWS) {
                        let band = top..rows.min(top + BAND_ROWS);
                        let seen = self.visible(tile, self.position(tile, band.end - 1), &block);
                        if seen == 0 {
                            continue;
                        }
                        let (rows, vectors) = (band.len(), seen.div_ceil(I::LANES));
                        if let Some((k, _)) = in_place {
                            product::dot_rows(isa, &queries, rows, k, &mut scores);
                        } else {
                            let (left, right, out) =
                                (queries.below(top), Dense::of_grid(&keys, depth, vectors), scores.below(0));
                            Product::<_, _, false> { left, right, out, carry: None, rows }.compute(isa);
                        }

                        let mut carry = [Zeroable::zeroed(); BAND_ROWS];
                        for (row, position) in self.positions(tile, band.clone()).enumerate() {
                            let scores = &mut scores[row][..vectors];
                            if let Some(interpreter) = &self.interpreter {
                                let at = [tile.sequence.index, position.head, position.query, block.start];
                                interpreter.run(isa, at, scores, &mut registers);
                            }
                            self.softmax.hide(scores, self.visible(tile, position, &block));
                            carry[row] = self.softmax.raise(&mut normalisers[top + row], self.softmax.max(scores));
                        }
                        for (row, normaliser) in normalisers[band].iter_mut().enumerate() {
                            self.softmax.weigh(normaliser, &mut scores[row][..vectors]);
                        }

                        let (left, out, carry) = (scores.below(0), sums.below(top), Some(&carry[..]));
                        if let Some((_, right)) = in_place {
                            Product::<_, _, true> { left, right, out, carry, rows }.compute(isa);
                        } else {
                            let right = Dense::of_grid(&values, seen.div_ceil(I::PER_WORD), value_vectors);
                            Product::<_, _, false> { left, right, out, carry, rows }.compute(isa);
                        }
                    }
                }
                Progress { sums, normalisers }
            },
        )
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
        for index in 0..self.value_vectors() {
            let quotient =
                if total == 0.0 { isa.splat(0.0) } else { isa.simd().div_f32s(sums[index], isa.splat(total)) };
            out.store(isa, index * I::LANES, quotient);
        }
    }

    #[inline(always)]
    fn load_queries(&self, tile: &Tile, queries: &mut Grid<Vector<I>>, vectors: usize) {
        for (row, Position { head, query }) in self.positions(tile, 0..tile.rows.len()).enumerate() {
            let source =
                self.tensors[Operand::Q].row::<E>([tile.sequence.index, head, tile.sequence.queries.start + query]);
            for (index, words) in queries[row][..vectors].iter_mut().enumerate() {
                *words = source.words(self.isa, index);
            }
        }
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
