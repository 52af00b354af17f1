//! A problem, planned and compiled.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use rapt_core::{Addresses, Operand, Problem, Result};
use rapt_ptx::device::{Argument, Kept, Launch, Stream};

use crate::gpu::{Compiled, device_error};
use crate::kernels::Call;
use crate::plan::{Plan, Route};
use crate::{Decoding, Gpu, Tiling};

/// A problem, planned and compiled. `Display` says in one line what was chosen.
pub struct Prepared {
    gpu: Gpu,
    plan: Arc<Plan>,
    /// Each kernel to launch, and its CTAs in all and in a cluster.
    launches: Vec<(Arc<Compiled>, [u32; 2])>,
    operands: Vec<Operand>,
}

/// A call, and the arguments of each of its launches.
struct Bound {
    call: Call,
    launches: Vec<(Vec<Argument>, Kept)>,
}

/// A thread remembers calls in 2 to this many places, since a model's layers come back to the same addresses.
const PLACE_BITS: u32 = 8;

thread_local!(static RECENT: RefCell<[Option<Box<Bound>>; 1 << PLACE_BITS]> = const { RefCell::new([const { None }; _]) });

impl Prepared {
    /// Plans `problem` and compiles what it needs.
    pub fn new(gpu: &Gpu, problem: &Problem) -> Result<Self> {
        Self::compile(gpu, Plan::new(problem, gpu.device().properties(), None)?)
    }

    /// Like [`Prepared::new`], overruling the cost model; for tuning and tests.
    pub fn with_tiling(gpu: &Gpu, problem: &Problem, tiling: Tiling) -> Result<Self> {
        Self::compile(gpu, Plan::new(problem, gpu.device().properties(), Some(Route::Tiled(tiling)))?)
    }

    /// Likewise, for the decoding kernel.
    pub fn with_decoding(gpu: &Gpu, problem: &Problem, decoding: Decoding) -> Result<Self> {
        Self::compile(gpu, Plan::new(problem, gpu.device().properties(), Some(Route::Decoded(decoding)))?)
    }

    fn compile(gpu: &Gpu, plan: Plan) -> Result<Self> {
        let launches = plan.launches().into_iter().map(|(kind, ctas)| {
            let ctas = [ctas, plan.cluster(&kind)];
            Ok((gpu.compile(kind)?, ctas))
        });
        let operands = plan.problem.views.iter().map(|(operand, _)| operand).collect();
        Ok(Self { gpu: gpu.clone(), launches: launches.collect::<Result<_>>()?, operands, plan: Arc::new(plan) })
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
        let is_repeat = |Bound { call, .. }: &Bound| {
            Arc::ptr_eq(&call.plan, &self.plan)
                && call.workspace == workspace
                && self.operands.iter().all(|&operand| call.addresses.get(operand) == addresses.get(operand))
        };
        RECENT.with_borrow_mut(|recent| {
            let bound = match &mut recent[self.place(addresses, workspace)] {
                Some(bound) if is_repeat(bound) => bound,
                other => other.insert(self.bind(Call { plan: self.plan.clone(), addresses: *addresses, workspace })),
            };
            for (&(ref kernel, [ctas, cluster]), (arguments, kept)) in self.launches.iter().zip(&mut bound.launches) {
                let launch = Launch { function: kernel.function, ctas, cluster, arguments, stream };
                // SAFETY: the kernel was compiled for this GPU, only this launch of this call has used `kept`, and the
                // caller vouches for the memory.
                unsafe { self.gpu.device().launch_keeping(&launch, kept) }.map_err(device_error)?;
            }
            Ok(())
        })
    }

    /// Where the call is remembered, by a multiplicative hash.
    fn place(&self, addresses: &Addresses, workspace: u64) -> usize {
        let words = self.operands.iter().filter_map(|&operand| addresses.get(operand)).chain([&workspace]);
        let mix = |hash: u64, word: &u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (words.fold(Arc::as_ptr(&self.plan) as u64, mix) >> (u64::BITS - PLACE_BITS)) as usize
    }

    #[cold]
    fn bind(&self, call: Call) -> Box<Bound> {
        let launches = self.launches.iter().map(|(kernel, _)| (kernel.program.arguments(&call), None)).collect();
        Box::new(Bound { call, launches })
    }
}

impl fmt::Display for Prepared {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.plan.fmt(f)
    }
}
