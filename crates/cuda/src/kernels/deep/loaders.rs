//! The first warpgroup: a warp that schedules tiles and loads their own rows, one for each ring, and one for the notes.

use std::ops::Range;

use rapt_ptx::*;

use super::source::is_gathered;
use super::sweep::depth;
use super::tiles::Tile;
use super::{Cta, split};

impl Cta<'_> {
    /// The whole job of the `warp`th of those warps.
    pub(super) fn produce(&self, warp: I32) {
        when(warp.eq(0), || self.schedule());
        for ring in 0..self.rings.len() {
            when(warp.eq(1 + ring as i32), || self.load_pieces(ring));
        }
        self.notes.iter().for_each(|notes| when(warp.eq(3), || notes.write(self)));
        is_gathered(self.structure, self.sweep).then(await_copies);
    }

    fn schedule(&self) {
        let (structure, sweep) = (self.structure, self.sweep);
        let sender = self.resident.map(Ring::sender);
        let bytes = match split::has_raw_queries(structure) {
            true => sweep.units * sweep.shape(structure, true, 2 * depth(structure, 0)).bytes(),
            false => sweep.resident_bytes(structure),
        };
        self.scheduler.run(|tile| {
            let Some(sender) = &sender else { return };
            when(tile.has_blocks(), || {
                self.fill(sender.acquire(), bytes, |slot| {
                    for side in (0..2).filter(|&side| sweep.has_dots(side)) {
                        self.load_own(
                            slot,
                            sweep.resident_offset(structure, side),
                            tile,
                            side,
                            0..depth(structure, side),
                        );
                    }
                });
            });
        });
    }

    fn load_pieces(&self, ring: usize) {
        let (structure, sweep, sender) = (self.structure, self.sweep, self.rings[ring].sender());
        let load_block = |tile: Tile, block| {
            let tokens = tile.streamed(block);
            for piece in sweep.pieces(structure, ring) {
                let (source, columns) = (self.streamed(piece.side), piece.columns.len() as u32);
                self.fill(sender.acquire(), sweep.piece_bytes(structure, &piece), |slot| {
                    source.load(
                        &source.terms(&slot.data, 0, columns),
                        slot.full,
                        tokens,
                        block.first,
                        piece.columns.clone(),
                    );
                    if piece.has_own {
                        self.load_own(
                            slot,
                            sweep.tile_bytes(structure, false, columns),
                            tile,
                            piece.side,
                            piece.columns,
                        );
                    }
                });
            }
        };
        self.scheduler
            .each_tile(|tile| tile.each_head(|head| tile.each_block(head, None, |block| load_block(tile, block))));
    }

    /// Starts copying these columns of each unit's rows, from `offset` in the slot on.
    fn load_own(&self, slot: &Vacant, offset: u32, tile: Tile, side: usize, columns: Range<u32>) {
        let (source, count) = (self.own(side), columns.len() as u32);
        for_each(0, self.sweep.units as i32, 1, |unit| {
            let offset = unit * self.sweep.tile_bytes(self.structure, true, count) as i32 + offset as i32;
            // A copy must have a row in the sequence, so a unit past the end gets the last one. Nothing of it is stored.
            let tokens = tile.own(unit);
            let first = tile.first_row(unit).min(tokens.rows.count - 1);
            source.load(&source.terms(&slot.data, offset, count), slot.full, tokens, first, columns);
        });
    }

    /// Hands a slot to its readers once the `bytes` that `load` asks for have landed.
    fn fill(&self, slot: Vacant, bytes: u32, load: impl FnOnce(&Vacant)) {
        if is_gathered(self.structure, self.sweep) {
            load(&slot);
            slot.full.count_copies();
            slot.hand_over();
        } else {
            when(elect(), || slot.full.arrive_expecting(bytes));
            load(&slot);
            sync_warp();
        }
    }
}
