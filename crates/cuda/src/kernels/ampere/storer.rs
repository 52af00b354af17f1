//! Storing a warp's rows in whole sectors, by way of shared memory.

use rapt_ptx::ir::Half;
use rapt_ptx::warp::Window;
use rapt_ptx::*;

use super::loader::{Team, each_panel};

/// Rounds the warp's 16 rows and stores them through the first 16 of `buffer`, which no other warp uses. `place` says
/// where a row starts, at a multiple of 16 bytes, and whether it exists.
pub fn store_rows(half: Half, values: &Accumulator, buffer: SharedTile, place: impl Fn(I32) -> (Global, Pred)) {
    let shape = buffer.shape();
    for (first_byte, part) in (0..).step_by(2 * shape.columns as usize).zip(values.split(shape.columns)) {
        sync_warp();
        Window::from(buffer).write(&part.round(half));
        sync_warp();
        Team::warp().each_row(buffer, 16, |row, offset, from| {
            let (to, exists) = place(row);
            let to = to.plus(offset.widen());
            each_panel(shape, 2 * part.columns(), offset, |start, panel| {
                let chunk = from.plus(panel).load_all::<u32, 4>();
                when(exists, || to.plus(first_byte + i64::from(start)).store_all(&chunk));
            });
        });
    }
}
