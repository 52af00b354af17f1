//! Where a thread is, and what threads do together.

use crate::ir::{Op, Shuffle, Special};
use crate::record::emit;
use crate::{I32, Pred, Reg, Scalar, U32, Value};

/// Threads in a warp.
pub const WARP: u32 = 32;
/// Threads in a warpgroup.
pub const WARPGROUP: u32 = 128;

pub(crate) fn special<T: Scalar>(which: Special) -> Reg<T> {
    Reg::define(|dst| Op::Special { dst, which })
}

/// The thread's index in its CTA.
pub fn thread_index() -> I32 {
    special(Special::Thread)
}

/// The thread's index in its warp.
pub fn lane() -> I32 {
    thread_index() & 31
}

/// The warp's index in its CTA.
pub fn warp_index() -> I32 {
    (thread_index() >> 5).uniform()
}

/// The CTA's index in the grid.
pub fn cta_index() -> I32 {
    special(Special::Cta)
}

/// The number of CTAs in the grid.
pub fn cta_count() -> I32 {
    special(Special::CtaCount)
}

/// True in one lane of the warp, always the same one.
pub fn elect() -> Pred {
    Reg::define(|dst| Op::Elect { dst })
}

/// Waits for the rest of the warp, and orders its memory accesses.
pub fn sync_warp() {
    emit(Op::SyncWarp);
}

/// Waits for all `threads` of the CTA, and orders their memory accesses.
pub fn sync_cta(threads: u32) {
    sync_some(0, threads);
}

/// Likewise for some warps only, which meet at the named barrier `id`, from 1 to 15.
pub fn sync_some(id: impl Value<i32>, threads: u32) {
    emit(Op::NamedBarrier { id: id.source(), threads, wait: true });
}

/// Gives up all but `count` of each thread's registers, in the whole warpgroup.
pub fn shrink_registers(count: u32) {
    emit(Op::SetRegisters { count, increase: false });
}

/// Waits until each thread of the warpgroup can have `count` registers.
pub fn grow_registers(count: u32) {
    emit(Op::SetRegisters { count, increase: true });
}

/// Waits until earlier work on the stream has finished and its writes are visible.
pub fn await_earlier_grids() {
    emit(Op::AwaitEarlierGrids);
}

/// Lets the stream's next kernel start its prologue, if it asked to.
pub fn admit_later_grids() {
    emit(Op::AdmitLaterGrids);
}

impl<T: Scalar> Reg<T> {
    fn shuffle(self, mode: Shuffle, lane: impl Value<i32>) -> Self {
        const { assert!(size_of::<T>() == 4) };
        Reg::define(|dst| Op::Shuffle { mode, dst, value: self.source(), lane: lane.source() })
    }

    /// The value that `lane` holds.
    pub fn in_lane(self, lane: impl Value<i32>) -> Self {
        self.shuffle(Shuffle::Index, lane)
    }

    /// Lane 0's value, which the assembler then knows to be the same across the warp.
    pub fn uniform(self) -> Self {
        self.in_lane(0)
    }

    /// Combines the values of each four neighbouring lanes, which share a row of an accumulator.
    pub fn reduce_quad(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        self.reduce(&[1, 2], combine)
    }

    /// Combines the values of all lanes, into one that the assembler knows to be the same across the warp.
    pub fn reduce_warp(self, combine: impl Fn(Self, Self) -> Self) -> Self {
        self.reduce(&[1, 2, 4, 8, 16], combine).uniform()
    }

    fn reduce(self, distances: &[i32], combine: impl Fn(Self, Self) -> Self) -> Self {
        distances.iter().fold(self, |value, &distance| combine(value, value.shuffle(Shuffle::Xor, distance)))
    }
}

impl I32 {
    /// The sum over this lane and all lower ones.
    pub fn prefix_sum(self) -> Self {
        let lane = lane();
        [1, 2, 4, 8, 16]
            .into_iter()
            .fold(self, |sum, distance| sum + lane.ge(distance).select(sum.shuffle(Shuffle::Up, distance), 0))
    }
}

impl Pred {
    /// Whether any lane of the warp holds true.
    pub fn any_in_warp(self) -> Self {
        Reg::define(|dst| Op::Any { dst, condition: self.0 })
    }

    /// One bit for each lane of the warp.
    pub fn ballot(self) -> U32 {
        Reg::define(|dst| Op::Ballot { dst, condition: self.0 })
    }
}
