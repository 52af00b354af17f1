//! Finding keys in pages, and copying them with `cp.async`, which serves any page size.

use std::ops::Range;

use rapt_core::{DType, Operand};
use rapt_ptx::*;

use super::addressing::{Elements, Rows};
use super::faults::{Watch, declare_status};

use super::{Call, Structure};

/// Two NaNs of either 16-bit type, which stand for the keys on a page that does not exist.
pub const POISON: u32 = 0x7FFF_7FFF;

/// How paged keys reach shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Paging {
    /// In runs of rows that the copy engine moves: pages and sequences both start at multiples of eight rows.
    Runs,
    /// Row by row.
    Rows,
}

pub struct PageTable {
    entries: Elements,
    dtype: DType,
    page_size: Divisor,
    pages: U32,
    status: Option<Global>,
}

/// Where the table says that a key is. The entry is still on its way, and unchecked.
#[derive(Clone, Copy)]
pub struct Listing {
    pub page: I32,
    pub row: I32,
}

/// Where a key is. A key that is past the end or on a bad page has some place inside the tensor.
#[derive(Clone, Copy)]
pub struct Place {
    pub page: I32,
    pub row: I32,
    pub is_bad: Pred,
}

impl Listing {
    pub fn copy(self) -> Self {
        Self { page: var(self.page), row: var(self.row) }
    }

    pub fn set(self, other: Self) {
        self.page.set(other.page);
        self.row.set(other.row);
    }
}

impl PageTable {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure) -> Self {
        Self {
            entries: Elements::declare(parameters, Operand::PageTable),
            dtype: structure.dtypes[Operand::PageTable],
            page_size: parameters.divisor(|call| call.problem().capacity(Operand::K).page as i32),
            pages: parameters.scalar(|call| call.problem().views[Operand::K].shape[0] as u32),
            status: declare_status(parameters, structure),
        }
    }

    /// Starts looking up one of the keys of a sequence, whose number is `keys.entry`; or the last, if it has fewer.
    pub fn look_up(&self, keys: Rows, key: I32) -> Listing {
        let (column, row) = self.page_size.divide(keys.start + key.min(keys.count - 1));
        Listing { page: self.entries.row(var(0), var(0), keys.entry).integer(column, self.dtype), row }
    }

    pub fn check(&self, keys: Rows, Listing { page, row }: Listing) -> Place {
        let is_bad = page.cast::<u32>().ge(self.pages);
        if let Some(status) = self.status {
            rarely(is_bad, || {
                let watch = Watch::new();
                watch.note(is_bad, Operand::PageTable, keys.entry, page);
                watch.report(status);
            });
        }
        Place { page: is_bad.select(0, page), row, is_bad }
    }
}

/// A tensor of pages whose rows a warp copies itself.
pub struct PagedRows {
    elements: Elements,
    pub shape: TileShape,
    row_bytes: i32,
}

impl PagedRows {
    /// Tiles of this shape, from rows of `width`.
    pub fn declare(parameters: &mut Parameters<Call>, operand: Operand, shape: TileShape, width: u32) -> Self {
        Self::over(Elements::declare(parameters, operand), shape, width)
    }

    pub fn over(elements: Elements, shape: TileShape, width: u32) -> Self {
        Self { elements, shape, row_bytes: 2 * width as i32 }
    }

    /// Tiles of these columns only, the first of which starts a chunk.
    pub fn columns(&self, columns: Range<u32>) -> Self {
        let (shape, skipped) = (TileShape { columns: columns.len() as u32, ..self.shape }, 2 * columns.start as i32);
        let row_bytes = self.row_bytes.min(2 * columns.end as i32) - skipped;
        Self { elements: self.elements.shifted(skipped.into()), shape, row_bytes }
    }

    /// Starts copying the tile's rows from `first_row` on, one for each lane's `place`. Rows from `end` become zero.
    pub fn copy(&self, tile: SharedTile, head: I32, first_row: u32, place: Place, end: I32) {
        self.copy_rows(tile, head, first_row..self.shape.rows.min(first_row + WARP), place, end);
    }

    /// Likewise for these rows: a multiple of 8, and at most one for each lane.
    pub fn copy_rows(&self, tile: SharedTile, head: I32, rows: Range<u32>, place: Place, end: I32) {
        let panel_row_bytes = self.shape.row_bytes() as i32;
        let lanes_per_row = panel_row_bytes / CHUNK_BYTES;
        let (own_row, chunk) = (lane() >> lanes_per_row.ilog2() as i32, lane() & (lanes_per_row - 1));
        let (first_row, rows) = (rows.start, rows.len() as i32);
        let address = self.elements.row(place.page, head, place.row).start.0.halves();
        for step in (0..rows).step_by((WARP as i32 / lanes_per_row) as usize) {
            let (from, row) =
                (Global(U64::join(address.map(|word| word.in_lane(own_row + step)))), step + first_row as i32);
            // The swizzle repeats every eight rows.
            let to = tile.chunk_address(own_row + row % 8, chunk).plus(row / 8 * 8 * panel_row_bytes);
            let (most, inner) =
                ((end - own_row).gt(row).select(CHUNK_BYTES, 0), from.plus((chunk * CHUNK_BYTES).widen()));
            for panel in 0..self.shape.panels() as i32 {
                let (to, start) = (to.plus(panel * self.shape.panel_bytes() as i32), panel * panel_row_bytes);
                if start + panel_row_bytes <= self.row_bytes {
                    copy_chunk(to, inner.plus(i64::from(start)), most);
                } else {
                    let offset = (chunk * CHUNK_BYTES + start).min(self.row_bytes);
                    let bytes = (var(self.row_bytes) - offset).min(most);
                    copy_chunk(to, from.plus(bytes.gt(0).select(offset, 0).widen()), bytes);
                }
            }
        }
        let row = lane() + first_row as i32;
        rarely(place.is_bad.any_in_warp(), || {
            await_copies();
            sync_warp();
            let is_poisoned = place.is_bad & row.lt(end) & lane().lt(rows);
            when(is_poisoned, || tile.chunk_address(row, var(0)).store_all(&[var(POISON)]));
        });
    }
}
