//! The sweeps for float32 and for wide heads.

use rapt_core::{DType, Pass};
use rapt_cuda::Architecture;
use rayon::prelude::*;

use super::{Form, assemblers, complaint, problem_in};

/// The planner may fill the registers to the last, since a dozen or two in memory cost less than a shorter block.
const SPILL_BYTES: u32 = 128;

#[test]
fn deep_rows() {
    use {DType::*, Pass::*};
    let calls = [
        (Architecture::SM_90, F32, Forward, Form::Causal, 128),
        (Architecture::SM_90, F32, Forward, Form::Paged(16), 64),
        (Architecture::SM_90, F32, Backward, Form::Plain, 80),
        (Architecture::SM_90, F32, Backward, Form::Packed, 128),
        (Architecture::SM_90, BF16, Backward, Form::Causal, 512),
        (Architecture::SM_80, F32, Forward, Form::MaskAndBias, 64),
        (Architecture::SM_120, F32, Backward, Form::Dropout, 32),
    ];
    let found = calls.into_par_iter().flat_map_iter(|call @ (architecture, dtype, pass, form, width)| {
        let kernels =
            rapt_cuda::ptx_on(&architecture.typical(), &problem_in(dtype, pass, form, [width; 2]), None).unwrap();
        assert!(kernels.iter().all(|ptx| ptx.contains("rapt_deep")), "{call:?}");
        let name = if architecture == Architecture::SM_90 { "sm_90a".into() } else { architecture.to_string() };
        let jobs = assemblers().into_iter().flat_map(|ptxas| kernels.iter().map(move |ptx| (ptxas.clone(), ptx)));
        let logs = jobs.filter_map(|(ptxas, ptx)| complaint(&ptxas, &name, ptx, SPILL_BYTES));
        logs.map(|log| format!("{call:?}\n{log}")).collect::<Vec<_>>()
    });
    let found: Vec<_> = found.collect();
    assert!(found.is_empty(), "{}", found.join("\n"));
}
