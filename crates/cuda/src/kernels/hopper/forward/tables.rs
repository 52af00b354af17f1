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
    /// 1 for each of the sequences and the heads along which it varies, and otherwise 0.
    varies: [I32; 2],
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
            varies: [0, 1]
                .map(|axis| parameters.scalar(move |call| i32::from(call.tensor(operand).1.strides[axis] != 0))),
            ring: Ring::several(shared, tiling.consumers, tiling.table_stages, layout.bytes(), WARPS_PER_GROUP),
        });
        tables.collect()
    }

    fn fill(&self, slot: Vacant, corner: Corner, history: Option<&History>) {
        let fill = || {
            self.tiles.load(slot.data, slot.full, corner);
            when(elect(), || slot.full.arrive_expecting(self.tiles.expected_bytes()));
        };
        match history {
            None => fill(),
            Some(history) => {
                let place = [corner.sequence * self.varies[0], corner.head * self.varies[1], corner.query, corner.key];
                branch(history.note(place), || when(elect(), || slot.full.arrive()), fill);
            }
        }
        sync_warp();
    }
}

/// Which tile a ring was last filled with, and how often in a row. Each of four lanes keeps a coordinate.
struct History {
    coordinate: I32,
    repeats: I32,
    slots: i32,
}

impl History {
    /// Notes the next tile, and says whether every slot holds it already.
    fn note(&self, place: [I32; 4]) -> Pred {
        let own = (1..4).fold(place[0], |own, axis| lane().eq(axis).select(place[axis as usize], own));
        let is_new = (!own.eq(self.coordinate)).any_in_warp();
        self.repeats.set(is_new.select(0, (self.repeats + 1).min(self.slots)));
        self.coordinate.set(own);
        self.repeats.eq(self.slots)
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
        // Where each unit is a tile, a CTA may see the same part of a shared bias every time.
        let history = (self.tiling.residents > 2).then(|| History {
            coordinate: var(-1),
            repeats: var(0),
            slots: self.tiling.table_stages as i32,
        });
        self.tables.iter().for_each(|table| table.tiles.warm());
        await_earlier_grids();
        self.scheduler.board.each_tile(|tile| {
            let any = self.scheduler.unit(tile, 0);
            self.scheduler.walk(tile).each(any.uniform_first_key()..any.tile_key_end().uniform(), |key, _| {
                for (index, senders) in (0..).zip(&senders) {
                    let unit = self.scheduler.unit(tile, index);
                    when(key.ge(unit.uniform_key_start()) & key.lt(unit.key_end().uniform()), || {
                        for (table, sender) in self.tables.iter().zip(senders) {
                            let fill = || {
                                table.fill(
                                    sender.acquire(),
                                    corner(unit, key),
                                    history.as_ref().filter(|_| table.operand == Operand::Bias),
                                )
                            };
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
