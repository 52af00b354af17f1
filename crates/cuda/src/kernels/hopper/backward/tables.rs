//! The rings that bring each step's entries of the bias and the mask.

use rapt_core::Operand;
use rapt_ptx::*;

use super::Sweep;
use super::record::{Flag, KeyTile};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::scores::Term;
use crate::kernels::tables::{Corner, TableTiles};
use crate::kernels::{Call, Structure};

/// Those that go through shared memory.
pub struct Tables(Vec<Table>);

struct Table {
    operand: Operand,
    tiles: TableTiles,
    ring: Ring,
}

impl Tables {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        sweep: Sweep,
    ) -> Self {
        let tables = sweep.tables(structure).map(|(operand, layout)| Table {
            operand,
            tiles: TableTiles::declare(parameters, operand, layout),
            ring: Ring::new(shared, sweep.table_slots, layout.bytes(), sweep.sharers() * WARPS_PER_GROUP),
        });
        Self(tables.collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The loading warp's side.
    pub fn filler(&self, sweep: Sweep) -> Filler<'_> {
        self.0.iter().for_each(|table| table.tiles.warm());
        Filler {
            ends: self.0.iter().map(|table| (table, table.ring.sender())).collect(),
            slots: sweep.table_slots as i32,
            repeats: sweep.carries_bias.then(|| var(0)),
        }
    }

    /// The `group`th consumer's side.
    pub fn readers(&self, sweep: Sweep, group: I32) -> Readers<'_> {
        Readers(self.0.iter().map(|table| (table, sweep.own_slots(table.ring, group).receiver())).collect())
    }
}

pub struct Filler<'a> {
    ends: Vec<(&'a Table, Sender)>,
    slots: i32,
    /// If all steps of a run have the same bias, how many it has had. Once every slot holds that, none is loaded.
    repeats: Option<I32>,
}

impl Filler<'_> {
    pub fn fill(&self, tile: KeyTile, index: I32) {
        for (table, sender) in &self.ends {
            let is_needed = match table.operand {
                Operand::Mask => tile.stop(index).map(|stop| stop.is_masked()),
                _ => self.repeats.map(|repeats| repeats.lt(self.slots)),
            };
            let slot = sender.acquire();
            let fill = || {
                table.tiles.load(slot.data, slot.full, corner(tile, index));
                when(elect(), || slot.full.arrive_expecting(table.tiles.expected_bytes()));
            };
            match is_needed {
                Some(is_needed) => branch(is_needed.any_in_warp(), fill, || when(elect(), || slot.full.arrive())),
                None => fill(),
            }
            sync_warp();
        }
        self.repeats.iter().for_each(|&repeats| repeats.set(tile.is(Flag::EndsRun).select(0, repeats + 1)));
    }

    pub fn finish(&self) {
        self.ends.iter().for_each(|(table, _)| table.tiles.finish());
    }
}

pub struct Readers<'a>(Vec<(&'a Table, Receiver)>);

impl<'a> Readers<'a> {
    /// Waits for the next step's entries.
    pub fn wait(&self) -> Entries<'a> {
        Entries(self.0.iter().map(|(table, receiver)| (*table, receiver.wait())).collect())
    }
}

/// One step's.
pub struct Entries<'a>(Vec<(&'a Table, Filled)>);

impl Entries<'_> {
    /// Reads a table for the block that starts at this query and key of the `index`th step, if the table is here.
    pub fn supply(
        &self,
        operand: Operand,
        tile: KeyTile,
        index: I32,
        first: [I32; 2],
    ) -> Option<impl Fn(usize, usize) -> Term> {
        let (Table { tiles, .. }, slot) = self.0.iter().find(|(table, _)| table.operand == operand)?;
        Some(tiles.reader(*slot.data(), tiles.shift(corner(tile, index)), first, true))
    }

    pub fn release(self) {
        for (_, slot) in self.0 {
            sync_warp();
            slot.release();
        }
    }
}

fn corner(tile: KeyTile, index: I32) -> Corner {
    let step = tile.step(index);
    Corner { sequence: tile.sequence(), head: step.head, query: step.first_query, key: tile.first_key() }
}
