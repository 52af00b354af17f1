//! Copying the aligned chunks that cover a tile, where the copy engine cannot describe its rows.

use rapt_ptx::*;

use super::{Corner, PERIOD, Route, TableTiles, low_word, within_chunk};
use crate::kernels::addressing::Elements;

impl TableTiles {
    /// `end` is the address past the table's highest entry.
    pub(super) fn copy(&self, elements: &Elements, end: Global, to: Shared, corner: Corner) {
        let (first, stride) = (self.first_entry(elements, corner), elements.stride(2));
        let start = first.plus((var(0) - within_chunk(first.0)).widen());
        // Whatever lies past the end of a row or a matrix may be read along, as long as it is the table's.
        let (is_rows, queries) = (self.layout.route == Route::Rows, i64::from(self.layout.queries));
        let reach = if is_rows {
            start.plus(stride * queries + i64::from(self.layout.pitch()))
        } else {
            start.plus(i64::from(self.layout.span_bytes()))
        };
        let is_inner = reach.0.le(end.0) & stride.cast::<u64>().lt(i32::MAX as u64 / queries as u64);
        match is_rows {
            true => branch(
                is_inner,
                || self.copy_inner_rows(to, first, stride),
                || self.copy_rows(to, first, stride, corner),
            ),
            false => branch(is_inner, || self.copy_inner_span(to, start), || self.copy_span(to, first, stride, corner)),
        }
    }

    /// Each lane takes one chunk of every [`PERIOD`]th row at a time.
    fn copy_inner_rows(&self, tile: Shared, first: Global, stride: I64) {
        let (layout, shift, stride) = (self.layout, within_chunk(first.0), low_word(stride.cast()));
        let start = first.plus((var(0) - shift).widen());
        deal_all(PERIOD * layout.pitch() / CHUNK_BYTES, |first| {
            let item = lane() + first;
            let (row, chunk) = Divisor::constant(layout.pitch() / CHUNK_BYTES).divide(item);
            let offset = ((shift + row * stride) & -CHUNK_BYTES) + chunk * CHUNK_BYTES;
            for further in (0..layout.queries as i32).step_by(PERIOD as usize) {
                let from = start.plus(U64::join([(offset + stride * further).cast(), var(0)]).cast::<i64>());
                copy_whole(
                    CHUNK_BYTES as u32,
                    tile.plus(item * CHUNK_BYTES).plus(further * layout.pitch()),
                    from,
                    None,
                );
            }
        });
    }

    /// Likewise, but reads nothing past a row's end or the last row.
    fn copy_rows(&self, tile: Shared, first: Global, stride: I64, corner: Corner) {
        let (layout, (row_bytes, last_row)) = (self.layout, self.extent(corner));
        deal(var(PERIOD * layout.pitch() / CHUNK_BYTES), |item| {
            let (row, chunk) = Divisor::constant(layout.pitch() / CHUNK_BYTES).divide(item);
            let start = first.plus(row.min(last_row).widen() * stride);
            let offset = chunk * CHUNK_BYTES - within_chunk(start.0);
            let bytes = (row_bytes - offset).min(CHUNK_BYTES).max(0);
            let mut from = start.plus(bytes.gt(0).select(offset, offset - chunk * CHUNK_BYTES).widen());
            for further in (0..layout.queries as i32).step_by(PERIOD as usize) {
                let exists = (last_row - row).ge(further);
                if further > 0 {
                    from = from.plus(exists.select(stride * i64::from(PERIOD), 0));
                }
                copy_chunk(tile.plus(item * CHUNK_BYTES).plus(further * layout.pitch()), from, exists.select(bytes, 0));
            }
        });
    }

    fn copy_inner_span(&self, tile: Shared, start: Global) {
        deal_all(self.layout.span_bytes() as i32 / CHUNK_BYTES, |first| {
            let [own, offset] = [lane() * CHUNK_BYTES, var(first * CHUNK_BYTES)];
            copy_whole(
                CHUNK_BYTES as u32,
                tile.plus(own).plus(offset),
                start.plus(own.widen()).plus(offset.widen()),
                None,
            );
        });
    }

    /// Zeros follow the span as far as readers look.
    fn copy_span(&self, tile: Shared, first: Global, stride: I64, corner: Corner) {
        let (layout, stride, (row_bytes, last_row)) = (self.layout, low_word(stride.cast()), self.extent(corner));
        let (shift, rows) = (within_chunk(first.0), layout.queries as i32 - 1);
        let (start, end) = (first.plus((var(0) - shift).widen()), shift + last_row.min(rows) * stride + row_bytes);
        deal(Divisor::constant(CHUNK_BYTES).divide_up(stride * rows + layout.pitch()), |chunk| {
            let offset = chunk * CHUNK_BYTES;
            let bytes = (end - offset).min(CHUNK_BYTES).max(0);
            copy_chunk(tile.plus(offset), start.plus(bytes.gt(0).select(offset, 0).widen()), bytes);
        });
    }

    /// The bytes that each of a tile's rows has in the table, and how many rows follow the first there.
    fn extent(&self, corner: Corner) -> (I32, I32) {
        let entry_bytes = self.layout.entry_bytes();
        let keys = (self.last[1] - corner.key + 1).min(self.layout.row_bytes as i32 / entry_bytes);
        (keys * entry_bytes, self.last[0] - corner.query)
    }
}

/// Deals `count` items round the lanes. If those left a loop at different times, the assembler might not make them
/// meet again.
fn deal(count: I32, body: impl FnOnce(I32)) {
    for_each(0, count, WARP as i32, |first| when((first + lane()).lt(count), || body(first + lane())));
}

/// Likewise, without a loop. `body` is given the first lane's item.
fn deal_all(count: i32, body: impl Fn(i32)) {
    for first in (0..count).step_by(WARP as usize) {
        when(lane().lt(count - first), || body(first));
    }
}
