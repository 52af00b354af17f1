//! The threads that empty the outboxes.
//!
//! The tiles that visit a unit sum its dQ in the ledger, in float32: the first stores its share, the next ones add
//! theirs, and the last fetches the sum, adds its own and writes the result. So no pass is needed to clear the sums or
//! to round them. The unit's counter says how many tiles have been; a deterministic call adds in the order of ranks. In
//! a solo sweep one courier sends all the shares of a sum, and needs no counter.

use std::ops::Range;

use rapt_ptx::*;

use super::Cta;
use super::record::{Flag, KeyTile};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::summary::COLUMN_BYTES;

/// The thread that empties one outbox.
struct Courier<'a> {
    cta: &'a Cta<'a>,
    outbox: I32,
    sender: Sender,
    /// The outbox's only slot.
    slot: Vacant,
    /// The entry whose counter is to be raised once the latest stores have landed, or a negative number.
    owed: I32,
    /// What the next step's counter held a while ago. Looking ahead keeps a trip to memory out of the way.
    seen: I32,
    /// Its end of the ring of dS, if it stores that as the bias's gradient.
    ds: Option<Receiver>,
}

impl Cta<'_> {
    /// The whole job of that thread.
    pub(super) fn send(&self, outbox: I32) {
        let sender = self.outbox.ring.nth(outbox).sender();
        let ds = self.ds.filter(|_| self.mirror.is_some()).map(Ring::receiver);
        let courier = Courier { cta: self, outbox, slot: sender.acquire(), sender, owed: var(-1), seen: var(0), ds };

        let staging = self.outbox.staging.map(|ring| {
            let sender = ring.nth(outbox).sender();
            let slot = sender.acquire();
            slot.full.arrive();
            (sender, slot)
        });
        await_earlier_grids();
        self.scheduler.each_tile_alone(|tile| {
            if self.sweep.dq {
                courier.seen.set(0);
                for_each(0, tile.steps(), 1, |index| {
                    self.outbox.with_chunks(
                        outbox,
                        tile.turn(index),
                        |chunks| courier.send_step(tile, index, chunks),
                        || courier.pass_step(),
                    );
                });
                if self.scheduler.sum_mask.is_some() {
                    // Nobody fetches a stretch's last shares, and the next stretch stores over them.
                    when(tile.is(Flag::EndsStretch), await_stores);
                }
            }
            when(tile.is_taken_by(outbox), || {
                let first_key = tile.first_key() + outbox * if self.sweep.takes_turns { 0 } else { UNIT_ROWS };
                for panels in self.outbox.key_parcels() {
                    let store = |slot| self.outbox.store(slot, &panels, tile.stored_rows(), first_key);
                    match &staging {
                        Some((sender, slot)) => {
                            courier.settle();
                            dispatch(sender, store, || {});
                            slot.full.arrive();
                        }
                        None => {
                            courier.slot.full.arrive();
                            courier.settle();
                            dispatch(&courier.sender, store, || {});
                        }
                    }
                }
            });
            courier.settle();
        });
    }
}

impl Courier<'_> {
    /// Sends these chunks of the `index`th step's dQ.
    fn send_step(&self, tile: KeyTile, index: I32, chunks: &[Range<u32>]) {
        let (cta, Vacant { data, full, .. }) = (self.cta, &self.slot);
        let (entry, rank) = (tile.entry(index), tile.earlier_tiles(index));
        let bytes = |columns: &Range<u32>| columns.len() as u32 * COLUMN_BYTES;
        let look_ahead = |columns: &Range<u32>| {
            if Some(columns) == chunks.last() {
                self.look_ahead(tile, index);
            }
        };
        let add_to_sum = || {
            for columns in chunks {
                full.arrive();
                if *columns == chunks[0] {
                    self.settle();
                    self.mirror(tile, index);
                    self.await_tiles(entry, rank.min(cta.patience));
                }
                let send = |add| store_bulk(cta.ledger.entry(entry).sums(columns.start), *data, bytes(columns), add);
                dispatch(&self.sender, |_| branch(rank.eq(0), || send(false), || send(true)), || look_ahead(columns));
            }
            self.owed.set(entry);
        };
        let finish_sum = || {
            self.await_tiles(entry, rank);
            for columns in chunks {
                let fetch = || {
                    full.arrive_expecting(bytes(columns));
                    load_bulk(*data, cta.ledger.entry(entry).sums(columns.start), bytes(columns), *full);
                };
                branch(rank.eq(0), || full.arrive(), fetch);
                if *columns == chunks[0] {
                    self.settle();
                    self.mirror(tile, index);
                }
                let (panels, step) =
                    (cta.outbox.dq.as_ref().expect("dq is wanted").panels(columns.clone()), tile.step(index));
                let store = |slot| cta.outbox.store(slot, &panels, tile.query_rows(step), step.first_query);
                dispatch(&self.sender, store, || look_ahead(columns));
            }
        };
        branch(tile.is_shared(index), add_to_sum, finish_sum);
    }

    /// Follows the ring of dS through the other courier's step. Skipping slots, it could mistake one lap for another.
    fn pass_step(&self) {
        if let Some(ds) = &self.ds {
            self.settle();
            ds.wait().release_alone();
        }
    }

    fn mirror(&self, tile: KeyTile, index: I32) {
        let only = (!self.cta.outbox.alternates()).then_some(self.outbox);
        self.cta.mirror.iter().zip(&self.ds).for_each(|(mirror, ds)| mirror.store(tile, index, ds.wait(), only));
    }

    fn counter(&self, entry: I32) -> Global {
        let counter = self.cta.ledger.entry(entry).counter();
        if self.cta.outbox.alternates() { counter } else { counter.plus((self.outbox * 4).widen()) }
    }

    fn look_ahead(&self, tile: KeyTile, index: I32) {
        if !self.cta.sweep.is_solo {
            let next = index + (1 + i32::from(self.cta.outbox.alternates()));
            when(next.lt(tile.steps()), || {
                self.seen.set(0);
                when(tile.follows(next), || self.seen.set(self.counter(tile.entry(next)).read_count()));
            });
        }
    }

    /// Waits until `count` tiles have added to the entry's sum.
    fn await_tiles(&self, entry: I32, count: I32) {
        when(self.seen.lt(count), || {
            if self.cta.sweep.is_solo {
                await_stores();
                self.seen.set(i32::MAX);
            } else {
                // Never wait for others while they may be waiting for this thread.
                self.settle();
                self.counter(entry).await_count(count);
            }
        });
    }

    fn settle(&self) {
        if !self.cta.sweep.is_solo {
            when(self.owed.ge(0), || {
                await_stores();
                self.counter(self.owed).raise_count();
                self.owed.set(-1);
            });
        }
    }
}

/// Waits for a parcel, and then until the copies that `send` starts have emptied its slot.
fn dispatch(sender: &Sender, send: impl FnOnce(Shared), meanwhile: impl FnOnce()) {
    let slot = sender.acquire().data;
    send(slot);
    commit_stores();
    meanwhile();
    await_store_sources();
}
