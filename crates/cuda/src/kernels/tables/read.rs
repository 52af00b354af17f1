//! Reading a tile in shared memory.

use std::cell::Cell;

use rapt_core::DType;
use rapt_ptx::ir::Half;
use rapt_ptx::warp::load_matrices;
use rapt_ptx::*;

use super::{PERIOD, Route, Source, TableTiles, low_word};
use crate::kernels::scores::Term;

impl TableTiles {
    /// A thread's entries of a warp's block, by row and index as in an [`Accumulator`]. The block starts at these
    /// multiples of 16 in the tile, and its rows are queries or, if `transposed`, keys. A reader serves one branch.
    pub fn reader<'a>(
        &'a self,
        tile: Shared,
        shift: I32,
        [first_query, first_key]: [I32; 2],
        transposed: bool,
    ) -> Box<dyn Fn(usize, usize) -> Term + 'a> {
        let layout = self.layout;
        if let (Route::Tensor, DType::F16 | DType::BF16) = (layout.route, layout.dtype) {
            return Box::new(self.matrix_reader(tile, [first_query, first_key], transposed));
        }
        let turned = move |[row, column]: [I32; 2]| if transposed { [column, row] } else { [row, column] };
        let [own_query, own_key] = turned([Accumulator::row_in_warp(0), Accumulator::first_column()]);
        let (own_query, own_byte) = (first_query + own_query, (first_key + own_key) * layout.entry_bytes());
        let stride =
            if let Source::Rows(elements, _) = &self.source { low_word(elements.stride(2).cast()) } else { var(0) };
        let pairs = [None; 2].map(Cell::new);
        Box::new(move |row, index| {
            let offsets = [8 * row as i32, Accumulator::column_offset(index)];
            let [query, key] = if transposed { [offsets[1], offsets[0]] } else { offsets };
            let byte = key * layout.entry_bytes();
            let address = match layout.route {
                Route::Tensor => self.swizzled(tile, [own_query, own_byte], [query, byte]),
                Route::OneRow => tile.plus(shift + own_byte).plus(byte),
                Route::Span => tile.plus(shift + own_byte + (own_query + query) * stride).plus(byte),
                Route::Rows => {
                    let start = (shift + (own_query + query % PERIOD) * stride) & (CHUNK_BYTES - 1);
                    tile.plus(own_query * layout.pitch() + start + own_byte).plus(query * layout.pitch() + byte)
                }
            };
            if layout.route != Route::Tensor || transposed {
                return Term::Fetched(address.load_bytes(layout.dtype.bytes()), layout.dtype);
            }
            // Neighbours in an aligned row take one load.
            let pair = remembered(&pairs[row], index / 2, || {
                let first = address.plus(-(index as i32 % 2) * layout.entry_bytes());
                if layout.dtype == DType::Bool {
                    let both = first.load_bytes(2);
                    [both & 0xFF, both & 0xFF00]
                } else {
                    first.load_all()
                }
            });
            Term::Fetched(pair[index % 2], layout.dtype)
        })
    }

    /// Reads 16×16 entries at a time.
    fn matrix_reader(
        &self,
        tile: Shared,
        [first_query, first_key]: [I32; 2],
        transposed: bool,
    ) -> impl Fn(usize, usize) -> Term {
        let half = if self.layout.dtype == DType::F16 { Half::F16 } else { Half::BF16 };
        let lane = lane();
        let (query, byte) = match transposed {
            false => (lane & 15, lane & 16),
            true => ((lane & 7) + ((lane & 16) >> 1), (lane & 8) << 1),
        };
        let (own, square) = ([first_query + query, first_key * 2 + byte], Cell::new(None));
        move |row, index| {
            let pairs = remembered(&square, index / 4, || {
                let further = 16 * (index / 4) as i32;
                load_matrices::<4>(
                    self.swizzled(tile, own, if transposed { [further, 0] } else { [0, 2 * further] }),
                    transposed,
                )
            });
            Term::Float(pairs[index / 2 % 2 * 2 + row].unpack(half)[index % 2])
        }
    }

    /// The address of a byte of a row, each given as a thread's own part and a constant. The assembler then shares
    /// the arithmetic among the entries.
    fn swizzled(&self, tile: Shared, [own_query, own_byte]: [I32; 2], [query, byte]: [i32; 2]) -> Shared {
        let shape = self.layout.panels();
        let (row_bytes, panel_bytes) = (shape.row_bytes() as i32, shape.panel_bytes() as i32);
        let (row_offset, near_byte) = ((own_query + query % 8) * row_bytes, own_byte + byte % row_bytes);
        let within_row = (near_byte & (row_bytes - 1)) ^ ((row_offset >> 3) & (row_bytes - CHUNK_BYTES));
        let near = (near_byte >> row_bytes.ilog2() as i32) * panel_bytes + row_offset + within_row;
        tile.plus(near).plus(byte / row_bytes * panel_bytes + query / 8 * 8 * row_bytes)
    }
}

/// The value kept for `key`, which replaces any other.
fn remembered<T: Copy>(kept: &Cell<Option<(usize, T)>>, key: usize, make: impl FnOnce() -> T) -> T {
    let entry = kept.get().filter(|&(known, _)| known == key).unwrap_or_else(|| (key, make()));
    kept.set(Some(entry));
    entry.1
}
