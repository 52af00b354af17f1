//! Notices entries that are out of range.

use rapt_core::{Entry, Fault};
use rapt_ptx::*;

use crate::kernels::lengths::Int;

/// The first fault that a thread has met. Later ones may only follow from it.
#[derive(Clone, Copy)]
pub struct Watch([I32; 2]);

impl Watch {
    pub fn new() -> Self {
        Self([var(0), var(0)])
    }

    /// Notes a fault of `sequence` unless `value`, which it returns, is in the entry's range.
    pub fn check(self, entry: Entry<Int>, sequence: I32, value: I32) -> I32 {
        let is_first = (value.lt(entry.low.0) | value.gt(entry.high.0)) & self.is_sound();
        for (word, fault) in self.0.into_iter().zip(Fault::status(entry.operand, Int(sequence), Int(value))) {
            word.set(is_first.select(fault.0, word));
        }
        value
    }

    pub fn is_sound(self) -> Pred {
        self.0[1].eq(0)
    }

    /// Stores the fault, if there is one, in the call's status.
    pub fn report(self, status: Global) {
        rarely(!self.is_sound(), || status.store_atomically(self.0));
    }
}
