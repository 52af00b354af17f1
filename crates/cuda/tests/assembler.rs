//! Assembles every tile class with each `ptxas` in `RAPT_PTXAS`, a list like `PATH`, which `scripts/test` sets.
//!
//! The driver compiles kernels with its own copy of the assembler, and nothing but lost speed would show that it had
//! spilled registers or serialised the matrix products.

#[path = "assembler/architectures.rs"]
mod architectures;
#[path = "assembler/deep.rs"]
mod deep;

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use rapt_core::{DType, Functions, Operand, Operands, Options, Pass, Problem, TensorSpec};
use rapt_cuda::{Split, Tiling};
use rayon::prelude::*;

/// The assembler runs ahead of the exponentials until registers are full, however many there are, and may overshoot by
/// a few. A tiling that really lacks registers spills a dozen or more.
const SCHEDULING_SPILL_BYTES: u32 = 32;
/// Backward has no narrower tiles to fall back on, so with dropout at width 128 it is known to spill twelve registers.
/// So may the warps that cut sequences and look up pages, which have only 24.
const UNTUNED_SPILL_BYTES: u32 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Plain,
    Causal,
    Packed,
    SingleOutput,
    MaskAndBias,
    Dropout,
    /// Packed queries, with pages of this size.
    Paged(usize),
    Invariant,
    /// Many heads of 100 tokens.
    Short,
    /// A narrow one, on many heads.
    Window,
    /// With a gradient for each score.
    LearntBias,
    /// With the values in the keys.
    Latent,
    /// A cap, a relative bias and a mask of documents.
    Functions,
}

fn problem(pass: Pass, form: Form, widths: [usize; 2]) -> Problem {
    problem_in(if form == Form::Plain { DType::F16 } else { DType::BF16 }, pass, form, widths)
}

fn problem_in(dtype: DType, pass: Pass, form: Form, [width, v_width]: [usize; 2]) -> Problem {
    let dropout = if form == Form::Dropout { 0.1 } else { 0.0 };
    let (batch_invariant, v_in_k) = (form == Form::Invariant, form == Form::Latent);
    let (window, softcap) = (((form == Form::Window).then_some(127), None), (form == Form::Functions).then_some(30.0));
    let mut functions = Functions::default();
    let options = Options {
        causal: form != Form::Plain,
        window,
        softcap,
        dropout,
        batch_invariant,
        v_in_k,
        ..Options::default()
    };
    let mut specs = Operands::default();
    let mut add = |operand, dtype, shape: &[usize]| {
        specs.set(operand, TensorSpec::contiguous(operand, dtype, shape).unwrap());
    };
    let is_packed = matches!(form, Form::Packed | Form::Paged(_));
    let [batch, tokens] = match form {
        Form::Short => [200, 100],
        Form::Window => [33, 1024],
        _ => [2, 1000],
    };
    let shape = |width| [batch, tokens, 4, width].split_at(usize::from(is_packed)).1.to_vec();
    let cache = |width| if let Form::Paged(page) = form { vec![9, page, 4, width] } else { shape(width) };
    add(Operand::Q, dtype, &shape(width));
    add(Operand::K, dtype, &cache(width));
    add(Operand::V, dtype, &cache(v_width));
    add(Operand::Out, if form == Form::SingleOutput { DType::F32 } else { dtype }, &shape(v_width));
    if pass == Pass::Backward {
        let gradients = [(Operand::DQ, width), (Operand::DK, width), (Operand::DV, v_width), (Operand::DOut, v_width)];
        gradients.into_iter().for_each(|(operand, width)| add(operand, dtype, &shape(width)));
    }
    match form {
        Form::Dropout => add(Operand::Seed, DType::I64, &[1]),
        Form::Packed => {
            [Operand::CuSeqlensQ, Operand::CuSeqlensK].into_iter().for_each(|table| add(table, DType::I32, &[3]))
        }
        Form::Paged(_) => {
            let tables = [(Operand::CuSeqlensQ, &[3][..]), (Operand::SequsedK, &[2]), (Operand::PageTable, &[2, 999])];
            tables.into_iter().for_each(|(table, shape)| add(table, DType::I32, shape));
            add(Operand::Status, DType::I64, &[1]);
        }
        Form::LearntBias => {
            [Operand::Bias, Operand::DBias].into_iter().for_each(|table| add(table, dtype, &[2, 4, 1000, 1000]))
        }
        Form::Functions => {
            add(Operand::Table0, DType::F32, &[4, 2000]);
            add(Operand::Table1, DType::I32, &[1000]);
            functions.set_score_mod(|score, at| score + at.float(Operand::Table0, [at.head, at.query - at.key + 999]));
            functions.set_mask_mod(|at| at.int(Operand::Table1, [at.query]).eq(at.int(Operand::Table1, [at.key])));
        }
        Form::MaskAndBias => {
            add(Operand::Mask, DType::Bool, &[1000, 1000]);
            add(Operand::Bias, dtype, &[1000, 1000]);
        }
        _ => {}
    }
    if v_in_k {
        specs.set(
            Operand::V,
            TensorSpec::new(Operand::V, dtype, &shape(v_width), specs[Operand::K].strides(), true).unwrap(),
        );
    }
    specs.set(Operand::Stats, options.stats_spec(&specs[Operand::Q]).unwrap());
    Problem::with_functions(&options, &functions, &specs).unwrap()
}

fn assemblers() -> Vec<PathBuf> {
    let list = env::var_os("RAPT_PTXAS");
    if list.is_none() {
        eprintln!("nothing is assembled: RAPT_PTXAS is not set");
    }
    list.iter().flat_map(env::split_paths).collect()
}

/// What is wrong with the kernel, if anything.
fn complaint(ptxas: &Path, architecture: &str, ptx: &str, spill_bytes: u32) -> Option<String> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("kernel.ptx"), ptx).unwrap();
    let output =
        Command::new(ptxas).args(["-arch", architecture, "-v", "kernel.ptx"]).current_dir(&folder).output().unwrap();
    let log = String::from_utf8_lossy(&output.stderr);
    // The planner keeps such kernels from a driver that old.
    if log.contains("Unsupported .version") && !ptx.starts_with(".version 8.0") {
        return None;
    }
    // Blackwell is newer than the oldest assembler, and so are its drivers.
    if log.contains("is not defined for option 'gpu-name'") && architecture.starts_with("sm_1") {
        return None;
    }
    let spilled = log.split_once(" bytes spill stores").and_then(|(before, _)| before.rsplit(' ').next()?.parse().ok());
    let is_clean = spilled.is_some_and(|bytes: u32| bytes <= spill_bytes) && !log.contains("Performance Loss");
    (!is_clean).then(|| log.into_owned())
}

/// The attention kernels that problems of this structure may run, each with a description: those that can
/// split keys, or the others.
fn kernels(problem: &Problem, splits: bool) -> Vec<(String, String)> {
    let tilings = rapt_cuda::tilings(problem)
        .unwrap()
        .into_iter()
        .filter(|tiling| (tiling.split != Split::Never) == splits)
        .map(Some);
    let choices = tilings.chain((problem.pass == Pass::Backward).then_some(None));
    let described = |tiling: Option<Tiling>| {
        let name = tiling.map_or("backward".to_owned(), |tiling| format!("{tiling:?}"));
        rapt_cuda::ptx(problem, tiling).unwrap().into_iter().map(move |ptx| (name.clone(), ptx))
    };
    choices.flat_map(described).collect()
}

fn assert_clean(pass: Pass, forms: &[Form], widths: &[[usize; 2]]) {
    assert_classes_clean(pass, false, forms, widths);
}

fn assert_classes_clean(pass: Pass, splits: bool, forms: &[Form], widths: &[[usize; 2]]) {
    let assemblers = assemblers();
    let cases: Vec<_> = forms.iter().flat_map(|&form| widths.iter().map(move |&widths| (form, widths))).collect();
    let complaints = cases.into_par_iter().flat_map_iter(|(form, widths)| {
        let is_untuned = pass == Pass::Backward && form == Form::Dropout || splits || matches!(form, Form::Paged(_));
        let spill_bytes = if is_untuned { UNTUNED_SPILL_BYTES } else { SCHEDULING_SPILL_BYTES };
        let mut complaints = Vec::new();
        for (name, ptx) in kernels(&problem(pass, form, widths), splits) {
            complaints.extend(assemblers.iter().filter_map(|ptxas| {
                complaint(ptxas, "sm_90a", &ptx, spill_bytes)
                    .map(|log| format!("{form:?} {widths:?}, {name}, {}\n{log}", ptxas.display()))
            }));
        }
        complaints
    });
    let complaints: Vec<_> = complaints.collect();
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
}

const COMMON_WIDTHS: [[usize; 2]; 5] = [[64, 64], [80, 80], [128, 128], [192, 128], [256, 256]];

fn every_width() -> Vec<[usize; 2]> {
    (1..=32).map(|n| [8 * n; 2]).collect()
}

#[test]
fn forward_at_every_width() {
    assert_clean(Pass::Forward, &[Form::Causal], &every_width());
}

#[test]
fn forward_in_every_form() {
    let forms = [Form::Plain, Form::Packed, Form::SingleOutput, Form::MaskAndBias, Form::Dropout];
    assert_clean(Pass::Forward, &forms, &COMMON_WIDTHS);
}

#[test]
fn forward_with_variants() {
    assert_clean(Pass::Forward, &[Form::Window, Form::Functions], &[[64, 64], [128, 128]]);
}

#[test]
fn forward_for_inference() {
    // Narrow keys leave shared memory for more CTAs than the values leave registers for.
    assert_classes_clean(Pass::Forward, true, &[Form::Plain], &[[8, 200]]);
    let caches = [Form::Paged(16), Form::Paged(1)];
    assert_clean(Pass::Forward, &caches, &[[128, 128]]);
    assert_classes_clean(Pass::Forward, true, &caches, &[[128, 128]]);
    assert_classes_clean(Pass::Forward, true, &[Form::Causal], &[[72, 72], [128, 128], [256, 256]]);
    assert_classes_clean(Pass::Forward, true, &[Form::Invariant, Form::MaskAndBias], &[[128, 128]]);
    assert_classes_clean(Pass::Forward, true, &[Form::Latent], &[[576, 512]]);
}

#[test]
fn backward_at_every_width() {
    assert_clean(Pass::Backward, &[Form::Causal], &every_width());
}

#[test]
fn backward_in_every_form() {
    assert_clean(Pass::Backward, &[Form::Plain, Form::Packed, Form::MaskAndBias, Form::Dropout], &COMMON_WIDTHS);
}

#[test]
fn backward_with_variants() {
    assert_clean(Pass::Backward, &[Form::Window, Form::LearntBias], &[[64, 64], [128, 128]]);
}

#[test]
fn backward_in_one_launch() {
    assert_clean(Pass::Backward, &[Form::Short], &[32, 64, 80, 88, 96].map(|width| [width; 2]));
}
