//! Writing new keys and values into a cache.

use crate::Operand::{Cos, K, KNew, Out, Positions, SequsedK, Slots, Status, V};
use crate::lengths::HostLengths;
use crate::{Addresses, Capacity, Entry, Fault, Integer, Operand, Operands, Real, Result, Sequences, Span, View};

/// Which columns a rotary embedding of width `R` turns together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Columns `n` and `n + R/2`, as in Llama and GPT-NeoX.
    #[default]
    Halves,
    /// Columns `2n` and `2n + 1`, as in GPT-J.
    Interleaved,
}

impl Pairing {
    /// Rotates a pair of columns for each cosine and sine. `columns` starts with the pairs, laid out as `self` says.
    #[inline(always)]
    pub fn rotate<R: Real>(self, columns: &mut [R], cos: &[R], sin: &[R]) {
        let turn = |x: &mut R, y: &mut R, (&cos, &sin): (&R, &R)| (*x, *y) = (*x * cos - *y * sin, *x * sin + *y * cos);
        let angles = cos.iter().zip(sin);
        match self {
            Self::Halves => {
                let (first, second) = columns.split_at_mut(cos.len());
                first.iter_mut().zip(second).zip(angles).for_each(|((x, y), angle)| turn(x, y, angle));
            }
            Self::Interleaved => {
                columns.as_chunks_mut().0.iter_mut().zip(angles).for_each(|([x, y], angle)| turn(x, y, angle));
            }
        }
    }
}

/// Sequences whose last tokens are new.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Growth {
    /// How the new tokens are divided into sequences.
    pub new: Sequences,
    /// How the cache is, once it has them.
    pub cached: Sequences,
}

/// Where one sequence's new tokens come from, and where they go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arrival<I> {
    /// Their place among the new tokens.
    pub source: Span<I>,
    /// The first one's slot in the cache.
    pub slot: I,
    /// Its place in the sequence.
    pub position: I,
}

impl Growth {
    /// Locates sequence `b` as [`Sequences::span`] does, given the capacities of k_new and of k.
    ///
    /// The result may be used only if no entry was out of range.
    pub fn arrival<I: Integer>(
        &self,
        b: I,
        capacities: [Capacity<I>; 2],
        mut read: impl FnMut(Entry<I>) -> I,
    ) -> Arrival<I> {
        let source = self.new.span(b, capacities[0], &mut read);
        let cached = self.cached.span(b, capacities[1], |entry| {
            read(if entry.operand == SequsedK { Entry { low: source.len, ..entry } } else { entry })
        });
        let position = cached.len - source.len;
        Arrival { source, slot: cached.start + position, position }
    }
}

/// A validated append, without its data.
#[derive(Clone, Debug, PartialEq)]
pub struct AppendProblem {
    /// The tensors. k and k_new are always present; v comes with v_new, cos with sin, and q with out and cos.
    pub views: Operands<View>,
    /// The sequences; absent if the call has slots instead.
    pub growth: Option<Growth>,
    /// How many there are.
    pub batch: usize,
    /// Which columns are rotated together.
    pub pairing: Pairing,
}

/// A token that is not padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NewToken {
    /// Its batch entry and slot in k_new.
    pub from: [usize; 2],
    /// Its batch entry or page, and its slot there, in k.
    pub to: [usize; 2],
    /// Its row of cos and sin, if the call has those.
    pub position: usize,
}

impl AppendProblem {
    /// The operands that are written, where a call has them.
    pub const OUTPUTS: &[Operand] = &[K, V, Out, Status];

    /// How many pairs of columns are rotated.
    pub fn pairs(&self) -> usize {
        self.views.get(Cos).map_or(0, |cos| cos.shape[3])
    }

    /// The tokens to write, in k_new's order, or an error for the first entry that is out of range.
    ///
    /// # Safety
    /// The address of each integer operand is that of host memory which holds it.
    pub unsafe fn tokens(&self, addresses: &Addresses) -> Result<Vec<NewToken>> {
        // SAFETY: the caller's promise.
        let lengths = unsafe { HostLengths::new(&self.views, addresses) };
        let mut tokens = match &self.growth {
            Some(growth) => self.tokens_by_length(growth, lengths)?,
            None => self.tokens_by_slot(lengths)?,
        };
        if self.views.get(Positions).is_some() {
            let high = self.views[Cos].shape[2] as i64 - 1;
            for NewToken { from: [entry, slot], position, .. } in &mut tokens {
                *position =
                    lengths.checked(*entry, Entry { operand: Positions, index: *slot as i64, low: 0, high })? as usize;
            }
        }
        Ok(tokens)
    }

    fn tokens_by_length(&self, growth: &Growth, lengths: HostLengths) -> Result<Vec<NewToken>> {
        let capacities = [KNew, K].map(|side| lengths.capacity(side));
        let cos = self.views.get(Cos).filter(|_| self.views.get(Positions).is_none());
        let mut tokens = Vec::new();
        for b in 0..self.batch {
            let Arrival { source, slot, position } =
                lengths.watch(|read| growth.arrival(b as i64, capacities, read))?;
            let end = position + source.len;
            if source.len > 0 && cos.is_some_and(|cos| end > cos.shape[2] as i64) {
                return Err(Fault { operand: Cos, sequence: b, value: end as i32 }.into());
            }
            let entry = |side| if self.views[side].shape[0] == 1 { 0 } else { b };
            for token in 0..source.len {
                let (slot, page) = (slot + token, capacities[1].page);
                let to = match growth.cached.paged {
                    true => [lengths.page(b, slot / page)?, slot % page].map(|index| index as usize),
                    false => [entry(K), slot as usize],
                };
                let from = [entry(KNew), (source.start + token) as usize];
                tokens.push(NewToken { from, to, position: (position + token) as usize });
            }
        }
        Ok(tokens)
    }

    fn tokens_by_slot(&self, lengths: HostLengths) -> Result<Vec<NewToken>> {
        let [pages, _, size, _] = self.views[K].shape;
        let mut tokens = Vec::new();
        for [_, _, entry, token] in self.views[Slots].indices() {
            let (index, high) = (token as i64, (pages * size) as i64 - 1);
            if lengths.read(Slots, entry, index) >= 0 {
                let slot = lengths.checked(entry, Entry { operand: Slots, index, low: 0, high })? as usize;
                tokens.push(NewToken { from: [entry, token], to: [slot / size, slot % size], position: 0 });
            }
        }
        Ok(tokens)
    }
}
