//! A typed builder for PTX kernels, with tiles, rings and matrix operations over it.
//!
//! A kernel is a Rust function run under [`record`]. Arithmetic on [`Reg`]s appends instructions; Rust's own `if` and
//! `for` specialise and unroll, while [`when`], [`repeat`] and [`for_each`] become branches on the device.
//!
//! ```
//! use rapt_ptx::*;
//!
//! let program = record("double", 32, 1, |parameters: &mut Parameters<u64>, _| {
//!     let data = Global(parameters.scalar(|&address| address));
//!     await_earlier_grids();
//!     let element = data.plus(thread_index().widen() * 4);
//!     element.store(element.load::<f32>() * 2.0);
//! });
//! assert!(program.kernel.to_string().contains("mul.rn.f32"));
//! ```

pub mod device;
pub mod ir;
pub mod warp;

mod barrier;
mod cluster;
mod control;
mod copy;
mod memory;
mod mma;
mod parameters;
mod print;
mod record;
mod reg;
mod ring;
mod target;
mod threads;
mod tile;
mod tma;
mod turnstile;

pub use barrier::Barrier;
pub use cluster::{Remote, arrive_in_cluster, await_cluster};
pub use control::{Exit, branch, for_each, rarely, repeat, when};
pub use copy::{CHUNK_BYTES, await_copies, await_copy_groups, commit_copies, copy_chunk, copy_first, copy_whole};
pub use memory::{Global, Shared, SharedMemory};
pub use mma::{Lhs, Pending, multiply_add, multiply_all, multiply_transposed, multiply_turned};
pub use parameters::{Divisor, Parameters};
pub use record::{Program, record};
pub use reg::{F32, I32, I64, Pred, Reg, Scalar, U32, U64, Value, var};
pub use ring::{Filled, Picker, Receiver, Ring, Sender, Vacant};
pub use target::{Capability, Target};
pub use threads::*;
pub use tile::{Accumulator, Fragments, SharedTile, TileShape};
pub use tma::{
    TensorMapParameter, await_store_sources, await_stores, commit_stores, load_bulk, publish_shared, store_bulk,
};
pub use turnstile::{Turn, Turnstile};
