//! The expression that turns a scaled score into the softmax's input.

use crate::Operand;

/// One step of a [`ScoreProgram`]. A `usize` names the result of an earlier step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScoreOp {
    /// `scale · q·k`.
    Score,
    /// The operand's element at (sequence, head, query, key), as a float; a true `bool` is anything but zero.
    Load(Operand),
    /// The sum of two results.
    Add(usize, usize),
    /// `value` where `keep` is not zero, and −∞ elsewhere.
    Keep {
        /// What decides.
        keep: usize,
        /// What is kept.
        value: usize,
    },
}

/// A flattened score expression, whose value is its last step's. GPUs inline it; CPUs interpret it tile by tile.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct ScoreProgram(Vec<ScoreOp>);

impl ScoreProgram {
    /// The program that adds the call's bias and applies its mask, if it has them.
    pub fn new(has_bias: bool, has_mask: bool) -> Self {
        let mut program = Self(Vec::new());
        let mut value = program.push(ScoreOp::Score);
        if has_bias {
            let bias = program.push(ScoreOp::Load(Operand::Bias));
            value = program.push(ScoreOp::Add(value, bias));
        }
        if has_mask {
            let keep = program.push(ScoreOp::Load(Operand::Mask));
            program.push(ScoreOp::Keep { keep, value });
        }
        program
    }

    /// The steps, in order.
    pub fn ops(&self) -> &[ScoreOp] {
        &self.0
    }

    /// Whether the program leaves the scaled score as it is.
    pub fn is_identity(&self) -> bool {
        self.0 == [ScoreOp::Score]
    }

    fn push(&mut self, op: ScoreOp) -> usize {
        self.0.push(op);
        self.0.len() - 1
    }
}
