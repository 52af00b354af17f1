//! Appending to a cache and merging partial results. Both widen a row to floats, work on it, and round it back.

mod append;
mod merge;

use half::{bf16, f16};
use rapt_core::DType;

use crate::isa::{Isa, Vector};
use crate::tensor::Tensor;
pub use append::append;
pub use merge::merge;

/// Reads a row of any float type into `floats`, and gives its vectors' lanes.
#[inline(always)]
fn load<'f, I: Isa>(isa: I, tensor: Tensor, index: [usize; 3], floats: &'f mut [Vector<I>]) -> &'f mut [f32] {
    match tensor.dtype() {
        DType::F16 => tensor.load::<I, f16>(isa, index, floats),
        _ => tensor.load::<I, bf16>(isa, index, floats),
    }
    &mut bytemuck::cast_slice_mut(floats)[..tensor.width()]
}

/// Fills a row of any float type from `floats`, and with zeros where those run out.
#[inline(always)]
fn store<I: Isa>(isa: I, tensor: Tensor, index: [usize; 3], floats: &[Vector<I>]) {
    match tensor.dtype() {
        DType::F16 => tensor.store::<I, f16>(isa, index, floats, |floats| floats),
        _ => tensor.store::<I, bf16>(isa, index, floats, |floats| floats),
    }
}
