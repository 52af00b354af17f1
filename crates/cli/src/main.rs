//! The `rapt` command.

mod file;
mod info;
mod ptx;
mod run;

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;

/// Exact fused attention for NVIDIA GPUs and CPUs.
#[derive(Parser)]
#[command(name = "rapt", version)]
enum Command {
    /// Run attention on the tensors q, k and v in a safetensors file
    Run(run::Arguments),
    /// List the devices that Rapt can see
    Info,
    /// Print the kernels that a GPU would run; needs none
    Ptx(ptx::Arguments),
}

fn main() -> ExitCode {
    let result = match Command::parse() {
        Command::Run(arguments) => run::run(&arguments),
        Command::Info => info::info(),
        Command::Ptx(arguments) => ptx::ptx(&arguments),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    // If even this fails, the exit code is all that is left.
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}

/// Prints a line. A reader that has left is no reason to stop: files still get written, and checks made.
fn say(line: impl Display) -> Result<()> {
    match writeln!(io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        result => result.context("cannot write to standard output"),
    }
}

/// Prints one row of a report.
fn report(label: &str, value: impl Display) -> Result<()> {
    say(format_args!("{label:<8}{value}"))
}
