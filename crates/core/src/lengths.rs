//! Checks the values of lengths that the host can read. A GPU clamps them instead.

use crate::ensure;
use crate::{Addresses, DType, Operand, Problem, Result, Sequences, Storage};

impl Problem {
    /// Checks that every sequence lies inside its tensor, and that the mask and the bias cover it.
    ///
    /// # Safety
    /// The address of each length operand is that of host memory which holds it.
    pub unsafe fn check_lengths(&self, addresses: &Addresses) -> Result<()> {
        let read = |operand, entry| {
            let view = &self.views[operand];
            let (first, offset) = (addresses[operand], view.offset([0, 0, 0, entry]));
            // SAFETY: validation gave the operand an entry for each sequence, and the caller vouches for its memory.
            unsafe {
                match view.dtype {
                    DType::I32 => (first as *const i32).offset(offset).read_unaligned().into(),
                    _ => (first as *const i64).offset(offset).read_unaligned(),
                }
            }
        };
        for (sequences, tensor, axis) in [(&self.queries, Operand::Q, 2), (&self.keys, Operand::K, 3)] {
            if sequences.is_dense() {
                continue;
            }
            let slots = self.views[tensor].shape[2] as i64;
            for b in 0..self.batch {
                let len = checked_len(sequences, b, slots, tensor.name(), read)?;
                self.check_covered(b, len as usize, axis)?;
            }
        }
        Ok(())
    }

    fn check_covered(&self, b: usize, len: usize, axis: usize) -> Result<()> {
        let tokens = if axis == 2 { "queries" } else { "keys" };
        for operand in [Operand::Mask, Operand::Bias] {
            let size = self.views.get(operand).map_or(1, |view| view.shape[axis]);
            ensure!(
                size == 1 || size >= len,
                "{} covers {size} {tokens}, but sequence {b} has {len}; it must cover the longest sequence",
                operand.name()
            );
        }
        Ok(())
    }
}

/// The length of sequence `b`, or an error wherever [`Sequences::span`] would have to clamp.
fn checked_len(
    sequences: &Sequences,
    b: usize,
    slots: i64,
    tensor: &str,
    read: impl Fn(Operand, usize) -> i64,
) -> Result<i64> {
    let entry = |operand: Operand, index, low, high, reason: &str| {
        let value = read(operand, index);
        ensure!(
            (low..=high).contains(&value),
            "{}[{index}] is {value}, but must be from {low} to {high}: {reason} {tensor}",
            operand.name()
        );
        Ok(value)
    };
    let mut room = slots;
    if let Storage::Packed(boundaries) = sequences.storage {
        let reason = "boundaries never decrease, and stay within the tokens of";
        let first = entry(boundaries, b, 0, slots, reason)?;
        room = entry(boundaries, b + 1, first, slots, reason)? - first;
    }
    let reason = "the sequence has to fit in its slots of";
    if let Some(skipped) = sequences.skipped {
        room -= entry(skipped, b, 0, room, reason)?;
    }
    sequences.used.map_or(Ok(room), |used| entry(used, b, 0, room, reason))
}
