//! A tensor as its owner describes it.

use std::fmt;
use std::ops::Range;

use crate::ensure;
use crate::{DType, Operand, Problem, Result, View};

const MAX_RANK: usize = 4;

/// Bounds both a tensor's element count and its reach, so that byte offsets never overflow.
const MAX_ELEMENTS: u128 = 1 << 56;

/// A tensor's type, shape and strides, with its axes in the caller's order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorSpec {
    dtype: DType,
    aligned: bool,
    rank: u8,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

impl TensorSpec {
    /// The number of bytes whose multiples count as aligned addresses.
    pub const ALIGNMENT: u64 = 16;

    /// Describes a tensor whose `strides` count elements; they may be zero or negative. `aligned` says whether the
    /// first element's address is a multiple of [`TensorSpec::ALIGNMENT`]. `operand` only names the tensor in errors.
    pub fn new(operand: Operand, dtype: DType, shape: &[usize], strides: &[isize], aligned: bool) -> Result<Self> {
        let (name, rank) = (operand.name(), shape.len());
        ensure!(rank <= MAX_RANK, "{name} has shape {shape:?}, but at most {MAX_RANK} axes are accepted");
        ensure!(
            strides.len() == rank,
            "{name} has shape {shape:?} and strides {strides:?}; each axis needs one stride"
        );

        let mut spec = Self { dtype, aligned, rank: rank as u8, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        let (mut elements, mut reach) = (1, 0);
        for (axis, (&size, &stride)) in shape.iter().zip(strides).enumerate() {
            ensure!(
                size <= Problem::MAX_AXIS,
                "{name} has shape {shape:?}, but no axis may exceed {}",
                Problem::MAX_AXIS
            );
            spec.shape[axis] = size;
            if size > 1 {
                spec.strides[axis] = stride;
                elements *= size as u128;
                reach += (size as u128 - 1) * stride.unsigned_abs() as u128;
            }
        }
        ensure!(
            elements.max(reach) <= MAX_ELEMENTS,
            "{name} has shape {shape:?} and strides {strides:?}, which span more than the limit of 2^56 elements"
        );
        Ok(spec)
    }

    /// Describes a row-major tensor with no gaps, at an aligned address.
    pub fn contiguous(operand: Operand, dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides = [0; MAX_RANK];
        let strides = &mut strides[..shape.len().min(MAX_RANK)];
        let mut step = 1_isize;
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            step = step.saturating_mul(size.max(1) as isize);
        }
        Self::new(operand, dtype, shape, strides, true)
    }

    /// The same tensor, with its first element at `address`.
    pub fn at(self, address: u64) -> Self {
        Self { aligned: address.is_multiple_of(Self::ALIGNMENT), ..self }
    }

    /// The same tensor, at an address that need not be aligned.
    pub fn unaligned(self) -> Self {
        Self { aligned: false, ..self }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank.into()]
    }

    /// The step along each axis, in elements; zero for an axis with fewer than two entries.
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank.into()]
    }

    /// Whether the first element's address is a multiple of [`TensorSpec::ALIGNMENT`].
    pub fn aligned(&self) -> bool {
        self.aligned
    }

    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The bytes from the lowest element to the highest, counted from the first element.
    pub fn byte_range(&self) -> Range<isize> {
        self.broadcast_view().byte_range()
    }

    /// Rearranges the axes; `None` makes an axis of size 1.
    pub(crate) fn view(&self, axes: [Option<usize>; 4]) -> View {
        View {
            dtype: self.dtype,
            shape: axes.map(|axis| axis.map_or(1, |axis| self.shape[axis])),
            strides: axes.map(|axis| axis.map_or(0, |axis| self.strides[axis])),
            aligned: self.aligned,
        }
    }

    /// Adds leading axes of size 1, as broadcasting does.
    pub fn broadcast_view(&self) -> View {
        self.view([0, 1, 2, 3].map(|axis| (axis + usize::from(self.rank)).checked_sub(MAX_RANK)))
    }
}

impl fmt::Display for TensorSpec {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {:?} with strides {:?}", self.dtype, self.shape(), self.strides())
    }
}

impl fmt::Display for Operand {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.name())
    }
}
