//! How a call's tensors are divided into sequences.

use super::Call;
use crate::Operand::*;
use crate::ensure;
use crate::{Capacity, Operand, Operands, Problem, Result, Sequences, Storage, View};

impl Call<'_> {
    /// The sequences of `tensor`, which holds the queries or the new keys.
    pub(super) fn queries(&self, tensor: Operand) -> Result<Sequences> {
        let packed = self.packed_storage(tensor, CuSeqlensQ)?;
        ensure!(
            packed.is_some() || !self.is_flat(tensor),
            "{}, which needs cu_seqlens_q; without it {tensor} must be {}",
            self.describe(tensor),
            self.options.layout.axes()
        );
        Ok(Sequences {
            storage: packed.unwrap_or(Storage::Batched),
            skipped: None,
            used: self.given(SequsedQ),
            paged: false,
        })
    }

    pub(super) fn keys(&self, views: &Operands<View>) -> Result<Sequences> {
        let paged = self.given(PageTable).is_some();
        ensure!(
            paged || self.given(PageIndptr).is_none(),
            "page_indptr was given without the page_table that it divides"
        );
        let storage = if paged { self.page_storage(views)? } else { self.key_storage()? };
        Ok(Sequences { storage, skipped: self.given(KStart), used: self.given(SequsedK), paged })
    }

    fn page_storage(&self, views: &Operands<View>) -> Result<Storage> {
        let ([pages, _, page, _], table) = (views[K].shape, self.shape(PageTable));
        ensure!(
            !self.is_flat(K) && pages > 0 && page > 0,
            "{}, but with page_table it must be {}, with at least one page of at least one slot",
            self.describe(K),
            self.options.layout.paged_axes()
        );
        ensure!(
            self.given(CuSeqlensK).is_none(),
            "cu_seqlens_k was given with page_table; the lengths of paged sequences go in seqused_k"
        );
        let boundaries = self.specs.get(PageIndptr);
        ensure!(
            table.len() == if boundaries.is_some() { 1 } else { 2 },
            "page_table has shape {table:?}, but must be [B, pages], or have one axis and come with page_indptr"
        );
        let slots = Capacity::of(views, K).entries as u64 * page as u64;
        ensure!(
            slots <= Problem::MAX_AXIS as u64,
            "page_table has shape {table:?}, which with pages of {page} lists {slots} slots; at most 2^30 are accepted"
        );
        ensure!(
            boundaries.is_none_or(|spec| spec.elements() > 0),
            "page_indptr is empty, but needs one entry more than there are sequences"
        );
        Ok(boundaries.map_or(Storage::Batched, |_| Storage::Packed(PageIndptr)))
    }

    fn key_storage(&self) -> Result<Storage> {
        match self.packed_storage(K, CuSeqlensK)? {
            Some(packed) => Ok(packed),
            None if self.is_flat(K) => {
                ensure!(
                    self.given(KStart).and(self.given(SequsedK)).is_some(),
                    "{}, which needs cu_seqlens_k, or both k_start and seqused_k; without them k must be {}",
                    self.describe(K),
                    self.options.layout.axes()
                );
                Ok(Storage::Pooled)
            }
            None => Ok(Storage::Batched),
        }
    }

    fn packed_storage(&self, tensor: Operand, boundaries: Operand) -> Result<Option<Storage>> {
        let Some(spec) = self.specs.get(boundaries) else { return Ok(None) };
        let name = boundaries.name();
        ensure!(self.is_flat(tensor), "{}, but with {name} it must be [tokens, H, D]", self.describe(tensor));
        ensure!(spec.elements() > 0, "{name} is empty, but needs one entry more than there are sequences");
        Ok(Some(Storage::Packed(boundaries)))
    }

    /// The number of sequences, on which every operand that implies one must agree.
    pub(super) fn batch(&self, views: &Operands<View>, queries: Operand, keys: Sequences) -> Result<usize> {
        let source = self.given(CuSeqlensQ).unwrap_or(queries);
        let count = |operand| match operand {
            Q | K | KNew => views[operand].shape[0],
            PageTable => views[operand].shape[2],
            CuSeqlensQ | CuSeqlensK | PageIndptr => views[operand].shape[3] - 1,
            _ => views[operand].shape[3],
        };
        let claim = |operand: Operand| {
            format!("{} (shape {:?}) describes {} sequences", operand.name(), self.shape(operand), count(operand))
        };
        let lengths = [CuSeqlensK, PageIndptr, SequsedQ, SequsedK, KStart].map(|operand| self.given(operand));
        let batched = (keys.storage == Storage::Batched).then_some(if keys.paged { PageTable } else { K });
        for operand in batched.into_iter().chain(lengths.into_iter().flatten()) {
            ensure!(count(operand) == count(source), "batch sizes differ: {}, but {}", claim(source), claim(operand));
        }
        Ok(count(source))
    }
}
