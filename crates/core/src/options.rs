//! The arguments of a call that are not tensors.

use std::fmt;
use std::str::FromStr;

use crate::ensure;
use crate::{Align, DType, Error, Operand, Pairing, Result, TensorSpec, View};

/// The order of the axes of a four-dimensional q, k, v or out. Packed tensors are always `[tokens, H, D]`.
///
/// In a paged cache, pages take the place of the batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Layout {
    /// `[batch, tokens, heads, features]`.
    #[default]
    Bshd,
    /// `[batch, heads, tokens, features]`.
    Bhsd,
}

/// The arguments of a call that are not tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Options {
    /// The order of the axes.
    pub layout: Layout,
    /// What `q·k` is multiplied by; if absent, `1/√D`, or `1/√(D + Dv)` with [`Operand::Qv`].
    pub scale: Option<f64>,
    /// Whether keys past the diagonal are hidden.
    pub causal: bool,
    /// Where the diagonal lies.
    pub align: Align,
    /// How many keys before the diagonal are visible, and how many past it; all if absent.
    pub window: (Option<usize>, Option<usize>),
    /// The size of the chunks that keys are cut into. A query sees only the chunk that holds its diagonal.
    pub chunk: Option<usize>,
    /// The `cap` that turns each scaled score into `cap·tanh(score / cap)`.
    pub softcap: Option<f64>,
    /// The probability that a weight is dropped. Anything but zero needs [`Operand::Seed`].
    pub dropout: f64,
    /// Whether gradients must have the same bits in every run. Forward's results always do.
    pub deterministic: bool,
    /// Whether a row must have the same bits alone, in any batch, in chunked prefill and in paged decode.
    pub batch_invariant: bool,
    /// Whether v is the first columns of k, in the same memory, so that a kernel may fetch both at once.
    pub v_in_k: bool,
}

impl Options {
    /// The contiguous output that suits `q` and `v`.
    pub fn out_spec(&self, q: &TensorSpec, v: &TensorSpec, dtype: DType) -> Result<TensorSpec> {
        self.layout.view(Operand::Q, q)?;
        let width = self.layout.view(Operand::V, v)?.shape[3];
        let (mut shape, rank) = ([width; 4], q.shape().len());
        shape[..rank - 1].copy_from_slice(&q.shape()[..rank - 1]);
        TensorSpec::contiguous(Operand::Out, dtype, &shape[..rank])
    }

    /// The contiguous LSE that suits `q`: `[B, Hq, Sq]`, or `[Hq, tokens]` when `q` is packed.
    pub fn lse_spec(&self, q: &TensorSpec) -> Result<TensorSpec> {
        let shape = self.layout.view(Operand::Q, q)?.shape;
        TensorSpec::contiguous(Operand::Lse, DType::F32, &shape[4 - q.shape().len()..3])
    }

    /// The contiguous saved statistics that suit `q`: shaped as the LSE, with a last axis of 2.
    pub fn stats_spec(&self, q: &TensorSpec) -> Result<TensorSpec> {
        let [batch, heads, tokens, _] = self.layout.view(Operand::Q, q)?.shape;
        TensorSpec::contiguous(Operand::Stats, DType::F32, &[batch, heads, tokens, 2][4 - q.shape().len()..])
    }
}

impl Layout {
    /// The canonical view of q, k, v, out or one of their gradients.
    pub(crate) fn view(self, operand: Operand, spec: &TensorSpec) -> Result<View> {
        let (name, shape) = (operand.name(), spec.shape());
        ensure!(
            matches!(shape.len(), 3 | 4),
            "{name} has shape {shape:?}, but must be {} or, when packed, [tokens, H, D]",
            self.axes()
        );
        Ok(spec.view(match (shape.len(), self) {
            (3, _) => [None, Some(1), Some(0), Some(2)],
            (_, Self::Bshd) => [0, 2, 1, 3].map(Some),
            (_, Self::Bhsd) => [0, 1, 2, 3].map(Some),
        }))
    }

    pub(crate) fn axes(self) -> &'static str {
        match self {
            Self::Bshd => "[B, S, H, D]",
            Self::Bhsd => "[B, H, S, D]",
        }
    }

    pub(crate) fn paged_axes(self) -> &'static str {
        match self {
            Self::Bshd => "[pages, page, H, D]",
            Self::Bhsd => "[pages, H, page, D]",
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Bshd => "bshd",
            Self::Bhsd => "bhsd",
        })
    }
}

impl FromStr for Layout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("layout", text, [("bshd", Self::Bshd), ("bhsd", Self::Bhsd)])
    }
}

impl FromStr for Align {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("align", text, [("bottom-right", Self::BottomRight), ("top-left", Self::TopLeft)])
    }
}

impl FromStr for Pairing {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose("pairing", text, [("halves", Self::Halves), ("interleaved", Self::Interleaved)])
    }
}

/// Picks the choice that `text` names, whatever its letter case and separators.
fn choose<T: Copy>(option: &str, text: &str, choices: [(&str, T); 2]) -> Result<T> {
    fn letters(text: &str) -> impl Iterator<Item = u8> {
        text.bytes().filter(|byte| !b"-_ ".contains(byte)).map(|byte| byte.to_ascii_lowercase())
    }
    let [(first, _), (second, _)] = choices;
    let choice = choices.iter().find(|(name, _)| letters(name).eq(letters(text)));
    choice
        .map(|&(_, value)| value)
        .ok_or_else(|| Error::Invalid(format!("{option} is {text:?}, but must be {first:?} or {second:?}")))
}
