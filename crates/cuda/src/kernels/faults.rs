//! Notices entries that are out of range.

use rapt_core::{Entry, Fault, Operand};
use rapt_ptx::*;

use super::lengths::Int;
use super::{Call, Structure};

/// The first fault that a thread has met. Later ones may only follow from it.
#[derive(Clone, Copy)]
pub struct Watch([I32; 2]);

impl Watch {
    pub fn new() -> Self {
        Self([var(0), var(0)])
    }

    /// Notes a fault of `sequence` unless `value`, which it returns, is in the entry's range.
    pub fn check(self, entry: Entry<Int>, sequence: I32, value: I32) -> I32 {
        self.note(value.lt(entry.low.0) | value.gt(entry.high.0), entry.operand, sequence, value);
        value
    }

    /// Notes that `operand` holds `value` for `sequence`, if that `is_bad`.
    pub fn note(self, is_bad: Pred, operand: Operand, sequence: I32, value: I32) {
        let is_first = is_bad & self.is_sound();
        for (word, fault) in self.0.into_iter().zip(Fault::status(operand, Int(sequence), Int(value))) {
            word.set(is_first.select(fault.0, word));
        }
    }

    pub fn is_sound(self) -> Pred {
        self.0[1].eq(0)
    }

    /// Stores the fault, if there is one, in the call's status.
    pub fn report(self, status: Global) {
        rarely(!self.is_sound(), || status.store_atomically(self.0));
    }
}

/// The address of an attention call's status, if it has one.
pub fn declare_status(parameters: &mut Parameters<Call>, structure: &Structure) -> Option<Global> {
    structure.has(Operand::Status).then(|| Global(parameters.scalar(|call| call.addresses[Operand::Status])))
}
