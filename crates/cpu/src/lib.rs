//! Rapt's fused attention kernels for CPUs.
