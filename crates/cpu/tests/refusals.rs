//! What the CPU back end turns down.

use rapt_core::DType::{F32, I32};
use rapt_core::Operand::{CuSeqlensK, CuSeqlensQ, K, Out, Q, V};
use rapt_core::{Operands, Options, Problem, TensorSpec};
use rapt_cpu::Plan;

/// Three packed sequences in four slots.
fn packed(width: usize) -> Problem {
    let rows = [Q, K, V, Out].map(|operand| (operand, TensorSpec::contiguous(operand, F32, &[4, 1, width]).unwrap()));
    let lengths =
        [CuSeqlensQ, CuSeqlensK].map(|operand| (operand, TensorSpec::contiguous(operand, I32, &[4]).unwrap()));
    Problem::new(&Options::default(), &rows.into_iter().chain(lengths).collect()).unwrap()
}

#[test]
fn heads_past_the_limit_are_refused() {
    assert!(Plan::new(&packed(65536)).is_ok());
    let error = Plan::new(&packed(65537)).unwrap_err();
    assert_eq!(error.to_string(), "q has heads 65537 wide; the CPU takes up to 65536");
}

#[test]
fn sequences_that_share_output_rows_are_refused() {
    let (input, mut out, boundaries) = ([1.0_f32; 4], [0.0_f32; 4], [0, 3, 1, 4]);
    let mut addresses: Operands<u64> = [Q, K, V].map(|operand| (operand, input.as_ptr() as u64)).into_iter().collect();
    addresses.set(Out, out.as_mut_ptr() as u64);
    addresses.set(CuSeqlensQ, boundaries.as_ptr() as u64);
    addresses.set(CuSeqlensK, boundaries.as_ptr() as u64);
    // SAFETY: each array is as large as its tensor.
    let error = unsafe { Plan::new(&packed(1)).unwrap().run(&addresses) }.unwrap_err();
    assert!(error.to_string().starts_with("sequence 2 starts at query 1, inside another"), "{error}");
}
