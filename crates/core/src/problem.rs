//! A validated call, without its data.

use std::fmt;

use crate::{Band, Capacity, DType, Dropout, Functions, Operand, Operands, ScoreProgram, Sequences, View, Visibility};

/// Which way a call goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pass {
    /// Computes out and, if the call has them, lse and stats.
    Forward,
    /// Computes whichever of dq, dk, dv, dbias, dsinks and the tables' gradients the call has, from dout and, if given, dlse.
    ///
    /// It reads forward's out, and its stats or, without those, its lse. Rows that see no key, slots in no sequence and
    /// bias entries that no score uses get gradient 0. Key slots that sequences share get the sum of their gradients.
    Backward,
}

impl Pass {
    /// The pass of a call with these operands: backward if any of them is a gradient.
    pub fn of<T>(operands: &Operands<T>) -> Self {
        if operands.iter().any(|(operand, _)| operand.primal().is_some()) { Self::Backward } else { Self::Forward }
    }

    /// The operands that the pass writes, where a call has them.
    pub fn outputs(self) -> &'static [Operand] {
        use Operand::*;
        match self {
            Self::Forward => &[Out, Lse, Stats, Status],
            Self::Backward => {
                &[DQ, DK, DV, DBias, DSinks, DTable0, DTable1, DTable2, DTable3, DTable4, DTable5, DTable6, DTable7]
            }
        }
    }
}

/// Everything about a call but the addresses of its tensors.
///
/// Back ends rely on validation: views agree with each other, no size exceeds [`Problem::MAX_AXIS`], the scale is
/// finite, and outputs do not overlap themselves.
#[derive(Clone, Debug, PartialEq)]
pub struct Problem {
    /// Which way the call goes.
    pub pass: Pass,
    /// The tensors. q, k, v and out are always present; in a backward pass so are dout, and stats or lse.
    pub views: Operands<View>,
    /// The number of sequences.
    pub batch: usize,
    /// How queries and output rows are divided into sequences. Rows in no sequence get output 0 and LSE −∞.
    pub queries: Sequences,
    /// How keys and values are divided into sequences.
    pub keys: Sequences,
    /// Which keys each query sees.
    pub visibility: Visibility,
    /// How far from the diagonal it sees them.
    pub band: Band<i64>,
    /// What `q·k` is multiplied by.
    pub scale: f64,
    /// What then happens to each score.
    pub score: ScoreProgram,
    /// The numbers that `score` reads. Its integers are exact.
    pub scalars: Vec<f64>,
    /// The cap that is part of `score`.
    pub softcap: Option<f64>,
    /// The closures that are part of it.
    pub functions: Functions,
    /// What happens to the softmax's weights; absent if none is ever dropped. It implies a seed.
    pub dropout: Option<Dropout>,
    /// Whether gradients must have the same bits in every run.
    pub deterministic: bool,
    /// Whether a row's bits may depend only on its query and the keys that it sees, whatever the call's shape.
    pub batch_invariant: bool,
    /// Whether v has k's address and strides, and is no wider. A back end is free to ignore it.
    pub v_in_k: bool,
    /// Whether the call writes [`Operand::BlockMask`], and nothing else. Of q, k, v and out, it has only the shapes.
    pub only_maps: bool,
}

impl Problem {
    /// The largest size of any axis, which leaves 32-bit token arithmetic some headroom.
    pub const MAX_AXIS: usize = 1 << 30;

    /// The operands that the call writes, where it has them.
    pub fn outputs(&self) -> &'static [Operand] {
        if self.only_maps { &[Operand::BlockMask] } else { self.pass.outputs() }
    }

    /// Whether the call has this operand.
    pub fn has(&self, operand: Operand) -> bool {
        self.views.get(operand).is_some()
    }

    /// Whether the softmax takes `q·k` as it is and applies the scale itself, which decides what [`Operand::Stats`]
    /// means. The scale then keeps the order of scores, and −∞.
    pub fn folds_scale(&self) -> bool {
        self.score.only_masks() && (1e-30..1e30).contains(&self.scale)
    }

    /// The names of the options in use that go beyond causality, a mask and a bias.
    pub fn variants(&self) -> impl Iterator<Item = &'static str> {
        let options = [
            (self.band.has_window(), "window"),
            (self.band.chunk.is_some(), "chunk"),
            (self.softcap.is_some(), "softcap"),
            (self.has(Operand::AlibiSlopes), "alibi_slopes"),
            (self.has(Operand::Sinks), "sinks"),
        ];
        let options = options.into_iter().filter_map(|(is_used, name)| is_used.then_some(name));
        options.chain(self.functions.iter().map(|(name, _)| name))
    }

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

    /// How many query heads share each key head.
    pub fn group(&self) -> usize {
        self.heads() / self.kv_heads().max(1)
    }

    /// The length of q's token axis.
    pub fn query_slots(&self) -> usize {
        self.views[Operand::Q].shape[2]
    }

    /// The length of k's token axis or, if it is paged, the slots in the pages along the table's last axis.
    pub fn key_slots(&self) -> usize {
        let Capacity { entries, page } = self.capacity(Operand::K);
        entries * page
    }

    /// The capacity of `side`, which is q or k.
    pub fn capacity(&self, side: Operand) -> Capacity<usize> {
        Capacity::of(&self.views, side)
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

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (dtype, batch, queries, keys) = (self.dtype(), self.batch, self.query_slots(), self.key_slots());
        write!(f, "{dtype}, batch {batch}, {queries} queries x {keys} keys")?;
        if self.keys.paged {
            write!(f, " in pages of {}", self.capacity(Operand::K).page)?;
        }
        write!(f, ", {} query heads on {} key heads", self.heads(), self.kv_heads())?;
        write!(f, ", D={}, Dv={}", self.qk_width(), self.v_width())?;
        self.variants().try_for_each(|name| write!(f, ", {name}"))?;
        let traits = [
            (self.visibility.causal, "causal"),
            (self.has(Operand::Qv), "with qv"),
            (self.v_in_k, "v in k"),
            (self.batch_invariant, "batch-invariant"),
            (self.pass == Pass::Backward, "backward"),
        ];
        traits.into_iter().filter(|&(holds, _)| holds).try_for_each(|(_, name)| write!(f, ", {name}"))
    }
}
