//! Small correct kernels, against the same computation on the host.

use rapt_ptx::ir::Half;
use rapt_ptx::*;

use crate::{SEEDS, Small};

#[track_caller]
fn assert_gives(kernel: &Small, expected: impl Fn(i32) -> i32) {
    for seed in SEEDS {
        assert_eq!(kernel.run(seed), Ok((0..32).map(&expected).collect()));
    }
}

/// Checks what each lane of one warp computes from its index.
#[track_caller]
fn assert_lanes(device: impl FnOnce(I32) -> I32, host: impl Fn(i32) -> i32) {
    assert_gives(&Small::new(WARP, |out, _| out.plus(lane().widen() * 4).store(device(lane()))), host);
}

#[test]
fn lanes_diverge_and_meet_again() {
    let device = |lane: I32| {
        let total = var(0);
        for_each(0, lane, 1, |outer| {
            let inner = var(0);
            repeat(|exit| {
                branch((lane & 1).eq(0), || exit.when(inner.ge(outer)), || when(inner.eq(3), || exit.when(var(true))));
                inner.set(inner + 1);
                total.set(total + inner);
            });
            total.set(total + 100);
        });
        total.prefix_sum()
    };
    let total =
        |lane| (0..lane).map(|outer| 100 + (1..=if lane % 2 == 0 { outer } else { 3 }).sum::<i32>()).sum::<i32>();
    assert_lanes(device, |lane| (0..=lane).map(total).sum());
}

#[test]
fn integers_follow_their_sign_and_width() {
    assert_lanes(|lane| (lane - 16) / 3, |lane| (lane - 16) / 3);
    assert_lanes(|lane| var(-1000) >> (lane * 2), |lane| -1000 >> (lane * 2).min(31));
    assert_lanes(|lane| var(1) << (lane + 16), |lane| if lane < 16 { 1 << (lane + 16) } else { 0 });
    assert_lanes(|lane| Divisor::constant(7).divide(lane * 60_000_000).0, |lane| lane * 60_000_000 / 7);
    assert_lanes(|lane| ((lane - 16).widen() * (1 << 28)).saturate(), |lane| (lane - 16).saturating_mul(1 << 28));
}

#[test]
fn floats_round_as_the_hardware_does() {
    let assert_float = |device: fn() -> F32, host: f32| assert_lanes(|_| device().cast(), |_| host.to_bits() as i32);
    assert_float(|| var(1.0 + f32::EPSILON).mul_add(1.0 - f32::EPSILON, -1.0), -f32::EPSILON * f32::EPSILON);
    assert_float(|| var(f32::NAN).max(2.0), 2.0);
    assert_float(|| var(-127.0).exp2(), 0.0);
    assert_float(|| var(0.25).log2().recip(), -0.5);
    assert_float(|| var(0.1f64.to_bits()).narrow_double(), 0.1);
    assert_float(|| U32::pack(Half::BF16, [var(257.0), var(259.0)]).unpack(Half::BF16)[1], 260.0);
    assert_float(|| U32::pack(Half::F16, [var(2049.0), var(1.0)]).unpack(Half::F16)[0], 2048.0);
}

#[test]
fn lanes_exchange_values() {
    assert_lanes(|lane| lane.reduce_quad(|a, b| a + b), |lane| lane / 4 * 16 + 6);
    assert_lanes(|lane| (lane * 3).in_lane(lane ^ 31), |lane| (31 - lane) * 3);
    assert_lanes(|lane| lane.lt(5).ballot().cast(), |_| 0b11111);
    assert_lanes(|lane| lane.eq(9).any_in_warp().select(1, 0), |_| 1);
}

#[test]
fn an_undefined_value_may_be_copied_and_passed_over() {
    assert_lanes(|lane| lane.ge(0).select(lane, var(I32::undefined())), |lane| lane);
}

#[test]
fn warps_may_write_neighbouring_words() {
    let kernel = Small::new(WARPGROUP, |out, shared| {
        let (words, warp) = (shared.reserve(16), warp_index());
        when(elect(), || words.plus(warp * 4).store_all(&[warp * 10]));
        sync_cta(WARPGROUP);
        when(warp.eq(0), || out.plus(lane().widen() * 4).store(words.plus((lane() & 3) * 4).load::<i32>()));
    });
    assert_gives(&kernel, |lane| lane % 4 * 10);
}

#[test]
fn warps_may_take_turns_at_filling_a_slot() {
    let kernel = Small::new(WARPGROUP, |out, shared| {
        let (word, turns, warp) = (shared.reserve(128).plus(lane() * 4), shared.barriers(&[1; 5]), warp_index());
        when(thread_index().eq(0), || shared.initialise_barriers());
        sync_cta(WARPGROUP);
        turns.nth(warp).wait(warp.eq(0).select(1, 0));
        branch(warp.eq(0), || word.store_all(&[lane()]), || word.store_all(&[word.load::<i32>() * 10 + warp]));
        when(warp.eq(3), || out.plus(lane().widen() * 4).store(word.load::<i32>()));
        sync_warp();
        when(elect(), || turns.nth(warp + 1).arrive());
    });
    assert_gives(&kernel, |lane| lane * 1000 + 123);
}

#[test]
fn registers_pass_between_warpgroups() {
    let kernel = Small::new(3 * WARPGROUP, |out, _| {
        branch(warp_index().lt(4), || shrink_registers(24), || grow_registers(240));
        when(warp_index().eq(11), || out.plus(lane().widen() * 4).store(lane()));
    });
    assert_gives(&kernel, |lane| lane);
}

#[test]
fn atomics_hand_out_each_ticket_once() {
    let kernel = Small::new(2 * WARP, |out, _| {
        when(thread_index().eq(0), || out.store(var(1)));
        sync_cta(2 * WARP);
        let ticket = out.fetch_add(1);
        when(ticket.lt(32), || out.plus(ticket.widen() * 4).store(ticket));
    });
    assert_gives(&kernel, |lane| if lane == 0 { 65 } else { lane });
}
