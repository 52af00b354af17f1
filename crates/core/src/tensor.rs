//! Element types, and where a tensor's elements lie.

use std::fmt;
use std::ops::Range;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
    /// One byte; any value but zero is true.
    Bool,
    /// A signed 32-bit integer.
    I32,
    /// A signed 64-bit integer.
    I64,
}

impl DType {
    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::F64 | Self::I64 => 8,
        }
    }

    /// The largest relative error of rounding to a normal value of this type; zero unless it is a float.
    pub fn rounding(self) -> f64 {
        let epsilon = match self {
            Self::F16 => f16::EPSILON.into(),
            Self::BF16 => bf16::EPSILON.into(),
            Self::F32 => f32::EPSILON.into(),
            Self::F64 => f64::EPSILON,
            Self::Bool | Self::I32 | Self::I64 => 0.0,
        };
        epsilon / 2.0
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::F16 => "float16",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
            Self::Bool => "bool",
            Self::I32 => "int32",
            Self::I64 => "int64",
        })
    }
}

/// An operand seen along the four axes that every back end uses: batch, head, row and column.
///
/// | Operand | Shape |
/// |---|---|
/// | q, qv, k, v, out | `[B, H, tokens, features]`; `B` is 1 when sequences are packed |
/// | paged k, v | `[pages, Hkv, page, features]` |
/// | page table | `[1, 1, B, entries]`; `B` is 1 for one list |
/// | lse | `[B, Hq, tokens, 1]`; likewise |
/// | stats | `[B, Hq, tokens, 2]`; likewise |
/// | mask, bias | `[B or 1, Hq or 1, Sq or 1, Sk or 1]` |
/// | alibi_slopes, sinks | `[B or 1, Hq, 1, 1]` |
/// | a table | its own, after axes of size 1 |
/// | lengths and boundaries | `[1, 1, 1, entries]` |
/// | seed, status | `[1, 1, 1, 1]` |
/// | a gradient | that of its [`primal`](crate::Operand::primal) |
///
/// An axis of size 1 has stride 0, so any index along it is valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct View {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: [usize; 4],
    /// The step along each axis, in elements. It may be zero or negative.
    pub strides: [isize; 4],
    /// Whether the first element's address is a multiple of 16.
    pub aligned: bool,
}

impl View {
    /// How many elements past the first one the element at `index` lies.
    #[inline]
    pub fn offset(&self, index: [usize; 4]) -> isize {
        index.iter().zip(self.strides).map(|(&i, stride)| i as isize * stride).sum()
    }

    /// Every index, in row-major order.
    pub fn indices(&self) -> impl Iterator<Item = [usize; 4]> + use<> {
        let [_, heads, rows, columns] = self.shape;
        (0..self.shape.iter().product()).map(move |n: usize| {
            [n / (heads * rows * columns), n / (rows * columns) % heads, n / columns % rows, n % columns]
        })
    }

    /// The element at `index` of a host tensor, as a float.
    ///
    /// # Safety
    /// `address` is that of the first element of a readable tensor with this view, and `index` is inside it.
    pub unsafe fn read(&self, address: u64, index: [usize; 4]) -> f64 {
        // SAFETY: the caller vouches for the element, and each arm reads it at its own size.
        unsafe {
            let element = (address as *const u8).offset(self.offset(index) * self.dtype.bytes() as isize);
            match self.dtype {
                DType::F16 => element.cast::<f16>().read_unaligned().into(),
                DType::BF16 => element.cast::<bf16>().read_unaligned().into(),
                DType::F32 => element.cast::<f32>().read_unaligned().into(),
                DType::F64 => element.cast::<f64>().read_unaligned(),
                DType::Bool => element.read().into(),
                DType::I32 => element.cast::<i32>().read_unaligned().into(),
                DType::I64 => element.cast::<i64>().read_unaligned() as f64,
            }
        }
    }

    /// The bytes from the lowest element to the highest, counted from the first element.
    pub fn byte_range(&self) -> Range<isize> {
        if self.shape.contains(&0) {
            return 0..0;
        }
        let reaches = self.shape.iter().zip(self.strides).map(|(&size, stride)| (size as isize - 1) * stride);
        let (low, high) = reaches.fold((0, 0), |(low, high), reach| (low + reach.min(0), high + reach.max(0)));
        let bytes = self.dtype.bytes() as isize;
        low * bytes..(high + 1) * bytes
    }

    /// False if each axis steps clear of all the finer ones, as in any slice or permutation of a dense tensor.
    pub(crate) fn may_overlap_itself(&self) -> bool {
        let mut axes = [0, 1, 2, 3].map(|axis| (self.strides[axis].unsigned_abs(), self.shape[axis]));
        axes.sort_unstable();
        let mut reach = 0;
        !self.shape.contains(&0)
            && axes.iter().filter(|&&(_, size)| size > 1).any(|&(stride, size)| {
                let overlaps = stride <= reach;
                reach += stride * (size - 1);
                overlaps
            })
    }
}
