//! Rapt's fused attention kernels for NVIDIA GPUs.
//!
//! `plan` chooses how to tile a problem, `kernels` generates the code, and `runtime` hands it to the driver.
//! `serving` plans and generates appends and merges.

mod architecture;
mod gpu;
mod kernels;
mod plan;
mod prepared;
mod runtime;
mod serving;

pub use architecture::{Architecture, Family};
pub use gpu::Gpu;
pub use kernels::decode::{Decoding, Sharing};
pub use kernels::schedule::Split;
pub use kernels::tiling::Tiling;
pub use plan::{estimate, explain, ptx, ptx_on, tilings, tilings_on};
pub use prepared::Prepared;
pub use rapt_ptx::device::{Device, DeviceError, Properties, Stream, Swizzle};
pub use runtime::driver_version;
pub use serving::Serving;
