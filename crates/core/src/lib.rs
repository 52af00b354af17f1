//! The attention problem that Rapt's back ends solve: tensors, sequences, visibility and score expressions;
//! and the two that go with it in a server, appending to a cache and merging partial results.

mod accuracy;
mod append;
mod band;
mod blocks;
mod dropout;
mod error;
mod fault;
mod lengths;
mod merge;
mod operand;
mod options;
mod problem;
mod real;
pub mod reference;
mod score;
mod sequence;
mod spec;
mod tensor;
mod validate;

pub use accuracy::Accuracy;
pub use append::{AppendProblem, Arrival, Growth, NewToken, Pairing};
pub use band::Band;
pub use blocks::{BlockMap, Masking};
pub use dropout::{Draws, Dropout, Word};
pub use error::{Error, Result};
pub use fault::Fault;
pub use merge::{Blend, MergeProblem};
pub use operand::{Addresses, Operand, Operands};
pub use options::{Layout, Options};
pub use problem::{Pass, Problem};
pub use real::Real;
pub use score::{
    Binary, Coordinate, Derivative, Expr, Function, Functions, Kind, Lookup, Place, ScoreOp, ScoreProgram, TANH_SERIES,
    Term, Unary, saturate,
};
pub use sequence::{Align, Capacity, Entry, Integer, Sequences, Span, Storage, Visibility};
pub use spec::TensorSpec;
pub use tensor::{DType, View};
