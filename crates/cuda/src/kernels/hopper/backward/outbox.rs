//! How gradients leave a CTA. Each consumer packs them into its own outbox, and a thread of its own sends them.
//!
//! The tiles that visit a unit sum its dQ in the ledger, in float32: the first stores its share, the next ones add
//! theirs, and the last fetches the sum, adds its own and writes the result. So no pass is needed to clear the sums or
//! to round them. The unit's counter says how many tiles have been; a deterministic call adds in the order of ranks.

use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::tiles::{KeyTile, Step};
use super::{Cta, Sweep};
use crate::kernels::addressing::{Rows, Tiles};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Call, Structure};

/// The bytes of one column of a warp's float32 rows.
const COLUMN_BYTES: u32 = 16 * 4;
/// More columns of dQ at once would not fit in registers.
const WIDEST_CHUNK: u32 = 128;

pub struct Outbox {
    /// The first consumer's. The sending thread "fills" its one slot by emptying it, or by fetching sums into it.
    ring: Ring,
    half: Half,
    panel: TileShape,
    panels: u32,
    dq: Option<Gradient>,
    /// dK and dV, of those that are wanted.
    by_keys: Vec<Gradient>,
    /// How many tiles one that only adds waits for, at most.
    patience: I32,
}

struct Gradient {
    tiles: Tiles,
    columns: u32,
}

/// Deals out a CTA's steps to its consumers.
pub struct Turns {
    consumers: i32,
    count: I32,
}

impl Turns {
    /// For one of `consumers`, which is a power of two.
    pub fn new(consumer: I32, consumers: u32) -> Self {
        Self { consumers: consumers as i32, count: var(consumer) }
    }

    /// Whether the next step's dQ is this consumer's job.
    pub fn is_mine(&self) -> Pred {
        self.count.set(self.count + 1);
        (self.count & (self.consumers - 1)).eq(0)
    }
}

impl Outbox {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        sweep: Sweep,
    ) -> Self {
        let shapes = sweep.shapes(structure);
        let wanted =
            [(sweep.dq, Operand::DQ, shapes.q), (sweep.dk, Operand::DK, shapes.k), (sweep.dv, Operand::DV, shapes.v)];
        let [dq, dk, dv] = wanted.map(|(is_wanted, operand, shape)| {
            is_wanted
                .then(|| Gradient { tiles: Tiles::declare(parameters, operand, shapes.panel), columns: shape.columns })
        });
        let bytes = WARPS_PER_GROUP * sweep.outbox_panels * shapes.panel.bytes();
        Self {
            ring: Ring::several(shared, sweep.consumers, 1, bytes, WARPS_PER_GROUP),
            half: structure.half,
            panel: shapes.panel,
            panels: sweep.outbox_panels,
            dq,
            by_keys: dk.into_iter().chain(dv).collect(),
            patience: parameters.scalar(|call| if call.problem().deterministic { i32::MAX } else { 1 }),
        }
    }

    /// The side of the warp whose rows in `consumer` start at `warp_row`.
    pub fn packer(&self, consumer: I32, warp_row: I32) -> Packer<'_> {
        Packer { outbox: self, slots: self.ring.nth(consumer).receiver(), offset: warp_row * (self.warp_bytes() / 16) }
    }

    /// The columns of dQ that go at once.
    pub fn query_chunks(&self) -> Vec<Range<u32>> {
        let (columns, width) =
            (self.dq.as_ref().map_or(0, |dq| dq.columns), (self.panels / 2 * self.panel.columns).min(WIDEST_CHUNK));
        (0..columns).step_by(width as usize).map(|first| first..columns.min(first + width)).collect()
    }

    fn warp_bytes(&self) -> i32 {
        (self.panels * self.panel.bytes()) as i32
    }

    /// Where each of a warp's panels starts.
    fn places(&self, part: Shared) -> impl Iterator<Item = Shared> {
        (0..).step_by(self.panel.bytes() as usize).map(move |offset| part.plus(offset))
    }

    /// Each warp's part of `slot`, with its index.
    fn each_part(&self, slot: Shared, body: impl FnOnce(Shared, I32)) {
        for_each(0, WARPS_PER_GROUP as i32, 1, |warp| body(slot.plus(warp * self.warp_bytes()), warp));
    }

    /// Starts storing the 64 rows from `first` of these panels, each a gradient and a first column.
    fn store(&self, slot: Shared, panels: &[(&Gradient, u32)], rows: Rows, first: I32) {
        self.each_part(slot, |part, warp| {
            for (place, (gradient, column)) in self.places(part).zip(panels) {
                gradient.tiles.store(self.panel.at(&place), rows, first + warp * 16, *column);
            }
        });
    }

    fn panels_of<'a>(&self, gradient: &'a Gradient, columns: Range<u32>) -> impl Iterator<Item = (&'a Gradient, u32)> {
        columns.step_by(self.panel.columns as usize).map(move |column| (gradient, column))
    }
}

/// A computing warp's side of an outbox.
pub struct Packer<'a> {
    outbox: &'a Outbox,
    slots: Receiver,
    offset: I32,
}

impl Packer<'_> {
    /// Packs a chunk of the share of dQ that the tile of this `rank` has, yet to be multiplied by `scale`.
    pub fn pack_queries(&self, dq: &Accumulator, rank: I32, is_last: Pred, scale: F32) {
        self.pack(|part| {
            let finish = || {
                when(rank.gt(0), || dq.add_dumped(part));
                sync_warp();
                dq.scale_rows([scale; 2]);
                self.write(part, &dq.split(self.outbox.panel.columns).collect::<Vec<_>>());
            };
            branch(is_last, finish, || dq.dump(part));
        });
    }

    /// Packs dK and dV, of those that are wanted.
    pub fn pack_keys(&self, gradients: impl Iterator<Item = Accumulator>) {
        let panels: Vec<_> =
            gradients.flat_map(|sums| sums.split(self.outbox.panel.columns).collect::<Vec<_>>()).collect();
        panels.chunks(self.outbox.panels as usize).for_each(|panels| self.pack(|part| self.write(part, panels)));
    }

    fn pack(&self, write: impl FnOnce(Shared)) {
        let slot = self.slots.wait();
        write(slot.data().plus(self.offset));
        sync_warp();
        slot.release();
    }

    fn write(&self, part: Shared, panels: &[Accumulator]) {
        for (place, panel) in self.outbox.places(part).zip(panels) {
            TileShape { columns: panel.columns(), ..self.outbox.panel }
                .at(&place)
                .write_unpublished(var(0), &panel.round(self.outbox.half));
        }
        publish_shared();
    }
}

/// The thread that empties one consumer's outbox.
struct Courier<'a> {
    cta: &'a Cta<'a>,
    sender: Sender,
    /// The outbox's only slot.
    slot: Vacant,
}

impl Cta<'_> {
    /// The whole job of that thread.
    pub(super) fn send(&self, consumer: I32) {
        let (outbox, turns) = (&self.outbox, Turns::new(consumer, self.sweep.consumers));
        let sender = outbox.ring.nth(consumer).sender();
        let courier = Courier { cta: self, slot: sender.acquire(), sender };
        await_earlier_grids();
        self.scheduler.each_tile_alone(|tile| {
            if let Some(dq) = &outbox.dq {
                for_each(0, tile.steps(), 1, |index| {
                    when(turns.is_mine(), || {
                        let step = tile.step(index);
                        branch(
                            tile.is_last_at(step),
                            || courier.finish_sum(dq, tile, step),
                            || courier.add_to_sum(tile, step),
                        );
                    });
                });
            }
            let panels: Vec<_> =
                outbox.by_keys.iter().flat_map(|gradient| outbox.panels_of(gradient, 0..gradient.columns)).collect();
            for panels in panels.chunks(outbox.panels as usize) {
                courier.slot.full.arrive();
                courier.dispatch(|slot| {
                    outbox.store(slot, panels, tile.key_rows(), tile.first_key() + consumer * UNIT_ROWS)
                });
            }
        });
    }
}

impl Courier<'_> {
    fn add_to_sum(&self, tile: KeyTile, step: Step) {
        let outbox = &self.cta.outbox;
        for columns in outbox.query_chunks() {
            self.slot.full.arrive();
            if columns.start == 0 {
                self.await_tiles(step, tile.rank().min(outbox.patience));
            }
            self.dispatch(|slot| {
                let send =
                    |add| self.each_sum(slot, step, &columns, |part, sum, bytes| store_bulk(sum, part, bytes, add));
                branch(tile.rank().eq(0), || send(false), || send(true));
            });
        }
        await_stores();
        self.cta.ledger.entry(step.slab, step.head).counter().raise_count();
    }

    fn finish_sum(&self, dq: &Gradient, tile: KeyTile, step: Step) {
        let (outbox, Vacant { data, full, .. }) = (&self.cta.outbox, &self.slot);
        self.await_tiles(step, tile.rank());
        for columns in outbox.query_chunks() {
            let fetch = || {
                full.arrive_expecting(WARPS_PER_GROUP * columns.len() as u32 * COLUMN_BYTES);
                self.each_sum(*data, step, &columns, |part, sum, bytes| load_bulk(part, sum, bytes, *full));
            };
            branch(tile.rank().eq(0), || full.arrive(), fetch);
            let panels: Vec<_> = outbox.panels_of(dq, columns).collect();
            self.dispatch(|slot| outbox.store(slot, &panels, tile.query_rows(step), step.first_query));
        }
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
