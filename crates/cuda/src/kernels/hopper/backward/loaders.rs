//! The warps that claim tiles and keep the rings full.

use rapt_ptx::*;

use super::Cta;
use super::record::{Field, KeyTile};
use super::solo::Solo;
use crate::kernels::hopper::Feed;
use crate::kernels::summary::{self, Summary};

impl Cta<'_> {
    /// The whole job of the scheduling warp.
    pub(super) fn schedule(&self) {
        await_earlier_grids();
        if let Some(solo) = &self.solo {
            let tables = solo.tables.sender();
            return self.scheduler.run(|tile| {
                when(Solo::opens_table(tile), || solo.start_summaries(self, tile, tables.acquire()));
            });
        }
        // A tile that was claimed long before it could start would hold up the tiles that follow it.
        let pace = self.pace.sender();
        let _free_from_the_start = pace.acquire();
        self.scheduler.run(|_| drop(pace.acquire()));
    }

    /// The whole job of the warp that loads. Only tables need more than one of its threads.
    pub(super) fn load(&self) {
        if self.tables.is_empty() {
            return when(elect(), || self.load_tiles(|work| work(), |body| self.scheduler.each_tile_alone(body)));
        }
        let alone = |work: &dyn Fn()| {
            when(elect(), work);
            sync_warp();
        };
        self.load_tiles(alone, |body| self.scheduler.each_tile(body));
    }

    /// `alone` runs work in one thread. A tile's first unit has a free slot sooner than its keys and values.
    fn load_tiles(&self, alone: impl Fn(&dyn Fn()), each_tile: impl FnOnce(&dyn Fn(KeyTile))) {
        let open = |feed: &'_ Feed| {
            feed.tiles.warm();
            feed.ring.sender()
        };
        let (units, out) = (open(&self.q), self.solo.as_ref().map(|solo| open(&solo.out)));
        let mut by_keys: Vec<_> = self.v.iter().chain([&self.k]).map(|feed| (&feed.tiles, open(feed))).collect();
        if self.sweep.key_slots > 1 && !self.sweep.holds[1] {
            by_keys.reverse();
        }
        let (tables, follow) =
            (self.tables.filler(self.sweep), self.scheduler.itinerary.as_ref().map(|it| it.follower()));
        // The ring that is further ahead comes free first.
        let leads_with_tables = self.sweep.table_slots >= self.sweep.stages;
        self.dout.warm();
        await_earlier_grids();
        each_tile(&|tile| {
            let steps = tile.steps();
            for_each(0, steps.max(1), 1, |index| {
                let load_tables = |now: bool| now.then(|| when(index.lt(steps), || tables.fill(tile, index)));
                load_tables(leads_with_tables);
                alone(&|| {
                    if !self.sweep.is_solo {
                        when(index.eq((steps - 1 - self.lead).max(0)), || self.pace.signal_free());
                    }
                    follow.iter().for_each(|follow| follow(tile, index));
                    when(index.lt(steps), || self.load_unit(tile, index, units.acquire(), out.as_ref()));
                    when(index.eq(0), || {
                        for (tiles, sender) in &by_keys {
                            tiles.fill(sender.acquire(), tile.key_rows(), tile.first_key());
                        }
                    });
                });
                load_tables(!leads_with_tables);
            });
        });
        tables.finish();
    }

    /// Loads the `index`th step's queries and rows of dO, and its summary or else the rows of out to make that from.
    fn load_unit(&self, tile: KeyTile, index: I32, slot: Vacant, out: Option<&Sender>) {
        let (step, q_bytes) = (tile.step(index), self.shapes.q.bytes());
        let rows = tile.query_rows(step);
        slot.full.arrive_expecting(q_bytes + self.shapes.dout.bytes() + summary::BYTES * u32::from(out.is_none()));
        self.q.tiles.load(slot.data, slot.full, rows, step.first_query);
        self.dout.load(slot.data.plus(q_bytes as i32), slot.full, rows, step.first_query);
        match self.solo.as_ref().zip(out) {
            Some((solo, out)) => when(index.lt(tile.get(Field::FreshSteps)), || {
                solo.out.tiles.fill(out.acquire(), rows, step.first_query)
            }),
            None => {
                let (to, from) = (Summary::nth(self.summaries, slot.index), self.ledger.entry(tile.entry(index)));
                load_bulk(to.0, from.summary(), summary::BYTES, slot.full);
            }
        }
    }
}
