//! The options of a call.

use rapt_core::Functions;

use crate::runner::for_host;
use crate::{
    Align, BlockMask, DType, Device, Expr, Layout, Operand, Operands, Options, Place, Plan, Problem, Result,
    TensorSpec, Tensors,
};

/// An attention operation, apart from its tensors.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Attention {
    options: Options,
    functions: Functions,
}

impl Attention {
    /// Full attention over `[B, S, H, D]` tensors, scaled by `1/√D`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the order of the axes of q, k, v and out.
    pub fn layout(&self, layout: Layout) -> Self {
        self.with(Options { layout, ..self.options })
    }

    /// Sets what `q·k` is multiplied by.
    pub fn scale(&self, scale: f64) -> Self {
        self.with(Options { scale: Some(scale), ..self.options })
    }

    /// Hides the keys past each sequence's diagonal.
    pub fn causal(&self, causal: bool) -> Self {
        self.with(Options { causal, ..self.options })
    }

    /// Sets where the diagonal lies in a sequence with more keys than queries, or fewer.
    pub fn align(&self, align: Align) -> Self {
        self.with(Options { align, ..self.options })
    }

    /// Hides the keys more than `left` before the diagonal, or more than `right` past it. `None` is no limit.
    pub fn window(&self, left: impl Into<Option<usize>>, right: impl Into<Option<usize>>) -> Self {
        self.with(Options { window: (left.into(), right.into()), ..self.options })
    }

    /// Cuts each sequence's keys into chunks of this size, and hides all but the one that holds the diagonal.
    pub fn chunk(&self, size: usize) -> Self {
        self.with(Options { chunk: Some(size), ..self.options })
    }

    /// Turns each scaled score into `cap·tanh(score / cap)`, before ALiBi and the bias are added.
    pub fn softcap(&self, cap: f64) -> Self {
        self.with(Options { softcap: Some(cap), ..self.options })
    }

    /// Replaces each score, after the bias is added, with what `closure` makes of it.
    ///
    /// The closure runs once, now, and the operations that it applies to [`Expr`]s are recorded.
    pub fn score_mod(&self, closure: impl for<'t> FnOnce(Expr<'t, f32>, Place<'t>) -> Expr<'t, f32>) -> Self {
        let mut changed = self.clone();
        changed.functions.set_score_mod(closure);
        changed
    }

    /// Hides the keys for which `closure` is false. It is recorded as [`Attention::score_mod`]'s is.
    pub fn mask_mod(&self, closure: impl for<'t> FnOnce(Place<'t>) -> Expr<'t, bool>) -> Self {
        let mut changed = self.clone();
        changed.functions.set_mask_mod(closure);
        changed
    }

    /// Drops each weight with this probability, rounded to a multiple of 2⁻¹⁶, and scales the others up to match.
    ///
    /// The call then needs [`Operand::Seed`](crate::Operand::Seed), the same in both passes.
    pub fn dropout(&self, dropout: f64) -> Self {
        self.with(Options { dropout, ..self.options })
    }

    /// Requires gradients to have the same bits in every run. On the CPU they always do.
    pub fn deterministic(&self, deterministic: bool) -> Self {
        self.with(Options { deterministic, ..self.options })
    }

    /// Requires a row to have the same bits alone, in any batch, in chunked prefill and in paged decode.
    pub fn batch_invariant(&self, batch_invariant: bool) -> Self {
        self.with(Options { batch_invariant, ..self.options })
    }

    /// Says that v is the first columns of k, as in a latent cache, so that a kernel may fetch both at once.
    ///
    /// Each run checks that the two have one address.
    pub fn v_in_k(&self, v_in_k: bool) -> Self {
        self.with(Options { v_in_k, ..self.options })
    }

    /// Validates host tensors, and plans for any others with the same types, shapes and strides.
    ///
    /// The plan is of the backward pass if the tensors include gradients.
    pub fn plan(&self, device: &Device, tensors: &Tensors) -> Result<Plan> {
        self.plan_raw(device, &for_host(device, tensors.specs()?))
    }

    /// Validates and plans a call from the descriptions of its tensors, for [`Plan::run_raw`].
    pub fn plan_raw(&self, device: &Device, specs: &Operands<TensorSpec>) -> Result<Plan> {
        Plan::new(device, self.problem(specs)?, specs)
    }

    /// Works out which blocks `mask_mod` hides in a call on these host tensors, for that call and others like it.
    ///
    /// It reads their lengths and the mask's tables. Of q and k it needs only the shapes, and it ignores the rest.
    pub fn block_mask(&self, device: &Device, tensors: &Tensors) -> Result<BlockMask> {
        BlockMask::new(&self.plan_block_mask_raw(device, &for_host(device, tensors.specs()?))?, tensors)
    }

    /// [`Attention::block_mask`], for [`Plan::run_raw`], whose addresses are then those of the lengths, the mask's tables
    /// and the output [`Operand::BlockMask`]. That is contiguous int32, aligned, and shaped as its view in the plan's problem.
    ///
    /// A call that is given the output trusts it: one made from anything else gives a wrong result, but stays in bounds.
    pub fn plan_block_mask_raw(&self, device: &Device, specs: &Operands<TensorSpec>) -> Result<Plan> {
        let problem = Problem::mapping(self.options.layout, &self.functions, specs)?;
        let is_input = |operand: Operand| self.functions.mask_mod().is_some_and(|it| operand.is_mapped_by(it));
        let mut own: Operands<_> =
            specs.iter().filter(|it| is_input(it.0)).map(|(operand, &spec)| (operand, spec)).collect();
        let map = TensorSpec::contiguous(Operand::BlockMask, DType::I32, &problem.views[Operand::BlockMask].shape)?;
        own.set(Operand::BlockMask, if device.gpu().is_some() { map } else { map.unaligned() });
        Plan::new(device, problem, &own)
    }

    /// The PTX of the kernel that an H100 would run for these tensors. It needs no GPU.
    pub fn ptx(&self, specs: &Operands<TensorSpec>) -> Result<String> {
        self.ptx_for(crate::Architecture::SM_90, specs)
    }

    /// Likewise, for a typical card of any architecture.
    pub fn ptx_for(&self, architecture: crate::Architecture, specs: &Operands<TensorSpec>) -> Result<String> {
        Ok(rapt_cuda::ptx_on(&architecture.typical(), &self.problem(specs)?, None)?.concat())
    }

    /// Validates a call without planning it.
    pub fn problem(&self, specs: &Operands<TensorSpec>) -> Result<Problem> {
        Problem::with_functions(&self.options, &self.functions, specs)
    }

    fn with(&self, options: Options) -> Self {
        Self { options, functions: self.functions.clone() }
    }
}

impl From<Options> for Attention {
    fn from(options: Options) -> Self {
        Self { options, functions: Functions::default() }
    }
}
