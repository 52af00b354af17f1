//! A mask's sparsity, worked out once for many calls.

use std::slice;

use rapt_core::{BlockMap, Function, Masking, ensure};

use crate::{Addresses, Error, Operand, Plan, Problem, Result, Tensor, Tensors};

/// Which blocks of scores a `mask_mod` hides, from [`Attention::block_mask`](crate::Attention::block_mask).
///
/// [`Tensors::with_block_mask`] gives it to a call, on any device. It remembers what it was made from, and a run with
/// another function, other sizes, or other values in the lengths or the mask's tables is refused.
#[derive(Clone, Debug)]
pub struct BlockMask {
    words: Vec<Aligned>,
    layout: BlockMap,
    origin: Origin,
}

#[derive(Clone, Copy, Debug)]
#[repr(C, align(16))]
struct Aligned([i32; 4]);

/// All that a map depends on.
#[derive(Clone, Debug)]
struct Origin {
    mask_mod: Function,
    /// Sequences, heads, query slots and key slots; the first two are 1 if the map is the same for all.
    sizes: [usize; 4],
    /// Each with its shape and the bits of its elements.
    inputs: Vec<(Operand, [usize; 4], Vec<u64>)>,
}

impl Origin {
    /// # Safety
    /// `addresses` are those of the problem's lengths and tables, in host memory.
    unsafe fn of(problem: &Problem, addresses: &Addresses) -> Result<(Self, BlockMap)> {
        let (Some(mask_mod), Some(map)) = (problem.functions.mask_mod(), problem.block_map(Masking::Function)) else {
            return Err(Error::Invalid("a block mask needs a mask_mod".into()));
        };
        let inputs =
            problem.views.iter().filter(|(operand, _)| operand.is_mapped_by(mask_mod)).map(|(operand, view)| {
                // SAFETY: the caller vouches for the tensor, and the index is inside it.
                let bits = |index| unsafe { view.read(addresses[operand], index) }.to_bits();
                (operand, view.shape, view.indices().map(bits).collect())
            });
        let sequences = if map.by_sequence { problem.batch } else { 1 };
        let sizes = [sequences, map.heads, problem.query_slots(), problem.key_slots()];
        Ok((Self { mask_mod: mask_mod.clone(), sizes, inputs: inputs.collect() }, map))
    }
}

impl BlockMask {
    /// `plan` maps the blocks of a call with these tensors.
    pub(crate) fn new(plan: &Plan, tensors: &Tensors) -> Result<Self> {
        let given = tensors.addresses();
        // SAFETY: the plan was made from the specs of these borrowed tensors.
        let (origin, layout) = unsafe { Origin::of(plan.problem(), &given) }?;
        let mut words = vec![Aligned([0; 4]); layout.shape().iter().product::<usize>().div_ceil(4)];
        let inputs = origin.inputs.iter().map(|&(operand, ..)| (operand, given[operand]));
        let addresses = inputs.chain([(Operand::BlockMask, words.as_mut_ptr() as u64)]).collect();
        // SAFETY: as above, and nothing else uses `words`, which has the map's size.
        unsafe { plan.run_host(&addresses) }?;
        Ok(Self { words, layout, origin })
    }

    /// How many blocks of 64 by 64 scores the mask keeps any of, and how many it keeps whole.
    ///
    /// Sequences and heads that the mask cannot tell apart count once.
    pub fn blocks(&self) -> [usize; 2] {
        [0, 1].map(|which| self.words().iter().skip(which).step_by(2).map(|word| word.count_ones() as usize).sum())
    }

    pub(crate) fn tensor(&self) -> Tensor<'_> {
        Tensor::new(self.words(), &self.layout.shape())
    }

    fn words(&self) -> &[i32] {
        // SAFETY: the elements are integers with no padding, at least this many in all.
        unsafe { slice::from_raw_parts(self.words.as_ptr().cast(), self.layout.shape().iter().product()) }
    }

    /// # Safety
    /// `addresses` are those of the problem's tensors, in host memory.
    pub(crate) unsafe fn check(&self, problem: &Problem, addresses: &Addresses) -> Result<()> {
        // SAFETY: the caller's promise.
        let (own, (call, _)) = (&self.origin, unsafe { Origin::of(problem, addresses) }?);
        ensure!(own.mask_mod == call.mask_mod, "block_mask was made from another mask_mod, or one with other numbers");
        ensure!(
            own.sizes == call.sizes,
            "block_mask was made for [B, Hq, Sq, Sk] = {:?}, but the call needs {:?}",
            own.sizes,
            call.sizes
        );
        let differing =
            own.inputs.iter().chain(&call.inputs).find(|it| !own.inputs.contains(it) || !call.inputs.contains(it));
        differing.map_or(Ok(()), |(operand, ..)| {
            Err(Error::Invalid(format!("{operand} is not what block_mask was made with; make it again")))
        })
    }
}
