//! Asynchronous copies that each thread addresses itself, for rows that no tensor map describes.

use crate::ir::{Op, Portion};
use crate::record::emit;
use crate::{Global, Pred, Shared, Value};

/// What one copy moves, and what its addresses are multiples of.
pub const CHUNK_BYTES: i32 = 16;

/// Starts filling a chunk with the first `bytes` at `from`, and then zeros.
///
/// The tensor cores see it after [`publish_shared`](crate::publish_shared) in a thread that knows it has landed.
pub fn copy_chunk(to: Shared, from: Global, bytes: impl Value<i32>) {
    copy_first(CHUNK_BYTES as u32, to, from, bytes);
}

/// Like [`copy_chunk`], for a piece of 4, 8 or 16 bytes whose addresses are multiples of its size.
pub fn copy_first(size: u32, to: Shared, from: Global, bytes: impl Value<i32>) {
    emit(Op::Copy { size, to: to.address(), from: from.address(), read: Portion::First(bytes.source()) });
}

/// Starts copying such a piece whole. Where `blank` holds, it is filled with zeros and `from` is not read.
pub fn copy_whole(size: u32, to: Shared, from: Global, blank: Option<Pred>) {
    let read = blank.map_or(Portion::All, |blank| Portion::AllUnless(blank.0));
    emit(Op::Copy { size, to: to.address(), from: from.address(), read });
}

/// Closes the group of copies that this thread has started, even if it is empty. The whole warp calls it.
pub fn commit_copies() {
    emit(Op::CopyCommit);
}

/// Waits until all but the last `pending` of this thread's groups have landed.
pub fn await_copy_groups(pending: u32) {
    emit(Op::CopyWaitGroups { pending });
}

/// Waits until this thread's copies have landed.
pub fn await_copies() {
    emit(Op::CopyWait);
}
