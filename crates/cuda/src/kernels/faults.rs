//! Noticing lengths and pages that are out of range, and reporting them in the call's status.

use rapt_core::{Fault, Operand};
use rapt_ptx::*;

use super::lengths::Int;
use super::{Call, Structure};

/// Where faults are noted, if anywhere.
#[derive(Clone, Copy)]
pub struct Status(Option<Global>);

impl Status {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        let address = |call: &Call| call.addresses[Operand::Status];
        Self(structure.has(Operand::Status).then(|| Global(parameters.scalar(address))))
    }

    /// Notes that `operand` holds `value` for `sequence`, in the threads where that `is_bad`.
    pub fn report(self, is_bad: Pred, operand: Operand, sequence: I32, value: I32) {
        if let Some(status) = self.0 {
            let words = || Fault::status(operand, Int(sequence), Int(value)).map(|word| word.0);
            rarely(is_bad, || status.store_atomically(words()));
        }
    }
}
