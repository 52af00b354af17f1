//! Small kernels with one fault each.

use rapt_ptx::*;

use crate::{Small, assert_reports};

#[track_caller]
fn assert_kernel_reports(threads: u32, body: impl FnOnce(Global, &mut SharedMemory), phrases: &[&str]) {
    let kernel = Small::new(threads, body);
    assert_reports(|seed| kernel.run(seed), phrases);
}

#[test]
fn a_store_out_of_bounds() {
    let global = |out: Global, _: &mut _| out.plus((lane() + 1).widen() * 4).store(lane());
    assert_kernel_reports(
        WARP,
        global,
        &["out of bounds", "128 bytes into an allocation of 128", "CTA 0 warp 0 lane 31"],
    );
    let shared = |_, shared: &mut SharedMemory| shared.reserve(1024).plus(lane() * 64).store_all(&[lane()]);
    assert_kernel_reports(WARP, shared, &["out of bounds", "shared address", "lane 16", "Store"]);
}

#[test]
fn a_misaligned_vector() {
    assert_kernel_reports(WARP, |out, _| out.plus(4).store_all(&[lane(); 2]), &["misaligned", "multiple of 8"]);
}

#[test]
fn uninitialised_reads() {
    let report =
        |body: fn(Global, &mut SharedMemory), place| assert_kernel_reports(WARP, body, &["uninitialised", place]);
    report(|out, _| out.store(out.load::<i32>()), "global address");
    report(|out, shared| out.store(shared.reserve(4).load::<i32>()), "shared address");
    report(|out, _| out.store(var(I32::undefined())), "register");
    let partly_defined = |out: Global, _: &mut _| {
        let value = I32::undefined();
        when(lane().lt(7), || value.set(1));
        out.store(value);
    };
    report(partly_defined, "lane 7");
}

#[test]
fn a_missing_barrier_between_warps() {
    let body = |out: Global, shared: &mut SharedMemory| {
        let word = shared.reserve(4);
        when(thread_index().eq(0), || word.store_all(&[lane()]));
        sync_cta(2 * WARP);
        branch(warp_index().eq(0), || out.store(word.load::<i32>()), || word.store_all(&[lane()]));
    };
    assert_kernel_reports(2 * WARP, body, &["race", "warp 0", "warp 1", "Load", "Store"]);
}

#[test]
fn a_slot_released_while_a_product_reads_it() {
    let body = |_, shared: &mut SharedMemory| {
        let shape = TileShape { rows: 64, columns: 16, swizzle: device::Swizzle::B32 };
        let start = shared.reserve(shape.bytes());
        let clear = || start.plus(thread_index() * 16).store_all(&[var(0); 4]);
        let zeros = Accumulator::undefined(16).map(|_, _, _| var(0.0)).round(ir::Half::F16);
        shape.at(&start).write(warp_index() * 16, &zeros);
        sync_cta(WARPGROUP);
        let product = multiply_transposed(ir::Half::F16, Lhs::Registers(&zeros), shape.at(&start), 64);
        sync_cta(WARPGROUP);
        clear();
        product.wait();
    };
    assert_kernel_reports(WARPGROUP, body, &["race", "after a wgmma"]);
}

#[test]
fn two_ctas_that_write_the_same_bytes() {
    let kernel = Small { ctas: 2, ..Small::new(WARP, |out, _| out.store(cta_index())) };
    assert_reports(|seed| kernel.run(seed), &["race", "CTA 0", "CTA 1", "also wrote"]);
}

#[test]
fn collective_instructions_that_some_threads_skip() {
    assert_kernel_reports(WARP, |_, _| when(lane().lt(8), sync_warp), &["divergence", "0x000000ff", "SyncWarp"]);
    let one_warp_short = |_, _: &mut _| when(warp_index().lt(3), || shrink_registers(24));
    assert_kernel_reports(WARPGROUP, one_warp_short, &["divergence", "warp 3", "SetRegisters"]);
}

#[test]
fn a_barrier_that_a_warp_never_reaches() {
    let body = |_, _: &mut _| when(warp_index().eq(1), || sync_cta(2 * WARP));
    assert_kernel_reports(2 * WARP, body, &["deadlock", "warp 1", "named barrier 0, which has 1 of 2 warps"]);
}

#[test]
fn a_wait_that_misses_its_phase() {
    let body = |_, shared: &mut SharedMemory| {
        let barrier = shared.barriers(&[16]);
        when(elect(), || shared.initialise_barriers());
        sync_warp();
        barrier.arrive();
        barrier.wait(0);
    };
    assert_kernel_reports(WARP, body, &["deadlock", "parity 0", "phase 2"]);
}

#[test]
fn more_registers_than_were_given_up() {
    let body = |_, _: &mut _| branch(warp_index().lt(4), || shrink_registers(32), || grow_registers(240));
    assert_kernel_reports(3 * WARPGROUP, body, &["deadlock", "240 registers"]);
}

#[test]
fn too_much_shared_memory() {
    assert_kernel_reports(WARP, |_, shared| _ = shared.reserve(227 * 1024), &["invalid", "the limit is 232448"]);
}

#[test]
fn a_loop_that_never_ends() {
    let report = Small::new(WARP, |_, _| repeat(|_| {})).run(0).unwrap_err();
    assert!(report.0.starts_with("runaway loop"), "{report}");
}
