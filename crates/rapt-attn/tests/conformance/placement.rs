//! Where a case's sequences lie, and the operands that say so.

use std::ops::Range;

use fastrand::Rng;
use rapt_attn::{DType, Layout, Operand};

use crate::buffer::{Arrangement, Buffer};
use crate::case::{Case, Form, Side};

/// Where one side's sequences lie.
#[derive(Clone)]
pub struct Placement {
    form: Form,
    /// The length of the token axis.
    pub slots: usize,
    entries: usize,
    boundaries: Vec<usize>,
    spans: Vec<Range<usize>>,
    /// Each sequence's pages, if it has any; its span counts through their slots.
    pages: Vec<Vec<i64>>,
}

impl Placement {
    pub fn new(side: &Side, rng: &mut Rng) -> Self {
        if let Form::Paged { size, listed } = side.form {
            return Self::paged(side, size, listed, rng);
        }
        let [before, after] = side.spare;
        if side.form == Form::Batched {
            let slots = side.longest() + if side.is_dense() { 0 } else { before + after };
            let span = |&length| {
                let start = match (side.skipped, side.used) {
                    (false, _) => 0,
                    (true, false) => slots - length,
                    (true, true) => rng.usize(0..=slots - length),
                };
                start..start + length
            };
            return Self {
                form: side.form,
                slots,
                entries: side.lengths.len(),
                pages: Vec::new(),
                boundaries: Vec::new(),
                spans: side.lengths.iter().map(span).collect(),
            };
        }

        let mut order: Vec<_> = (0..side.lengths.len()).collect();
        if side.form == Form::Pooled {
            rng.shuffle(&mut order);
        }
        let (mut boundaries, mut spans, mut end) = (vec![before], vec![0..0; order.len()], before);
        for b in order {
            let [lead, trail] = [side.skipped, side.used].map(|is_free| if is_free { rng.usize(0..20) } else { 0 });
            spans[b] = end + lead..end + lead + side.lengths[b];
            end = spans[b].end + trail;
            boundaries.push(end);
        }
        Self { form: side.form, slots: end + after, entries: 1, boundaries, spans, pages: Vec::new() }
    }

    /// Without `seqused_k`, the lengths have to fill whole pages, and a table's rows.
    fn paged(side: &Side, size: usize, listed: bool, rng: &mut Rng) -> Self {
        let span = |&length| {
            let start = if side.skipped { rng.usize(0..40) } else { 0 };
            start..start + length
        };
        let spans: Vec<_> = side.lengths.iter().map(span).collect();
        let columns = |span: &Range<usize>| span.start / size..span.end.div_ceil(size);
        let entries = spans.iter().map(|span| columns(span).len()).sum::<usize>() + 2;
        let mut free: Vec<_> = (0..entries as i64).collect();
        rng.shuffle(&mut free);
        let garbage = [-1, entries as i64, i32::MAX.into(), i32::MIN.into(), free.remove(0)];

        let spare = if side.used { side.spare[1].min(3) } else { 0 };
        let widest = spans.iter().map(|span| columns(span).end).max().unwrap_or(0);
        let (mut boundaries, mut pages) = (vec![side.spare[0]], Vec::new());
        for span in &spans {
            let width = if listed { columns(span).end } else { widest } + spare;
            let is_used = |column| !span.is_empty() && columns(span).contains(&column);
            let page = |column| if is_used(column) { free.remove(free.len() - 1) } else { garbage[rng.usize(..5)] };
            pages.push((0..width).map(page).collect());
            boundaries.push(boundaries[boundaries.len() - 1] + width);
        }
        Self { form: side.form, slots: size, entries, boundaries, spans, pages }
    }

    /// A tensor of NaN for this side's tokens.
    pub fn blank(&self, case: &Case, dtype: DType, [heads, width]: [usize; 2], arrangement: Arrangement) -> Buffer {
        let axes: &[_] = match (self.form, case.options.layout) {
            (Form::Packed | Form::Pooled, _) => &[2, 1, 3],
            (_, Layout::Bshd) => &[0, 2, 1, 3],
            (_, Layout::Bhsd) => &[0, 1, 2, 3],
        };
        Buffer::new(dtype, self.shape(heads, width), axes, arrangement)
    }

    /// The lengths and the page table that describe a case's two sides.
    pub fn operands(case: &Case, queries: &Self, keys: &Self) -> Vec<(Operand, Buffer)> {
        let buffer =
            |rows: &[_], is_table| Buffer::of_integers(case.length_dtype, rows, is_table, case.minor_arrangement);
        let is_listed = matches!(keys.form, Form::Paged { listed: true, .. });
        let vectors = [
            (Operand::CuSeqlensQ, queries.form == Form::Packed, &queries.boundaries),
            (Operand::CuSeqlensK, keys.form == Form::Packed, &keys.boundaries),
            (Operand::PageIndptr, is_listed, &keys.boundaries),
            (Operand::SequsedQ, case.queries.used, &case.queries.lengths),
            (Operand::SequsedK, case.keys.used, &case.keys.lengths),
            (Operand::KStart, case.keys.skipped, &keys.skips()),
        ];
        let vectors = vectors.into_iter().filter(|&(_, is_given, _)| is_given).map(|(operand, _, values)| {
            (operand, buffer(&[values.iter().map(|&value| value as i64).collect()], false))
        });
        let table = matches!(keys.form, Form::Paged { .. }).then(|| match is_listed {
            true => buffer(&[[vec![-1; keys.boundaries[0]], keys.pages.concat()].concat()], false),
            false => buffer(&keys.pages, true),
        });
        vectors.chain(table.map(|table| (Operand::PageTable, table))).collect()
    }

    /// The batch entry or the page that holds a sequence's token, and its slot there.
    pub fn locate(&self, b: usize, token: usize) -> [usize; 2] {
        let slot = self.spans[b].start + token;
        match self.pages.get(b) {
            Some(pages) => [pages[slot / self.slots] as usize, slot % self.slots],
            None => [self.entry(b), slot],
        }
    }

    /// The index of the page table's entry for a sequence's token.
    pub fn table_index(&self, b: usize, token: usize) -> [usize; 4] {
        let column = (self.spans[b].start + token) / self.slots;
        match self.form {
            Form::Paged { listed: true, .. } => [0, 0, 0, self.boundaries[b] + column],
            _ => [0, 0, b, column],
        }
    }

    /// Whether this batch entry's slot holds a token of sequence `b`.
    pub fn holds(&self, b: usize, entry: usize, slot: usize) -> bool {
        match self.pages.get(b) {
            Some(_) => (0..self.spans[b].len()).any(|token| self.locate(b, token) == [entry, slot]),
            None => entry == self.entry(b) && self.spans[b].contains(&slot),
        }
    }

    /// Whether this batch entry's slot holds a token of any sequence.
    pub fn is_occupied(&self, entry: usize, slot: usize) -> bool {
        let mut candidates = if self.form == Form::Batched { entry..entry + 1 } else { 0..self.spans.len() };
        candidates.any(|b| self.holds(b, entry, slot))
    }

    fn entry(&self, b: usize) -> usize {
        if self.form == Form::Batched { b } else { 0 }
    }

    pub fn shape(&self, heads: usize, width: usize) -> [usize; 4] {
        [self.entries, heads, self.slots, width]
    }

    pub fn elements(&self, b: usize, heads: usize, width: usize) -> impl Iterator<Item = [usize; 4]> {
        let slots = (0..self.spans[b].len()).map(move |token| self.locate(b, token));
        slots.flat_map(move |[entry, slot]| (0..heads * width).map(move |n| [entry, n / width, slot, n % width]))
    }

    fn skips(&self) -> Vec<usize> {
        let first = |b| if self.form == Form::Packed { self.boundaries[b] } else { 0 };
        self.spans.iter().enumerate().map(|(b, span)| span.start - first(b)).collect()
    }
}
