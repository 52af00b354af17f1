//! How gradients leave a CTA. There is an outbox for each consumer, whose courier sends what is packed into it.

use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::Sweep;
use super::gradient::Gradient;
use super::tiles::{KeyTile, Step};
use crate::kernels::addressing::{Rows, Tiles};
use crate::kernels::hopper::{WARPS_PER_GROUP, store_through};
use crate::kernels::{Call, Structure};

/// More columns of dQ at once would not fit in registers.
const WIDEST_CHUNK: u32 = 128;

pub struct Outbox {
    /// The first consumer's. The courier "fills" its one slot by emptying it, or by fetching sums into it.
    pub ring: Ring,
    /// As much room again, through which consumers store dK and dV, if an assistant has the outboxes.
    pub staging: Option<Shared>,
    half: Half,
    panel: TileShape,
    pub panels: u32,
    pub dq: Option<Gradient>,
    /// dK and dV, of those that are wanted.
    by_keys: Vec<Gradient>,
}

/// Deals out a CTA's steps to its consumers, from the first on.
pub struct Rota {
    consumers: i32,
    count: I32,
}

impl Rota {
    /// For one of `consumers`, which is a power of two.
    pub fn new(consumer: I32, consumers: u32) -> Self {
        Self { consumers: consumers as i32, count: consumer - 1 }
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
            is_wanted.then(|| Gradient::declare(parameters, structure, operand, shapes.panel, shape.columns))
        });
        let bytes = WARPS_PER_GROUP * sweep.outbox_panels * shapes.panel.bytes();
        Self {
            ring: Ring::several(shared, sweep.consumers, 1, bytes, WARPS_PER_GROUP),
            staging: sweep.has_assistant.then(|| shared.reserve(sweep.consumers * bytes)),
            half: structure.half,
            panel: shapes.panel,
            panels: sweep.outbox_panels,
            dq,
            by_keys: dk.into_iter().chain(dv).collect(),
        }
    }

    /// The side of the warp that packs the rows from `warp_row` into each slot of `ring`.
    pub fn packer(&self, ring: Ring, warp_row: I32) -> Packer<'_> {
        Packer { outbox: self, slots: ring.receiver(), warp_row }
    }

    /// The columns of dQ that go at once.
    pub fn query_chunks(&self) -> Vec<Range<u32>> {
        let (columns, width) =
            (self.dq.as_ref().map_or(0, |dq| dq.columns), (self.panels / 2 * self.panel.columns).min(WIDEST_CHUNK));
        (0..columns).step_by(width as usize).map(|first| first..columns.min(first + width)).collect()
    }

    /// The panels of dK and dV that are not written directly.
    pub fn key_panels(&self) -> Vec<(&Tiles, u32)> {
        self.by_keys.iter().flat_map(|gradient| gradient.panels(0..gradient.columns)).collect()
    }

    fn warp_bytes(&self) -> i32 {
        (self.panels * self.panel.bytes()) as i32
    }

    /// The part of `buffer` that belongs to the warp whose rows start at `warp_row`.
    fn part_at(&self, buffer: Shared, warp_row: I32) -> Shared {
        buffer.plus(warp_row * (self.warp_bytes() / 16))
    }

    /// Where each of a warp's panels starts.
    fn places(&self, part: Shared) -> impl Iterator<Item = Shared> {
        (0..).step_by(self.panel.bytes() as usize).map(move |offset| part.plus(offset))
    }

    /// Each warp's part of `slot`, with its index.
    pub fn each_part(&self, slot: Shared, body: impl FnOnce(Shared, I32)) {
        for_each(0, WARPS_PER_GROUP as i32, 1, |warp| body(slot.plus(warp * self.warp_bytes()), warp));
    }

    /// Starts storing the 64 rows from `first` of these panels, each with its first column.
    pub fn store(&self, slot: Shared, panels: &[(&Tiles, u32)], rows: Rows, first: I32) {
        self.each_part(slot, |part, warp| {
            let first = first + warp * 16;
            when(first.lt(rows.count), || {
                for (place, (tiles, column)) in self.places(part).zip(panels) {
                    tiles.store(self.panel.at(&place), rows, first, *column);
                }
            });
        });
    }
}

/// A computing warp's side of an outbox.
pub struct Packer<'a> {
    outbox: &'a Outbox,
    slots: Receiver,
    warp_row: I32,
}

impl Packer<'_> {
    /// Packs the tile's share of the step's dQ from `first_column` on, yet to be multiplied by `scale`.
    pub fn pack_queries(&self, dq: &Accumulator, first_column: u32, tile: KeyTile, step: Step, scale: F32) {
        let gradient = self.outbox.dq.as_ref().expect("dq is wanted");
        self.pack(|part| {
            let finish = || {
                when(tile.rank().gt(0), || dq.add_dumped(part));
                sync_warp();
                dq.scale_rows([scale; 2]);
                self.write(
                    part,
                    &gradient.write_or_split(dq, tile.query_rows(step), step.first_query + self.warp_row, first_column),
                );
            };
            branch(tile.is_last_at(step).any_in_warp(), finish, || dq.dump(part));
        });
    }

    /// Packs dK and dV, of those that are wanted, for the tile's keys from `group_row` on.
    pub fn pack_keys(&self, sums: impl Iterator<Item = Accumulator>, tile: KeyTile, group_row: I32) {
        let first_row = tile.first_key() + group_row + self.warp_row;
        let gradients = self.outbox.by_keys.iter().zip(sums);
        let panels: Vec<_> = gradients
            .flat_map(|(gradient, sums)| gradient.write_or_split(&sums, tile.key_rows(), first_row, 0))
            .collect();
        let Some(staging) = self.outbox.staging else {
            return panels
                .chunks(self.outbox.panels as usize)
                .for_each(|panels| self.pack(|part| self.write(part, panels)));
        };
        let (rows, buffer) = (tile.key_rows(), self.outbox.part_at(staging, group_row + self.warp_row));
        let parts: Vec<_> = self
            .outbox
            .key_panels()
            .into_iter()
            .zip(panels)
            .map(|((tiles, column), panel)| (tiles, column, panel))
            .collect();
        when(first_row.lt(rows.count).any_in_warp(), || {
            for parts in parts.chunks(self.outbox.panels as usize) {
                store_through(buffer, self.outbox.half, parts, rows, first_row);
            }
        });
    }

    fn pack(&self, write: impl FnOnce(Shared)) {
        let slot = self.slots.wait();
        write(self.outbox.part_at(*slot.data(), self.warp_row));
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
