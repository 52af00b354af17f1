//! Where a warp's block of scores lies, and which of them position hides.

use rapt_ptx::*;

use crate::kernels::lengths::Extent;

/// The place of an [`Accumulator`] of scores.
#[derive(Clone, Copy)]
pub struct Patch {
    pub sequence: I32,
    pub extent: Extent,
    pub rows: PatchRows,
    /// The key of the block's first column or, if rows are keys, its query.
    pub first_column: I32,
}

/// What a block's 16 rows are.
#[derive(Clone, Copy)]
pub enum PatchRows {
    /// Neighbouring queries of one head.
    Queries { head: I32, first: I32 },
    /// Any queries of any heads; these are the thread's two.
    Packed { heads: [I32; 2], queries: [I32; 2] },
    /// Neighbouring keys, so that the block is transposed.
    Keys { head: I32, first: I32 },
}

impl Patch {
    /// The same rows, `columns` further on.
    pub fn shifted(self, columns: i32) -> Self {
        Self { first_column: self.first_column + columns, ..self }
    }

    pub fn is_transposed(self) -> bool {
        matches!(self.rows, PatchRows::Keys { .. })
    }

    /// The head of the thread's first or second row.
    pub fn head(self, row: usize) -> I32 {
        match self.rows {
            PatchRows::Queries { head, .. } | PatchRows::Keys { head, .. } => head,
            PatchRows::Packed { heads, .. } => heads[row],
        }
    }

    /// The query of that row or, if the block is transposed, its key.
    pub fn row(self, row: usize) -> I32 {
        match self.rows {
            PatchRows::Queries { first, .. } | PatchRows::Keys { first, .. } => first + Accumulator::row_in_warp(row),
            PatchRows::Packed { queries, .. } => queries[row],
        }
    }

    /// The key of the thread's `index`th element of a row or, if the block is transposed, its query.
    pub fn column(self, index: usize) -> I32 {
        self.first_column + Accumulator::first_column() + Accumulator::column_offset(index)
    }

    /// Sets to −∞ the scores that position hides, and those past the last row's or column's end.
    ///
    /// A block that is not transposed keeps the scores of queries past the end.
    pub fn hide(self, block: &Accumulator) {
        let masks = [0, 1].map(|row| {
            let (extent, own) = (self.extent, self.row(row));
            let seen = if self.is_transposed() { extent.queries_of(own) } else { extent.keys_of(own) };
            let before = |column: I32| {
                let count = Accumulator::elements_before(column - self.first_column);
                [0, 32].map(|skip| (var(1u32) << (count - skip).max(0).cast::<u32>()) - 1)
            };
            let (early, all) = (before(seen.start), before(seen.end));
            let starts_at_zero = !self.is_transposed() && !extent.sight.has_first_key();
            if starts_at_zero { all } else { [0, 1].map(|word| all[word] ^ early[word]) }
        });
        // The assembler moves a bit mask into predicates seven at a time, which beats comparing each column.
        block.update(|score, row, index| {
            (masks[row][index / 32] & (1 << (index % 32))).eq(0).select(f32::NEG_INFINITY, score)
        });
    }

    /// A lighter [`Patch::hide`] for a transposed block without a band. It keeps the scores of queries past the end.
    pub fn hide_early_queries(self, block: &Accumulator) {
        let corner = self.column(0);
        let starts = [0, 1].map(|row| self.extent.first_query(self.row(row)) - corner);
        block.update(|score, row, index| {
            starts[row].le(Accumulator::column_offset(index)).select(score, f32::NEG_INFINITY)
        });
    }
}
