//! Times tilings against each other: the measurements behind the tile classes and the cost model.
//!
//! Each line of standard input is a problem and, after a colon, tilings (the planner's classes if there are none):
//!
//! ```text
//! bf16 causal bhsd 4 1024 16 16 128 : c2n128w64s2q2to c3n80w48s3q1t
//! ```
//!
//! The problem is type, `causal` or `full`, layout, batch, tokens, heads, key heads and width. The layout `packed` takes
//! a comma-separated list of lengths for tokens. [`notation`] explains tilings. The first argument is the job:
//!
//! - `time` prints microseconds for each tiling.
//! - `check` and `simulate` print each tiling's error against float64, on a small problem of the same structure.
//! - `ptx FOLDER` writes each kernel, for `ptxas`.

mod clock;
mod notation;
mod tensors;

use std::error::Error;
use std::sync::Arc;

use notation::Case;
use rapt_cuda::{Gpu, Prepared};
use tensors::Tensors;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let cases = std::io::stdin().lines().map(|line| Case::parse(&line?)).collect::<Result<Vec<_>>>()?;
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["time"] => time(&Gpu::open(0)?, &cases),
        ["check"] => check(&Gpu::open(0)?, &cases),
        ["simulate"] => check(&Gpu::new(Arc::new(rapt_sim::Simulator::new(0))), &cases),
        ["ptx", folder] => write_ptx(folder, &cases),
        _ => Err("the job must be time, check, simulate or ptx FOLDER".into()),
    }
}

fn time(gpu: &Gpu, cases: &[Case]) -> Result<()> {
    let problems = cases.iter().map(Case::problem).collect::<Result<Vec<_>>>()?;
    let tensors = Tensors::random(gpu, &problems)?;
    let clock = clock::Clock::new()?;
    for (case, problem) in cases.iter().zip(&problems) {
        let plans = case.tilings.iter().map(|(_, tiling)| Prepared::with_tiling(gpu, problem, *tiling));
        let plans = plans.collect::<std::result::Result<Vec<_>, _>>()?;
        let times = clock.race(&plans, &tensors.addresses(gpu, case, problem)?, tensors.workspace)?;
        let times = case.tilings.iter().zip(times).map(|((name, _), time)| format!(" {name}={time:.2}"));
        println!("{} :{}", case.name, times.collect::<String>());
    }
    Ok(())
}

fn check(gpu: &Gpu, cases: &[Case]) -> Result<()> {
    for case in cases.iter().map(Case::small) {
        let problem = case.problem()?;
        let tensors = Tensors::random(gpu, std::slice::from_ref(&problem))?;
        let expected = tensors.reference(&case, &problem);
        for (name, tiling) in &case.tilings {
            let plan = Prepared::with_tiling(gpu, &problem, *tiling)?;
            let error = tensors.error(gpu, &case, &problem, &plan, &expected)?;
            println!("{} : {name} {error:.1e} {}", case.name, if error < 4e-3 { "ok" } else { "WRONG" });
        }
    }
    Ok(())
}

fn write_ptx(folder: &str, cases: &[Case]) -> Result<()> {
    for case in cases {
        for (name, tiling) in &case.tilings {
            match rapt_cuda::ptx(&case.problem()?, Some(*tiling)).map(|kernels| kernels.concat()) {
                Ok(text) => std::fs::write(format!("{folder}/{}-{name}.ptx", case.structure()), text)?,
                Err(error) => eprintln!("{}: {error}", case.structure()),
            }
        }
    }
    Ok(())
}
