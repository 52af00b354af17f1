//! What every kind of plan does around its kernel.

use rapt_core::ensure;

use crate::guard::Guard;
use crate::{Addresses, Device, Operands, Plan, Result, Staged, Stream, TensorSpec};

/// A plan of any kind. Addresses are grouped as its guard's tensors are.
pub(crate) trait Runner: Sync {
    fn context(&self) -> (&Device, &Guard);

    fn workspace_bytes(&self) -> usize;

    /// # Safety
    /// As for [`Plan::run_raw`]; and the guard has checked the addresses.
    unsafe fn launch(&self, addresses: &[Addresses], workspace: u64, stream: Stream) -> Result<()>;

    /// # Safety
    /// As for [`Plan::run_raw`].
    unsafe fn run_guarded(&self, addresses: &[Addresses], workspace: u64, stream: Stream) -> Result<()> {
        let (_, guard) = self.context();
        guard.check(addresses)?;
        guard.check_alignment(addresses)?;
        let (bytes, alignment) = (self.workspace_bytes(), Plan::WORKSPACE_ALIGNMENT);
        ensure!(
            bytes == 0 || (workspace != 0 && workspace.is_multiple_of(alignment)),
            "workspace is at address {workspace:#x}, but the plan needs {bytes} bytes at a multiple of {alignment}"
        );
        // SAFETY: the caller's promise.
        unsafe { self.launch(addresses, workspace, stream) }
    }

    /// Runs on host tensors and waits. For a GPU, `check_values` first refuses what the CPU's kernel would.
    ///
    /// # Safety
    /// As for [`Plan::stage_raw`], until this returns.
    unsafe fn run_on_host(&self, addresses: &[Addresses], check_values: impl FnOnce() -> Result<()>) -> Result<()>
    where
        Self: Sized,
    {
        let (device, guard) = self.context();
        if device.gpu().is_none() {
            // SAFETY: the caller vouches for the addresses, which are the device's.
            return unsafe { self.run_guarded(addresses, 0, Stream::default()) };
        }
        guard.check(addresses)?;
        check_values()?;
        // SAFETY: the caller vouches for the addresses.
        unsafe { Staged::new(self, addresses) }?.run_once()
    }
}

/// How to plan for host tensors. The CPU uses slices where they lie, and the next run's may be aligned differently.
pub(crate) fn for_host(device: &Device, specs: Operands<TensorSpec>) -> Operands<TensorSpec> {
    if device.gpu().is_some() { specs } else { specs.map(|_, spec| spec.unaligned()) }
}
