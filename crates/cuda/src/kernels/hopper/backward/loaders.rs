//! The threads that keep the rings full.

use rapt_ptx::*;

use super::Cta;
use crate::kernels::summary;

impl Cta<'_> {
    /// The whole job of the warp that claims tiles, and loads their keys and values.
    pub(super) fn schedule(&self) {
        let feeds: Vec<_> = self.v.iter().chain([&self.k]).map(|feed| (&feed.tiles, feed.ring.sender())).collect();
        let pace = self.pace.sender();
        let _free_from_the_start = pace.acquire();
        self.scheduler.run(|tile| {
            when(elect(), || {
                let (rows, first) = (tile.key_rows(), tile.first_key());
                feeds.iter().for_each(|(tiles, _)| tiles.prefetch(rows, first));
                feeds.iter().for_each(|(tiles, sender)| tiles.fill(sender.acquire(), rows, first));
                // A tile that was claimed long before it could start would hold up the tiles that follow it.
                let _ = pace.acquire();
            });
            sync_warp();
        });
    }

    /// The whole job of the thread that loads each step's queries, rows of dO and summary.
    pub(super) fn load_units(&self) {
        let (sender, q_bytes) = (self.q.ring.sender(), self.shapes.q.bytes());
        await_earlier_grids();
        self.scheduler.each_tile_alone(|tile| {
            for_each(0, tile.steps(), 1, |index| {
                let step = tile.step(index);
                let rows = tile.query_rows(step);
                // Later tiles find the unit in the cache.
                when(tile.rank().eq(0), || {
                    [&self.q.tiles, &self.dout].into_iter().for_each(|tiles| tiles.prefetch(rows, step.first_query));
                });
                let slot = sender.acquire();
                slot.full.arrive_expecting(q_bytes + self.shapes.dout.bytes() + summary::BYTES);
                self.q.tiles.load(slot.data, slot.full, rows, step.first_query);
                self.dout.load(slot.data.plus(q_bytes as i32), slot.full, rows, step.first_query);
                let entry = self.ledger.entry(step.slab, step.head);
                load_bulk(self.summary_of(slot.index), entry.summary(), summary::BYTES, slot.full);
            });
            self.pace.signal_free();
        });
    }
}
