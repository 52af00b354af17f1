//! Kernels whose threads copy for themselves, or send to a peer: whole, and with one step left out.

use rapt_ptx::*;

use crate::{SEEDS, Small, assert_reports};

/// Each of two CTAs sends its lanes' numbers to the other, and stores half of what it gets.
fn exchange(meets: bool, waits: bool) -> Small {
    let kernel = Small::new(WARP, |out, shared| {
        let (inbox, full) = (shared.reserve(8 * WARP).plus(lane() * 8), shared.barriers(&[1]));
        when(elect(), || shared.initialise_barriers());
        if meets {
            arrive_in_cluster();
            await_cluster();
        }
        Remote::new(inbox, full, cta_index() ^ 1).send(0, &[lane().cast(), cta_index().cast()]);
        when(elect(), || full.arrive_expecting(8 * WARP));
        if waits {
            full.wait(0);
        }
        let [number, sender] = inbox.load_all::<i32, 2>();
        when((lane() & 1).eq(sender), || out.plus(lane().widen() * 4).store(number + sender * 100));
    });
    Small { ctas: 2, cluster: 2, ..kernel }
}

#[test]
fn peers_exchange_values() {
    for seed in SEEDS {
        assert_eq!(exchange(true, true).run(seed), Ok((0..32).map(|lane| lane + lane % 2 * 100).collect()));
    }
    assert_reports(|seed| exchange(false, true).run(seed), &["race:|uninitialised read:", "mbarrier", "Send"]);
    assert_reports(|seed| exchange(true, false).run(seed), &["race:|uninitialised read:", "Load"]);
}

/// One warp copies the first half of each chunk of the buffer, and another writes the chunks back.
fn halve(counts_copies: bool) -> Small {
    Small::new(2 * WARP, |buffer, shared| {
        let (chunks, full) = (shared.reserve(4 * WARP), shared.barriers(&[1]));
        when(thread_index().eq(0), || shared.initialise_barriers());
        sync_cta(2 * WARP);
        let word = buffer.plus(lane().widen() * 4);
        let copy = || {
            word.store(lane() + 1);
            let offset = lane() * CHUNK_BYTES;
            when(lane().lt(8), || copy_chunk(chunks.plus(offset), buffer.plus(offset.widen()), 8));
            if counts_copies {
                full.count_copies();
            }
            when(elect(), || full.arrive());
            await_copies();
        };
        branch(warp_index().eq(0), copy, || {
            full.wait(0);
            word.store(chunks.plus(lane() * 4).load::<i32>());
        });
    })
}

#[test]
fn threads_copy_chunks_and_fill_them_with_zeros() {
    for seed in SEEDS {
        assert_eq!(halve(true).run(seed), Ok((0..32).map(|lane| if lane % 4 < 2 { lane + 1 } else { 0 }).collect()));
    }
    assert_reports(|seed| halve(false).run(seed), &["race", "after a copy of CTA 0 warp 0"]);
}
