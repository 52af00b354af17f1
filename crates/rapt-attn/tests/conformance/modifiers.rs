//! What a case does to its scores beyond a mask and a bias, and the tensors that takes.

use fastrand::Rng;
use rapt_attn::Operand::{AlibiSlopes, Sinks, Table0, Table1, Table2, Table3};
use rapt_attn::{Attention, DType, Operand};

use crate::buffer::{Arrangement, Buffer};
use crate::case::Case;
use crate::data::normal;

/// How far to each side of the diagonal the relative bias has entries of its own.
const REACH: i32 = 20;

#[derive(Clone, Copy, Debug)]
pub struct Modifiers {
    /// Whether there are slopes, and if so whether each sequence has its own.
    pub slopes: Option<bool>,
    pub sinks: bool,
    pub score_mod: Option<ScoreMod>,
    pub mask_mod: Option<MaskMod>,
    /// Of the slopes, the sinks and the tables of floats.
    pub dtype: DType,
    pub arrangement: Arrangement,
}

#[derive(Clone, Copy, Debug)]
pub enum ScoreMod {
    /// A learned bias for each head and distance.
    Relative,
    /// A cap, and a learned temperature for each query.
    Tempered,
    /// Every differentiable function, some of which are NaN where they are not selected.
    Smooth,
    /// It reads one table twice, and drops the score.
    Replaced,
}

#[derive(Clone, Copy, Debug)]
pub enum MaskMod {
    Prefix,
    Document,
    Neighbourhood,
    Dilated,
}

impl Default for Modifiers {
    fn default() -> Self {
        let (dtype, arrangement) = (DType::F32, Arrangement::Contiguous);
        Self { slopes: None, sinks: false, score_mod: None, mask_mod: None, dtype, arrangement }
    }
}

impl Modifiers {
    pub fn apply(&self, attention: Attention) -> Attention {
        let attention = match self.score_mod {
            None => attention,
            Some(ScoreMod::Relative) => {
                attention.score_mod(|score, at| score + at.float(Table0, [at.head, at.key - at.query + REACH]))
            }
            Some(ScoreMod::Tempered) => {
                attention.score_mod(|score, at| (score / 5.0).tanh() * 5.0 * at.float(Table1, [at.query % 37]).exp())
            }
            Some(ScoreMod::Smooth) => attention.score_mod(|score, at| {
                let (x, gain) = (score.clamp(-30.0, 30.0), at.float(Table1, [at.key % 37]));
                let bent = x.gt(0.0).select((x + 1.0).ln(), 2.0 - (4.0 - 4.0 * x).sqrt());
                bent + (x * 0.1).sin() * gain.cos() - x.sigmoid() / (2.0 + gain * gain)
            }),
            Some(ScoreMod::Replaced) => attention.score_mod(|_, at| {
                -at.float(Table0, [at.head, at.key % 41]) * at.float(Table0, [at.key / 7, at.query % 41])
            }),
        };
        match self.mask_mod {
            None => attention,
            Some(MaskMod::Prefix) => {
                attention.mask_mod(|at| at.key.lt(at.keys / 3) | (at.keys - at.key).ge(at.queries - at.query))
            }
            Some(MaskMod::Document) => attention
                .mask_mod(|at| at.int(Table2, [at.sequence, at.query]).eq(at.int(Table2, [at.sequence, at.key]))),
            Some(MaskMod::Neighbourhood) => attention
                .mask_mod(|at| (at.query / 16 - at.key / 16).abs().le(2) & (at.query % 16 - at.key % 16).abs().le(3)),
            Some(MaskMod::Dilated) => {
                attention.mask_mod(|at| (at.query - at.key).rem_euclid(at.head + 2).eq(0) | !at.bool(Table3, [at.key]))
            }
        }
    }

    pub fn inputs(&self, case: &Case, rng: &mut Rng) -> Vec<(Operand, Buffer)> {
        let (batch, heads, tokens) = (case.batch(), case.heads, case.keys.longest().max(1));
        let mut inputs = Vec::new();
        let mut add = |operand, dtype, shape, axes: &[usize], value: &dyn Fn([usize; 4], f64) -> f64| {
            let mut buffer = Buffer::new(dtype, shape, axes, self.arrangement);
            buffer.update(|index, _| value(index, normal(rng)));
            inputs.push((operand, buffer));
        };
        if let Some(per_sequence) = self.slopes {
            let (entries, axes) = if per_sequence { (batch, &[0, 1][..]) } else { (1, &[1][..]) };
            add(AlibiSlopes, self.dtype, [entries, heads, 1, 1], axes, &|_, x| (x - 5.0).exp2());
        }
        if self.sinks {
            add(Sinks, self.dtype, [1, heads, 1, 1], &[1], &|_, x| if x < -1.7 { f64::NEG_INFINITY } else { 3.0 * x });
        }
        match self.score_mod {
            Some(ScoreMod::Relative | ScoreMod::Replaced) => {
                add(Table0, self.dtype, [1, 1, heads, 2 * REACH as usize + 1], &[2, 3], &|_, x| x);
            }
            Some(_) => add(Table1, self.dtype, [1, 1, 1, 37], &[3], &|_, x| 0.3 * x),
            None => {}
        }
        match self.mask_mod {
            Some(MaskMod::Document) => {
                let document = |[.., b, token]: [usize; 4], _| (token / (50 + 120 * b)) as f64;
                add(Table2, case.length_dtype, [1, 1, batch, tokens], &[2, 3], &document);
            }
            Some(MaskMod::Dilated) => add(Table3, DType::Bool, [1, 1, 1, tokens], &[3], &|_, x| f64::from(x < 1.5)),
            _ => {}
        }
        inputs
    }
}
