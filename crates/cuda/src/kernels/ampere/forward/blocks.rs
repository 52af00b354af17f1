//! Bringing blocks of keys and values into shared memory while earlier ones are in use.

use std::ops::Range;

use rapt_core::Operand;
use rapt_ptx::*;

use super::Layout;
use crate::kernels::Call;
use crate::kernels::addressing::Rows;
use crate::kernels::ampere::loader::{Loader, Team};
use crate::kernels::ampere::{meet, reserve};
use crate::kernels::pages::{Listing, PageTable, PagedRows, Place};
use crate::kernels::schedule::Walk;
use crate::kernels::tiling::Part;

enum Route {
    Plain(Loader),
    Paged(PagedRows),
}

/// One tensor's columns of a stage.
struct Feed {
    part: Part,
    route: Route,
}

pub struct Blocks<'a> {
    layout: Layout<'a>,
    stages: Shared,
    /// What the scores need, and what only the output does.
    keys: Vec<Feed>,
    values: Vec<Feed>,
    table: Option<PageTable>,
}

/// A block that has arrived.
pub struct Block<'a> {
    pub first_key: I32,
    /// Where its stage starts.
    pub stage: Shared,
    /// Every warp calls this once, when it is done with the keys and before it reads the values.
    pub turn_to_values: &'a dyn Fn(),
}

impl<'a> Blocks<'a> {
    pub fn declare(parameters: &mut Parameters<Call>, shared: &mut SharedMemory, layout: Layout<'a>) -> Self {
        let Layout { structure, tiling } = layout;
        let mut feed = |part: Part| Feed {
            route: match structure.paging {
                None => Route::Plain(Loader::of(parameters, structure, part.operand, part.width)),
                Some(_) => Route::Paged(PagedRows::declare(parameters, part.operand, part.shape, part.width)),
            },
            part,
        };
        let values =
            Part { operand: Operand::V, shape: layout.v(), width: structure.v_width, offset: layout.v_offset() as i32 };
        Self {
            layout,
            stages: reserve(shared, tiling.stages * layout.stage_bytes()),
            keys: tiling.parts(structure, layout.k(), [Operand::V, Operand::K]).into_iter().map(&mut feed).collect(),
            values: (!structure.is_latent()).then(|| feed(values)).into_iter().collect(),
            table: structure.paging.map(|_| PageTable::declare(parameters, structure)),
        }
    }

    /// The parts of a block's keys.
    pub fn parts(&self) -> impl Iterator<Item = &Part> {
        self.keys.iter().map(|feed| &feed.part)
    }

    /// Runs `body` on the blocks of `keys`, which start at one. Copies that were started earlier have landed by then.
    pub fn each(&self, rows: Rows, keys: Range<I32>, walk: Walk, body: impl FnOnce(Block)) {
        let (tiling, threads) = (self.layout.tiling, self.layout.threads());
        let after = |first_key: I32| walk.after(first_key, keys.end);
        let first_key = var(keys.start);
        let stream = Stream::open(self, Rows { count: keys.end, ..rows }, first_key);
        let (next_key, offset) = (after(first_key), var(0));
        let is_staggered = tiling.stages == 1 && !self.values.is_empty();
        let load_next = |stage: Shared| {
            when(next_key.lt(keys.end), || stream.load_block(stage, next_key, after, !is_staggered));
        };
        stream.load_block(self.stages, first_key, |_| next_key, !is_staggered);
        repeat(|exit| {
            let stage = self.stages.plus(offset);
            meet(threads);
            if tiling.stages == 2 {
                offset.set(offset ^ self.layout.stage_bytes() as i32);
                load_next(self.stages.plus(offset));
            } else if is_staggered {
                stream.load(&self.values, &stream.values, stage, first_key);
            }
            let turn_to_values = || {
                if is_staggered {
                    meet(threads);
                    load_next(stage);
                }
            };
            body(Block { first_key, stage, turn_to_values: &turn_to_values });
            if tiling.stages == 1 && !is_staggered {
                sync_cta(threads);
                load_next(stage);
            }
            exit.when(next_key.ge(keys.end));
            first_key.set(next_key);
            next_key.set(after(first_key));
        });
    }

    /// The rows of a block that each warp copies from pages.
    fn paged_rows(&self) -> u32 {
        let (keys, warps) = (self.layout.tiling.block_keys, self.layout.threads() / WARP);
        (8..=keys).step_by(8).find(|rows| rows * warps >= keys && keys.is_multiple_of(*rows)).unwrap_or(keys)
    }
}

/// Where a tile's keys lie.
struct Stream<'a> {
    blocks: &'a Blocks<'a>,
    rows: Rows,
    /// The first row of each feed that is not paged.
    keys: Vec<Global>,
    values: Vec<Global>,
    /// The lane's row of the block being loaded, and of the next. The table is read a block ahead.
    pages: Option<(Place, Listing)>,
}

impl<'a> Stream<'a> {
    fn open(blocks: &'a Blocks, rows: Rows, first_key: I32) -> Self {
        let starts = |feeds: &[Feed]| {
            let start =
                |feed: &Feed| if let Route::Plain(loader) = &feed.route { Some(loader.start(rows)) } else { None };
            feeds.iter().filter_map(start).collect()
        };
        let mut stream = Self { blocks, rows, keys: starts(&blocks.keys), values: starts(&blocks.values), pages: None };
        let unknown = || Place { page: Reg::undefined(), row: Reg::undefined(), is_bad: Reg::undefined() };
        stream.pages = blocks.table.as_ref().map(|table| (unknown(), stream.look_up(table, first_key).copy()));
        stream
    }

    /// Starts copying a block's keys, and perhaps its values. `after` gives the block that will follow.
    fn load_block(&self, stage: Shared, first_key: I32, after: impl Fn(I32) -> I32, with_values: bool) {
        if let Some((table, (place, listing))) = self.blocks.table.as_ref().zip(self.pages) {
            let found = table.check(self.rows, listing);
            place.page.set(found.page);
            place.row.set(found.row);
            place.is_bad.set(found.is_bad);
            listing.set(self.look_up(table, after(first_key)));
        }
        self.load(&self.blocks.keys, &self.keys, stage, first_key);
        if with_values {
            self.load(&self.blocks.values, &self.values, stage, first_key);
        }
    }

    fn load(&self, feeds: &[Feed], starts: &[Global], stage: Shared, first_key: I32) {
        let (layout, end) = (self.blocks.layout, self.rows.count);
        for (index, Feed { part, route }) in feeds.iter().enumerate() {
            let to = stage.plus(part.offset);
            let tile = part.shape.at(&to);
            match route {
                Route::Plain(loader) => loader.load(Team::cta(layout.threads()), tile, starts[index], first_key, end),
                Route::Paged(paged) => {
                    let (first, (place, _)) = (self.first_paged_row(), self.pages.expect("pages have a table"));
                    when(first.lt(part.shape.rows as i32), || {
                        let rows = 0..self.blocks.paged_rows();
                        paged.copy_rows(tile.rows_from(first), self.rows.head, rows, place, end - first_key - first);
                    });
                }
            }
        }
    }

    fn look_up(&self, table: &PageTable, first_key: I32) -> Listing {
        let own = self.first_paged_row() + lane().min(self.blocks.paged_rows() as i32 - 1);
        let last = self.blocks.layout.tiling.block_keys as i32 - 1;
        table.look_up(self.rows, first_key.min(self.rows.count) + own.min(last))
    }

    fn first_paged_row(&self) -> I32 {
        warp_index() * self.blocks.paged_rows() as i32
    }
}
