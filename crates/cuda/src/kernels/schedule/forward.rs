//! The warp that works out a forward CTA's tiles, and describes their units on the board.

use std::ops::Range;

use rapt_core::{Span, Storage};
use rapt_ptx::*;

use super::marks::{Marks, Sheet, Sieve};
use super::packing::{Arrangement, Packer};
use super::pieces::{Cutter, Piece, SEGMENT_KEYS, quotient_up};
use super::unit::{Fields, Form};
use super::{Batch, Board, Lockstep, Poster, Tile, UNIT_ROWS, Unit, Walk, dense, ragged};
use crate::kernels::lengths::Sight;
use crate::kernels::partial::Partials;
use crate::kernels::sparsity::Sparsity;
use crate::kernels::{Call, Structure};

/// A loader asks for the next tile when it has this many blocks left, which covers the wait for a ticket.
const NOTICE_BLOCKS: i32 = 3;
/// Where the keys of a unit that has none start: past all others.
const NOWHERE: i32 = 1 << 30;
/// Tiles that the scheduler may have announced at once.
const LOOKAHEAD: u32 = 3;

/// Whether several CTAs share a tile's keys, and where their partials meet. Any but `Never` also packs heads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Split {
    /// Every tile is whole, and every unit has one head.
    Never,
    /// Each tile has a cluster of this many CTAs, which may be 1.
    Cluster(u32),
    /// Long tiles are cut on the device, into about this many pieces for each CTA; with 0, none is.
    Workspace(u32),
}

/// What a scheduler needs to know of its kernel.
#[derive(Clone, Copy)]
pub struct Division {
    /// Units in a tile.
    pub units: u32,
    pub block_keys: u32,
    pub split: Split,
}

impl Division {
    /// The shared memory that the board takes outside the header.
    pub fn board_bytes(self, structure: &Structure) -> u32 {
        Some(self.depth() * self.tile_bytes(structure)).filter(|&bytes| bytes >= SharedMemory::ALIGNMENT).unwrap_or(0)
    }

    /// A cluster has one tile, and the record that says so.
    fn depth(self) -> u32 {
        if let Split::Cluster(_) = self.split { 2 } else { LOOKAHEAD }
    }

    fn form(self, structure: &Structure) -> Form {
        let has_marks = !structure.maps.is_empty();
        let has_starts = has_marks || structure.has_first_key();
        Form { is_long: self.split != Split::Never, has_starts, has_marks }
    }

    fn tile_bytes(self, structure: &Structure) -> u32 {
        let form = self.form(structure);
        let bytes = self.units * form.bytes() + if form.has_marks { Marks::BYTES } else { 0 };
        // The header's room is then needed for barriers.
        let leaves_header = self.units > 1 && (form.has_starts || structure.table_routes.iter().next().is_some());
        if leaves_header { bytes.max(SharedMemory::ALIGNMENT.div_ceil(16 * self.depth()) * 16) } else { bytes }
    }
}

enum Order {
    Dense(dense::Order),
    Ragged(ragged::Order),
}

enum Splitter {
    Never,
    /// With the cluster's size.
    Cluster(Divisor),
    Workspace {
        cutter: Cutter,
        partials: Partials,
        in_segments: bool,
    },
}

pub struct Scheduler {
    order: Order,
    batch: Batch,
    sight: Sight,
    sparsity: Option<Sparsity>,
    units: i32,
    block_keys: i32,
    packer: Option<Packer>,
    splitter: Splitter,
    /// Where tiles are drawn as late as possible, it completes a phase when the loader nears a tile's end.
    notice: Option<Barrier>,
    form: Form,
    pub board: Board,
}

impl Scheduler {
    /// A scheduler that runs a few tiles ahead of its `readers`, which are warps.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        division: Division,
        readers: u32,
    ) -> Self {
        let split = division.split;
        let draws_late = matches!(split, Split::Workspace(_)) || split == Split::Never && !structure.maps.is_empty();
        let notice = draws_late.then(|| shared.barriers(&[1]));
        let board = Board::new(shared, division.depth(), division.tile_bytes(structure), readers);
        Self { notice, ..Self::posting_on(board, parameters, structure, division) }
    }

    /// A scheduler that all `threads` of the CTA run together.
    pub fn declare_in_step(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        division: Division,
        threads: u32,
    ) -> Self {
        let lockstep = Lockstep::new(shared, threads);
        let board = Board::InStep(lockstep, shared.reserve(division.tile_bytes(structure)));
        let scheduler = Self::posting_on(board, parameters, structure, division);
        match scheduler.order {
            Order::Ragged(order) => Self { order: Order::Ragged(order.in_step(lockstep)), ..scheduler },
            Order::Dense(_) => scheduler,
        }
    }

    fn posting_on(board: Board, parameters: &mut Parameters<Call>, structure: &Structure, division: Division) -> Self {
        let Division { units, block_keys, split } = division;
        let (is_dense, splitter) = match split {
            Split::Never => (structure.has_known_tiles(), Splitter::Never),
            Split::Cluster(_) => (
                structure.queries.storage == Storage::Batched,
                Splitter::Cluster(parameters.divisor(|call| call.grid(0).cluster() as i32)),
            ),
            Split::Workspace(_) => {
                let cutter = Cutter::declare(parameters, structure, block_keys);
                let partials = Partials::declare(parameters, structure.v_width, units);
                (false, Splitter::Workspace { cutter, partials, in_segments: structure.batch_invariant })
            }
        };
        let is_paired = structure.has_diagonal() && split == Split::Never;
        Self {
            order: match is_dense {
                true => Order::Dense(dense::Order::declare(parameters, structure, is_paired)),
                false => Order::Ragged(ragged::Order::declare(parameters, structure, 0)),
            },
            batch: Batch::declare(parameters, structure),
            sight: Sight::declare(parameters, structure),
            sparsity: Sparsity::declare(parameters, structure),
            units: units as i32,
            block_keys: block_keys as i32,
            packer: (split != Split::Never).then(|| Packer::declare(parameters, structure)),
            notice: None,
            splitter,
            form: division.form(structure),
            board,
        }
    }

    /// One of the units of the tile announced at `tile`.
    pub fn unit(&self, tile: &Shared, index: impl Value<i32>) -> Unit {
        Unit::at(self.record(tile, var(index)), self.form)
    }

    /// The walk through that tile, for a whole warp.
    pub fn walk(&self, tile: &Shared) -> Walk {
        Walk { block_keys: self.block_keys, needed: self.form.has_marks.then(|| self.needed(tile)), is_alone: false }
    }

    /// One thread calls this before it loads a tile's keys, and [`Scheduler::loading_block`] for each block.
    pub fn loading_tile(&self, keys: I32) {
        self.give_notice(|| keys.le((NOTICE_BLOCKS - 1) * self.block_keys));
    }

    pub fn loading_block(&self, keys_left: I32, keys_left_after: I32) {
        let few = (NOTICE_BLOCKS - 1) * self.block_keys;
        self.give_notice(|| keys_left.gt(few) & keys_left_after.le(few));
    }

    /// The scheduling warp's whole job.
    pub fn run(&self) {
        self.run_with(|_| {});
    }

    /// Likewise, and runs `announced` on each tile before it claims the next.
    pub fn run_with(&self, announced: impl Fn(&Shared)) {
        self.board.fill(|poster| {
            let round = var(0);
            let announce = |tile: Tile, piece: Piece| {
                announced(&self.announce(poster, &tile, piece, round));
                if let Some(notice) = self.notice {
                    notice.wait(round & 1);
                }
                round.set(round + 1);
            };
            let whole = |tile| announce(tile, Piece::whole());
            let tiles_per_stream = |queries, _| Divisor::constant(self.units).divide_up(self.arrange(queries).units);
            match (&self.order, &self.splitter) {
                (order, &Splitter::Cluster(size)) => {
                    let (cluster, index) = size.divide(cta_index());
                    let own = |tile| announce(tile, Piece { index, count: size.value, slot: var(0) });
                    match order {
                        Order::Dense(order) => order.nth(&self.batch, cluster, own),
                        Order::Ragged(order) => order.nth(&self.batch, cluster, tiles_per_stream, own),
                    }
                }
                (Order::Ragged(order), Splitter::Workspace { cutter, partials, .. }) => {
                    let slots = order.each_piece(&self.batch, cutter, tiles_per_stream, announce);
                    close_entries(partials, slots * self.units);
                }
                (Order::Ragged(order), _) => order.each(&self.batch, tiles_per_stream, whole),
                (Order::Dense(order), _) => order.each(&self.batch, round, whole),
            }
        });
    }

    fn give_notice(&self, is_due: impl FnOnce() -> Pred) {
        if let Some(notice) = self.notice {
            when(is_due(), || notice.arrive());
        }
    }

    fn record(&self, tile: &Shared, index: I32) -> Shared {
        tile.plus(index * self.form.bytes() as i32)
    }

    /// A tile's marks follow its units.
    fn needed(&self, tile: &Shared) -> Marks {
        Marks(self.record(tile, var(self.units)))
    }

    fn arrange(&self, queries: Span<I32>) -> Arrangement {
        match &self.packer {
            Some(packer) => packer.arrange(queries.room, self.batch.group),
            None => Arrangement::plain(queries.room, self.batch.group),
        }
    }

    /// One piece of a tile's keys.
    fn keys_of(&self, piece: Piece, Range { start, end }: Range<I32>) -> Range<I32> {
        let blocks = Divisor::constant(self.block_keys).divide_up(end - start);
        let (origin, keys) = match self.splitter {
            Splitter::Never => return start..end,
            Splitter::Cluster(size) => (start, size.divide_up(blocks) * self.block_keys),
            Splitter::Workspace { in_segments: true, .. } => {
                (start & -SEGMENT_KEYS, piece.count.eq(1).select(end, SEGMENT_KEYS))
            }
            Splitter::Workspace { .. } => (start, quotient_up(blocks, piece.count) * self.block_keys),
        };
        let first = origin + piece.index * keys;
        first.max(start)..first + (end - first).min(keys).max(0)
    }

    /// From the first block of any lane's keys to their last end; nothing, at 0, if no lane has any.
    fn hull(&self, keys: &Range<I32>) -> Range<I32> {
        if !self.form.has_starts {
            return var(0)..across(keys.end, I32::max);
        }
        let has_keys = keys.start.lt(keys.end);
        let end = across(has_keys.select(keys.end, 0), I32::max);
        self.block_of(across(has_keys.select(keys.start, NOWHERE), I32::min).min(end))..end
    }

    fn block_of(&self, key: I32) -> I32 {
        key - Divisor::constant(self.block_keys).divide(key).1
    }

    /// The keys that a tile has in its piece, and those of each lane's unit, to which position shows those in `seen`.
    fn share(&self, piece: Piece, seen: Range<I32>, sieve: Option<(Sieve, Sheet)>) -> [Range<I32>; 2] {
        let needed = match &sieve {
            Some((sieve, _)) if self.form.is_long => sieve.trim(seen.clone(), self.hull(&seen), None),
            _ => seen.clone(),
        };
        let mut all = self.keys_of(piece, self.hull(&needed));
        let end = if self.form.is_long { seen.end.min(all.end).max(all.start) } else { seen.end };
        if !self.form.has_starts {
            return [all.clone(), all.start..end];
        }
        let mut own = seen.start.max(all.start)..end;
        if let Some((sieve, sheet)) = sieve {
            // The piece's last block may hold cells past its end, which the masks hide.
            let block_end = self.block_of(all.end + (self.block_keys - 1));
            own = sieve.trim(own.start..seen.end.min(block_end), all, Some(sheet));
            all = self.hull(&own);
        }
        let [start, end] = [self.block_of(own.start), own.end].map(|key| own.start.lt(own.end).select(key, all.start));
        [all, start..end]
    }

    /// Each lane of a quad works out one of the tile's units.
    fn announce(&self, poster: &Poster, tile: &Tile, piece: Piece, round: I32) -> Shared {
        let (&Tile { sequence, kv_head, queries, keys, .. }, group) = (tile, self.batch.group.value);
        let Arrangement { packing, packs, units } = self.arrange(queries);
        let place = (lane() & 3).min(self.units - 1);
        let index = units - 1 - (tile.rank * self.units + place);
        let (slab, pack) = packs.divide(index.max(0));
        let (slab_rows, member) = (var(UNIT_ROWS) >> packing, pack << packing);
        let (head, heads) = (kv_head * group + member, (group - member).min(var(1) << packing));
        // A tile may have more places than the stream has units left. Those lie past every row.
        let first_row = index.lt(0).select(queries.room, slab * slab_rows);
        let extent = self.sight.over(queries.len, keys.len);
        let seen = extent.keys_of(first_row).start..extent.run_key_end(first_row, slab_rows);
        // Consumers take the longest unit in turn, so that none falls ever further behind.
        let seat = (round & 1).eq(0).select(place, var(self.units - 1) - place);
        let fields = |[all, own]: [Range<I32>; 2]| Fields {
            sequence,
            kv_head,
            queries,
            keys,
            first_row,
            head,
            heads,
            packing,
            first_key: all.start,
            key_start: own.start,
            common_key_start: across(own.start, I32::max),
            key_end: own.end,
            common_key_end: across(own.end, I32::min),
            tile_key_end: all.end,
            piece: piece.index,
            pieces: piece.count,
            entry: piece.slot * self.units + place,
        };

        let mut known = self.sparsity.is_none().then(|| fields(self.share(piece, seen.clone(), None)));
        let posted = poster.post(|record| {
            if let Some((sparsity, whole)) = self.sparsity.as_ref().zip(self.unit(record, seat).whole()) {
                let slab = first_row >> UNIT_ROWS.ilog2() as i32;
                let blocks = |member: I32| sparsity.blocks(sequence, queries, keys.len, head + member, slab);
                let sieve = Sieve { blocks: &blocks, heads: sparsity.is_by_head().select(heads, 1) };
                let sheet = Sheet { needed: self.needed(record), whole, has_unit: (lane() & 3).lt(self.units) };
                await_earlier_grids();
                known = Some(fields(self.share(piece, seen, Some((sieve, sheet)))));
            }
            let (record, vectors) =
                (self.record(record, seat), known.iter().flat_map(|fields| fields.vectors(self.form)));
            when(lane().lt(self.units), || vectors.for_each(|(at, words)| record.plus(at).store_all(&words)));
        });
        if let (Splitter::Workspace { partials, .. }, Some(fields)) = (&self.splitter, known) {
            await_earlier_grids();
            when(poster.writer().lt(self.units) & piece.count.gt(1), || {
                let record = partials.entry(fields.entry);
                fields.vectors(Unit::SAVED).for_each(|(at, words)| record.plus(i64::from(at)).store_all(&words));
            });
            sync_warp();
        }
        posted
    }
}

/// Combines the values of a tile's units, which the first four lanes hold.
fn across(own: I32, combine: fn(I32, I32) -> I32) -> I32 {
    own.reduce_quad(combine).uniform()
}

/// Gives the entries from `first` on a record of no pieces. All CTAs share the work.
fn close_entries(partials: &Partials, first: I32) {
    await_earlier_grids();
    let entry = first + cta_index() * WARP as i32 + lane();
    repeat(|exit| {
        exit.when(entry.ge(partials.entries));
        Unit::store_none(partials.entry(entry));
        entry.set(entry + cta_count() * WARP as i32);
    });
    sync_warp();
}
