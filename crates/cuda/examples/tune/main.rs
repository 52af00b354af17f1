//! Times tilings against each other: the measurements behind the tile classes and the cost model.
//!
//! Each line of standard input is a problem and, after a colon, tilings. `*`, or no colon, stands for the planner's.
//!
//! ```text
//! bf16 causal bhsd 4 1024 16 16 128 : c2n128w64s2q2to c3n80w48s3q1t
//! bf16 causal packed 1 512x4096,60*1x2000 32 8 128 page16
//! ```
//!
//! The problem is type, `causal` or `full`, layout, batch, lengths, heads, key heads and width. A length is tokens, or
//! queries `x` keys; the layout `packed` takes a list. Then come any of:
//!
//! - `uneven`, `pageN`, `invariant`, `vN` (the values' width), `latent` (they lie in the keys) and `qv`.
//! - `leftN`, `rightN`, `chunkN`, `capN`, `alibi`, `sinks`, and the names in [`functions`].
//! - `mask` and `bias`, or `masks` and `biases` for one in each sequence; `aligned` pads the bias's rows.
//!
//! [`notation`] explains tilings. The first argument is the job:
//!
//! - `time` prints microseconds for each tiling, and `cold` does so with the cache emptied before each call. `WRONG`
//!   marks a tiling whose output differs from the first's.
//! - `host` prints the host's microseconds to queue a call.
//! - `check` and `simulate` print each tiling's error against float64, on a small problem of the same structure.
//! - `compile` fills the driver's cache. A process compiles one kernel at a time, so several may share a long list.
//! - `estimate` prints the cost model's clocks, and `explain` the planner's choice and reasons.
//! - `ptx FOLDER` writes each kernel, for `ptxas`.

mod clock;
mod functions;
mod notation;
mod tensors;

use std::error::Error;
use std::sync::Arc;

use clock::Clock;
use notation::Case;
use rapt_core::{Addresses, Problem};
use rapt_cuda::{Gpu, Prepared};

use tensors::Tensors;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Of a relative L2 error: a few roundings to bfloat16.
const TOLERANCE: f64 = 6e-3;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let cases = std::io::stdin().lines().map(|line| Case::parse(&line?)).collect::<Result<Vec<_>>>()?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["time"] => time(&cases, Clock::warm),
        ["cold"] => time(&cases, Clock::cold),
        ["host"] => time(&cases, Clock::host),
        ["check"] => check(&Gpu::open(0)?, &cases),
        ["simulate"] => check(&Gpu::new(Arc::new(rapt_sim::Simulator::new(0).with_multiprocessors(24))), &cases),
        ["compile"] => prepare(&Gpu::open(0)?, &cases).map(drop),
        ["estimate"] => estimate(&cases),
        ["explain"] => cases.iter().try_for_each(|case| {
            println!("{}: {}", case.name, rapt_cuda::explain(&case.problem()?)?);
            Ok(())
        }),
        ["ptx", folder] => write_ptx(folder, &cases),
        _ => Err("the job must be time, cold, host, check, simulate, compile, estimate, explain or ptx FOLDER".into()),
    }
}

/// A plan for each of each case's tilings.
fn prepare(gpu: &Gpu, cases: &[Case]) -> Result<Vec<(Problem, Vec<Prepared>)>> {
    let prepare = |case: &Case| {
        let problem = case.problem()?;
        let plans = case.tilings.iter().map(|(_, choice)| choice.prepare(gpu, &problem));
        let plans = plans.collect::<std::result::Result<_, _>>()?;
        Ok((problem, plans))
    };
    cases.iter().map(prepare).collect()
}

fn relative_error(found: &[f64], expected: &[f64]) -> f64 {
    let squares = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2));
    (squares.sum::<f64>() / expected.iter().map(|x| x * x).sum::<f64>()).sqrt()
}

fn time(cases: &[Case], race: impl Fn(&Clock, &[Prepared], &Addresses, u64) -> Result<Vec<f32>>) -> Result<()> {
    let (gpu, clock) = (&Gpu::open(0)?, Clock::new()?);
    eprintln!("{:?}", gpu.device().properties());
    for cases in cases.chunk_by(|a, b| a.dtype == b.dtype) {
        let (problems, plans): (Vec<_>, Vec<_>) = prepare(gpu, cases)?.into_iter().unzip();
        let tensors = Tensors::random(gpu, cases[0].dtype, &problems)?;
        for ((case, problem), plans) in cases.iter().zip(&problems).zip(&plans) {
            let addresses = tensors.addresses(gpu, case, problem)?;
            let first = tensors.output(gpu, problem, &plans[0], &addresses)?;
            print!("{} :", case.name);
            for (((name, _), plan), time) in
                case.tilings.iter().zip(plans).zip(race(&clock, plans, &addresses, tensors.workspace)?)
            {
                let agrees = relative_error(&tensors.output(gpu, problem, plan, &addresses)?, &first) < TOLERANCE;
                print!(" {name}={time:.2}{}", if agrees { "" } else { ",WRONG" });
            }
            println!();
        }
    }
    Ok(())
}

fn check(gpu: &Gpu, cases: &[Case]) -> Result<()> {
    let cases: Vec<_> = cases.iter().map(Case::small).collect();
    for (case, (problem, plans)) in cases.iter().zip(prepare(gpu, &cases)?) {
        let tensors = Tensors::random(gpu, case.dtype, std::slice::from_ref(&problem))?;
        let (expected, addresses) = (tensors.reference(case, &problem), tensors.addresses(gpu, case, &problem)?);
        for ((name, _), plan) in case.tilings.iter().zip(plans) {
            print!("{} : {name} ", case.name);
            let error = relative_error(&tensors.output(gpu, &problem, &plan, &addresses)?, &expected);
            println!("{error:.1e} {}", if error < TOLERANCE { "ok" } else { "WRONG" });
        }
    }
    Ok(())
}

fn estimate(cases: &[Case]) -> Result<()> {
    for case in cases {
        print!("{} :", case.name);
        for (name, tiling) in case.tilings.iter().filter_map(|(name, choice)| Some((name, choice.tiling()?))) {
            print!(" {name}={:.0}", rapt_cuda::estimate(&case.problem()?, tiling)?);
        }
        println!();
    }
    Ok(())
}

fn write_ptx(folder: &str, cases: &[Case]) -> Result<()> {
    for case in cases {
        for (name, choice) in &case.tilings {
            match rapt_cuda::ptx(&case.problem()?, choice.tiling()) {
                Ok(kernels) => kernels.iter().enumerate().try_for_each(|(index, text)| {
                    std::fs::write(format!("{folder}/{}-{name}-{index}.ptx", case.structure()), text)
                })?,
                Err(error) => eprintln!("{}: {error}", case.structure()),
            }
        }
    }
    Ok(())
}
