//! The warp that loads the tiles of a dense mask and bias.

use rapt_core::Operand;
use rapt_ptx::*;

use super::{Cta, Tiling};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::schedule::Unit;
use crate::kernels::tables::{Corner, TableTiles};
use crate::kernels::{Call, Structure};

pub struct Table {
    pub operand: Operand,
    pub tiles: TableTiles,
    /// The first consumer's ring; each has its own.
    pub ring: Ring,
}

impl Table {
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        tiling: Tiling,
    ) -> Vec<Self> {
        let tables = tiling.tables(structure).into_iter().map(|(operand, layout)| Self {
            operand,
            tiles: TableTiles::declare(parameters, operand, layout),
            ring: Ring::several(shared, tiling.consumers, tiling.table_stages, layout.bytes(), WARPS_PER_GROUP),
        });
        tables.collect()
    }

    fn fill(&self, slot: Vacant, corner: Corner) {
        self.tiles.load(slot.data, slot.full, corner);
        when(elect(), || slot.full.arrive_expecting(self.tiles.expected_bytes()));
        sync_warp();
    }
}

pub fn corner(unit: Unit, key: I32) -> Corner {
    Corner { sequence: unit.sequence(), head: unit.head(), query: unit.first_row(), key }
}

impl Cta<'_> {
    /// A warp's whole job.
    pub(super) fn load_tables(&self) {
        let senders = |index| Vec::from_iter(self.tables.iter().map(|table| table.ring.nth(var(index)).sender()));
        let senders: Vec<_> = (0..self.tiling.consumers as i32).map(senders).collect();
        self.tables.iter().for_each(|table| table.tiles.warm());
        await_earlier_grids();
        self.scheduler.board.each_tile(|tile| {
            let any = self.scheduler.unit(tile, 0);
            self.scheduler.walk(tile).each(any.uniform_first_key()..any.tile_key_end().uniform(), |key, _| {
                for (index, senders) in (0..).zip(&senders) {
                    let unit = self.scheduler.unit(tile, index);
                    when(key.ge(unit.uniform_key_start()) & key.lt(unit.key_end().uniform()), || {
                        for (table, sender) in self.tables.iter().zip(senders) {
                            let fill = || table.fill(sender.acquire(), corner(unit, key));
                            match unit.whole().filter(|_| table.operand == Operand::Mask) {
                                Some(whole) => when(!whole.cover(key, self.tiling.block_keys), fill),
                                None => fill(),
                            }
                        }
                    });
                }
            });
        });
        self.tables.iter().for_each(|table| table.tiles.finish());
    }
}
