//! How the warps of a CTA follow a schedule together, where none can be spared to run ahead.

use rapt_ptx::*;

/// All of the CTA's threads work out the same tiles, and meet before each.
#[derive(Clone, Copy)]
pub struct Lockstep {
    threads: u32,
    word: Shared,
}

impl Lockstep {
    pub fn new(shared: &mut SharedMemory, threads: u32) -> Self {
        Self { threads, word: shared.reserve(4) }
    }

    /// Lets the first warp write to shared memory, when all are done with what was there and before any goes on.
    pub fn write(self, write: impl FnOnce()) {
        sync_cta(self.threads);
        when(warp_index().eq(0), write);
        sync_cta(self.threads);
    }

    /// The value that `draw` gives the first thread, which alone runs it.
    pub fn share(self, draw: impl FnOnce() -> I32) -> I32 {
        let (value, is_first) = (var(0), thread_index().eq(0));
        when(is_first, || value.set(draw()));
        self.write(|| when(is_first, || self.word.store_all(&[value])));
        self.word.load::<i32>().uniform()
    }
}
