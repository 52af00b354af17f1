//! A problem, planned and compiled.

use std::fmt;
use std::sync::Arc;

use rapt_core::{Addresses, Problem, Result};
use rapt_ptx::device::Stream;

use crate::gpu::Compiled;
use crate::kernels::Call;
use crate::plan::Plan;
use crate::{Gpu, Tiling};

/// A problem, planned and compiled. `Display` says in one line what was chosen.
pub struct Prepared {
    gpu: Gpu,
    plan: Arc<Plan>,
    /// Each kernel to launch, and its CTAs in all and in a cluster.
    launches: Vec<(Arc<Compiled>, [u32; 2])>,
}

impl Prepared {
    /// Plans `problem` and compiles what it needs.
    pub fn new(gpu: &Gpu, problem: &Problem) -> Result<Self> {
        Self::compile(gpu, Plan::new(problem, gpu.device().properties(), None)?)
    }

    /// Like [`Prepared::new`], overruling the cost model; for tuning and tests.
    pub fn with_tiling(gpu: &Gpu, problem: &Problem, tiling: Tiling) -> Result<Self> {
        Self::compile(gpu, Plan::new(problem, gpu.device().properties(), Some(tiling))?)
    }

    fn compile(gpu: &Gpu, plan: Plan) -> Result<Self> {
        let launches = plan.launches().into_iter().map(|(kind, ctas)| {
            let ctas = [ctas, plan.cluster(&kind)];
            Ok((gpu.compile(kind)?, ctas))
        });
        Ok(Self { gpu: gpu.clone(), launches: launches.collect::<Result<_>>()?, plan: Arc::new(plan) })
    }

    /// What was chosen and why, in several lines.
    pub fn explain(&self) -> String {
        self.plan.explain(self.gpu.device().properties())
    }

    /// How much scratch [`Prepared::run`] needs; usually none.
    pub fn workspace_bytes(&self) -> usize {
        self.plan.workspace.bytes
    }

    /// Queues the call on `stream`. It never allocates device memory or waits for the device.
    ///
    /// # Safety
    /// `stream` belongs to this GPU. Until the work ends, `addresses` are those of device tensors laid out as the
    /// problem says, outputs overlap nothing else, and `workspace` is [`Prepared::workspace_bytes`] of writable device
    /// memory, aligned to 256 bytes and used by nothing else.
    pub unsafe fn run(&self, addresses: &Addresses, workspace: u64, stream: Stream) -> Result<()> {
        let call = Call { plan: self.plan.clone(), addresses: *addresses, workspace };
        // SAFETY: the kernels were compiled for this GPU, and the caller vouches for the memory.
        self.launches.iter().try_for_each(|(kernel, ctas)| unsafe { self.gpu.launch(kernel, *ctas, &call, stream) })
    }
}

impl fmt::Display for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.plan.fmt(f)
    }
}
