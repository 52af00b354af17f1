//! The CUDA driver, loaded at run time.

mod arguments;
mod driver;

use std::ffi::CStr;
use std::ptr;

use cudarc::driver::sys::{self, CUresult};
use rapt_core::{Error, Result};
use rapt_ptx::device::DeviceError;

pub use driver::Driver;

use crate::gpu::device_error;

/// The first CUDA version with tensor maps and PTX 8.0.
const OLDEST_CUDA: (u32, u32) = (12, 0);

/// Turns a driver status into a result; `doing` completes "could not …".
fn check(status: CUresult, doing: &str) -> std::result::Result<(), DeviceError> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = ptr::null();
    // SAFETY: the driver writes a pointer to a static string, or null.
    let text = unsafe {
        sys::cuGetErrorString(status, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    Err(DeviceError(format!("CUDA could not {doing}: {} (error {})", text.to_string_lossy(), status as u32)))
}

/// The CUDA version that the driver supports, as (major, minor).
pub fn driver_version() -> Result<(u32, u32)> {
    // SAFETY: this only tries to load the driver's library.
    if !unsafe { sys::is_culib_present() } {
        return Err(Error::Device("no NVIDIA driver was found (libcuda); a GPU needs driver 525 or newer".into()));
    }
    let mut version = 0;
    // SAFETY: the library is present, and the pointer is valid.
    check(unsafe { sys::cuDriverGetVersion(&mut version) }, "report its version").map_err(device_error)?;
    Ok((version as u32 / 1000, version as u32 % 1000 / 10))
}

/// Starts the driver and counts its GPUs.
pub fn device_count() -> Result<usize> {
    let (major, minor) = driver_version()?;
    if (major, minor) < OLDEST_CUDA {
        return Err(Error::Device(format!(
            "the NVIDIA driver supports CUDA {major}.{minor}; Rapt needs CUDA 12.0 (driver 525) or newer"
        )));
    }
    let mut count = 0;
    // SAFETY: the library is present, and the pointer is valid.
    unsafe { check(sys::cuInit(0), "start").and_then(|()| check(sys::cuDeviceGetCount(&mut count), "count GPUs")) }
        .map_err(device_error)?;
    Ok(count as usize)
}
