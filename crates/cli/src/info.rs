//! `rapt info`.

use anyhow::Result;
use rapt_attn::{Device, Gpu, driver_version};

use crate::report;

pub fn info() -> Result<()> {
    report("rapt", env!("CARGO_PKG_VERSION"))?;
    report("device", Device::cpu())?;
    let ((major, minor), count) = match driver_version().and_then(|version| Ok((version, Gpu::count()?))) {
        Ok(found) => found,
        Err(error) => return report("no GPU", error),
    };
    for ordinal in 0..count {
        match Device::cuda(ordinal) {
            Ok(device) => report("device", device)?,
            Err(error) => report("device", format_args!("cuda:{ordinal} is unusable: {error}"))?,
        }
    }
    report("driver", format_args!("CUDA {major}.{minor}"))
}
