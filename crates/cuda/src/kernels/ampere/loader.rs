//! Filling a tile of shared memory with `cp.async`. Its callers commit and await the copies.

use rapt_core::{Operand, View};
use rapt_ptx::*;

use crate::kernels::addressing::{Elements, Rows};
use crate::kernels::{Call, Structure};

/// The most bytes that one copy can take from the rows of `view`: 16, 8 or 4, if any.
pub fn piece_bytes(view: &View) -> Option<u32> {
    let [batch, head, token, column] = view.strides.map(|stride| stride as i128 * view.dtype.bytes() as i128);
    let is_contiguous = column == view.dtype.bytes() as i128 || view.shape[3] == 1;
    let divides = |&size: &u32| [batch, head, token].iter().all(|stride| stride % i128::from(size) == 0);
    [16, 8, 4].into_iter().find(divides).filter(|_| view.aligned && is_contiguous && (0..1 << 32).contains(&token))
}

/// How some threads share the 16-byte chunks of a tile.
#[derive(Clone, Copy)]
pub struct Team {
    /// Enough for a multiple of eight rows of a panel.
    pub threads: u32,
    /// This thread's index among them.
    pub thread: I32,
}

impl Team {
    /// All `threads` of the CTA.
    pub fn cta(threads: u32) -> Self {
        Self { threads, thread: thread_index() }
    }

    pub fn warp() -> Self {
        Self { threads: WARP, thread: lane() }
    }

    /// Runs `body` on each of the thread's rows, with its offset in a panel's row and its chunk in the first panel.
    pub fn each_row(self, tile: SharedTile, rows: u32, mut body: impl FnMut(I32, I32, Shared)) {
        let row_bytes = tile.shape().row_bytes() as i32;
        let lanes_per_row = row_bytes / CHUNK_BYTES;
        let (own_row, chunk) = (self.thread >> lanes_per_row.ilog2() as i32, self.thread & (lanes_per_row - 1));
        let at_once = self.threads as i32 / lanes_per_row;
        for first in (0..rows as i32).step_by(at_once as usize) {
            // The swizzle repeats every eight rows.
            let at = tile.chunk_address(own_row + first % 8, chunk).plus(first / 8 * 8 * row_bytes);
            let mut visit = || body(own_row + first, chunk * CHUNK_BYTES, at);
            if first + at_once <= rows as i32 { visit() } else { when(own_row.lt(rows as i32 - first), visit) }
        }
    }
}

/// Runs `body` on the offsets of each panel, in a row of `bytes` and in the tile, if the row has a chunk `offset` into it.
pub fn each_panel(shape: TileShape, bytes: u32, offset: I32, body: impl Fn(u32, i32)) {
    for (panel, start) in (0..).zip((0..bytes).step_by(shape.row_bytes() as usize)) {
        let visit = || body(start, panel * shape.panel_bytes() as i32);
        let is_whole = start + shape.row_bytes() <= bytes.next_multiple_of(CHUNK_BYTES as u32);
        if is_whole { visit() } else { when(offset.lt((bytes - start) as i32), visit) }
    }
}

/// A tensor with contiguous rows. A tile gets their bytes, and then zeros to the end of the last chunk.
pub struct Loader {
    pub elements: Elements,
    token_stride: U32,
    row_bytes: u32,
    piece_bytes: u32,
}

impl Loader {
    /// `piece_bytes` is at most the operand's [`piece_bytes`].
    pub fn declare(parameters: &mut Parameters<Call>, operand: Operand, row_bytes: u32, piece_bytes: u32) -> Self {
        let stride = |view: View| (view.strides[2] as usize).wrapping_mul(view.dtype.bytes()) as u32;
        let token_stride = parameters.scalar(move |call| stride(call.tensor(operand).1));
        Self { elements: Elements::declare(parameters, operand), token_stride, row_bytes, piece_bytes }
    }

    /// An input whose rows have `width` 16-bit elements.
    pub fn of(parameters: &mut Parameters<Call>, structure: &Structure, operand: Operand, width: u32) -> Self {
        let piece_bytes = structure.narrow_pieces.get(operand).map_or(CHUNK_BYTES as u32, |&bytes| bytes);
        Self::declare(parameters, operand, 2 * width, piece_bytes)
    }

    /// The address of the first of `rows`.
    pub fn start(&self, rows: Rows) -> Global {
        self.elements.token(rows, var(0)).start
    }

    /// The address of a token, counted from `start`'s.
    pub fn token(&self, start: Global, token: I32) -> Global {
        Global(start.0 + U64::join(token.cast::<u32>().mul_wide(self.token_stride)))
    }

    /// Starts filling `tile` with the tokens from `first` on, counted from `start`'s. Those from `end` on become zero.
    pub fn load(&self, team: Team, tile: SharedTile, start: Global, first: I32, end: I32) {
        let (start, left) = (self.token(start, first), end - first);
        self.gather(team, tile, tile.shape().rows, |row| (self.token(start, row), row.ge(left)));
    }

    /// Starts filling the first `rows` of `tile`. `source` says where a row is, and whether it is to be zero instead.
    pub fn gather(&self, team: Team, tile: SharedTile, rows: u32, source: impl Fn(I32) -> (Global, Pred)) {
        let Self { row_bytes, piece_bytes, .. } = *self;
        team.each_row(tile, rows, |row, offset, to| {
            let (from, is_blank) = source(row);
            let from = from.plus(offset.widen());
            each_panel(tile.shape(), row_bytes, offset, |start, panel| {
                let ends_inside_a_chunk = start + tile.shape().row_bytes() > row_bytes && row_bytes % 16 != 0;
                for piece in (0..CHUNK_BYTES).step_by(piece_bytes as usize) {
                    let (to, from) = (to.plus(panel + piece), from.plus(i64::from(start) + i64::from(piece)));
                    if ends_inside_a_chunk {
                        let left = (var((row_bytes - start) as i32 - piece) - offset).max(0).min(piece_bytes as i32);
                        copy_first(piece_bytes, to, from, is_blank.select(0, left));
                    } else {
                        copy_whole(piece_bytes, to, from, Some(is_blank));
                    }
                }
            });
        });
    }
}
