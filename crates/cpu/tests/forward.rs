//! Every instruction set that this CPU has, against the reference.

mod common;

use common::{Call, INPUTS, Sizes};
use rapt_core::DType;
use rapt_core::DType::{BF16, F32, F64, I32, I64};
use rapt_core::Operand::{Bias, K, KStart, Q, SequsedK, SequsedQ, V};
use rapt_cpu::InstructionSet;

const PREFILL: Sizes = Sizes { batch: 1, heads: [2, 1], tokens: [40, 300], widths: [64, 48] };
const DECODE: Sizes = Sizes { tokens: [2, 300], ..PREFILL };

/// A call with each of `dtypes` on each of the kernel's two paths.
fn calls(dtypes: &[DType]) -> impl Iterator<Item = Call> {
    dtypes.iter().flat_map(|&dtype| [PREFILL, DECODE].map(|sizes| Call::new(0, [dtype; 2], sizes, false)))
}

#[test]
fn random_calls_keep_to_the_accuracy_rule() {
    for seed in 0..200 {
        Call::random(seed).check();
    }
}

#[test]
fn slots_outside_sequences_do_not_matter() {
    let (starts, keys) = ([0, 5, 90, 33], [77, 0, 129, 1]);
    for (dtype, queries) in INPUTS.into_iter().flat_map(|dtype| [(dtype, [1, 1, 1, 0]), (dtype, [30, 2, 0, 19])]) {
        let sizes = Sizes { batch: 4, tokens: [queries[0], 220], ..PREFILL };
        let mut call = Call::new(0, [dtype; 2], sizes, false);
        call.set(KStart, I32, &[4], |[.., b], _| starts[b] as f64);
        call.set(SequsedK, I64, &[4], |[.., b], _| keys[b] as f64);
        call.set(SequsedQ, I32, &[4], |[.., b], _| queries[b] as f64);
        call.edit(Q, |[b, _, i, _], x| if i < queries[b] { x } else { f64::NAN });
        for operand in [K, V] {
            call.edit(
                operand,
                |[b, _, j, _], x| if (starts[b]..starts[b] + keys[b]).contains(&j) { x } else { f64::NAN },
            );
        }
        call.check();
    }
}

#[test]
fn empty_axes_are_handled() {
    let empty = [
        Sizes { batch: 0, ..PREFILL },
        Sizes { heads: [0, 1], ..PREFILL },
        Sizes { tokens: [0, 9], ..PREFILL },
        Sizes { tokens: [9, 0], ..PREFILL },
        Sizes { widths: [0, 8], ..PREFILL },
        Sizes { widths: [0, 16], ..DECODE },
        Sizes { widths: [8, 0], ..PREFILL },
    ];
    for sizes in empty {
        let mut call = Call::new(0, [BF16; 2], sizes, false);
        call.options.scale = Some(1.0);
        call.check();
    }
}

#[test]
fn huge_scores_stay_finite() {
    for mut call in calls(&INPUTS) {
        call.edit(Q, |_, x| x * 1e4);
        call.edit(K, |_, x| x * 1e4);
        call.check();
    }
}

#[test]
fn unusual_scales_are_exact() {
    for scale in [0.0, -1.0, 1e-300, 1e20] {
        for mut call in calls(&[BF16, F32]) {
            call.options.scale = Some(scale);
            call.options.causal = true;
            call.check();
        }
    }
}

#[test]
fn huge_values_survive_a_rising_maximum() {
    for mut call in calls(&[BF16, F32]) {
        call.edit(V, |_, x| x * 1e30);
        call.set(Bias, F32, &[300], |[.., j], _| j as f64 / 4.0);
        call.check();
    }
}

#[test]
fn the_lowest_bias_hides_keys_but_not_whole_rows() {
    for (dtype, lowest) in [(F32, f32::MIN.into()), (F64, f64::MIN)] {
        for mut call in calls(&[F32]) {
            call.edit(V, |[_, _, j, _], _| j as f64);
            call.set(Bias, dtype, &[2, 1, 300], |[_, head, _, j], _| if head == 1 && j == 280 { 0.0 } else { lowest });
            for instruction_set in InstructionSet::available() {
                let [out, _] = call.run(instruction_set);
                let (all_lowest, one_key) = out.split_at(out.len() / 2);
                assert!(all_lowest.iter().all(|&x| x == 149.5) && one_key.iter().all(|&x| x == 280.0));
            }
        }
    }
}

#[test]
fn nan_scores_spoil_only_their_rows() {
    for mut call in calls(&INPUTS) {
        call.set(Bias, F32, &[2, 1, 300], |[_, head, _, j], x| if (head, j) == (1, 100) { f64::NAN } else { x });
        call.check();
    }
    for mut call in calls(&INPUTS) {
        call.edit(Q, |index, x| if index == [0, 0, 1, 3] { f64::NAN } else { x });
        call.check();
    }
}

#[test]
fn rows_keep_their_bits_when_others_change() {
    let sizes = Sizes { batch: 1, heads: [1, 1], tokens: [600, 600], widths: [32, 32] };
    for (dtype, instruction_set) in
        INPUTS.into_iter().flat_map(|dtype| InstructionSet::available().map(move |set| (dtype, set)))
    {
        let mut call = Call::new(0, [dtype, F32], sizes, false);
        call.options.causal = true;
        let [before, _] = call.run(instruction_set);
        let is_changed = |i: usize| i.is_multiple_of(16) || i >= 501;
        call.edit(Q, |[_, _, i, _], x| if is_changed(i) { x * 8.0 } else { x });
        [K, V].into_iter().for_each(|operand| call.edit(operand, |[_, _, j, _], x| if j >= 501 { x * 8.0 } else { x }));
        let [after, _] = call.run(instruction_set);
        for (i, (before, after)) in before.chunks(32).zip(after.chunks(32)).enumerate().skip(1) {
            assert_eq!(before != after, is_changed(i), "{instruction_set}, {dtype}, row {i}");
        }
    }
}
