//! A call that is ready to run.

use std::{fmt, slice};

use rapt_core::ensure;

use crate::guard::Guard;
use crate::runner::Runner;
use crate::{
    Accuracy, Addresses, Device, Operand, Operands, Pass, Problem, Result, Staged, Stream, TensorSpec, Tensors,
};

/// A validated call, with its kernel chosen and compiled. `Display` says in one line what was chosen.
///
/// A plan holds no state between runs, so threads may share it.
pub struct Plan {
    device: Device,
    problem: Problem,
    specs: Operands<TensorSpec>,
    guard: Guard,
    kernel: Kernel,
}

enum Kernel {
    Cpu(Box<rapt_cpu::Plan>),
    Gpu(Box<rapt_cuda::Prepared>),
}

impl Plan {
    /// What the address of a workspace has to be a multiple of.
    pub const WORKSPACE_ALIGNMENT: u64 = 256;

    pub(crate) fn new(device: &Device, problem: Problem, specs: &Operands<TensorSpec>) -> Result<Self> {
        let is_map_aligned = specs.get(Operand::BlockMask).is_none_or(|map| map.aligned() || map.elements() == 0);
        ensure!(
            is_map_aligned || device.gpu().is_none(),
            "block_mask is unaligned, but a GPU needs it at a multiple of 16"
        );
        let kernel = match device.gpu() {
            None => Kernel::Cpu(Box::new(rapt_cpu::Plan::new(&problem)?)),
            Some(gpu) => Kernel::Gpu(Box::new(rapt_cuda::Prepared::new(gpu, &problem)?)),
        };
        Ok(Self::with_kernel(device, problem, specs, kernel))
    }

    fn with_kernel(device: &Device, problem: Problem, specs: &Operands<TensorSpec>, kernel: Kernel) -> Self {
        let guard = Guard::new(slice::from_ref(specs), |_| problem.outputs(), &[]);
        Self { device: device.clone(), problem, specs: *specs, guard, kernel }
    }

    /// A plan for each tile class that a GPU's planner chose among, for tests and tuning. The CPU has none.
    pub fn alternatives(&self) -> Result<Vec<Self>> {
        let tilings = self.device.gpu().map(|gpu| rapt_cuda::tilings_on(gpu.device().properties(), &self.problem));
        let tilings = tilings.transpose()?.unwrap_or_default();
        tilings.into_iter().map(|tiling| self.with_tiling(tiling)).collect()
    }

    /// The same call with a GPU's planner overruled, for tests and tuning.
    pub fn with_tiling(&self, tiling: rapt_cuda::Tiling) -> Result<Self> {
        let gpu = self.device.gpu().ok_or_else(|| crate::Error::Unsupported("only a GPU has tilings".into()))?;
        let kernel = Kernel::Gpu(Box::new(rapt_cuda::Prepared::with_tiling(gpu, &self.problem, tiling)?));
        Ok(Self::with_kernel(&self.device, self.problem.clone(), &self.specs, kernel))
    }

    /// Likewise, for the decoding kernel.
    pub fn with_decoding(&self, decoding: rapt_cuda::Decoding) -> Result<Self> {
        let gpu = self.device.gpu().ok_or_else(|| crate::Error::Unsupported("only a GPU has decodings".into()))?;
        let kernel = Kernel::Gpu(Box::new(rapt_cuda::Prepared::with_decoding(gpu, &self.problem, decoding)?));
        Ok(Self::with_kernel(&self.device, self.problem.clone(), &self.specs, kernel))
    }

    /// Where the plan runs.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What the plan computes.
    pub fn problem(&self) -> &Problem {
        &self.problem
    }

    /// What was chosen and why, in several lines.
    pub fn explain(&self) -> String {
        let choice = match &self.kernel {
            Kernel::Cpu(plan) => plan.explain(),
            Kernel::Gpu(prepared) => prepared.explain(),
        };
        format!("problem: {}\ndevice: {}\nplan: {choice}", self.problem, self.device)
    }

    /// How much device scratch [`Plan::run_raw`] needs; usually none.
    pub fn workspace_bytes(&self) -> usize {
        match &self.kernel {
            Kernel::Cpu(_) => 0,
            Kernel::Gpu(prepared) => prepared.workspace_bytes(),
        }
    }

    /// Runs on host tensors and waits for the result. For a GPU, they are copied there and back.
    pub fn run(&self, tensors: &mut Tensors) -> Result<()> {
        self.stage(tensors)?.run_once()
    }

    /// Makes host tensors available to the device, to run on them repeatedly.
    pub fn stage<'a>(&'a self, tensors: &'a mut Tensors) -> Result<Staged<'a>> {
        let addresses = self.admit(tensors)?;
        // SAFETY: `admit` matched the tensors to the plan, and they stay exclusively borrowed for `'a`.
        unsafe { self.stage_raw(&addresses) }
    }

    /// Compares the outputs that a run left in `tensors` with plain attention in float64, which is slow.
    pub fn check(&self, tensors: &Tensors) -> Result<Accuracy> {
        ensure!(self.problem.pass == Pass::Forward, "the plan is of a backward pass, which check_gradients checks");
        let addresses = self.admit(tensors)?;
        // SAFETY: `admit` matched the borrowed tensors to the problem.
        Ok(unsafe { Accuracy::of_output(&self.problem, &addresses) })
    }

    /// [`Plan::check`], for each gradient that a backward run left in `tensors`.
    pub fn check_gradients(&self, tensors: &Tensors) -> Result<Operands<Accuracy>> {
        ensure!(self.problem.pass == Pass::Backward, "the plan is of a forward pass, which check checks");
        let addresses = self.admit(tensors)?;
        // SAFETY: `admit` matched the borrowed tensors to the problem.
        Ok(unsafe { Accuracy::of_gradients(&self.problem, &addresses) })
    }

    /// The multiplications and additions in the matrix products, counting only keys that are visible by position.
    pub fn flops(&self, tensors: &Tensors) -> Result<f64> {
        let addresses = self.admit(tensors)?;
        // SAFETY: `admit` matched the borrowed tensors to the problem.
        Ok(unsafe { self.problem.flops(&addresses) })
    }

    /// Runs on memory that belongs to the plan's device.
    ///
    /// On a GPU, this queues work on `stream` without allocating or waiting, and a length or a page that is out of range
    /// is a [`Fault`](crate::Fault). On the CPU, it returns with the result, refuses those, and ignores `workspace` and
    /// `stream`. Both refuse addresses that are less aligned than planned, and outputs that overlap another operand;
    /// operands may interleave, as the thirds of a packed QKV gradient do.
    ///
    /// # Safety
    /// Each address is that of a tensor on the plan's device, laid out as planned, and `workspace` that of
    /// [`Plan::workspace_bytes`] bytes there. `stream` belongs to the device. Until the work ends, all stay valid,
    /// nothing else writes them, and nothing else reads the outputs or the workspace.
    pub unsafe fn run_raw(&self, addresses: &Addresses, workspace: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_guarded(slice::from_ref(addresses), workspace, stream) }
    }

    /// [`Plan::run`], for host tensors known only by their addresses.
    ///
    /// # Safety
    /// As for [`Plan::stage_raw`], until this returns.
    pub unsafe fn run_host(&self, addresses: &Addresses) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_on_host(slice::from_ref(addresses), || self.problem.check_lengths(addresses)) }
    }

    /// [`Plan::stage`], for host tensors known only by their addresses. The lengths' values are not checked here.
    ///
    /// # Safety
    /// Each address is that of a host tensor laid out as planned. While the result lives, all bytes from each tensor's
    /// lowest element to its highest stay valid and nothing else writes them, or reads those of an output.
    pub unsafe fn stage_raw(&self, addresses: &Addresses) -> Result<Staged<'_>> {
        // SAFETY: the caller vouches for the addresses.
        unsafe { Staged::new(self, slice::from_ref(addresses)) }
    }

    /// The tensors' addresses, if they are what was planned for and their lengths are sound.
    fn admit(&self, tensors: &Tensors) -> Result<Addresses> {
        self.guard.check_specs(&[tensors.specs()?])?;
        let addresses = tensors.addresses();
        // SAFETY: `specs` found each tensor inside its slice, and they are the problem's.
        unsafe {
            self.problem.check_lengths(&addresses)?;
            tensors.block_mask.map_or(Ok(()), |block_mask| block_mask.check(&self.problem, &addresses))?;
        }
        Ok(addresses)
    }
}

impl Runner for Plan {
    fn context(&self) -> (&Device, &Guard) {
        (&self.device, &self.guard)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes()
    }

    unsafe fn launch(&self, addresses: &[Addresses], workspace: u64, stream: Stream) -> Result<()> {
        let addresses = &addresses[0];
        let [k, v] = [Operand::K, Operand::V].map(|operand| addresses.get(operand).copied().unwrap_or_default());
        ensure!(
            !self.problem.v_in_k || k == v || self.specs[Operand::V].elements() == 0,
            "v is at address {v:#x} and k at {k:#x}, but the plan has v_in_k, so they must start together"
        );
        // SAFETY: the caller vouches for the addresses, which are the device's, and for the workspace and the stream.
        unsafe {
            match &self.kernel {
                Kernel::Cpu(plan) => self.problem.check_lengths(addresses).and_then(|()| plan.run(addresses)),
                Kernel::Gpu(prepared) => prepared.run(addresses, workspace, stream),
            }
        }
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.kernel {
            Kernel::Cpu(plan) => plan.fmt(f),
            Kernel::Gpu(prepared) => prepared.fmt(f),
        }
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Plan({self})")
    }
}
