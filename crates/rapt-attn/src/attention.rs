//! The options of a call.

use crate::runner::for_host;
use crate::{Align, Device, Layout, Operands, Options, Plan, Problem, Result, TensorSpec, Tensors};

/// An attention operation, apart from its tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[must_use]
pub struct Attention(Options);

impl Attention {
    /// Full attention over `[B, S, H, D]` tensors, scaled by `1/√D`.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the order of the axes of q, k, v and out.
    pub fn layout(self, layout: Layout) -> Self {
        Self(Options { layout, ..self.0 })
    }

    /// Sets what `q·k` is multiplied by.
    pub fn scale(self, scale: f64) -> Self {
        Self(Options { scale: Some(scale), ..self.0 })
    }

    /// Hides the keys past each sequence's diagonal.
    pub fn causal(self, causal: bool) -> Self {
        Self(Options { causal, ..self.0 })
    }

    /// Sets where the diagonal lies in a sequence with more keys than queries, or fewer.
    pub fn align(self, align: Align) -> Self {
        Self(Options { align, ..self.0 })
    }

    /// Drops each weight with this probability, rounded to a multiple of 2⁻¹⁶, and scales the others up to match.
    ///
    /// The call then needs [`Operand::Seed`](crate::Operand::Seed), the same in both passes.
    pub fn dropout(self, dropout: f64) -> Self {
        Self(Options { dropout, ..self.0 })
    }

    /// Requires gradients to have the same bits in every run. On the CPU they always do.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self(Options { deterministic, ..self.0 })
    }

    /// Requires a row to have the same bits alone, in any batch, in chunked prefill and in paged decode.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self(Options { batch_invariant, ..self.0 })
    }

    /// Says that v is the first columns of k, as in a latent cache, so that a kernel may fetch both at once.
    ///
    /// Each run checks that the two have one address.
    pub fn v_in_k(self, v_in_k: bool) -> Self {
        Self(Options { v_in_k, ..self.0 })
    }

    /// Validates host tensors, and plans for any others with the same types, shapes and strides.
    ///
    /// The plan is of the backward pass if the tensors include gradients.
    pub fn plan(&self, device: &Device, tensors: &Tensors) -> Result<Plan> {
        self.plan_raw(device, &for_host(device, tensors.specs()?))
    }

    /// Validates and plans a call from the descriptions of its tensors, for [`Plan::run_raw`].
    pub fn plan_raw(&self, device: &Device, specs: &Operands<TensorSpec>) -> Result<Plan> {
        Plan::new(device, Problem::new(&self.0, specs)?, specs)
    }

    /// The PTX of the kernel that an H100 would run for these tensors. It needs no GPU.
    pub fn ptx(&self, specs: &Operands<TensorSpec>) -> Result<String> {
        Ok(rapt_cuda::ptx(&Problem::new(&self.0, specs)?, None)?.concat())
    }
}

impl From<Options> for Attention {
    fn from(options: Options) -> Self {
        Self(options)
    }
}
