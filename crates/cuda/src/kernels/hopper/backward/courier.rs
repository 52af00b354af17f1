//! The threads that empty the outboxes.
//!
//! The tiles that visit a unit sum its dQ in the ledger, in float32: the first stores its share, the next ones add
//! theirs, and the last fetches the sum, adds its own and writes the result. So no pass is needed to clear the sums or
//! to round them. The unit's counter says how many tiles have been; a deterministic call adds in the order of ranks.

use std::ops::Range;

use rapt_ptx::*;

use super::Cta;
use super::gradient::Gradient;
use super::outbox::Rota;
use super::tiles::{KeyTile, Step};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::schedule::UNIT_ROWS;

/// The bytes of one column of a warp's float32 rows.
const COLUMN_BYTES: u32 = 16 * 4;

/// The thread that empties one outbox.
struct Courier<'a> {
    cta: &'a Cta<'a>,
    sender: Sender,
    /// The outbox's only slot.
    slot: Vacant,
    /// The counter to raise once the latest stores have landed, or zero.
    owed: Global,
}

impl Cta<'_> {
    /// The whole job of that thread.
    pub(super) fn send(&self, consumer: I32) {
        let (outbox, rota) = (&self.outbox, Rota::new(consumer, self.sweep.consumers));
        let sender = outbox.ring.nth(consumer).sender();
        let courier = Courier { cta: self, slot: sender.acquire(), sender, owed: Global(var(0)) };
        await_earlier_grids();
        self.scheduler.each_tile_alone(|tile| {
            if let Some(dq) = &outbox.dq {
                for_each(0, tile.steps(), 1, |index| {
                    when(rota.is_mine(), || {
                        let step = tile.step(index);
                        branch(
                            tile.is_last_at(step),
                            || courier.finish_sum(dq, tile, step),
                            || courier.add_to_sum(tile, step),
                        );
                    });
                });
            }
            let panels = if outbox.staging.is_some() { Vec::new() } else { outbox.key_panels() };
            for panels in panels.chunks(outbox.panels as usize) {
                courier.offer();
                courier.dispatch(|slot| {
                    outbox.store(slot, panels, tile.key_rows(), tile.first_key() + consumer * UNIT_ROWS)
                });
            }
            courier.settle();
        });
    }
}

impl Courier<'_> {
    fn add_to_sum(&self, tile: KeyTile, step: Step) {
        let outbox = &self.cta.outbox;
        for columns in outbox.query_chunks() {
            self.offer();
            if columns.start == 0 {
                self.await_tiles(step, tile.rank().min(self.cta.patience));
            }
            self.dispatch(|slot| {
                let send =
                    |add| self.each_sum(slot, step, &columns, |part, sum, bytes| store_bulk(sum, part, bytes, add));
                branch(tile.rank().eq(0), || send(false), || send(true));
            });
        }
        self.owed.0.set(self.cta.ledger.entry(step.slab, step.head).counter().0);
    }

    fn finish_sum(&self, dq: &Gradient, tile: KeyTile, step: Step) {
        let (outbox, Vacant { data, full, .. }) = (&self.cta.outbox, &self.slot);
        when(tile.rank().gt(0), || {
            // Never wait for others while they may be waiting for this thread.
            self.settle();
            self.await_tiles(step, tile.rank());
        });
        for columns in outbox.query_chunks() {
            let fetch = || {
                full.arrive_expecting(WARPS_PER_GROUP * columns.len() as u32 * COLUMN_BYTES);
                self.each_sum(*data, step, &columns, |part, sum, bytes| load_bulk(part, sum, bytes, *full));
            };
            branch(tile.rank().eq(0), || self.offer(), fetch);
            let panels = dq.panels(columns);
            self.dispatch(|slot| outbox.store(slot, &panels, tile.query_rows(step), step.first_query));
        }
    }

    /// Hands the empty slot to the consumer, who need not wait for the latest stores to land.
    fn offer(&self) {
        self.slot.full.arrive();
        self.settle();
    }

    fn settle(&self) {
        when(self.owed.0.gt(0), || {
            await_stores();
            self.owed.raise_count();
            self.owed.0.set(0);
        });
    }

    fn await_tiles(&self, step: Step, count: I32) {
        when(count.gt(0), || self.cta.ledger.entry(step.slab, step.head).counter().await_count(count));
    }

    /// Runs `copy` on each warp's part of the slot, its place in the ledger, and its bytes.
    fn each_sum(&self, slot: Shared, step: Step, columns: &Range<u32>, copy: impl FnOnce(Shared, Global, u32)) {
        let sums = self.cta.ledger.entry(step.slab, step.head).sums();
        let (start, bytes) = (columns.start * WARPS_PER_GROUP * COLUMN_BYTES, columns.len() as u32 * COLUMN_BYTES);
        self.cta
            .outbox
            .each_part(slot, |part, warp| copy(part, sums.plus((warp * bytes as i32 + start as i32).widen()), bytes));
    }

    /// Waits for the consumer to pack, and then until the copies that `send` starts have emptied the slot.
    fn dispatch(&self, send: impl FnOnce(Shared)) {
        send(self.sender.acquire().data);
        commit_stores();
        await_store_sources();
    }
}
