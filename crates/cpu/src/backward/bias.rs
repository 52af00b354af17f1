//! The bias's gradient, a patch at a time.

use std::ops::Range;

use rapt_core::Operand::DBias;
use rapt_core::{Operands, Problem};

use crate::sequence::Sequence;
use crate::tensor::Tensor;
use crate::tile::{Blocking, Tile, pieces};

/// How many blocks of keys wide a patch is.
const PATCH_BLOCKS: usize = 4;

/// A range along each of the gradient's axes. Along one that is broadcast, it is every sequence, head, query or key.
#[derive(Clone)]
pub(super) struct Patch([Option<Range<usize>>; 4]);

impl Patch {
    /// The patches that cover the gradient, if the call has one.
    pub fn all(problem: &Problem, blocking: Blocking) -> Vec<Self> {
        let Some(view) = problem.views.get(DBias) else { return Vec::new() };
        let sizes = [1, 1, blocking.rows, PATCH_BLOCKS * blocking.keys];
        let mut patches = vec![Self(Default::default())];
        for axis in (0..4).filter(|&axis| view.shape[axis] != 1) {
            let cut = |patch: Self| {
                pieces(0..view.shape[axis], sizes[axis]).map(move |piece| {
                    let mut part = patch.clone();
                    part.0[axis] = Some(piece);
                    part
                })
            };
            patches = patches.into_iter().flat_map(cut).collect();
        }
        patches
    }

    /// The scores that the patch is added to, as tiles and their keys. `sequences` are in the batch's order.
    pub fn scores<'a>(
        &'a self,
        problem: &'a Problem,
        sequences: &'a [&'a Sequence],
        blocking: Blocking,
    ) -> impl Iterator<Item = (Tile<'a>, Range<usize>)> {
        let Range { start, end } = self.within(0, problem.batch);
        let [first, end] = [start, end].map(|index| sequences.partition_point(|sequence| sequence.index < index));
        sequences[first..end].iter().flat_map(move |&sequence| {
            self.within(1, problem.heads()).flat_map(move |head| {
                pieces(self.within(2, sequence.queries.len()), blocking.rows).map(move |rows| {
                    let tile = Tile::of_head(sequence, head, problem.group(), rows);
                    (tile, self.within(3, sequence.keys.len()))
                })
            })
        })
    }

    /// The indices below `end` that the patch stands for along an axis.
    fn within(&self, axis: usize, end: usize) -> Range<usize> {
        self.0[axis].as_ref().map_or(0..end, |range| range.start..range.end.min(end))
    }

    /// The patch's own indices along an axis.
    fn elements(&self, axis: usize) -> Range<usize> {
        self.0[axis].clone().unwrap_or(0..1)
    }
}

/// A patch of the gradient so far. One element can have as many terms as the call has scores, hence float64.
pub(super) struct BiasSums {
    patch: Patch,
    sums: Vec<f64>,
}

impl BiasSums {
    pub fn new(patch: Patch) -> Self {
        Self { sums: vec![0.0; patch.elements(2).len() * patch.elements(3).len()], patch }
    }

    /// Adds the gradients of one query's scores, from key `first` on.
    #[inline(always)]
    pub fn add(&mut self, query: usize, first: usize, gradients: &[f32]) {
        let [.., queries, keys] = &self.patch.0;
        let row = queries.as_ref().map_or(0, |queries| query - queries.start);
        match keys {
            Some(keys) => {
                let sums = &mut self.sums[row * keys.len() + first - keys.start..][..gradients.len()];
                sums.iter_mut().zip(gradients).for_each(|(sum, &gradient)| *sum += f64::from(gradient));
            }
            None => self.sums[row] += gradients.iter().copied().map(f64::from).sum::<f64>(),
        }
    }

    pub fn store(&self, tensors: &Operands<Tensor>) {
        let [entries, heads, queries, keys] = [0, 1, 2, 3].map(|axis| self.patch.elements(axis));
        for (query, sums) in queries.zip(self.sums.chunks(keys.len())) {
            tensors[DBias].store_sums([entries.start, heads.start, query], keys.start, sums);
        }
    }
}
