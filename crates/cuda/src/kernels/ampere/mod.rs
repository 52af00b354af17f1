//! Attention with `mma.sync` and `cp.async`: every warp schedules, copies and computes, and they meet at the CTA's barrier.

pub mod backward;
pub mod forward;
pub mod loader;
mod storer;

use rapt_ptx::*;

/// Waits until the whole CTA's copies have landed, and its warps are done with what they were reading.
fn meet(threads: u32) {
    await_copies();
    sync_cta(threads);
}

/// The shared memory that a CTA needs for buffers of these sizes.
fn shared_bytes(buffers: &[u32]) -> u32 {
    SharedMemory::HEADER + buffers.iter().map(|bytes| bytes.next_multiple_of(SharedMemory::ALIGNMENT)).sum::<u32>()
}

/// Reserves `bytes` outside the header, however few they are.
fn reserve(shared: &mut SharedMemory, bytes: u32) -> Shared {
    shared.reserve(bytes.next_multiple_of(SharedMemory::ALIGNMENT))
}
