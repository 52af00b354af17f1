//! The description of a test problem, from which its data follows.

use rapt_attn::{Attention, DType, Operand, Options};

use crate::buffer::Arrangement;
use crate::modifiers::Modifiers;

#[derive(Clone, Debug)]
pub struct Case {
    /// Decides the data, and the simulator's schedule.
    pub seed: u64,
    pub dtype: DType,
    pub heads: usize,
    pub kv_heads: usize,
    pub width: usize,
    pub v_width: usize,
    pub options: Options,
    /// Whether `qv` is given. It is arranged as q is.
    pub qv: bool,
    pub queries: Side,
    pub keys: Side,
    pub mask: Option<Table>,
    pub bias: Option<Table>,
    pub modifiers: Modifiers,
    pub lse: bool,
    pub float32_out: bool,
    /// Of q, k, v and out.
    pub arrangements: [Arrangement; 4],
    pub length_dtype: DType,
    /// Of the LSE and the lengths.
    pub minor_arrangement: Arrangement,
    /// The standard deviation of q's and k's elements.
    pub amplitude: f64,
    /// The backward pass that follows, if one does.
    pub backward: Option<Backward>,
}

#[derive(Clone, Debug)]
pub struct Backward {
    /// Those to compute. Each is arranged as its tensor is, unless that overlaps itself.
    pub gradients: Vec<Operand>,
    pub float32_gradients: bool,
    pub dout: Arrangement,
    pub dlse: bool,
    /// Whether it gets the LSE in place of the statistics.
    pub from_lse: bool,
}

impl Default for Backward {
    /// The gradients of q, k, v and any bias, from the statistics.
    fn default() -> Self {
        Self {
            gradients: vec![Operand::DQ, Operand::DK, Operand::DV, Operand::DBias],
            float32_gradients: false,
            dout: Arrangement::Contiguous,
            dlse: true,
            from_lse: false,
        }
    }
}

/// Amplitudes whose scores give flat weights, a few dominant keys, and numbers past float16's range.
pub const NORMAL: f64 = 1.0;
pub const PEAKED: f64 = 3.0;
pub const EXTREME: f64 = 1e4;

/// The queries, or the keys, of a batch.
#[derive(Clone, Debug)]
pub struct Side {
    pub lengths: Vec<usize>,
    pub form: Form,
    /// Whether `k_start` is given.
    pub skipped: bool,
    /// Whether `seqused` is given.
    pub used: bool,
    /// How many spare slots the token axis starts and ends with, where the form can have any.
    pub spare: [usize; 2],
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    Batched,
    Packed,
    Pooled,
    /// Keys in shuffled pages of this size, and whether the table is one list. Its unused entries hold garbage.
    Paged {
        size: usize,
        listed: bool,
    },
}

/// A mask or a bias.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub dtype: DType,
    /// Which of batch, head, query and key it varies along.
    pub varies: [bool; 4],
    pub arrangement: Arrangement,
}

impl Case {
    /// Dense bfloat16 attention with two heads of width 64, and its LSE.
    pub fn dense(batch: usize, queries: usize, keys: usize) -> Self {
        Self::of(Side::dense(batch, queries), Side::dense(batch, keys))
    }

    pub fn of(queries: Side, keys: Side) -> Self {
        Self {
            seed: 0,
            dtype: DType::BF16,
            heads: 2,
            kv_heads: 2,
            width: 64,
            v_width: 64,
            options: Options::default(),
            qv: false,
            queries,
            keys,
            mask: None,
            bias: None,
            modifiers: Modifiers::default(),
            lse: true,
            float32_out: false,
            arrangements: [Arrangement::Contiguous; 4],
            length_dtype: DType::I32,
            minor_arrangement: Arrangement::Contiguous,
            amplitude: NORMAL,
            backward: None,
        }
    }

    pub fn causal(self) -> Self {
        Self { options: Options { causal: true, ..self.options }, ..self }
    }

    pub fn dropout(self, dropout: f64) -> Self {
        Self { options: Options { dropout, ..self.options }, ..self }
    }

    pub fn batch_invariant(self) -> Self {
        Self { options: Options { batch_invariant: true, ..self.options }, ..self }
    }

    /// Makes v the first columns of k.
    pub fn v_in_k(self) -> Self {
        Self { options: Options { v_in_k: true, ..self.options }, ..self }
    }

    pub fn trained(self) -> Self {
        Self { backward: Some(Backward::default()), ..self }
    }

    pub fn heads(self, heads: usize, kv_heads: usize) -> Self {
        Self { heads, kv_heads, ..self }
    }

    pub fn widths(self, width: usize, v_width: usize) -> Self {
        Self { width, v_width, ..self }
    }

    pub fn attention(&self) -> Attention {
        self.modifiers.apply(self.options.into())
    }

    pub fn batch(&self) -> usize {
        self.queries.lengths.len()
    }

    /// The standard deviation of the scaled scores.
    pub fn score_spread(&self) -> f64 {
        let width = self.width + if self.qv { self.v_width } else { 0 };
        self.amplitude.powi(2) * self.options.scale.map_or(1.0, |scale| scale.abs() * (width as f64).sqrt())
    }
}

impl Side {
    pub fn dense(batch: usize, length: usize) -> Self {
        Self { lengths: vec![length; batch], form: Form::Batched, skipped: false, used: false, spare: [0, 0] }
    }

    pub fn packed(lengths: &[usize]) -> Self {
        Self { lengths: lengths.to_vec(), form: Form::Packed, ..Self::dense(0, 0) }
    }

    pub fn padded(lengths: &[usize], spare: usize) -> Self {
        Self { lengths: lengths.to_vec(), used: true, spare: [0, spare], ..Self::dense(0, 0) }
    }

    pub fn paged(lengths: &[usize], size: usize, listed: bool) -> Self {
        Self { form: Form::Paged { size, listed }, ..Self::padded(lengths, 1) }
    }

    pub fn is_dense(&self) -> bool {
        self.form == Form::Batched && !self.skipped && !self.used
    }

    pub fn longest(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }
}

impl Table {
    pub fn full(dtype: DType) -> Self {
        Self { dtype, varies: [true; 4], arrangement: Arrangement::Contiguous }
    }
}
