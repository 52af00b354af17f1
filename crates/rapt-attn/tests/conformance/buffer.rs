//! A tensor that owns its memory, with NaN wherever nothing was written.

use std::collections::HashMap;

use fastrand::Rng;
use rapt_attn::{DType, Operand, Tensor, TensorMut, Tensors, bf16, f16};
use rapt_core::View;

use crate::data::normal;

/// NaN in every float type, true as a bool, and −1 as an integer.
const FILL: u8 = 0xff;

/// How a tensor's elements lie in memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrangement {
    Contiguous,
    /// Heads and tokens are stored in the other order.
    Transposed,
    /// One third of a packed QKV projection.
    Fused,
    /// All heads share one head's memory.
    Expanded,
    /// All elements share one.
    Scalar,
    /// The first element comes this many after an aligned address.
    Offset(usize),
    /// Each row is followed by this many unused elements.
    PaddedRows(usize),
    /// Every other element of the last axis.
    Sparse,
    /// The axes are stored in the opposite order.
    ColumnMajor,
    /// Tokens run backwards.
    Reversed,
    /// The outermost axis spreads over more than 2³¹ elements.
    Far,
}

/// Elements are indexed as `[batch, head, row, column]`, whichever axes the caller of Rapt sees.
#[derive(Clone, PartialEq)]
pub struct Buffer {
    view: View,
    axes: Vec<usize>,
    offset: usize,
    words: Vec<u128>,
}

impl Buffer {
    /// `axes` lists the axes that the tensor shows, in order; the others have size 1.
    pub fn new(dtype: DType, shape: [usize; 4], axes: &[usize], arrangement: Arrangement) -> Self {
        let mut order = axes.to_vec();
        match arrangement {
            Arrangement::Transposed => order.iter_mut().for_each(|axis| *axis = [0, 2, 1, 3][*axis]),
            Arrangement::ColumnMajor => order.reverse(),
            _ => {}
        }
        let (mut strides, mut offset, mut step) = ([0; 4], 0, 1);
        for (depth, &axis) in order.iter().rev().enumerate() {
            let size = shape[axis].max(1);
            match (arrangement, axis, depth) {
                (Arrangement::Expanded, 1, _) | (Arrangement::Scalar, ..) => continue,
                (Arrangement::Fused, 2, _) => (offset, step) = (step, 3 * step),
                (Arrangement::Offset(elements), _, 0) => offset = elements,
                (Arrangement::PaddedRows(elements), _, 1) => step += elements,
                (Arrangement::Sparse, _, 0) => step = 2,
                (Arrangement::Reversed, 2, _) => offset = step * (size - 1),
                (Arrangement::Far, ..) if axis == order[0] => step = ((1 << 31) / (size - 1) + 1).next_multiple_of(64),
                _ => {}
            }
            let is_backwards = arrangement == Arrangement::Reversed && axis == 2;
            strides[axis] = if is_backwards { -(step as isize) } else { step as isize };
            step *= size;
        }
        let view = View { dtype, shape, strides, aligned: false };
        let bytes = offset * dtype.bytes() + view.byte_range().end as usize;
        Self { view, axes: axes.to_vec(), offset, words: vec![u128::from_ne_bytes([FILL; 16]); bytes / 16 + 2] }
    }

    /// A vector, or with several `rows` of one length a table.
    pub fn of_integers(dtype: DType, rows: &[Vec<i64>], is_table: bool, arrangement: Arrangement) -> Self {
        let shape = [1, 1, rows.len(), rows.first().map_or(0, Vec::len)];
        let mut buffer = Self::new(dtype, shape, &[2, 3][usize::from(!is_table)..], arrangement);
        buffer.update(|[.., row, column], _| rows[row][column] as f64);
        buffer
    }

    /// A blank tensor of the same shape.
    pub fn like(&self, dtype: DType, arrangement: Arrangement) -> Self {
        Self::new(dtype, self.view.shape, &self.axes, arrangement)
    }

    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    pub fn shape(&self) -> [usize; 4] {
        self.view.shape
    }

    pub fn indices(&self) -> impl Iterator<Item = [usize; 4]> + use<> {
        self.view.indices()
    }

    pub fn get(&self, index: [usize; 4]) -> f64 {
        // SAFETY: `element` gives the bytes of one element, which is where index zero lies.
        unsafe { self.view.read(self.element(index).as_ptr() as u64, [0; 4]) }
    }

    pub fn set(&mut self, index: [usize; 4], value: f64) {
        let (start, dtype) = (self.start_of(index), self.view.dtype);
        let element = &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.words)[start..][..dtype.bytes()];
        match dtype {
            DType::F16 => element.copy_from_slice(&f16::from_f64(value).to_ne_bytes()),
            DType::BF16 => element.copy_from_slice(&bf16::from_f64(value).to_ne_bytes()),
            DType::F32 => element.copy_from_slice(&(value as f32).to_ne_bytes()),
            DType::F64 => element.copy_from_slice(&value.to_ne_bytes()),
            DType::Bool => element[0] = value as u8,
            DType::I32 => element.copy_from_slice(&(value as i32).to_ne_bytes()),
            DType::I64 => element.copy_from_slice(&(value as i64).to_ne_bytes()),
        }
    }

    /// Takes one element's bits from a tensor of the same type.
    pub fn copy_element(&mut self, index: [usize; 4], from: &Self) {
        let (start, bytes) = (self.start_of(index), from.element(index));
        bytemuck::cast_slice_mut(&mut self.words)[start..][..bytes.len()].copy_from_slice(bytes);
    }

    /// Replaces each element, given its index and its value.
    pub fn update(&mut self, mut f: impl FnMut([usize; 4], f64) -> f64) {
        self.indices().for_each(|index| self.set(index, f(index, self.get(index))));
    }

    /// The same tensor, with every element drawn from a normal distribution.
    pub fn randomised(mut self, rng: &mut Rng) -> Self {
        self.update(|_, _| normal(rng));
        self
    }

    pub fn element(&self, index: [usize; 4]) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[self.start_of(index)..][..self.view.dtype.bytes()]
    }

    /// Whether all bytes that belong to no element are as they were made.
    pub fn gaps_are_intact(&self) -> bool {
        let written = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte != FILL).count();
        written(bytemuck::cast_slice(&self.words)) == self.indices().map(|index| written(self.element(index))).sum()
    }

    pub fn tensor(&self) -> Tensor<'_> {
        self.first_columns(self.view.shape[3])
    }

    /// The tensor's first `width` columns.
    pub fn first_columns(&self, width: usize) -> Tensor<'_> {
        let (mut shape, strides) = self.shown();
        if let Some(place) = self.axes.iter().position(|&axis| axis == 3) {
            shape[place] = width;
        }
        Tensor::from_bytes(bytemuck::cast_slice(&self.words), self.view.dtype, &shape).strided(self.offset, &strides)
    }

    pub fn tensor_mut(&mut self) -> TensorMut<'_> {
        let (shape, strides) = self.shown();
        let bytes = bytemuck::cast_slice_mut(&mut self.words);
        TensorMut::from_bytes(bytes, self.view.dtype, &shape).strided(self.offset, &strides)
    }

    fn shown(&self) -> (Vec<usize>, Vec<isize>) {
        self.axes.iter().map(|&axis| (self.view.shape[axis], self.view.strides[axis])).unzip()
    }

    fn start_of(&self, index: [usize; 4]) -> usize {
        self.offset.strict_add_signed(self.view.offset(index)) * self.view.dtype.bytes()
    }
}

/// The buffers as a call's tensors, of which it writes `outputs`.
pub fn tensors<'a>(buffers: &'a mut HashMap<Operand, Buffer>, outputs: &[Operand]) -> Tensors<'a> {
    buffers.iter_mut().fold(Tensors::default(), |tensors, (&operand, buffer)| match outputs.contains(&operand) {
        true => tensors.with_output(operand, buffer.tensor_mut()),
        false => tensors.with(operand, buffer.tensor()),
    })
}
