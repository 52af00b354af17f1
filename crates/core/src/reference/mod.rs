//! Plain attention in float64, which every back end is tested against.
//!
//! It works out sequences, visibility and scores for itself, so that it can catch mistakes in the shared definitions.

mod backward;
mod forward;
mod function;
mod inputs;
mod precision;
mod score;

pub use backward::{Gradients, backward, inherited_error};
pub use forward::{Output, forward};
pub use inputs::draw;
