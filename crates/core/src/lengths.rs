//! What follows from the values of lengths, where the host can read them. A GPU clamps bad ones instead.

use crate::Operand::{DBias, DK, DQ, DV};
use crate::ensure;
use crate::{Addresses, Operand, Pass, Problem, Result, Sequences, Storage};

impl Problem {
    /// Checks that every sequence lies inside its tensor, and that the mask and the bias cover it.
    ///
    /// # Safety
    /// The address of each length operand is that of host memory which holds it.
    pub unsafe fn check_lengths(&self, addresses: &Addresses) -> Result<()> {
        // SAFETY: validation gave each operand an entry for every sequence, and the caller vouches for its memory.
        let read = |operand, entry| unsafe { self.length(addresses, operand, entry) };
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

    /// The multiplications and additions in the matrix products, counting only keys that are visible by position.
    /// Forward has two products, and backward up to five.
    ///
    /// # Safety
    /// As for [`Problem::check_lengths`].
    pub unsafe fn flops(&self, addresses: &Addresses) -> f64 {
        // SAFETY: as in `check_lengths`.
        let read = |operand, entry| unsafe { self.length(addresses, operand, entry as usize) };
        let pairs = |b| {
            let queries = self.queries.span(b, self.query_slots() as i64, read).len;
            let keys = self.keys.span(b, self.key_slots() as i64, read).len;
            (0..queries).map(|query| self.visibility.key_end(query, queries, keys)).sum::<i64>() as f64
        };
        let count = |operands: &[Operand]| operands.iter().filter(|&&operand| self.has(operand)).count();
        let (qk_products, v_products) = match self.pass {
            Pass::Forward => (1, 1),
            Pass::Backward => (1 + count(&[DQ, DK]), count(&[DV]) + count(&[DQ, DK, DBias]).min(1)),
        };
        let per_pair = 2 * self.heads() * (qk_products * self.qk_width() + v_products * self.v_width());
        (0..self.batch as i64).map(pairs).fold(0.0, |sum, pairs| sum + pairs) * per_pair as f64
    }

    /// # Safety
    /// The operand is host memory, and has this entry.
    unsafe fn length(&self, addresses: &Addresses, operand: Operand, entry: usize) -> i64 {
        // SAFETY: the caller vouches for the entry. Going through a float only rounds values far past any limit.
        unsafe { self.views[operand].read(addresses[operand], [0, 0, 0, entry]) as i64 }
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
