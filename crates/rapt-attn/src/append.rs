//! Writing new keys and values into a cache.

use std::{fmt, slice};

use rapt_core::AppendProblem;
use rapt_cuda::Serving;

use crate::guard::Guard;
use crate::runner::{Runner, for_host};
use crate::{Addresses, Device, Layout, Operand, Operands, Pairing, Result, Staged, Stream, TensorSpec, Tensors};

/// Writes new keys and values into a contiguous or paged cache, and applies a rotary embedding to keys and queries.
///
/// ```
/// use rapt_attn::{Append, Device, Operand, Tensor, TensorMut, Tensors};
///
/// // A cache of three slots gets its second key.
/// let mut cache = [1.0_f32, 0.0, 0.0];
/// let mut tensors = Tensors::default()
///     .with_output(Operand::K, TensorMut::new(&mut cache, &[1, 3, 1, 1]))
///     .with(Operand::KNew, Tensor::new(&[7.0_f32], &[1, 1, 1, 1]))
///     .with(Operand::SequsedK, Tensor::new(&[2], &[1]));
/// Append::new().plan(&Device::cpu(), &tensors)?.run(&mut tensors)?;
///
/// assert_eq!(cache, [1.0, 7.0, 0.0]);
/// # Ok::<(), rapt_attn::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub struct Append {
    layout: Layout,
    pairing: Pairing,
}

impl Append {
    /// An append to `[B, S, H, D]` tensors that rotates, if it has cos and sin, by [`Pairing::Halves`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the order of the axes of the caches and of the new tokens.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Sets which columns are rotated together.
    pub fn pairing(self, pairing: Pairing) -> Self {
        Self { pairing, ..self }
    }

    /// Validates host tensors, and plans for any others with the same types, shapes and strides.
    pub fn plan(&self, device: &Device, tensors: &Tensors) -> Result<AppendPlan> {
        self.plan_raw(device, &for_host(device, tensors.specs_with(AppendProblem::OUTPUTS)?))
    }

    /// Validates and plans a call from the descriptions of its tensors, for [`AppendPlan::run_raw`].
    pub fn plan_raw(&self, device: &Device, specs: &Operands<TensorSpec>) -> Result<AppendPlan> {
        let problem = AppendProblem::new(self.layout, self.pairing, specs)?;
        let kernel = device.gpu().map(|gpu| Serving::append(gpu, &problem)).transpose()?;
        let guard = Guard::new(slice::from_ref(specs), |_| AppendProblem::OUTPUTS, &[(Operand::Out, Operand::Q)]);
        Ok(AppendPlan { device: device.clone(), problem, guard, kernel })
    }
}

/// A validated [`Append`], with its kernel compiled. `Display` says in one line what was chosen.
pub struct AppendPlan {
    device: Device,
    problem: AppendProblem,
    guard: Guard,
    /// Absent on the CPU.
    kernel: Option<Serving>,
}

impl AppendPlan {
    /// Runs on host tensors and waits for the result. For a GPU, they are copied there and back.
    pub fn run(&self, tensors: &mut Tensors) -> Result<()> {
        self.guard.check_specs(&[tensors.specs_with(AppendProblem::OUTPUTS)?])?;
        // SAFETY: the tensors match the plan, and are borrowed exclusively.
        unsafe { self.run_host(&tensors.addresses()) }
    }

    /// As [`Plan::run_raw`](crate::Plan::run_raw). It needs no workspace, and out may be the same tensor as q.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn run_raw(&self, addresses: &Addresses, stream: Stream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_guarded(slice::from_ref(addresses), 0, stream) }
    }

    /// [`AppendPlan::run`], for host tensors known only by their addresses.
    ///
    /// # Safety
    /// As for [`Plan::run_host`](crate::Plan::run_host).
    pub unsafe fn run_host(&self, addresses: &Addresses) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_on_host(slice::from_ref(addresses), || self.problem.tokens(addresses).map(drop)) }
    }

    /// As [`Plan::stage_raw`](crate::Plan::stage_raw).
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn stage_raw(&self, addresses: &Addresses) -> Result<Staged<'_>> {
        // SAFETY: the caller's promise.
        unsafe { Staged::new(self, slice::from_ref(addresses)) }
    }
}

impl Runner for AppendPlan {
    fn context(&self) -> (&Device, &Guard) {
        (&self.device, &self.guard)
    }

    fn workspace_bytes(&self) -> usize {
        0
    }

    unsafe fn launch(&self, addresses: &[Addresses], workspace: u64, stream: Stream) -> Result<()> {
        // SAFETY: the caller vouches for the addresses, which are the device's.
        unsafe {
            match &self.kernel {
                Some(kernel) => kernel.run(addresses, workspace, stream),
                None => rapt_cpu::append(&self.problem, &addresses[0]),
            }
        }
    }
}

impl fmt::Display for AppendPlan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.kernel.as_ref().map_or(&self.device as &dyn fmt::Display, |kernel| kernel).fmt(f)
    }
}
