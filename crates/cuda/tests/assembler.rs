//! Assembles every tile class with each `ptxas` in `RAPT_PTXAS`, a list like `PATH`, which `scripts/test` sets.
//!
//! The driver compiles kernels with its own copy of the assembler, and nothing but lost speed would show that it had
//! spilled registers or serialised the matrix products.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use rapt_core::{DType, Operand, Operands, Options, Problem, TensorSpec};
use rayon::prelude::*;

/// The assembler runs ahead of the exponentials until registers are full, however many there are, and may overshoot by
/// a few. A tiling that really lacks registers spills a dozen or more.
const SCHEDULING_SPILL_BYTES: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    Causal,
    Packed,
    SingleOutput,
    MaskAndBias,
}

fn problem(form: Form, [width, v_width]: [usize; 2]) -> Problem {
    let dtype = if form == Form::Plain { DType::F16 } else { DType::BF16 };
    let options = Options { causal: form != Form::Plain, ..Options::default() };
    let mut specs = Operands::default();
    let mut add = |operand, dtype, shape: &[usize]| {
        specs.set(operand, TensorSpec::contiguous(operand, dtype, shape).unwrap());
    };
    let shape = |width| [2, 1000, 4, width].split_at(usize::from(form == Form::Packed)).1.to_vec();
    add(Operand::Q, dtype, &shape(width));
    add(Operand::K, dtype, &shape(width));
    add(Operand::V, dtype, &shape(v_width));
    add(Operand::Out, if form == Form::SingleOutput { DType::F32 } else { dtype }, &shape(v_width));
    match form {
        Form::Packed => {
            [Operand::CuSeqlensQ, Operand::CuSeqlensK].into_iter().for_each(|table| add(table, DType::I32, &[3]))
        }
        Form::MaskAndBias => {
            add(Operand::Mask, DType::Bool, &[1000, 1000]);
            add(Operand::Bias, dtype, &[1000, 1000]);
        }
        _ => {}
    }
    specs.set(Operand::Lse, options.lse_spec(&specs[Operand::Q]).unwrap());
    Problem::new(&options, &specs).unwrap()
}

/// What is wrong with the kernel, if anything.
fn complaint(ptxas: &Path, ptx: &str) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernel.ptx"), ptx).unwrap();
    let output = Command::new(ptxas).args(["-arch=sm_90a", "-v", "kernel.ptx"]).current_dir(&folder).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    let spilled = log.split_once(" bytes spill stores").and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
    let is_clean =
        spilled.is_some_and(|bytes: u32| bytes <= SCHEDULING_SPILL_BYTES) && !log.contains("Performance Loss");
    (!is_clean).then(|| log.into_owned())
}

fn assert_clean(forms: &[Form], widths: &[[usize; 2]]) {
    let Some(assemblers) = env::var_os("RAPT_PTXAS") else {
        return eprintln!("nothing was assembled: RAPT_PTXAS is not set");
    };
    let assemblers: Vec<PathBuf> = env::split_paths(&assemblers).collect();
    let cases: Vec<_> = forms.iter().flat_map(|&form| widths.iter().map(move |&widths| (form, widths))).collect();
    let complaints = cases.into_par_iter().flat_map_iter(|(form, widths)| {
        let problem = problem(form, widths);
        let mut complaints = Vec::new();
        for tiling in rapt_cuda::tilings(&problem).unwrap() {
            let ptx = rapt_cuda::ptx(&problem, Some(tiling)).unwrap().concat();
            complaints.extend(assemblers.iter().filter_map(|ptxas| {
                complaint(ptxas, &ptx).map(|log| format!("{form:?} {widths:?}, {tiling}, {}\n{log}", ptxas.display()))
            }));
        }
        complaints
    });
    let complaints: Vec<_> = complaints.collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}

#[test]
fn every_width_assembles_cleanly() {
    assert_clean(&[Form::Causal], &(1..=32).map(|n| [8 * n; 2]).collect::<Vec<_>>());
}

#[test]
fn every_form_assembles_cleanly() {
    let forms = [Form::Plain, Form::Packed, Form::SingleOutput, Form::MaskAndBias];
    assert_clean(&forms, &[[64, 64], [80, 80], [128, 128], [192, 128], [256, 256]]);
}
