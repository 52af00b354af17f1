//! Where a call's sequences lie, and which slots they leave unused.

use std::ops::Range;

use rapt_core::{Band, Operand, Operands, Problem, Result, Sequences, Visibility, ensure};

use crate::tensor::Tensor;

/// Reading and packing a key costs about as much as this many rows attending to it.
const PACKING_ROWS: usize = 8;

/// A sequence that has queries.
pub(crate) struct Sequence {
    /// Its place in the batch.
    pub index: usize,
    /// The slots of its queries.
    pub queries: Range<usize>,
    /// The slots of its keys.
    pub keys: Range<usize>,
    visibility: Visibility,
    /// None without a window or chunks, which spares each row their tests.
    band: Option<Band<i64>>,
}

impl Sequence {
    /// The keys that `query` sees by position.
    #[inline(always)]
    pub fn keys_of(&self, query: usize) -> Range<usize> {
        let (query, queries, keys) = (query as i64, self.queries.len() as i64, self.keys.len() as i64);
        let keys = match self.band {
            Some(band) => self.visibility.keys_of(band, query, queries, keys),
            None => 0..self.visibility.key_end(query, queries, keys),
        };
        keys.start as usize..keys.end as usize
    }

    /// A bound on how many keys one query sees.
    pub fn breadth(&self) -> usize {
        let Band { left, right, chunk } = self.band.unwrap_or_default();
        let window =
            left.zip(if self.visibility.causal { Some(0) } else { right }).map(|(left, right)| left + right + 1);
        [window, chunk].into_iter().flatten().fold(self.keys.len(), |most, limit| most.min(limit as usize))
    }

    /// Its slots in q or in k.
    fn slots(&self, side: Operand) -> Range<usize> {
        if side == Operand::Q { self.queries.clone() } else { self.keys.clone() }
    }
}

/// Sequences whose slots overlap; usually there is just one.
pub(crate) struct Run {
    /// Their places in the list of sequences.
    pub members: Range<usize>,
    /// All their slots.
    pub slots: Range<usize>,
}

/// Finds the sequences, passing each batch entry's stretches of query slots that lie in none to `unused`.
///
/// It refuses sequences that share query slots, whose results two threads would write at once.
pub(crate) fn locate(
    problem: &Problem,
    tensors: &Operands<Tensor>,
    unused: impl FnMut(usize, Range<usize>),
) -> Result<Vec<Sequence>> {
    let slots = |sequences: &Sequences, index: usize, side| {
        let capacity = problem.capacity(side).map(|size| size as i64);
        let span = sequences.span(index as i64, capacity, |entry| tensors[entry.operand].integer(entry.index as usize));
        span.start as usize..(span.start + span.len) as usize
    };
    let sequence = |index| Sequence {
        index,
        queries: slots(&problem.queries, index, Operand::Q),
        keys: slots(&problem.keys, index, Operand::K),
        visibility: problem.visibility,
        band: Some(problem.band).filter(|&band| band != Band::default()),
    };
    let mut sequences: Vec<_> =
        (0..problem.batch).map(sequence).filter(|sequence| !sequence.queries.is_empty()).collect();
    for run in runs(problem, Operand::Q, &mut sequences, unused) {
        let (first, last) = (&sequences[run.members.start], &sequences[run.members.end - 1]);
        ensure!(
            first.index == last.index,
            "sequence {} starts at query {}, inside another that ends at {}; they must not overlap",
            sequences[run.members.start + 1].index,
            sequences[run.members.start + 1].queries.start,
            first.queries.end
        );
    }
    Ok(sequences)
}

/// Sorts and groups the sequences by their slots in `side`, which is q or k, and passes what is left to `unused`.
pub(crate) fn runs(
    problem: &Problem,
    side: Operand,
    sequences: &mut [Sequence],
    mut unused: impl FnMut(usize, Range<usize>),
) -> Vec<Run> {
    let [entries, _, slots, _] = problem.views[side].shape;
    let entry_of = |sequence: &Sequence| if entries == 1 { 0 } else { sequence.index };
    sequences.sort_by_key(|sequence| (entry_of(sequence), sequence.slots(side).start, sequence.slots(side).end));

    let mut runs: Vec<Run> = Vec::with_capacity(sequences.len());
    let mut sequences = sequences.iter().enumerate().peekable();
    for entry in 0..entries {
        let mut end = 0;
        while let Some((place, sequence)) = sequences.next_if(|(_, sequence)| entry_of(sequence) == entry) {
            let own = sequence.slots(side);
            let (gap, overlaps) = (end..own.start, own.start < end);
            end = end.max(own.end);
            match runs.last_mut() {
                Some(run) if overlaps => (run.members.end, run.slots.end) = (place + 1, end),
                _ => {
                    unused(entry, gap);
                    runs.push(Run { members: place..place + 1, slots: own });
                }
            }
        }
        unused(entry, end..slots);
    }
    runs
}

/// Roughly how many multiply-adds the forward pass of these sequences takes.
pub(crate) fn work(problem: &Problem, sequences: &[Sequence]) -> usize {
    let per_pair = problem.kv_heads() * (problem.qk_width() + problem.v_width());
    sequences.iter().fold(0, |work, sequence| {
        let per_key = per_pair.saturating_mul(problem.group() * sequence.queries.len() + PACKING_ROWS);
        work.saturating_add(per_key.saturating_mul(sequence.breadth()))
    })
}
