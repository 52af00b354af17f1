//! The attention problem that Rapt's back ends solve: tensors, sequences, visibility and score expressions.

mod accuracy;
mod dropout;
mod error;
mod fault;
mod lengths;
mod operand;
mod options;
mod problem;
pub mod reference;
mod score;
mod sequence;
mod spec;
mod tensor;
mod validate;

pub use accuracy::Accuracy;
pub use dropout::{Draws, Dropout, Word};
pub use error::{Error, Result};
pub use fault::Fault;
pub use operand::{Addresses, Operand, Operands};
pub use options::{Layout, Options};
pub use problem::{Pass, Problem};
pub use score::{ScoreOp, ScoreProgram};
pub use sequence::{Align, Capacity, Entry, Integer, Sequences, Span, Storage, Visibility};
pub use spec::TensorSpec;
pub use tensor::{DType, View};
