//! A typed builder for PTX kernels.

pub mod device;
pub mod ir;
