//! What follows from the values of lengths and page tables, where the host can read them.

use crate::Operand::{DBias, DK, DQ, DV, K, PageTable, Q, Qv};
use crate::ensure;
use crate::fault::rule;
use crate::{Addresses, Capacity, DType, Entry, Operand, Operands, Pass, Problem, Result, Sequences, Span, View};

/// A call's integer operands, in host memory.
#[derive(Clone, Copy)]
pub(crate) struct HostLengths<'a> {
    views: &'a Operands<View>,
    addresses: &'a Addresses,
}

impl<'a> HostLengths<'a> {
    /// # Safety
    /// While the result is in use, each integer operand is readable host memory, laid out as its view says.
    pub unsafe fn new(views: &'a Operands<View>, addresses: &'a Addresses) -> Self {
        Self { views, addresses }
    }

    /// Where sequence `b` lies in `side`, or an error wherever [`Sequences::span`] would have to clamp.
    pub(crate) fn span(self, sequences: &Sequences, side: Operand, b: usize) -> Result<Span<i64>> {
        self.watch(|read| sequences.span(b as i64, self.capacity(side), read))
    }

    /// What `compute` makes of the entries that it reads, or an error for the first that is out of range.
    pub(crate) fn watch<T>(self, compute: impl FnOnce(&mut dyn FnMut(Entry<i64>) -> i64) -> T) -> Result<T> {
        let mut first_error = None;
        let result = compute(&mut |entry| {
            self.checked(0, entry).unwrap_or_else(|error| {
                first_error.get_or_insert(error);
                entry.low
            })
        });
        first_error.map_or(Ok(result), Err)
    }

    /// The page that entry `column` of sequence `b`'s table names, if k has it.
    pub(crate) fn page(self, b: usize, column: i64) -> Result<i64> {
        self.checked(b, Entry { operand: PageTable, index: column, low: 0, high: self.views[K].shape[0] as i64 - 1 })
    }

    /// The value of an entry in this row of its operand, if it is in range.
    pub(crate) fn checked(self, row: usize, Entry { operand, index, low, high }: Entry<i64>) -> Result<i64> {
        let value = self.read(operand, row, index);
        ensure!(
            (low..=high).contains(&value),
            "{operand}[{}{index}] is {value}, but must be from {low} to {high}: {}",
            if self.views[operand].shape[2] > 1 { format!("{row}, ") } else { String::new() },
            rule(operand)
        );
        Ok(value)
    }

    pub(crate) fn capacity(self, side: Operand) -> Capacity<i64> {
        Capacity::of(self.views, side).map(|size| size as i64)
    }

    pub(crate) fn read(self, operand: Operand, row: usize, index: i64) -> i64 {
        let (view, index) = (&self.views[operand], index as usize);
        assert!(index < view.shape[3] && (row < view.shape[2] || view.shape[2] == 1));
        let entry = (self.addresses[operand] as *const u8)
            .wrapping_offset(view.offset([0, 0, row, index]) * view.dtype.bytes() as isize);
        // SAFETY: the entry is inside the view, which the caller of `new` vouches for, and is read at its own size.
        unsafe {
            match view.dtype {
                DType::I32 => entry.cast::<i32>().read_unaligned().into(),
                DType::I64 => entry.cast::<i64>().read_unaligned(),
                other => unreachable!("validation admits no {operand} of {other}"),
            }
        }
    }
}

impl Problem {
    /// Checks that every sequence lies inside its tensor, on pages that exist, and that the mask and the bias cover it.
    ///
    /// # Safety
    /// The address of each length operand, and of the page table, is that of host memory which holds it.
    pub unsafe fn check_lengths(&self, addresses: &Addresses) -> Result<()> {
        // SAFETY: the caller's promise.
        let lengths = unsafe { HostLengths::new(&self.views, addresses) };
        for (sequences, side, axis) in [(&self.queries, Q, 2), (&self.keys, K, 3)] {
            if sequences.is_dense() {
                continue;
            }
            let page = lengths.capacity(side).page;
            for b in 0..self.batch {
                let Span { start, len, .. } = lengths.span(sequences, side, b)?;
                self.check_covered(b, len as usize, axis)?;
                if sequences.paged && len > 0 {
                    (start / page..=(start + len - 1) / page)
                        .try_for_each(|column| lengths.page(b, column).map(drop))?;
                }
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
        // SAFETY: the caller's promise.
        let lengths = unsafe { HostLengths::new(&self.views, addresses) };
        let pairs = |b| {
            let len = |sequences, side| lengths.span(sequences, side, b).map_or(0, |span| span.len);
            let (queries, keys) = (len(&self.queries, Q), len(&self.keys, K));
            let seen = (0..queries).map(|query| self.visibility.keys_of(self.band, query, queries, keys));
            seen.map(|keys| keys.end - keys.start).sum::<i64>() as f64
        };
        let count = |operands: &[Operand]| operands.iter().filter(|&&operand| self.has(operand)).count();
        let (qk_products, v_products) = match self.pass {
            Pass::Forward => (1, 1 + count(&[Qv])),
            Pass::Backward => (1 + count(&[DQ, DK]), count(&[DV]) + count(&[DQ, DK, DBias]).min(1)),
        };
        let per_pair = 2 * self.heads() * (qk_products * self.qk_width() + v_products * self.v_width());
        (0..self.batch).map(pairs).fold(0.0, |sum, pairs| sum + pairs) * per_pair as f64
    }

    fn check_covered(&self, b: usize, len: usize, axis: usize) -> Result<()> {
        let tokens = if axis == 2 { "queries" } else { "keys" };
        for operand in [Operand::Mask, Operand::Bias] {
            let size = self.views.get(operand).map_or(1, |view| view.shape[axis]);
            ensure!(
                size == 1 || size >= len,
                "{operand} covers {size} {tokens}, but sequence {b} has {len}; {}",
                rule(operand)
            );
        }
        Ok(())
    }
}
