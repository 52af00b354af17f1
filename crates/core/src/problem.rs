//! A validated call, without its data.

use crate::{DType, Operand, Operands, ScoreProgram, Sequences, View, Visibility};

/// Everything about a call but the addresses of its tensors.
///
/// Back ends rely on validation: views agree with each other, no size exceeds [`Problem::MAX_AXIS`], the scale is
/// finite, and outputs do not overlap themselves.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// The tensors. q, k, v and out are always present.
    pub views: Operands<View>,
    /// The number of sequences.
    pub batch: usize,
    /// How queries and output rows are divided into sequences. Rows in no sequence get output 0 and LSE −∞.
    pub queries: Sequences,
    /// How keys and values are divided into sequences.
    pub keys: Sequences,
    /// Which keys each query sees.
    pub visibility: Visibility,
    /// What `q·k` is multiplied by.
    pub scale: f64,
    /// What then happens to each score.
    pub score: ScoreProgram,
}

impl Problem {
    /// The largest size of any axis, which leaves 32-bit token arithmetic some headroom.
    pub const MAX_AXIS: usize = 1 << 30;

    /// The type of q, k and v.
    pub fn dtype(&self) -> DType {
        self.views[Operand::Q].dtype
    }

    /// The number of query heads.
    pub fn heads(&self) -> usize {
        self.views[Operand::Q].shape[1]
    }

    /// The number of key and value heads, which divides [`Problem::heads`].
    pub fn kv_heads(&self) -> usize {
        self.views[Operand::K].shape[1]
    }

    /// The length of q's token axis.
    pub fn query_slots(&self) -> usize {
        self.views[Operand::Q].shape[2]
    }

    /// The length of k's token axis.
    pub fn key_slots(&self) -> usize {
        self.views[Operand::K].shape[2]
    }

    /// The width of a query or a key.
    pub fn qk_width(&self) -> usize {
        self.views[Operand::Q].shape[3]
    }

    /// The width of a value or an output row.
    pub fn v_width(&self) -> usize {
        self.views[Operand::V].shape[3]
    }
}
