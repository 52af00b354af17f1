//! How a CTA that has its tiles' units to itself summarises them, so that no kernel need run before it.
//!
//! The scheduling warp starts the summaries of the next tile's fresh units from their statistics. On a unit's first
//! visit its rows of out follow it into shared memory, and are multiplied with dO: by the assistant, a step ahead of
//! the consumers, or else by the first of those.

use rapt_core::Operand;
use rapt_ptx::*;

use super::record::{Field, Flag, KeyTile};
use super::{Cta, Sweep};
use crate::kernels::addressing::Tiles;
use crate::kernels::hopper::{Feed, WARPS_PER_GROUP};
use crate::kernels::summary::{Summariser, Summary, add_products};
use crate::kernels::{Call, Structure};

pub struct Solo<'a> {
    summariser: Summariser<'a>,
    pub out: Feed,
    /// A slot stands for the summaries of a stream's units or, along a band, of a tile's. It is filled once they are
    /// started.
    pub tables: Ring,
    /// Its slots are empty, and say that the next step's summary is complete.
    pub ready: Ring,
}

/// The fields of a tile's record that say where its summaries lie, and which are yet to be completed.
#[derive(Clone, Copy)]
pub struct Summaries {
    pub origin: I32,
    pub fresh_steps: I32,
}

impl Summaries {
    pub fn of(tile: KeyTile) -> Self {
        Self { origin: tile.get(Field::Origin).uniform(), fresh_steps: tile.get(Field::FreshSteps).uniform() }
    }
}

/// The side of the warps that complete summaries.
pub struct Writer<'a> {
    cta: &'a Cta<'a>,
    solo: &'a Solo<'a>,
    units: Receiver,
    out: Receiver,
    /// Where it waits for a table, and where it gives one back.
    tables: [Receiver; 2],
    ready: Sender,
    /// The thread's row of a unit, and which of the row's two it is.
    row: I32,
    twin: I32,
}

impl<'a> Solo<'a> {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &'a Structure,
        sweep: Sweep,
    ) -> Self {
        let shape = sweep.shapes(structure).dout;
        Self {
            summariser: Summariser::declare(parameters, structure),
            out: Feed {
                tiles: Tiles::declare(parameters, Operand::Out, shape),
                ring: Ring::new(shared, sweep.out_slots(), shape.bytes(), WARPS_PER_GROUP),
            },
            tables: Ring::new(
                shared,
                2 << u32::from(sweep.takes_turns),
                0,
                WARPS_PER_GROUP * if sweep.consumer_summarises() { sweep.sharers() } else { 1 },
            ),
            ready: Ring::written_by(WARPS_PER_GROUP, shared, 2, 0, sweep.sharers() * WARPS_PER_GROUP),
        }
    }

    /// Whether the tile has a table of its own to wait for, in a whole warp.
    pub(super) fn opens_table(tile: KeyTile) -> Pred {
        if tile.scheduler.sight.has_first_key() { var(true) } else { tile.get(Field::Rank).uniform().eq(0) }
    }

    /// Starts the summaries of a tile's fresh units, and zeroes the dQ that no tile will write, in a whole warp.
    pub(super) fn start_summaries(&self, cta: &Cta, tile: KeyTile, table: Vacant) {
        for_each(0, tile.get(Field::FreshSteps), 1, |index| {
            let (step, summary) = (tile.step(index), cta.summary_of(tile.get(Field::Origin) + index));
            let (rows, places) = (tile.query_rows(step), [lane(), lane() + WARP as i32]);
            let started =
                places.map(|place| (place, self.summariser.statistics(rows, step.first_query + place).start()));
            started.into_iter().for_each(|(place, row)| summary.write(place, &row));
            rarely(index.ge(tile.steps()), || {
                places.into_iter().for_each(|place| self.summariser.clear_dq(rows, step.first_query + place, 1))
            });
        });
        table.hand_over();
    }

    /// For a warp whose rows of a unit start at `warp_row`, in the `group`th computing warpgroup.
    pub(super) fn writer(&'a self, cta: &'a Cta<'a>, group: I32, warp_row: I32) -> Writer<'a> {
        let own = |ring| cta.sweep.own_slots(ring, group);
        Writer {
            cta,
            solo: self,
            units: own(cta.q.ring).receiver(),
            out: own(self.out.ring).receiver(),
            tables: [(); 2].map(|()| own(self.tables).receiver()),
            ready: own(self.ready).sender(),
            row: warp_row + (lane() >> 1),
            twin: lane() & 1,
        }
    }
}

impl Cta<'_> {
    /// The summary of the unit that has this number, in a solo sweep.
    pub(super) fn summary_of(&self, number: I32) -> Summary {
        Summary::nth(self.summaries, number & (2 * Sweep::SOLO_UNITS as i32 - 1))
    }
}

impl Writer<'_> {
    pub fn start_tile(&self, tile: KeyTile) {
        when(Solo::opens_table(tile), || drop(self.tables[0].wait()));
    }

    /// Consumers have read a tile's summaries once its last dS is here.
    pub fn end_tile(&self, tile: KeyTile) {
        let closes_table = tile.is(Flag::EndsStretch).any_in_warp() | tile.scheduler.sight.has_first_key();
        when(closes_table, || self.tables[1].wait().release());
    }

    /// Completes the summary of the tile's `index`th step, if there is such a step and it needs that.
    pub fn prepare(&self, tile: KeyTile, index: I32) {
        let complete = || {
            let (shapes, unit, out) = (self.cta.shapes, self.units.wait(), self.out.wait());
            let product = self.product([*out.data(), unit.data().plus(shapes.q.bytes() as i32)]);
            sync_warp();
            out.release();
            when(self.twin.eq(0), || {
                let summary = self.cta.summary_of(tile.get(Field::Origin) + index);
                summary.write(self.row, &self.solo.summariser.finish(summary.row(self.row), product));
            });
            self.ready.acquire().hand_over();
        };
        let is_fresh = index.lt(tile.get(Field::FreshSteps).uniform());
        when(index.lt(tile.steps().uniform()), || branch(is_fresh, complete, || self.units.skip()));
    }

    /// The product of the thread's row of two tiles. Both have one layout, with zeros for padding, so the order of a
    /// row's vectors does not matter; this one keeps neighbouring threads in different banks.
    fn product(&self, tiles: [Shared; 2]) -> F32 {
        let shape = self.cta.shapes.dout;
        let (start, row_bytes) = (self.row * shape.row_bytes() as i32, shape.row_bytes() as i32);
        let first = (start >> 7) * 32 + self.twin * 16;
        let offsets = (0..row_bytes).step_by(32).map(|offset| start + ((first + offset) & (row_bytes - 1)));
        let panels = |offset: I32| (0..shape.panels()).map(move |panel| offset + (panel * shape.panel_bytes()) as i32);
        let vectors = offsets.flat_map(panels).map(|offset| tiles.map(|tile| tile.plus(offset).load_all()));
        let shares = vectors.map(|vectors| add_products(self.cta.structure.half, vectors, var(0.0)));
        let share = shares.reduce(|a, b| a + b).expect("rows have columns");
        share + share.in_lane(lane() ^ 1)
    }
}
