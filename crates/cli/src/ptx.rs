//! `rapt ptx`.

use anyhow::Result;
use rapt_attn::{Align, Architecture, Attention, DType, Operand, Operands, Options, TensorSpec};

use crate::say;

#[derive(clap::Args)]
pub struct Arguments {
    /// The kind of GPU: sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120
    #[arg(long, default_value = "sm_90")]
    arch: Architecture,
    /// The type of q, k, v and the output
    #[arg(long, value_enum, ignore_case = true, default_value = "bf16")]
    dtype: Half,
    /// The width of a query or a key
    #[arg(long, default_value_t = 128)]
    width: usize,
    /// The width of a value [default: as --width]
    #[arg(long)]
    v_width: Option<usize>,
    /// Hide the keys past the diagonal
    #[arg(long)]
    causal: bool,
    /// Where the diagonal lies: bottom-right or top-left
    #[arg(long, default_value = "bottom-right")]
    align: Align,
    /// Also store each row's log-sum-exp
    #[arg(long)]
    lse: bool,
    /// Print the backward pass's kernels instead
    #[arg(long)]
    backward: bool,
    /// The number of sequences; like all sizes below, it only helps to choose the tiles
    #[arg(long, default_value_t = 4)]
    batch: usize,
    /// The number of query heads
    #[arg(long, default_value_t = 16)]
    heads: usize,
    /// The number of key and value heads [default: as --heads]
    #[arg(long)]
    kv_heads: Option<usize>,
    /// The number of queries in a sequence
    #[arg(long, default_value_t = 4096)]
    queries: usize,
    /// The number of keys in a sequence [default: as --queries]
    #[arg(long)]
    keys: Option<usize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Half {
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(aliases = ["fp16", "float16"])]
    F16,
}

pub fn ptx(arguments: &Arguments) -> Result<()> {
    let Arguments { width, causal, align, batch, heads, queries, .. } = *arguments;
    let (keys, kv_heads) = (arguments.keys.unwrap_or(queries), arguments.kv_heads.unwrap_or(heads));
    let dtype = match arguments.dtype {
        Half::Bf16 => DType::BF16,
        Half::F16 => DType::F16,
    };
    let options = Options { causal, align, ..Options::default() };

    let q = TensorSpec::contiguous(Operand::Q, dtype, &[batch, queries, heads, width])?;
    let k = TensorSpec::contiguous(Operand::K, dtype, &[batch, keys, kv_heads, width])?;
    let v = TensorSpec::contiguous(Operand::V, dtype, &[batch, keys, kv_heads, arguments.v_width.unwrap_or(width)])?;
    let out = options.out_spec(&q, &v, dtype)?;
    let mut specs = Operands::from_iter([(Operand::Q, q), (Operand::K, k), (Operand::V, v), (Operand::Out, out)]);
    if arguments.lse {
        specs.set(Operand::Lse, options.lse_spec(&q)?);
    }
    if arguments.backward {
        specs.set(Operand::Stats, options.stats_spec(&q)?);
        [(Operand::DOut, out), (Operand::DQ, q), (Operand::DK, k), (Operand::DV, v)]
            .into_iter()
            .for_each(|(operand, spec)| specs.set(operand, spec));
    }
    say(Attention::from(options).ptx_for(arguments.arch, &specs)?.trim_end())
}
