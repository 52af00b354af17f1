//! `rapt run`.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rapt_attn::Operand::{K, Lse, Out, Q, V};
use rapt_attn::{Align, Attention, Device, Error, Layout, Options, Plan, Problem, Staged, Tensors};

use crate::file::{Array, Destination, Inputs};
use crate::report;

/// How long the timed runs take together, at least.
const TIMING: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
pub struct Arguments {
    /// Holds q, k and v, and may hold qv, mask, bias, alibi_slopes, sinks, cu_seqlens_q, cu_seqlens_k, seqused_q,
    /// seqused_k, k_start, page_table and page_indptr
    file: PathBuf,
    /// Hide the keys past each sequence's diagonal
    #[arg(long)]
    causal: bool,
    /// Where the diagonal lies: bottom-right or top-left
    #[arg(long, default_value = "bottom-right")]
    align: Align,
    /// How many keys before the diagonal are visible, and how many past it; leave a side empty for all
    #[arg(long, value_name = "LEFT,RIGHT", value_parser = window, allow_hyphen_values = true)]
    window: Option<(Option<usize>, Option<usize>)>,
    /// Cut the keys into chunks of this size, and hide all but the one that holds the diagonal
    #[arg(long, value_name = "SIZE")]
    chunk: Option<usize>,
    /// Turn each scaled score into CAP·tanh(score / CAP)
    #[arg(long, value_name = "CAP", allow_hyphen_values = true)]
    softcap: Option<f64>,
    /// The order of the axes: bshd or bhsd
    #[arg(long, default_value = "bshd")]
    layout: Layout,
    /// What q·k is multiplied by [default: 1/√D]
    #[arg(long, allow_hyphen_values = true)]
    scale: Option<f64>,
    /// auto, cpu, cuda or cuda:N; auto takes the first GPU if it can run the problem, and the CPU otherwise
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// Give each row the bits that it would have in any other batch
    #[arg(long)]
    batch_invariant: bool,
    /// Compare the result with float64, and fail if it is too far off
    #[arg(long)]
    check: bool,
    /// Also compute each row's log-sum-exp
    #[arg(long)]
    lse: bool,
    /// Write the result to this safetensors file, as out and lse
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy)]
enum Choice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for Choice {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        Ok(match (text.as_str(), text.strip_prefix("cuda:").map(str::parse)) {
            ("auto", _) => Self::Auto,
            ("cpu", _) => Self::Cpu,
            ("cuda" | "gpu", _) => Self::Cuda(0),
            (_, Some(Ok(ordinal))) => Self::Cuda(ordinal),
            _ => bail!("it must be auto, cpu, cuda or cuda:N"),
        })
    }
}

fn window(text: &str) -> Result<(Option<usize>, Option<usize>)> {
    let side = |text: &str| if text.trim().is_empty() { Some(None) } else { text.trim().parse().ok().map(Some) };
    let sides = text.split_once(',').and_then(|(left, right)| side(left).zip(side(right)));
    sides.context(r#"it must be two counts of keys, such as "128,0", or "128," for no limit on one side"#)
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { causal, align, layout, scale, chunk, softcap, batch_invariant, ref file, .. } = *arguments;
    let window = arguments.window.unwrap_or_default();
    let options =
        Options { layout, scale, causal, align, window, chunk, softcap, batch_invariant, ..Options::default() };
    let inputs = Inputs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
    let cannot_write = |path: &PathBuf| format!("cannot write {}", path.display());
    let destination = match &arguments.output {
        Some(path) => Some((path, Destination::new(path, file).with_context(|| cannot_write(path))?)),
        None => None,
    };

    let [q, k, v] = [Q, K, V].map(|operand| &inputs.arrays[operand]);
    let mut out = Array::zeroed(options.out_spec(&q.spec, &v.spec, q.spec.dtype())?)?;
    let mut lse = arguments.lse.then(|| Array::zeroed(options.lse_spec(&q.spec)?)).transpose()?;
    let mut tensors = Tensors::new(q.tensor(), k.tensor(), v.tensor(), out.tensor_mut());
    for (operand, array) in inputs.arrays.iter() {
        tensors = tensors.with(operand, array.tensor());
    }
    if let Some(lse) = &mut lse {
        tensors = tensors.with_lse(lse.tensor_mut());
    }

    report("problem", Problem::new(&options, &tensors.specs()?)?)?;
    if !inputs.ignored.is_empty() {
        report("ignored", inputs.ignored_names())?;
    }
    let plan = plan(options.into(), arguments.device, &tensors)?;
    report("device", plan.device())?;
    report("plan", &plan)?;

    let mut staged = plan.stage(&mut tensors)?;
    let (time, runs) = measure(&mut staged)?;
    staged.finish()?;
    let teraflops = plan.flops(&tensors)? / time.as_secs_f64().max(1e-9) / 1e12;
    report("time", format_args!("{time:.2?} a call (mean of {runs}), {teraflops:.3} TFLOP/s"))?;

    let accuracy = arguments.check.then(|| plan.check(&tensors)).transpose()?;
    if let Some((path, destination)) = destination {
        let arrays = [(Out, &out)].into_iter().chain(lse.as_ref().map(|lse| (Lse, lse)));
        destination.write(arrays).with_context(|| cannot_write(path))?;
        report("wrote", path.display())?;
    }
    let Some(accuracy) = accuracy else { return Ok(()) };
    ensure!(accuracy.passes(), "the check against float64 failed: {accuracy}");
    report("check", format_args!("passed: {accuracy}"))
}

fn plan(attention: Attention, choice: Choice, tensors: &Tensors) -> Result<Plan> {
    let on_cpu = || attention.plan(&Device::cpu(), tensors);
    let on_gpu = |ordinal| attention.plan(&Device::cuda(ordinal)?, tensors);
    match choice {
        Choice::Cpu => Ok(on_cpu()?),
        Choice::Cuda(ordinal) => on_gpu(ordinal).with_context(|| format!("cannot run on cuda:{ordinal}")),
        Choice::Auto => match on_gpu(0) {
            Err(Error::Device(reason) | Error::Unsupported(reason)) => {
                report("no GPU", reason)?;
                Ok(on_cpu()?)
            }
            planned => Ok(planned?),
        },
    }
}

/// The mean time of a run, and how many were queued back to back to find it. Shorter trials serve as the warm-up.
fn measure(staged: &mut Staged) -> Result<(Duration, u32)> {
    let mut runs = 1;
    loop {
        let start = Instant::now();
        (0..runs).try_for_each(|_| staged.run())?;
        staged.wait()?;
        let elapsed = start.elapsed();
        // A single run may have paid for a cold start, so it counts only if another would be tedious.
        if elapsed >= if runs == 1 { 10 * TIMING } else { TIMING } {
            return Ok((elapsed / runs, runs));
        }
        runs *= 2;
    }
}
