//! Exact fused attention, `softmax(scale·QKᵀ + bias)·V`, and its gradients, for NVIDIA GPUs and CPUs.
//!
//! An [`Attention`] holds the options. Planning it for a [`Device`] validates the tensors and compiles a kernel, and
//! the [`Plan`] then runs any number of times.
//!
//! ```
//! use rapt_attn::{Attention, Device, Tensor, TensorMut, Tensors};
//!
//! // One sequence of two tokens, with one head of width 2.
//! let shape = [1, 2, 1, 2];
//! let (q, k, v) = ([0.0_f32; 4], [1.0_f32; 4], [1.0_f32, 2.0, 3.0, 4.0]);
//! let mut out = [0.0_f32; 4];
//!
//! let [q, k, v] = [&q, &k, &v].map(|data| Tensor::new(data, &shape));
//! let mut tensors = Tensors::new(q, k, v, TensorMut::new(&mut out, &shape));
//! let plan = Attention::new().causal(true).plan(&Device::cpu(), &tensors)?;
//! plan.run(&mut tensors)?;
//!
//! assert_eq!(out, [1.0, 2.0, 2.0, 3.0]);
//! # Ok::<(), rapt_attn::Error>(())
//! ```
//!
//! Tensors that already live on a GPU take [`Attention::plan_raw`] and [`Plan::run_raw`]. [`Append`] and [`Merge`],
//! which fill a cache and join partial results, are planned and run in the same way.

mod append;
mod attention;
mod block_mask;
mod device;
mod guard;
mod merge;
mod plan;
mod runner;
mod staging;
mod tensors;

pub use append::{Append, AppendPlan};
pub use attention::Attention;
pub use block_mask::BlockMask;
pub use device::Device;
pub use half::{bf16, f16};
pub use merge::{Merge, MergePlan};
pub use plan::Plan;
pub use rapt_core::{
    Accuracy, Addresses, Align, DType, Error, Expr, Fault, Layout, Operand, Operands, Options, Pairing, Pass, Place,
    Problem, Result, TensorSpec, Term,
};
pub use rapt_cuda::{Architecture, Gpu, Stream, driver_version};
pub use staging::Staged;
pub use tensors::{Element, Tensor, TensorMut, Tensors};

/// What the CPU back end runs on.
pub mod cpu {
    pub use rapt_cpu::{instruction_set, set_threads, threads};
}

/// Compiles and runs the manual's examples.
#[cfg(doctest)]
#[doc = include_str!("../../../docs/rust.md")]
struct Manual;
