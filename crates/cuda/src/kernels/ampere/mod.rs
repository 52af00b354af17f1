//! Attention with `mma.sync` and `cp.async`: every warp copies and computes, and they meet at the CTA's barrier.

pub mod loader;
