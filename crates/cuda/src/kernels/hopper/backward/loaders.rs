//! The warps that claim tiles and keep the rings full.

use rapt_ptx::*;

use super::Cta;
use super::tiles::KeyTile;
use crate::kernels::hopper::Feed;
use crate::kernels::summary::{self, Summary};

impl Cta<'_> {
    /// The whole job of the scheduling warp.
    pub(super) fn schedule(&self) {
        await_earlier_grids();
        if let Some(solo) = &self.solo {
            let tables = solo.tables.sender();
            return self.scheduler.run(|tile| {
                when(tile.rank().uniform().eq(0), || solo.start_stream(self, tile, tables.acquire()));
            });
        }
        // A tile that was claimed long before it could start would hold up the tiles that follow it.
        let pace = self.pace.sender();
        let _free_from_the_start = pace.acquire();
        self.scheduler.run(|_| drop(pace.acquire()));
    }

    /// The whole job of the thread that loads. A tile's first unit has a free slot sooner than its keys and values.
    pub(super) fn load(&self) {
        let open = |feed: &'_ Feed| {
            feed.tiles.warm();
            feed.ring.sender()
        };
        let (units, out) = (open(&self.q), self.solo.as_ref().map(|solo| open(&solo.out)));
        let mut by_keys: Vec<_> = self.v.iter().chain([&self.k]).map(|feed| (&feed.tiles, open(feed))).collect();
        if self.sweep.key_slots > 1 && !self.sweep.holds[1] {
            by_keys.reverse();
        }
        self.dout.warm();
        await_earlier_grids();
        self.scheduler.each_tile_alone(|tile| {
            let steps = tile.steps();
            for_each(0, steps.max(1), 1, |index| {
                if !self.sweep.is_solo {
                    when(index.eq((steps - 1 - self.lead).max(0)), || self.pace.signal_free());
                }
                when(index.lt(steps), || self.load_unit(tile, index, units.acquire(), out.as_ref()));
                when(index.eq(0), || {
                    by_keys
                        .iter()
                        .for_each(|(tiles, sender)| tiles.fill(sender.acquire(), tile.key_rows(), tile.first_key()));
                });
            });
        });
    }

    /// Loads the `index`th step's queries and rows of dO, and its summary or else the rows of out to make that from.
    fn load_unit(&self, tile: KeyTile, index: I32, slot: Vacant, out: Option<&Sender>) {
        let (step, q_bytes) = (tile.step(index), self.shapes.q.bytes());
        let rows = tile.query_rows(step);
        slot.full.arrive_expecting(q_bytes + self.shapes.dout.bytes() + summary::BYTES * u32::from(out.is_none()));
        self.q.tiles.load(slot.data, slot.full, rows, step.first_query);
        self.dout.load(slot.data.plus(q_bytes as i32), slot.full, rows, step.first_query);
        match self.solo.as_ref().zip(out) {
            Some((solo, out)) => when(tile.rank().eq(0), || solo.out.tiles.fill(out.acquire(), rows, step.first_query)),
            None => {
                let (to, from) = (Summary::nth(self.summaries, slot.index), self.ledger.entry(tile.entry(index)));
                load_bulk(to.0, from.summary(), summary::BYTES, slot.full);
            }
        }
    }
}
