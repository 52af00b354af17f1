//! Joining the results of attention over disjoint sets of keys.

use std::fmt;

use rapt_core::MergeProblem;
use rapt_cuda::Serving;

use crate::guard::Guard;
use crate::runner::{Runner, for_host};
use crate::{Addresses, Device, Layout, Operand, Operands, Result, Stream, TensorSpec, Tensors};

/// Turns the outputs and LSEs of attention over disjoint sets of keys into those of attention over all of them.
///
/// Its tensors are a list: those of the whole, and then those of each part. With gradients, it is a backward pass.
///
/// ```
/// use rapt_attn::{Device, Merge, Operand, Tensor, TensorMut, Tensors};
///
/// // One row of width 1, in two parts of equal weight.
/// let (mut out, shape) = ([0.0_f32], [1, 1, 1]);
/// let part = |out| Tensors::default().with(Operand::Out, Tensor::new(out, &shape)).with(Operand::Lse, Tensor::new(&[0.5_f32], &[1, 1]));
/// let whole = Tensors::default().with_output(Operand::Out, TensorMut::new(&mut out, &shape));
/// let mut tensors = [whole, part(&[1.0_f32]), part(&[3.0])];
/// Merge::new().plan(&Device::cpu(), &tensors)?.run(&mut tensors)?;
///
/// assert_eq!(out, [2.0]);
/// # Ok::<(), rapt_attn::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Merge {
    layout: Layout,
}

impl Merge {
    /// A merge of `[B, S, H, D]` or packed outputs.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the order of the axes of the outputs.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout }
    }

    /// Validates host tensors, and plans for any others with the same types, shapes and strides.
    pub fn plan(&self, device: &Device, tensors: &[Tensors]) -> Result<MergePlan> {
        let specs: Vec<_> = describe(tensors)?.0.into_iter().map(|specs| for_host(device, specs)).collect();
        self.plan_raw(device, &specs)
    }

    /// Validates and plans a call from the descriptions of its tensors, for [`MergePlan::run_raw`].
    pub fn plan_raw(&self, device: &Device, specs: &[Operands<TensorSpec>]) -> Result<MergePlan> {
        let problem = MergeProblem::new(self.layout, specs)?;
        let kernel = device.gpu().map(|gpu| Serving::merge(gpu, &problem)).transpose()?;
        let in_place = &[(Operand::Out, Operand::Out), (Operand::Lse, Operand::Lse)];
        let guard = Guard::new(specs, |group| MergeProblem::outputs(problem.pass, group), in_place);
        Ok(MergePlan { device: device.clone(), problem, guard, kernel })
    }
}

fn describe(tensors: &[Tensors]) -> Result<(Vec<Operands<TensorSpec>>, Vec<Addresses>)> {
    let addresses: Vec<_> = tensors.iter().map(Tensors::addresses).collect();
    let pass = MergeProblem::pass_of(&addresses);
    let specs =
        tensors.iter().enumerate().map(|(group, tensors)| tensors.specs_with(MergeProblem::outputs(pass, group)));
    Ok((specs.collect::<Result<_>>()?, addresses))
}

/// A validated [`Merge`], with its kernel compiled. `Display` says in one line what was chosen.
pub struct MergePlan {
    device: Device,
    problem: MergeProblem,
    guard: Guard,
    /// Absent on the CPU.
    kernel: Option<Serving>,
}

impl MergePlan {
    /// How much device scratch [`MergePlan::run_raw`] needs; none for up to 16 parts.
    pub fn workspace_bytes(&self) -> usize {
        self.kernel.as_ref().map_or(0, Serving::workspace_bytes)
    }

    /// Runs on host tensors and waits for the result. For a GPU, they are copied there and back.
    pub fn run(&self, tensors: &mut [Tensors]) -> Result<()> {
        let (specs, addresses) = describe(tensors)?;
        self.guard.check_specs(&specs)?;
        // SAFETY: the tensors match the plan, and are borrowed exclusively.
        unsafe { self.run_host(&addresses) }
    }

    /// As [`Plan::run_raw`](crate::Plan::run_raw). The whole's out and lse may be the same tensors as a part's.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn run_raw(&self, addresses: &[Addresses], workspace: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_guarded(addresses, workspace, stream) }
    }

    /// [`MergePlan::run`], for host tensors known only by their addresses.
    ///
    /// # Safety
    /// As for [`Plan::run_host`](crate::Plan::run_host).
    pub unsafe fn run_host(&self, addresses: &[Addresses]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_on_host(addresses, || Ok(())) }
    }
}

impl Runner for MergePlan {
    fn context(&self) -> (&Device, &Guard) {
        (&self.device, &self.guard)
    }

    fn workspace_bytes(&self) -> usize {
        self.workspace_bytes()
    }

    unsafe fn launch(&self, addresses: &[Addresses], workspace: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the addresses, which are the device's.
        unsafe {
            match &self.kernel {
                Some(kernel) => kernel.run(addresses, workspace, stream),
                None => rapt_cpu::merge(&self.problem, addresses),
            }
        }
    }
}

impl fmt::Display for MergePlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.kernel.as_ref().map_or(&self.device as &dyn fmt::Display, |kernel| kernel).fmt(f)
    }
}
