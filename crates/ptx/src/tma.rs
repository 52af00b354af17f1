//! Bulk copies between global and shared memory: tiles of tensors, and plain runs of bytes.

use crate::ir::{Op, Source};
use crate::record::emit;
use crate::{Barrier, Global, I32, Shared, SharedTile, TileShape, U64, Value, var};

/// A kernel's tensor map, whose box is one panel wide. One thread issues each copy.
///
/// `at` gives the coordinates of a tile along all axes but the innermost, which each panel fills in.
#[derive(Clone, Copy)]
pub struct TensorMapParameter(pub(crate) U64);

impl TensorMapParameter {
    /// Brings the map itself into the descriptor cache.
    pub fn warm(self) {
        emit(Op::TensorMapPrefetch { map: self.0.0 });
    }

    /// Starts copying into `tile`. `done` counts the bytes.
    pub fn load(self, tile: SharedTile, at: [I32; 4], done: Barrier) {
        self.load_columns(tile, 0, at, done);
    }

    /// Likewise, from the columns from `first_column` on.
    pub fn load_columns(self, tile: SharedTile, first_column: u32, at: [I32; 4], done: Barrier) {
        for (offset, at) in panels(tile.shape, first_column as i32, at) {
            let to = tile.start.plus(offset).address();
            emit(Op::TensorLoad { to, map: self.0.0, at, barrier: done.0.address() });
        }
    }

    /// Starts copying the one box at these five coordinates, whatever the size of its elements.
    pub fn load_box(self, to: Shared, at: [I32; 5], done: Barrier) {
        let at = at.map(Value::source).into();
        emit(Op::TensorLoad { to: to.address(), map: self.0.0, at, barrier: done.0.address() });
    }

    /// Starts bringing a tile of this shape into the second-level cache.
    pub fn prefetch(self, shape: TileShape, at: [I32; 4]) {
        panels(shape, 0, at).for_each(|(_, at)| emit(Op::TensorPrefetch { map: self.0.0, at }));
    }

    /// Starts copying `tile` to the columns from `first_column` on; [`commit_stores`] must follow.
    pub fn store(self, tile: SharedTile, first_column: impl Value<i32>, at: [I32; 4]) {
        for (offset, at) in panels(tile.shape, first_column, at) {
            emit(Op::TensorStore { map: self.0.0, at, from: tile.start.plus(offset).address() });
        }
    }
}

/// Each panel's offset in its tile, and its coordinates in the tensor.
fn panels(shape: TileShape, first_column: impl Value<i32>, at: [I32; 4]) -> impl Iterator<Item = (i32, Vec<Source>)> {
    (0..shape.columns).step_by(shape.panel_columns() as usize).map(move |column| {
        let coordinates = [(var(first_column) + column as i32).source()].into_iter().chain(at.map(Value::source));
        (shape.column_offset(column) as i32, coordinates.collect())
    })
}

/// Starts copying `bytes`, which `done` counts. The addresses and the size are multiples of 16.
pub fn load_bulk(to: Shared, from: Global, bytes: u32, done: Barrier) {
    emit(Op::BulkLoad { to: to.address(), from: from.address(), bytes, barrier: done.0.address() });
}

/// Starts copying `bytes` or, if `add`, adding them as floats; [`commit_stores`] must follow.
pub fn store_bulk(to: Global, from: Shared, bytes: u32, add: bool) {
    emit(Op::BulkStore { to: to.address(), from: from.address(), bytes, add });
}

/// Closes the group of stores that this thread has started.
pub fn commit_stores() {
    emit(Op::BulkCommit);
}

/// Waits until this thread's committed stores have read their tiles.
pub fn await_store_sources() {
    emit(Op::BulkWait { sources_only: true });
}

/// Waits until this thread's committed stores have reached memory.
pub fn await_stores() {
    emit(Op::BulkWait { sources_only: false });
}

/// Makes the thread's writes to shared memory visible to the copy engine and the tensor cores.
pub fn publish_shared() {
    emit(Op::FenceAsyncProxy);
}
