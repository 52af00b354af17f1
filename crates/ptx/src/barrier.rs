//! Barriers in shared memory, which count arrivals and copied bytes.

use crate::ir::Op;
use crate::record::emit;
use crate::{I32, Shared, Value};

/// An `mbarrier`, from [`SharedMemory::barriers`](crate::SharedMemory::barriers).
#[derive(Clone, Copy)]
pub struct Barrier(pub(crate) Shared);

impl Barrier {
    /// The barrier `index` places further on.
    pub fn nth(self, index: I32) -> Self {
        Self(self.0.plus(index * 8))
    }

    /// Waits until the phase of this parity is complete. A new barrier counts parity 1 as complete.
    pub fn wait(self, parity: impl Value<i32>) {
        emit(Op::BarrierWait { at: self.0.address(), parity: parity.source() });
    }

    /// Counts one arrival for each thread that calls it.
    pub fn arrive(self) {
        emit(Op::BarrierArrive { at: self.0.address(), expect_bytes: None });
    }

    /// Arrives, and keeps the phase open until `bytes` more have been copied.
    pub fn arrive_expecting(self, bytes: impl Value<u32>) {
        emit(Op::BarrierArrive { at: self.0.address(), expect_bytes: Some(bytes.source()) });
    }

    /// Keeps the phase open until the [`copy_chunk`](crate::copy_chunk)s that this thread has started have landed.
    pub fn count_copies(self) {
        emit(Op::CopyArrive { at: self.0.address() });
    }
}
