//! Host tensors, borrowed from slices.

use std::marker::PhantomData;

use rapt_core::ensure;

use crate::{Addresses, BlockMask, DType, Operand, Operands, Pass, Result, TensorSpec, bf16, f16};

/// A Rust type that a tensor may hold.
pub trait Element: Copy + sealed::Sealed {
    /// Its name among Rapt's types.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}
elements!(f16 => F16, bf16 => BF16, f32 => F32, f64 => F64, bool => Bool, i32 => I32, i64 => I64);

/// An input: a slice, and where the elements lie in it. Planning and running check that they lie inside.
#[derive(Clone, Debug)]
pub struct Tensor<'a>(Memory, PhantomData<&'a [u8]>);

impl<'a> Tensor<'a> {
    /// A row-major tensor that fills `data`.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Self {
        Self(Memory::new(data.as_ptr() as u64, size_of_val(data), T::DTYPE, shape), PhantomData)
    }

    /// A row-major tensor whose type is known only at run time. `data` has to be aligned for that type.
    pub fn from_bytes(data: &'a [u8], dtype: DType, shape: &[usize]) -> Self {
        Self(Memory::new(data.as_ptr() as u64, data.len(), dtype, shape), PhantomData)
    }

    /// Starts at element `offset` of the slice instead, and steps by `strides` elements, which may be zero or negative.
    #[must_use]
    pub fn strided(self, offset: usize, strides: &[isize]) -> Self {
        Self(self.0.strided(offset, strides), PhantomData)
    }
}

/// An output: a mutable slice, and where the elements lie in it. The rest of the slice keeps its contents.
#[derive(Debug)]
pub struct TensorMut<'a>(Memory, PhantomData<&'a mut [u8]>);

impl<'a> TensorMut<'a> {
    /// A row-major tensor that fills `data`.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Self {
        Self(Memory::new(data.as_mut_ptr() as u64, size_of_val(data), T::DTYPE, shape), PhantomData)
    }

    /// A row-major tensor whose type is known only at run time. `data` has to be aligned for that type.
    pub fn from_bytes(data: &'a mut [u8], dtype: DType, shape: &[usize]) -> Self {
        Self(Memory::new(data.as_mut_ptr() as u64, data.len(), dtype, shape), PhantomData)
    }

    /// Starts at element `offset` of the slice instead, and steps by `strides` elements, which may be negative.
    #[must_use]
    pub fn strided(self, offset: usize, strides: &[isize]) -> Self {
        Self(self.0.strided(offset, strides), PhantomData)
    }
}

/// The host tensors of one call. Those of an [`Append`](crate::Append) or a [`Merge`](crate::Merge) start from `default()`.
///
/// ```
/// use rapt_attn::{Attention, Device, Operand, Tensor, TensorMut, Tensors};
///
/// // Sequences of one token and of two, packed as [tokens, H, D].
/// let (zeros, values, boundaries) = ([0.0_f32; 3], [5.0_f32, 1.0, 3.0], [0, 1, 3]);
/// let (mut out, mut lse) = ([0.0_f32; 3], [0.0_f32; 3]);
///
/// let [q, k, v] = [&zeros, &zeros, &values].map(|data| Tensor::new(data, &[3, 1, 1]));
/// let mut tensors = Tensors::new(q, k, v, TensorMut::new(&mut out, &[3, 1, 1]))
///     .with(Operand::CuSeqlensQ, Tensor::new(&boundaries, &[3]))
///     .with(Operand::CuSeqlensK, Tensor::new(&boundaries, &[3]))
///     .with_lse(TensorMut::new(&mut lse, &[1, 3]));
/// Attention::new().plan(&Device::cpu(), &tensors)?.run(&mut tensors)?;
///
/// assert_eq!(out, [5.0, 2.0, 2.0]);
/// assert!((lse[1] - 2.0_f32.ln()).abs() < 1e-6);
/// # Ok::<(), rapt_attn::Error>(())
/// ```
#[derive(Debug, Default)]
#[must_use]
pub struct Tensors<'a> {
    inputs: Operands<Tensor<'a>>,
    outputs: Operands<TensorMut<'a>>,
    pub(crate) block_mask: Option<&'a BlockMask>,
}

impl<'a> Tensors<'a> {
    /// The tensors that every forward call has.
    pub fn new(q: Tensor<'a>, k: Tensor<'a>, v: Tensor<'a>, out: TensorMut<'a>) -> Self {
        Self {
            inputs: [(Operand::Q, q), (Operand::K, k), (Operand::V, v)].into_iter().collect(),
            outputs: [(Operand::Out, out)].into_iter().collect(),
            block_mask: None,
        }
    }

    /// The tensors that every backward call has: forward's, and the gradient with respect to `out`.
    ///
    /// Add forward's other inputs and its [`Operand::Stats`] with [`Tensors::with`], and the gradients to compute with
    /// [`Tensors::with_output`].
    pub fn backward(q: Tensor<'a>, k: Tensor<'a>, v: Tensor<'a>, out: Tensor<'a>, dout: Tensor<'a>) -> Self {
        let inputs = [(Operand::Q, q), (Operand::K, k), (Operand::V, v), (Operand::Out, out), (Operand::DOut, dout)];
        Self { inputs: inputs.into_iter().collect(), ..Self::default() }
    }

    /// Adds or replaces an input, such as a mask, a bias or lengths.
    pub fn with(mut self, operand: Operand, tensor: Tensor<'a>) -> Self {
        self.inputs.set(operand, tensor);
        self
    }

    /// Spares the call working out which blocks its `mask_mod` hides.
    pub fn with_block_mask(self, block_mask: &'a BlockMask) -> Self {
        Self { block_mask: Some(block_mask), ..self.with(Operand::BlockMask, block_mask.tensor()) }
    }

    /// Asks for the logarithm of each row's softmax denominator: float32 `[B, Hq, Sq]`, or `[Hq, tokens]` when packed.
    pub fn with_lse(self, lse: TensorMut<'a>) -> Self {
        self.with_output(Operand::Lse, lse)
    }

    /// Adds or replaces an output, such as forward's [`Operand::Stats`], a gradient, or the cache of an append.
    pub fn with_output(mut self, operand: Operand, tensor: TensorMut<'a>) -> Self {
        self.outputs.set(operand, tensor);
        self
    }

    /// Describes the tensors, having checked that each lies inside its slice.
    pub fn specs(&self) -> Result<Operands<TensorSpec>> {
        self.specs_with(Pass::of(&self.addresses()).outputs())
    }

    /// [`Tensors::specs`], for a call that writes these `outputs`.
    pub(crate) fn specs_with(&self, outputs: &[Operand]) -> Result<Operands<TensorSpec>> {
        for &operand in outputs {
            ensure!(self.inputs.get(operand).is_none(), "{operand} was given as an input, but must be a TensorMut");
        }
        for (operand, _) in self.outputs.iter() {
            ensure!(
                outputs.contains(&operand),
                "{operand} was given as an output, but this pass reads it; pass a Tensor"
            );
        }
        self.memories().map(|(operand, memory)| Ok((operand, memory.spec(operand)?))).collect()
    }

    /// The address of each tensor's first element.
    pub fn addresses(&self) -> Addresses {
        self.memories().map(|(operand, memory)| (operand, memory.first())).collect()
    }

    fn memories(&self) -> impl Iterator<Item = (Operand, &Memory)> {
        let inputs = self.inputs.iter().map(|(operand, tensor)| (operand, &tensor.0));
        inputs.chain(self.outputs.iter().map(|(operand, tensor)| (operand, &tensor.0)))
    }
}

/// A slice without its lifetime, and a claim about the tensor in it.
#[derive(Clone, Debug)]
struct Memory {
    address: u64,
    bytes: usize,
    dtype: DType,
    shape: Vec<usize>,
    offset: usize,
    strides: Option<Vec<isize>>,
}

impl Memory {
    fn new(address: u64, bytes: usize, dtype: DType, shape: &[usize]) -> Self {
        Self { address, bytes, dtype, shape: shape.to_vec(), offset: 0, strides: None }
    }

    fn strided(self, offset: usize, strides: &[isize]) -> Self {
        Self { offset, strides: Some(strides.to_vec()), ..self }
    }

    fn first(&self) -> u64 {
        self.address.wrapping_add(self.offset.wrapping_mul(self.dtype.bytes()) as u64)
    }

    fn spec(&self, operand: Operand) -> Result<TensorSpec> {
        let Self { dtype, offset, ref shape, .. } = *self;
        let held = self.bytes / dtype.bytes();
        let Some(strides) = &self.strides else {
            let spec = TensorSpec::contiguous(operand, dtype, shape)?;
            let needed = spec.elements();
            ensure!(
                needed == held,
                "{operand} has shape {shape:?}, which takes {needed} elements, but its slice has {held}"
            );
            return Ok(spec.at(self.first()));
        };
        let spec = TensorSpec::new(operand, dtype, shape, strides, false)?;
        let range = spec.byte_range();
        let [low, end] = [range.start, range.end].map(|byte| offset as i128 + (byte / dtype.bytes() as isize) as i128);
        ensure!(
            range.is_empty() || (low >= 0 && end <= held as i128),
            "{operand} is {spec} from offset {offset}, which reaches elements {low} to {}, but its slice has {held}",
            end - 1
        );
        Ok(spec.at(self.first()))
    }
}
