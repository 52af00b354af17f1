//! A thread's working memory: matrices of vectors, cut from one reusable buffer.

use std::ops::{Index, IndexMut};

use bytemuck::Pod;

/// Rows of vectors.
pub(crate) struct Grid<'a, V> {
    pub vectors: &'a mut [V],
    /// The distance between rows, in vectors.
    pub stride: usize,
}

impl<V> Grid<'_, V> {
    /// The rows from `first` on.
    #[inline(always)]
    pub fn below(&mut self, first: usize) -> Grid<'_, V> {
        Grid { vectors: &mut self.vectors[first * self.stride..], stride: self.stride }
    }
}

impl<V> Index<usize> for Grid<'_, V> {
    type Output = [V];

    #[inline(always)]
    fn index(&self, row: usize) -> &[V] {
        &self.vectors[row * self.stride..][..self.stride]
    }
}

impl<V> IndexMut<usize> for Grid<'_, V> {
    #[inline(always)]
    fn index_mut(&mut self, row: usize) -> &mut [V] {
        &mut self.vectors[row * self.stride..][..self.stride]
    }
}

/// Memory for grids. It only grows, and holds whatever its last user left.
#[derive(Default)]
pub(crate) struct Scratch(Vec<f32>);

impl Scratch {
    /// A grid for each `[rows, vectors in a row]`.
    pub fn grids<V: Pod, const N: usize>(&mut self, shapes: [[usize; 2]; N]) -> [Grid<'_, V>; N] {
        // With an odd stride, a column does not crowd into a few cache sets.
        let shapes = shapes.map(|[rows, width]| (rows, width | 1));
        let lanes = size_of::<V>() / size_of::<f32>();
        let floats = lanes * shapes.iter().map(|(rows, stride)| rows * stride).sum::<usize>();
        if self.0.len() < floats + lanes {
            self.0 = vec![0.0; floats + lanes];
        }
        let misalignment = self.0.as_ptr().addr() / size_of::<f32>() % lanes;
        let mut free: &mut [V] = bytemuck::cast_slice_mut(&mut self.0[lanes - misalignment..][..floats]);
        shapes.map(|(rows, stride)| {
            let (vectors, rest) = std::mem::take(&mut free).split_at_mut(rows * stride);
            free = rest;
            Grid { vectors, stride }
        })
    }
}
