//! Sharing a call among threads. There is one test, as the thread count and `fork` concern the whole process.

mod common;

use common::{Call, Sizes};
use rapt_core::DType::{BF16, F32};
use rapt_core::Operand::{Bias, DBias, DK, DQ, DV};
use rapt_cpu::InstructionSet;

#[test]
fn threads_share_the_work() {
    tiles_give_the_same_bits_on_any_number_of_threads();
    gradients_have_the_same_bits_on_any_number_of_threads();
    split_keys_are_merged();
    #[cfg(unix)]
    a_forked_child_starts_its_own_threads();
}

fn prefill() -> Call {
    let sizes = Sizes { batch: 2, heads: [4, 2], tokens: [300, 300], widths: [64, 64] };
    let mut call = Call::new(0, [BF16, F32], sizes, false);
    call.options.causal = true;
    call
}

fn best() -> InstructionSet {
    InstructionSet::available().next().unwrap()
}

fn tiles_give_the_same_bits_on_any_number_of_threads() {
    let mut call = prefill();
    rapt_cpu::set_threads(1);
    let alone = call.run(best());
    for threads in [2, 7] {
        rapt_cpu::set_threads(threads);
        assert_eq!(rapt_cpu::threads(), threads);
        assert!(call.run(best()) == alone);
    }
}

/// With more threads than heads, dQ is split from dK and dV.
fn gradients_have_the_same_bits_on_any_number_of_threads() {
    let sizes = Sizes { batch: 1, heads: [2, 1], tokens: [500, 700], widths: [64, 64] };
    let mut call = Call::new(0, [F32; 2], sizes, false);
    call.options.causal = true;
    call.drop_out(0.25);
    call.set(Bias, F32, &[500, 700], |_, x| x);
    call.differentiate(&[DQ, DK, DV, DBias]);
    rapt_cpu::set_threads(1);
    let alone = call.train(best());
    for threads in [2, 7] {
        rapt_cpu::set_threads(threads);
        assert!(call.train(best()) == alone);
    }
    call.check_training();
}

fn split_keys_are_merged() {
    rapt_cpu::set_threads(4);
    for (dtype, queries) in [(F32, 1), (BF16, 9)] {
        let sizes = Sizes { batch: 1, heads: [4, 1], tokens: [queries, 9000], widths: [64, 64] };
        let mut call = Call::new(0, [dtype; 2], sizes, false);
        call.options.causal = true;
        call.check();
        let is_hidden = |head, j| [false, true, j < 6000, j > 100][head];
        call.set(Bias, F32, &[4, 1, 9000], |[_, head, _, j], x| if is_hidden(head, j) { f64::NEG_INFINITY } else { x });
        call.check();
    }
}

#[cfg(unix)]
fn a_forked_child_starts_its_own_threads() {
    rapt_cpu::set_threads(3);
    let mut call = prefill();
    let in_parent = call.run(best());
    let mut status = -1;
    // SAFETY: the child only computes and leaves through `_exit`; its alarm ends it if it hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(60);
            let agrees = std::panic::catch_unwind(move || call.run(best()) == in_parent);
            libc::_exit(if matches!(agrees, Ok(true)) { 0 } else { 1 });
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0);
}
