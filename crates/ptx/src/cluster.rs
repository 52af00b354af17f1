//! What the CTAs of a cluster do together.

use crate::ir::{Address, Op};
use crate::record::emit;
use crate::{Barrier, F32, I32, Shared, Value};

/// Says that the thread is done with its CTA's shared memory. It publishes no writes.
pub fn arrive_in_cluster() {
    emit(Op::ClusterArrive);
}

/// Waits until every thread of the cluster has arrived or exited.
pub fn await_cluster() {
    emit(Op::ClusterWait);
}

/// A place in the shared memory of some CTA of the cluster, and the barrier there that counts what is sent to it.
#[derive(Clone, Copy)]
pub struct Remote {
    to: I32,
    barrier: I32,
}

impl Remote {
    /// The twins of `place` and `barrier` in CTA `rank`, which must wait for all that it is sent.
    pub fn new(place: Shared, barrier: Barrier, rank: I32) -> Self {
        let twin = |own: Shared| I32::define(|dst| Op::MapShared { dst, address: own.0.0, rank: rank.source() });
        Self { to: twin(place), barrier: twin(barrier.0) }
    }

    /// Starts writing two or four values, `offset` bytes on.
    pub fn send(self, offset: i32, values: &[F32]) {
        let (to, barrier) = (Address { base: self.to.0, offset }, Address { base: self.barrier.0, offset: 0 });
        emit(Op::Send { to, values: values.iter().map(|value| value.source()).collect(), barrier });
    }
}
