//! Asynchronous copies that each thread addresses itself, for rows that no tensor map describes.

use crate::ir::Op;
use crate::record::emit;
use crate::{Global, Shared, Value};

/// What one copy moves, and what its addresses are multiples of.
pub const CHUNK_BYTES: i32 = 16;

/// Starts filling a chunk with the first `bytes` at `from`, and then zeros.
///
/// The tensor cores see it after [`publish_shared`](crate::publish_shared) in a thread that knows it has landed.
pub fn copy_chunk(to: Shared, from: Global, bytes: impl Value<i32>) {
    emit(Op::Copy { to: to.address(), from: from.address(), bytes: bytes.source() });
}

/// Waits until this thread's copies have landed.
pub fn await_copies() {
    emit(Op::CopyWait);
}
