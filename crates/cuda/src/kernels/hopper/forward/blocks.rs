//! The warps that load blocks of keys and of values, from contiguous memory or from pages.

use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::*;

use super::{Cta, Tiling};
use crate::kernels::addressing::{Rows, Tiles};
use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::pages::{POISON, PageTable, PagedRows, Paging, Place};
use crate::kernels::schedule::{Unit, Walk};
use crate::kernels::tiling::Part;
use crate::kernels::{Call, Structure};

/// A ring of blocks, and where they come from.
pub struct Blocks {
    pub ring: Ring,
    pub shape: TileShape,
    route: Route,
}

/// The tensors that make up a block, each with the offset of its first panel.
enum Route {
    /// One thread copies whole blocks.
    Contiguous(Vec<(Tiles, i32)>),
    /// Each lane copies a run of rows.
    Runs(PageTable, Vec<(Tiles, i32)>),
    /// Each lane finds every 32nd row.
    Rows(PageTable, Vec<(PagedRows, i32)>),
}

impl Blocks {
    /// The keys' and, unless the two share their buffers, the values'.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        tiling: Tiling,
    ) -> (Self, Option<Self>) {
        let (shapes, crew) = (tiling.shapes(structure), tiling.crew(structure));
        let mut declare = |shape: TileShape, parts: Vec<Part>, readers: u32| Self {
            ring: Ring::new(shared, tiling.stages, shape.bytes(), readers * WARPS_PER_GROUP),
            shape,
            route: Route::declare(parameters, structure, parts),
        };
        let key_readers = if structure.is_latent() { crew.consumers } else { tiling.consumers };
        let keys = declare(shapes.k, tiling.parts(structure, shapes.k, [Operand::V, Operand::K]), key_readers);
        let values = vec![Part { operand: Operand::V, shape: shapes.v, width: structure.v_width, offset: 0 }];
        (keys, (!structure.is_latent()).then(|| declare(shapes.v, values, crew.consumers)))
    }

    /// Makes a block that has just been awaited visible to the tensor cores.
    pub fn admit(&self) {
        if let Route::Rows(..) = self.route {
            publish_shared();
        }
    }

    /// Readies one thread to fill the ring, and returns the function that loads the block at some key.
    fn contiguous_loader(&self) -> impl Fn(Rows, I32) {
        let Route::Contiguous(parts) = &self.route else { unreachable!("pages are loaded by whole warps") };
        let sender = self.ring.sender();
        parts.iter().for_each(|(tiles, _)| tiles.warm());
        move |keys, first_key| {
            let slot = sender.acquire();
            slot.full.arrive_expecting(self.shape.bytes());
            parts.iter().for_each(|(tiles, offset)| tiles.load(slot.data.plus(*offset), slot.full, keys, first_key));
        }
    }

    /// Has each lane copy its run of the block. Runs without a key become zero, and those of bad pages NaN.
    fn copy_runs(&self, parts: &[(Tiles, i32)], slot: Vacant, keys: Rows, first_key: I32, place: Place) {
        let (run_rows, row_bytes) = (parts[0].0.box_rows(), self.shape.row_bytes() as i32);
        let (first_row, run_bytes) = (lane() * run_rows, run_rows * row_bytes);
        let (is_run, keys_left) = (first_row.lt(self.shape.rows as i32), keys.count - first_key - first_row);
        let is_copied = is_run & keys_left.gt(0) & !place.is_bad;
        when(is_copied, || {
            let rows = Rows { entry: place.page, head: keys.head, start: place.row, count: keys_left };
            for (tiles, offset) in parts {
                tiles.load(slot.data.plus(first_row * row_bytes + *offset), slot.full, rows, var(0));
            }
        });
        let (copied, missing) = (is_copied.ballot(), (is_run & !is_copied).ballot());
        rarely(missing.gt(0), || {
            let fillers = (place.is_bad & keys_left.gt(0)).select(POISON, 0);
            repeat(|exit| {
                let run: I32 = ((missing ^ (missing - 1)) >> 1).count_ones().cast();
                let (filler, start) = (fillers.in_lane(run), slot.data.plus(run * run_bytes + lane() * CHUNK_BYTES));
                for_each(0, run_bytes, WARP as i32 * CHUNK_BYTES, |offset| {
                    for panel in (0..self.shape.bytes() as i32).step_by(self.shape.panel_bytes() as usize) {
                        start.plus(offset + panel).store_all(&[filler; 4]);
                    }
                });
                missing.set(missing & (missing - 1));
                exit.when(missing.eq(0));
            });
            publish_shared();
            sync_warp();
        });
        when(elect(), || {
            slot.full.arrive_expecting(copied.count_ones() * run_bytes.cast::<u32>() * self.shape.panels())
        });
    }
}

impl Route {
    fn declare(parameters: &mut Parameters<Call>, structure: &Structure, parts: Vec<Part>) -> Self {
        let table = structure.paging.map(|paging| (paging, PageTable::declare(parameters, structure)));
        let parts = parts.into_iter();
        match table {
            None => Self::Contiguous(
                parts.map(|part| (Tiles::declare(parameters, part.operand, part.shape), part.offset)).collect(),
            ),
            Some((Paging::Runs, table)) => {
                let runs = parts.map(|Part { operand, shape, offset, .. }| {
                    let rows = move |call: &Call| longest_run(call.problem().capacity(Operand::K).page, shape.rows);
                    (Tiles::declare_in_runs(parameters, operand, shape, rows), offset)
                });
                Self::Runs(table, runs.collect())
            }
            Some((Paging::Rows, table)) => {
                let rows = parts.map(|Part { operand, shape, width, offset }| {
                    (PagedRows::declare(parameters, operand, shape, width), offset)
                });
                Self::Rows(table, rows.collect())
            }
        }
    }
}

/// The most rows that neither a page's end nor a block's ever cuts.
fn longest_run(page: usize, block: u32) -> u32 {
    (8..=block)
        .rev()
        .step_by(8)
        .find(|&rows| block.is_multiple_of(rows) && page.is_multiple_of(rows as usize))
        .unwrap_or(8)
}

impl Cta<'_> {
    /// The job of a thread that loads all of a CTA's only tile from contiguous memory, in the order of its use.
    /// The copy engine would otherwise keep the first product waiting behind later blocks.
    pub(super) fn load_in_order(&self) {
        let [k, v] = [Some(&self.k), self.v.as_ref()].map(|blocks| blocks.map(Blocks::contiguous_loader));
        self.load_queries(|unit, walk| {
            let (start, keys) = (unit.first_key(), self.keys_of(unit));
            move || {
                k.iter().for_each(|load| when(start.lt(keys.count), || load(keys, start)));
                walk.each(start..keys.count, |first_key, next_key| {
                    k.iter().for_each(|load| when(next_key.lt(keys.count), || load(keys, next_key)));
                    v.iter().for_each(|load| load(keys, first_key));
                })
            }
        });
    }

    /// One thread's whole job. The one that `paces` tells the scheduler how far it has got.
    pub(super) fn load_contiguous(&self, blocks: &[&Blocks], paces: bool) {
        let loaders: Vec<_> = blocks.iter().map(|blocks| blocks.contiguous_loader()).collect();
        self.scheduler.board.each_tile_alone(|tile| {
            let (unit, walk) = (self.scheduler.unit(tile, 0), self.scheduler.walk(tile).alone());
            let (first_key, keys) = (unit.first_key(), self.keys_of(unit));
            await_earlier_grids();
            self.each_load(walk, first_key..keys.count, var(paces), |first_key, _| {
                loaders.iter().for_each(|load| load(keys, first_key));
            });
        });
    }

    /// Likewise, for a whole warp.
    pub(super) fn load_paged(&self, blocks: &Blocks, paces: bool) {
        match &blocks.route {
            Route::Contiguous(_) => unreachable!("contiguous keys are loaded by one thread"),
            Route::Runs(table, parts) => {
                when(elect(), || parts.iter().for_each(|(tiles, _)| tiles.warm()));
                let rows = [(lane() * parts[0].0.box_rows()).min(blocks.shape.rows as i32 - 1)];
                self.load_pages(blocks, table, paces, &rows, |slot, keys, first_key, places| {
                    blocks.copy_runs(parts, slot, keys, first_key, places[0]);
                });
            }
            Route::Rows(table, parts) => {
                let first_rows = (0..blocks.shape.rows).step_by(WARP as usize);
                let last_row = blocks.shape.rows as i32 - 1;
                let rows: Vec<_> = first_rows.clone().map(|first| (lane() + first as i32).min(last_row)).collect();
                self.load_pages(blocks, table, paces, &rows, |slot, keys, first_key, places| {
                    for (first_row, &place) in first_rows.zip(places) {
                        for (rows, offset) in parts {
                            let start = slot.data.plus(*offset);
                            rows.copy(rows.shape.at(&start), keys.head, first_row, place, keys.count - first_key);
                        }
                    }
                    slot.full.count_copies();
                    slot.hand_over();
                });
                await_copies();
            }
        }
    }

    /// Has `copy` fill a slot for each block, given the places of the lane's `rows`. It looks them up a block ahead.
    fn load_pages(
        &self,
        blocks: &Blocks,
        table: &PageTable,
        paces: bool,
        rows: &[I32],
        copy: impl FnOnce(Vacant, Rows, I32, &[Place]),
    ) {
        let sender = blocks.ring.sender();
        await_earlier_grids();
        self.scheduler.board.each_tile(|tile| {
            let (unit, paces) = (self.scheduler.unit(tile, 0), lane().eq(0) & paces);
            let (first_key, keys) = (unit.uniform_first_key(), self.keys_of(unit));
            let keys = Rows { entry: unit.sequence(), count: keys.count.uniform(), ..keys };
            let look_up = |first_key: I32| rows.iter().map(move |&row| table.look_up(keys, first_key + row));
            let load = || {
                let listings: Vec<_> = look_up(first_key).collect();
                self.each_load(self.scheduler.walk(tile), first_key..keys.count, paces, |first_key, next_key| {
                    let places: Vec<_> = listings.iter().map(|listing| table.check(keys, listing.copy())).collect();
                    let next = look_up(next_key);
                    listings.iter().zip(next).for_each(|(listing, next)| listing.set(next));
                    copy(sender.acquire(), keys, first_key, &places);
                    sync_warp();
                });
            };
            branch(keys.count.gt(first_key), load, || when(paces, || self.scheduler.loading_tile(var(0))));
        });
    }

    /// Keys that no unit sees are not worth their bandwidth.
    fn keys_of(&self, unit: Unit) -> Rows {
        let rows = Rows::of(self.structure.keys, unit.sequence(), unit.kv_head(), unit.keys());
        Rows { count: unit.tile_key_end(), ..rows }
    }

    fn each_load(&self, walk: Walk, keys: Range<I32>, paces: Pred, load: impl FnOnce(I32, I32)) {
        when(paces, || self.scheduler.loading_tile(keys.end - keys.start));
        walk.each(keys.clone(), |first_key, next_key| {
            when(paces, || self.scheduler.loading_block(keys.end - first_key, keys.end - next_key));
            load(first_key, next_key);
        });
    }
}
