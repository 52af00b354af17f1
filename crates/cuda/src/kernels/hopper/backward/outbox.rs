//! How gradients leave a CTA: warpgroups pack *parcels* into outboxes, and each outbox's courier sends them.

use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::ir::Half;
use rapt_ptx::*;

use super::Sweep;
use super::gradient::Gradient;
use super::record::KeyTile;
use crate::kernels::addressing::{Rows, Tiles};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::{Call, Structure};

pub struct Outbox {
    /// The first outbox. The courier "fills" its one slot by emptying it, or by fetching sums into it.
    pub ring: Ring,
    /// The first of those for dK and dV, if they have their own.
    pub staging: Option<Ring>,
    half: Half,
    panel: TileShape,
    /// The columns of dQ in each of a step's parcels.
    pub chunks: Vec<Range<u32>>,
    pub dq: Option<Gradient>,
    /// dK and dV, of those that are wanted.
    by_keys: Vec<Gradient>,
    /// How many of their panels make a parcel.
    key_panels: usize,
}

impl Outbox {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        sweep: Sweep,
    ) -> Self {
        let (shapes, bytes) = (sweep.shapes(structure), sweep.outbox_bytes(structure));
        let wanted =
            [(sweep.dq, Operand::DQ, shapes.q), (sweep.dk, Operand::DK, shapes.k), (sweep.dv, Operand::DV, shapes.v)];
        let [dq, dk, dv] = wanted.map(|(is_wanted, operand, shape)| {
            is_wanted.then(|| Gradient::declare(parameters, structure, operand, shapes.panel, shape.columns))
        });
        let key_bytes = if sweep.has_assistant { sweep.staged_panels * shapes.panel.bytes() } else { bytes };
        Self {
            ring: Ring::several(shared, Sweep::CONSUMERS, 1, bytes, WARPS_PER_GROUP),
            staging: sweep
                .has_assistant
                .then(|| Ring::several(shared, Sweep::CONSUMERS, 1, key_bytes, WARPS_PER_GROUP)),
            half: structure.half,
            panel: shapes.panel,
            chunks: sweep.chunks(structure),
            dq,
            by_keys: dk.into_iter().chain(dv).collect(),
            key_panels: (key_bytes / shapes.panel.bytes()) as usize,
        }
    }

    /// Whether the outboxes take whole steps in turn. Otherwise they take each step's chunks in turn.
    pub fn alternates(&self) -> bool {
        self.chunks.len() == 1
    }

    /// The outbox for the `chunk`th parcel of the step that has this [turn](KeyTile::turn).
    pub fn owner(&self, turn: I32, chunk: usize) -> I32 {
        if self.alternates() { turn & 1 } else { var(chunk as i32 & 1) }
    }

    /// Runs `body` on the chunks of that step that go through this outbox, or `otherwise` if none does.
    pub fn with_chunks(&self, outbox: I32, turn: I32, body: impl Fn(&[Range<u32>]), otherwise: impl FnOnce()) {
        let from = |first: usize| self.chunks[first..].iter().step_by(2).cloned().collect::<Vec<_>>();
        let second = || if self.alternates() { otherwise() } else { body(&from(1)) };
        branch(self.owner(turn, 0).eq(outbox), || body(&from(0)), second);
    }

    /// The panels in each of a consumer's parcels of dK and dV, each with its first column.
    pub fn key_parcels(&self) -> Vec<Vec<(&Tiles, u32)>> {
        let panels: Vec<_> = self.by_keys.iter().flat_map(|gradient| gradient.panels(0..gradient.columns)).collect();
        panels.chunks(self.key_panels).map(<[_]>::to_vec).collect()
    }

    /// Starts storing the 64 rows from `first` of these panels, each with its first column.
    pub fn store(&self, slot: Shared, panels: &[(&Tiles, u32)], rows: Rows, first: I32) {
        when(first.lt(rows.count), || {
            for (place, (tiles, column)) in self.places(slot).zip(panels) {
                tiles.store(self.panel.at(&place), rows, first, *column as i32);
            }
        });
    }

    /// The side of a warp whose rows start at `warp_row` in the `group`th computing warpgroup. It packs into the rings
    /// from `first` on.
    pub fn packer(&self, first: Ring, group: I32, warp_row: I32) -> Packer<'_> {
        Packer { outbox: self, slots: first.picker(), group, warp_row }
    }

    /// Where each panel of a parcel starts.
    fn places(&self, slot: Shared) -> impl Iterator<Item = Shared> {
        (0..).step_by(self.panel.bytes() as usize).map(move |offset| slot.plus(offset))
    }
}

/// A computing warp's side of the outboxes.
pub struct Packer<'a> {
    outbox: &'a Outbox,
    slots: Picker,
    pub group: I32,
    warp_row: I32,
}

impl Packer<'_> {
    /// Packs the tile's share of the sum of a chunk of dQ.
    pub fn pack_share(&self, outbox: I32, dq: &Accumulator) {
        self.pack(outbox, |slot| dq.dump(self.part(slot, dq)));
    }

    /// Packs the finished chunk of the `index`th step's dQ from `first_column` on, multiplied by `scale`.
    pub fn pack_total(&self, outbox: I32, dq: &Accumulator, first_column: u32, tile: KeyTile, index: I32, scale: F32) {
        let (gradient, step) = (self.outbox.dq.as_ref().expect("dq is wanted"), tile.step(index));
        let follows = tile.follows(index).any_in_warp();
        self.pack(outbox, |slot| {
            when(follows, || {
                dq.add_dumped(self.part(slot, dq));
                // Each warp's rows go where other warps' sums are.
                sync_some(self.group + 1, WARPGROUP);
            });
            dq.scale_rows([scale; 2]);
            let first_row = step.first_query + self.warp_row;
            self.write(slot, &gradient.write_or_split(dq, tile.query_rows(step), first_row, first_column));
        });
    }

    /// Packs the consumer's dK and dV, of those that are wanted, for the keys from `first_key` on.
    pub fn pack_keys(&self, sums: impl Iterator<Item = Accumulator>, tile: KeyTile, first_key: I32) {
        let gradients = self.outbox.by_keys.iter().zip(sums);
        let panels: Vec<_> = gradients
            .flat_map(|(gradient, sums)| gradient.write_or_split(&sums, tile.stored_rows(), first_key, 0))
            .collect();
        for panels in panels.chunks(self.outbox.key_panels) {
            self.pack(self.group, |slot| self.write(slot, panels));
        }
    }

    fn pack(&self, outbox: I32, write: impl FnOnce(Shared)) {
        let slot = self.slots.wait(outbox);
        write(*slot.data());
        sync_warp();
        slot.release();
    }

    /// Where the warp's rows of `sums` lie in `slot`.
    fn part(&self, slot: Shared, sums: &Accumulator) -> Shared {
        slot.plus(self.warp_row * (4 * sums.columns() as i32))
    }

    fn write(&self, slot: Shared, panels: &[Accumulator]) {
        for (place, panel) in self.outbox.places(slot).zip(panels) {
            TileShape { columns: panel.columns(), ..self.outbox.panel }
                .at(&place)
                .write_unpublished(self.warp_row, &panel.round(self.outbox.half));
        }
        publish_shared();
    }
}
