//! Turns a warp's products into the softmax's input.

use std::ops::Range;

use rapt_core::{BlockMap, Operand};
use rapt_ptx::*;

use super::Cta;
use super::tables::corner;
use crate::kernels::schedule::Unit;
use crate::kernels::scores::{Patch, ScoreBlock};
use crate::kernels::sparsity::stencils::Stencil;

/// With this many registers to spare after its entries, a block's lookups are started before its products are ready.
const ROOM_TO_FETCH: i32 = 48;

/// A warp's 16 rows of a unit.
pub struct WarpScores<'a> {
    cta: &'a Cta<'a>,
    unit: Unit,
    warp_row: I32,
    /// The warp's end of each table's ring, and the shift of the unit's tiles.
    tables: Vec<(&'a Receiver, I32)>,
    /// The unit's slab of stencils.
    slab: Option<I32>,
}

/// A block whose products are not ready yet.
pub struct Awaited<'a> {
    block: ScoreBlock<'a>,
    /// Where each table's tile will be.
    tiles: Vec<Shared>,
    /// Whether the masks keep all of it, if they are mapped.
    is_whole: Option<Pred>,
    /// Otherwise, the stencil of each 64 keys, with the first of those.
    stencils: Vec<(I32, Stencil)>,
}

impl<'a> WarpScores<'a> {
    pub fn new(cta: &'a Cta, receivers: &'a [Receiver], unit: Unit, warp_row: I32) -> Self {
        let shifts = cta.tables.iter().map(|table| table.tiles.shift(corner(unit, var(0))));
        let slab =
            cta.stencils.as_ref().map(|stencils| stencils.slab(unit.sequence(), unit.queries(), unit.first_row()));
        Self { cta, unit, warp_row, slab, tables: receivers.iter().zip(shifts).collect() }
    }

    /// The keys that position shows to every row of the warp.
    pub fn shared_keys(&self) -> Range<I32> {
        let sight = self.cta.scores.sight;
        let keys_of = |row: i32| self.unit.extent(sight).keys_of(self.unit.query_of(self.warp_row + row));
        (if sight.has_first_key() { keys_of(15).start.uniform() } else { var(0) })..keys_of(0).end.uniform()
    }

    /// Starts reading what the block at `first_key` needs.
    pub fn fetch(&self, first_key: I32, columns: u32) -> Awaited<'a> {
        let Cta { structure, tiling, scores, tables, .. } = self.cta;
        let tiles: Vec<_> = tables.iter().map(|_| Shared(Reg::undefined())).collect();
        let mut block = scores.block(self.patch(first_key), columns);
        for ((table, &tile), &(_, shift)) in tables.iter().zip(&tiles).zip(&self.tables) {
            block = block.supplied(table.operand, table.tiles.reader(tile, shift, [self.warp_row, var(0)], false));
        }
        let has_room = tiling.spare_registers(structure) >= ROOM_TO_FETCH + tiling.block_keys as i32 / 2;
        let is_whole = self.unit.whole().map(|whole| whole.cover(first_key, tiling.block_keys));
        if has_room || tiling.direct_entries(structure) > 0 {
            block = block.fetch(is_whole.is_none());
        }
        let stencils = is_whole.map_or(Vec::new(), |is_whole| self.fetch_stencils(first_key, columns, is_whole));
        Awaited { block, tiles, is_whole, stencils }
    }

    pub fn modify(&self, products: &Accumulator, awaited: Awaited, shared_keys: &Range<I32>) {
        let Awaited { block, tiles, is_whole, stencils } = awaited;
        let first_key = block.patch.first_column;
        self.with_tile(Operand::Bias, &tiles, || block.modify(products));
        match is_whole {
            None => self.with_tile(Operand::Mask, &tiles, || block.mask(products)),
            Some(is_whole) if !stencils.is_empty() => {
                when(!is_whole, || self.apply_stencils(products, &stencils, || block.mask(products)))
            }
            Some(is_whole) => when(!is_whole, || {
                let block =
                    if self.cta.tiling.direct_entries(self.cta.structure) > 0 { block.fetch(true) } else { block };
                self.with_tile(Operand::Mask, &tiles, || block.mask(products));
            }),
        }
        let mut is_cut = (first_key + products.columns() as i32).gt(shared_keys.end);
        if self.cta.scores.sight.has_first_key() {
            is_cut = is_cut | first_key.lt(shared_keys.start);
        }
        when(is_cut, || self.patch(first_key).hide(products));
    }

    fn fetch_stencils(&self, first_key: I32, columns: u32, is_whole: Pred) -> Vec<(I32, Stencil)> {
        let Some((source, slab)) = self.cta.stencils.as_ref().zip(self.slab) else { return Vec::new() };
        let keys = (0..columns as i32).step_by(BlockMap::SIDE).map(|further| first_key + further);
        let stencils: Vec<_> = keys.map(|key| (key, Stencil::undefined())).collect();
        when(!is_whole, || stencils.iter().for_each(|&(key, stencil)| source.fetch(slab, key, stencil)));
        stencils
    }

    fn apply_stencils(&self, products: &Accumulator, stencils: &[(I32, Stencil)], otherwise: impl FnOnce()) {
        let side = BlockMap::SIDE as u32;
        let is_unusable = stencils.iter().fold(var(false), |any, (_, stencil)| any | !stencil.is_usable());
        branch(is_unusable.any_in_warp(), otherwise, || {
            for (part, &(key, stencil)) in products.split(side).zip(stencils) {
                let whole = self.unit.whole().filter(|_| self.cta.tiling.block_keys > side);
                stencil.apply(&part, key, whole.map_or(var(false), |whole| whole.cover(key, side)));
            }
        });
    }

    /// Runs `read` while the block's tile of a table is there, if that passes through shared memory.
    fn with_tile(&self, operand: Operand, tiles: &[Shared], read: impl FnOnce()) {
        let Some(index) = self.cta.tables.iter().position(|table| table.operand == operand) else { return read() };
        let slot = self.tables[index].0.wait();
        tiles[index].0.set(slot.data().0);
        read();
        sync_warp();
        slot.release();
    }

    fn patch(&self, first_key: I32) -> Patch {
        self.unit.patch(self.cta.scores.sight, self.warp_row, first_key)
    }
}
