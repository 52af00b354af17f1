//! Rapt's fused attention kernels for CPUs.
//!
//! One kernel for each pass, generic over the instruction set, serves every problem. `forward` and `backward` cut a call
//! into tasks that threads claim in turn, and share `pack`, `product`, `score`, `softmax` and `dropout`. `isa` holds all
//! that differs between CPUs, and `tensor` all reads and writes of the caller's memory.

mod backward;
mod dropout;
mod forward;
mod grid;
mod isa;
mod pack;
mod plan;
mod pool;
mod product;
mod score;
mod sequence;
mod serving;
mod softmax;
mod tensor;
mod tile;

pub use isa::InstructionSet;
pub use plan::Plan;
pub use pool::{set_threads, threads};
pub use serving::{append, merge};

/// The name of the best instruction set that this CPU has.
pub fn instruction_set() -> &'static str {
    InstructionSet::best().name()
}
