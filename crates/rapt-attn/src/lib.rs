//! Exact fused attention for NVIDIA GPUs and CPUs.
