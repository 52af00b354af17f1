//! Which rows a CTA owns next, and which blocks stream past them.

use std::ops::Range;

use rapt_core::{Pass, Sequences, Span};
use rapt_ptx::*;

use super::source::Tokens;
use super::{Owner, Sweep};
use crate::kernels::addressing::Rows;
use crate::kernels::lengths::{Extent, Sight};
use crate::kernels::schedule::{self, Batch, Board, UNIT_ROWS, ragged, slabs};
use crate::kernels::sparsity::Sparsity;
use crate::kernels::{Call, Structure};

/// What a record says of the whole tile; each unit's first row and head follow.
const COMMON_BYTES: i32 = 48;

pub struct Scheduler {
    order: ragged::Order,
    batch: Batch,
    board: Board,
    sight: Sight,
    sparsity: Option<Sparsity>,
    /// How queries and keys are stored.
    sequences: [Sequences; 2],
    owner: Owner,
    pass: Pass,
    units: i32,
    block: i32,
}

/// A tile's record. Fields are read where they are needed, so that they hold no register between.
#[derive(Clone, Copy)]
pub struct Tile<'a> {
    scheduler: &'a Scheduler,
    record: Shared,
}

/// A block of streamed rows.
#[derive(Clone, Copy)]
pub struct Block {
    /// Their head: a key head if they are keys.
    pub head: I32,
    pub first: I32,
    /// Whether the masks keep all of its scores with the unit that asked, if they have maps.
    pub is_whole: Option<Pred>,
}

impl Scheduler {
    /// That of the call's `index`th sweep, for this many reading warps.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        sweep: &Sweep,
        index: usize,
        sight: Sight,
        readers: u32,
    ) -> Self {
        Self {
            order: ragged::Order::declare(parameters, structure, index),
            batch: Batch::declare(parameters, structure),
            board: Board::new(shared, 2, COMMON_BYTES as u32 + 16 * sweep.units, readers),
            sight,
            sparsity: Sparsity::declare(parameters, structure),
            sequences: [structure.queries, structure.keys],
            owner: sweep.owner,
            pass: sweep.pass,
            units: sweep.units as i32,
            block: sweep.block as i32,
        }
    }

    /// The scheduling warp's whole job. It draws the next tile when `posted` returns.
    pub fn run(&self, posted: impl FnOnce(Tile)) {
        let tiles = |queries, keys| Divisor::constant(self.units).divide_up(self.stream_units(queries, keys));
        self.board.fill(|poster| {
            self.order.each(&self.batch, tiles, |tile| {
                posted(Tile { scheduler: self, record: poster.post(|record| self.describe(&tile, *record)) });
            });
        });
    }

    pub fn each_tile(&self, body: impl FnOnce(Tile)) {
        self.board.each_tile(|record| body(Tile { scheduler: self, record: *record }));
    }

    fn stream_units(&self, queries: Span<I32>, keys: Span<I32>) -> I32 {
        match (self.owner, self.pass) {
            // Forward also writes the padding.
            (Owner::Queries, Pass::Forward) => slabs(queries.room) * self.batch.group.value,
            (Owner::Queries, Pass::Backward) => slabs(queries.len) * self.batch.group.value,
            (Owner::Keys, _) => slabs(keys.len),
        }
    }

    /// Each lane works out one of the tile's units. Either way round, the first tiles of a causal stream are its longest.
    fn describe(&self, &schedule::Tile { sequence, kv_head, rank, queries, keys }: &schedule::Tile, record: Shared) {
        let (index, extent) = (rank * self.units + lane().min(self.units - 1), self.sight.over(queries.len, keys.len));
        let (first, head) = match self.owner {
            Owner::Keys => (index * UNIT_ROWS, kv_head),
            Owner::Queries => {
                let index = self.stream_units(queries, keys) - 1 - index;
                let (slab, member) = self.batch.group.divide(index.max(0));
                (index.lt(0).select(queries.room, slab * UNIT_ROWS), kv_head * self.batch.group.value + member)
            }
        };
        let count = if self.owner == Owner::Keys { keys.len } else { queries.len };
        let last = (first + UNIT_ROWS).min(count) - 1;
        let (start, end) = (self.seen_by(extent, first.min(count)).start, self.seen_by(extent, last.max(0)).end);
        let sees = first.lt(count) & start.lt(end) & self.batch.group.value.gt(0);
        let end = sees.select(end, 0).reduce_quad(I32::max);
        let start = sees.select(start, end).reduce_quad(I32::min);
        when(lane().eq(0), || {
            record.store_all(&[end, start, kv_head, sequence]);
            record.plus(16).store_all(&[queries.start, queries.len, queries.room, keys.start]);
            record.plus(32).store_all(&[keys.len]);
        });
        when(lane().lt(self.units), || record.plus(lane() * 16 + COMMON_BYTES).store_all(&[first, head]));
    }

    /// The streamed rows that have a score with an own one.
    fn seen_by(&self, extent: Extent, own: I32) -> Range<I32> {
        if self.owner == Owner::Keys { extent.queries_of(own) } else { extent.keys_of(own) }
    }
}

impl Tile<'_> {
    /// From the first streamed row that any own row sees, to one past the last.
    pub fn seen(self) -> Range<I32> {
        self.word(1)..self.word(0)
    }

    pub fn has_blocks(self) -> Pred {
        self.seen().end.uniform().gt(0)
    }

    fn kv_head(self) -> I32 {
        self.word(2)
    }

    pub fn sequence(self) -> I32 {
        self.word(3)
    }

    pub fn queries(self) -> Span<I32> {
        Span { start: self.word(4), len: self.word(5), room: self.word(6) }
    }

    fn keys(self) -> Span<I32> {
        Span { start: self.word(7), len: self.word(8), room: self.word(8) }
    }

    /// Whether one of the sequence's lengths is out of range. It then has no keys.
    pub fn is_faulty(self) -> Pred {
        self.keys().start.lt(0)
    }

    pub fn extent(self) -> Extent {
        self.scheduler.sight.over(self.queries().len, self.keys().len)
    }

    /// A unit's first row, which may lie past the end.
    pub fn first_row(self, unit: I32) -> I32 {
        self.record.plus(unit * 16 + COMMON_BYTES).load()
    }

    /// A unit's head: a key head if its rows are keys.
    pub fn head(self, unit: I32) -> I32 {
        self.record.plus(unit * 16 + (COMMON_BYTES + 4)).load()
    }

    /// The streamed rows that all of 16 own rows from `first` see.
    pub fn seen_by_all(self, first: I32) -> Range<I32> {
        let seen = [first + 15, first].map(|own| self.scheduler.seen_by(self.extent(), own));
        seen[0].start..seen[1].end
    }

    /// All rows of a unit's head.
    pub fn own(self, unit: I32) -> Tokens {
        Tokens { rows: self.rows(self.scheduler.owner == Owner::Keys, self.head(unit)), first: var(0) }
    }

    /// The rows of a block's head that the tile sees.
    pub fn streamed(self, block: Block) -> Tokens {
        let (rows, seen) = (self.rows(self.scheduler.owner == Owner::Queries, block.head), self.seen());
        Tokens { rows: Rows { count: seen.end, ..rows }, first: seen.start }
    }

    /// Runs `body` on each streamed head.
    pub fn each_head(self, body: impl FnOnce(I32)) {
        let (kv_head, group) = (self.kv_head().uniform(), self.scheduler.batch.group.value);
        match self.scheduler.owner {
            Owner::Queries => body(kv_head),
            Owner::Keys => for_each(kv_head * group, (kv_head + 1) * group, 1, body),
        }
    }

    /// Runs `body` on each of a head's blocks that the maps do not hide from the whole tile; a consumer says its `unit`.
    /// Blocks lie at the same places whatever the tile, as batch invariance needs.
    pub fn each_block(self, head: I32, unit: Option<I32>, body: impl FnOnce(Block)) {
        let (Range { start, end }, block) = (self.seen(), self.scheduler.block);
        let (start, end) = (start.uniform() & -block, end.uniform());
        let Some(sparsity) = &self.scheduler.sparsity else {
            return for_each(start, end, block, |first| body(Block { head, first, is_whole: None }));
        };
        // Each lane looks one block up.
        for_each(start, end, WARP as i32 * block, |first| {
            let (own, [any, all]) = (first + lane() * block, [var(false), var(false)]);
            for_each(0, self.scheduler.units, 1, |member| {
                when(own.lt(end) & self.first_row(member).lt(self.own(member).rows.count), || {
                    let bits = self.look_up(sparsity, member, Block { head, first: own, is_whole: None });
                    any.set(any | bits[0]);
                    unit.into_iter().for_each(|unit| all.set(all | bits[1] & unit.eq(member)));
                });
            });
            sync_warp();
            let [any, all] = [any, all].map(Pred::ballot);
            repeat(|exit| {
                exit.when(any.eq(0));
                let index = lowest_bit(any);
                any.set(any & (any - 1));
                body(Block {
                    head,
                    first: first + index * block,
                    is_whole: Some((all >> index.cast::<u32>() & 1).eq(1)),
                });
            });
        });
    }

    /// Whether no block follows this one, unless maps make that hard to say.
    pub fn is_last(self, block: Block) -> Option<Pred> {
        let Scheduler { owner, batch, sparsity, .. } = self.scheduler;
        sparsity.is_none().then(|| {
            let ends_head = (block.first + self.scheduler.block).ge(self.seen().end);
            if *owner == Owner::Queries {
                ends_head
            } else {
                ends_head & (block.head + 1).eq((self.kv_head() + 1) * batch.group.value)
            }
        })
    }

    /// One number for a streamed row of any of the tile's heads.
    pub fn number(self, head: I32, token: I32) -> I32 {
        let group = self.scheduler.batch.group.value;
        if self.scheduler.owner == Owner::Keys { token * group + head - self.kv_head() * group } else { token }
    }

    /// A block that starts at the row with this number.
    pub fn numbered(self, number: I32) -> Block {
        let group = self.scheduler.batch.group;
        let (first, head) = match self.scheduler.owner {
            Owner::Queries => (number, self.kv_head()),
            Owner::Keys => {
                let (token, member) = group.divide(number);
                (token, self.kv_head() * group.value + member)
            }
        };
        Block { head, first, is_whole: None }
    }

    pub fn has_maps(self) -> bool {
        self.scheduler.sparsity.is_some()
    }

    /// Whether the masks may keep any of a unit's scores with a block, and whether they keep all.
    fn look_up(self, sparsity: &Sparsity, unit: I32, block: Block) -> [Pred; 2] {
        let (head, query, key) = match self.scheduler.owner {
            Owner::Queries => (self.head(unit), self.first_row(unit), block.first),
            Owner::Keys => (block.head, block.first, self.first_row(unit)),
        };
        let [slab, column] = [query, key].map(|index| index >> UNIT_ROWS.ilog2() as i32);
        let words = sparsity.blocks(self.sequence(), self.queries(), self.keys().len, head, slab).words(column >> 5);
        words.map(|word| (word >> (column & 31).cast::<u32>() & 1).eq(1))
    }

    fn rows(self, of_keys: bool, head: I32) -> Rows {
        let span = if of_keys { self.keys() } else { self.queries() };
        Rows::of(self.scheduler.sequences[usize::from(of_keys)], self.sequence(), head, span)
    }

    fn word(self, index: i32) -> I32 {
        self.record.plus(4 * index).load()
    }
}

/// The index of the lowest bit that is set.
pub fn lowest_bit(bits: U32) -> I32 {
    ((bits ^ (bits - 1)) >> 1).count_ones().cast()
}
