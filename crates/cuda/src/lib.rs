//! Rapt's fused attention kernels for NVIDIA GPUs.
//!
//! `plan` chooses how to tile a problem, `kernels` generates the code, and `runtime` hands it to the driver.

mod forward;
mod gpu;
mod kernels;
mod plan;
mod runtime;

pub use forward::Forward;
pub use gpu::Gpu;
pub use kernels::hopper::Tiling;
pub use plan::{ptx, ptx_with, tilings};
pub use rapt_ptx::device::{Device, DeviceError, Properties, Stream, Swizzle};
pub use runtime::driver_version;
