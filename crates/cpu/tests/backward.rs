//! Both passes on every instruction set that this CPU has, against the reference.

mod common;

use common::{Call, INPUTS, Sizes, pick};
use rapt_core::DType::{BF16, F32};
use rapt_core::Operand::{Bias, DBias, DK, DOut, DQ, DV, K, Q};
use rapt_cpu::InstructionSet;

const SIZES: Sizes = Sizes { batch: 1, heads: [2, 1], tokens: [61, 300], widths: [64, 48] };

#[test]
fn random_calls_keep_to_the_accuracy_rule() {
    for seed in 0..60 {
        let mut call = Call::random(seed);
        if seed >= 40 {
            call.vary();
        }
        let dropout = pick(&mut call.rng, &[0.0, 0.0, 0.1, 0.5]);
        call.drop_out(dropout);
        let mut gradients = vec![DQ, DK, DV, DBias];
        gradients.retain(|&gradient| call.has(gradient.primal().unwrap()) && call.rng.u8(..4) > 0);
        call.differentiate(&gradients);
        call.check_training();
    }
}

/// One unit in the last place of a score would change its weight many times over.
#[test]
fn backward_finds_the_huge_scores_that_forward_saw() {
    for (dtype, queries) in INPUTS.into_iter().flat_map(|dtype| [(dtype, 2), (dtype, 61)]) {
        let mut call = Call::new(0, [dtype; 2], Sizes { tokens: [queries, 300], ..SIZES }, false);
        [Q, K].into_iter().for_each(|operand| call.edit(operand, |_, x| x * 1e4));
        call.differentiate(&[DV]);
        call.edit(DOut, |_, _| 1.0);
        for instruction_set in InstructionSet::available() {
            let total: f64 = call.train(instruction_set)[0].iter().sum();
            assert_eq!(total, (2 * queries * 48) as f64, "{instruction_set}, {dtype}");
        }
    }
}

#[test]
fn a_gradient_has_the_same_bits_when_asked_for_alone() {
    const ALL: [rapt_core::Operand; 4] = [DQ, DK, DV, DBias];
    for (dtype, instruction_set) in InstructionSet::available().flat_map(|set| [(BF16, set), (F32, set)]) {
        let train = |gradients: &[_]| {
            let mut call = Call::new(0, [dtype; 2], SIZES, false);
            call.options.causal = true;
            call.drop_out(0.1);
            call.set(Bias, dtype, &[61, 300], |_, x| x);
            call.differentiate(gradients);
            call.train(instruction_set)
        };
        assert!(train(&ALL) == ALL.map(|gradient| train(&[gradient]).remove(0)), "{instruction_set}, {dtype}");
    }
}

#[test]
fn empty_axes_are_handled() {
    let empty = [
        Sizes { batch: 0, ..SIZES },
        Sizes { heads: [0, 1], ..SIZES },
        Sizes { tokens: [0, 9], ..SIZES },
        Sizes { tokens: [9, 0], ..SIZES },
        Sizes { widths: [0, 8], ..SIZES },
        Sizes { widths: [8, 0], ..SIZES },
    ];
    for sizes in empty {
        let mut call = Call::new(0, [BF16; 2], sizes, false);
        call.options.scale = Some(1.0);
        call.set(Bias, F32, &[sizes.tokens[1]], |_, x| x);
        call.differentiate(&[DQ, DK, DV, DBias]);
        call.check_training();
    }
}
