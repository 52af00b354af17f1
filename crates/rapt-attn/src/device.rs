//! Where a plan runs.

use std::fmt;

use crate::staging::failed;
use crate::{Architecture, Fault, Gpu, Result};

/// The CPU, or a GPU. Clones share their compiled kernels.
#[derive(Clone)]
pub struct Device(Kind);

#[derive(Clone)]
enum Kind {
    Cpu,
    Cuda(usize, Gpu),
    #[cfg(feature = "simulator")]
    Simulator(u64, Gpu),
}

impl Device {
    /// This machine's processor.
    pub fn cpu() -> Self {
        Self(Kind::Cpu)
    }

    /// The NVIDIA GPU with this ordinal, in the primary context that frameworks also use.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Ok(Self(Kind::Cuda(ordinal, Gpu::open(ordinal)?)))
    }

    /// That GPU, running the kernels of another architecture. The environment variable `RAPT_ARCH` makes
    /// [`Device::cuda`] do the same.
    pub fn cuda_as(ordinal: usize, architecture: Architecture) -> Result<Self> {
        Ok(Self(Kind::Cuda(ordinal, Gpu::open_as(ordinal, architecture)?)))
    }

    /// The first GPU if there is one, and the CPU otherwise.
    ///
    /// Planning a call that the GPU has no kernel for gives [`Error::Unsupported`](crate::Error::Unsupported).
    pub fn best() -> Self {
        Self::cuda(0).unwrap_or_else(|_| Self::cpu())
    }

    /// A new simulated GPU, which orders asynchronous work by `seed` and reports kernels' faults as errors.
    #[cfg(feature = "simulator")]
    pub fn simulator(seed: u64) -> Self {
        Self::simulator_of(seed, Architecture::SM_90)
    }

    /// Likewise, with the instructions and the shared memory of any architecture.
    #[cfg(feature = "simulator")]
    pub fn simulator_of(seed: u64, Architecture { capability, shared_bytes, .. }: Architecture) -> Self {
        let simulator = rapt_sim::Simulator::new(seed).with_capability(capability, shared_bytes);
        Self(Kind::Simulator(seed, Gpu::new(std::sync::Arc::new(simulator))))
    }

    /// Waits for all work on the device, and gives the error that a GPU noted in a status. That is then zero again.
    ///
    /// # Safety
    /// `status` is the address of one 64-bit integer on this device, which nothing else uses until this returns.
    pub unsafe fn take_status(&self, status: u64) -> Result<()> {
        let Some(gpu) = self.gpu().map(Gpu::device) else { return Ok(()) };
        let mut bytes = [0; 8];
        gpu.synchronize().map_err(failed)?;
        // SAFETY: the caller vouches for the address.
        unsafe { gpu.download(&mut bytes, status) }.map_err(failed)?;
        Fault::check(i64::from_le_bytes(bytes)).or_else(|fault| {
            // SAFETY: as above. The wait keeps the zero from overtaking a later call on another stream.
            unsafe { gpu.upload(status, &[0; 8]) }.and_then(|()| gpu.synchronize()).map_err(failed)?;
            Err(fault)
        })
    }

    /// The GPU, real or simulated; `None` for the CPU.
    pub fn gpu(&self) -> Option<&Gpu> {
        match &self.0 {
            Kind::Cpu => None,
            Kind::Cuda(_, gpu) => Some(gpu),
            #[cfg(feature = "simulator")]
            Kind::Simulator(_, gpu) => Some(gpu),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.0 {
            Kind::Cpu => write!(f, "cpu ({}, {} threads)", rapt_cpu::instruction_set(), rapt_cpu::threads()),
            Kind::Cuda(ordinal, gpu) => {
                let properties = gpu.device().properties();
                let (major, minor) = properties.capability;
                write!(f, "cuda:{ordinal} ({}, sm_{major}{minor}, {} SMs)", properties.name, properties.multiprocessors)
            }
            #[cfg(feature = "simulator")]
            Kind::Simulator(seed, _) => write!(f, "simulator (seed {seed})"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
