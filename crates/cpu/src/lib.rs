//! Rapt's fused attention kernels for CPUs.
//!
//! One kernel, generic over the instruction set, serves every problem. `schedule` cuts a call into tiles of query
//! rows, and threads claim them in turn. For each block of keys, `kernel` packs K and V once, then takes the tile's
//! rows a band at a time through `product`, `score`, `softmax` and `product` again. A tile of very few rows, as
//! in decoding, skips the packing. `isa` holds all that differs between CPUs, and `tensor` all reads and writes of the
//! caller's memory.

mod forward;
mod grid;
mod isa;
mod kernel;
mod pack;
mod pool;
mod product;
mod schedule;
mod score;
mod softmax;
mod tensor;

pub use forward::Forward;
pub use isa::InstructionSet;
pub use pool::{set_threads, threads};

/// The name of the best instruction set that this CPU has.
pub fn instruction_set() -> &'static str {
    InstructionSet::best().name()
}
