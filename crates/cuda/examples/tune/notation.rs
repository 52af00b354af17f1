//! Reads problems and tilings.
//!
//! A tiling is letters with numbers: `c` consumers, `n` keys in a block, `w` keys in a narrow block, `s` stages, `q`
//! query slots, `p` staged panels and `z` swizzle bytes; and the flags `t` (turns) and `o` (overlap).

use rapt_core::{DType, Layout, Operand, Operands, Options, Problem, TensorSpec};
use rapt_cuda::{Swizzle, Tiling};

use crate::Result;

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub dtype: DType,
    causal: bool,
    layout: String,
    batch: usize,
    pub lengths: Vec<usize>,
    heads: [usize; 2],
    width: usize,
    pub tilings: Vec<(String, Tiling)>,
}

impl Case {
    pub fn parse(line: &str) -> Result<Self> {
        let (name, tilings) = line.split_once(':').unwrap_or((line, ""));
        let [dtype, mask, layout, batch, lengths, heads, kv_heads, width] =
            name.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return Err(format!("a problem is eight words, not {name:?}").into());
        };
        let mut case = Self {
            name: name.trim().into(),
            dtype: if dtype == "bf16" { DType::BF16 } else { DType::F16 },
            causal: mask == "causal",
            layout: layout.into(),
            batch: batch.parse()?,
            lengths: lengths.split(',').map(str::parse).collect::<std::result::Result<_, _>>()?,
            heads: [heads.parse()?, kv_heads.parse()?],
            width: width.parse()?,
            tilings: tilings.split_whitespace().map(|word| Ok((word.into(), tiling(word)?))).collect::<Result<_>>()?,
        };
        if case.tilings.is_empty() {
            case.tilings = rapt_cuda::tilings(&case.problem()?)?.into_iter().map(|t| (spell(t), t)).collect();
        }
        Ok(case)
    }

    /// What decides the kernel's code.
    pub fn structure(&self) -> String {
        let storage = if self.is_packed() { "packed" } else { "dense" };
        format!("{}-{}-{storage}-{}", self.dtype, if self.causal { "causal" } else { "full" }, self.width)
    }

    /// A problem of the same structure whose reference is quick.
    pub fn small(&self) -> Self {
        let lengths =
            if self.is_packed() { vec![333, 0, 70, 129, 1] } else { vec![self.lengths[0].min(1000) % 500 + 70] };
        Self { name: self.structure(), batch: 3, lengths, heads: [3, 3], ..self.clone() }
    }

    pub fn problem(&self) -> Result<Problem> {
        let layout = if self.layout == "bhsd" { Layout::Bhsd } else { Layout::Bshd };
        let options = Options { layout, causal: self.causal, ..Options::default() };
        let spec = |operand, heads| {
            let (batch, tokens, width) = (self.batch, self.lengths.iter().sum(), self.width);
            let shape = match layout {
                _ if self.is_packed() => vec![tokens, heads, width],
                Layout::Bhsd => vec![batch, heads, tokens, width],
                Layout::Bshd => vec![batch, tokens, heads, width],
            };
            TensorSpec::contiguous(operand, self.dtype, &shape)
        };
        let mut specs = Operands::default();
        for (operand, heads) in [Operand::Q, Operand::Out, Operand::K, Operand::V].into_iter().zip([0, 0, 1, 1]) {
            specs.set(operand, spec(operand, self.heads[heads])?);
        }
        specs.set(Operand::Lse, options.lse_spec(&specs[Operand::Q])?);
        for operand in [Operand::CuSeqlensQ, Operand::CuSeqlensK].into_iter().filter(|_| self.is_packed()) {
            specs.set(operand, TensorSpec::contiguous(operand, DType::I32, &[self.lengths.len() + 1])?);
        }
        Ok(Problem::new(&options, &specs)?)
    }

    fn is_packed(&self) -> bool {
        self.layout == "packed"
    }
}

fn tiling(word: &str) -> Result<Tiling> {
    let number = |letter: char, default: u32| match word.split_once(letter) {
        Some((_, rest)) => rest.split(char::is_alphabetic).next().unwrap_or_default().parse(),
        None => Ok(default),
    };
    Ok(Tiling {
        consumers: number('c', 2)?,
        block_keys: number('n', 128)?,
        narrow_keys: number('w', 0)?,
        stages: number('s', 2)?,
        q_slots: number('q', 1)?,
        takes_turns: word.contains('t'),
        overlap: word.contains('o'),
        staged_panels: number('p', 16)?,
        swizzle: match number('z', 128)? {
            32 => Swizzle::B32,
            64 => Swizzle::B64,
            _ => Swizzle::B128,
        },
    })
}

fn spell(tiling: Tiling) -> String {
    let Tiling { consumers, block_keys, narrow_keys, stages, q_slots, staged_panels, swizzle, .. } = tiling;
    let flags = [(tiling.takes_turns, 't'), (tiling.overlap, 'o')];
    let flags: String = flags.into_iter().filter_map(|(is_set, letter)| is_set.then_some(letter)).collect();
    format!("c{consumers}n{block_keys}w{narrow_keys}s{stages}q{q_slots}p{staged_panels}z{}{flags}", swizzle as u32)
}
