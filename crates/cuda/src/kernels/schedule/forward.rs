//! The warp that works out a forward CTA's tiles, and describes their units on the board.

use rapt_core::{Span, Storage};
use rapt_ptx::*;

use super::packing::{Arrangement, Packer};
use super::pieces::{Cutter, Piece, SEGMENT_KEYS, quotient_up};
use super::unit::Fields;
use super::{Batch, Board, Poster, Tile, UNIT_ROWS, Unit, dense, ragged};
use crate::kernels::lengths::Sight;
use crate::kernels::partial::Partials;
use crate::kernels::{Call, Structure};

/// A loader asks for the next tile when it has this many blocks left, which covers the wait for a ticket.
const NOTICE_BLOCKS: i32 = 3;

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

enum Order {
    Dense(dense::Order),
    Ragged(ragged::Order),
}

enum Splitter {
    Never,
    /// With the binary logarithm of the cluster's size.
    Cluster(I32),
    /// Pieces are drawn as late as possible: `notice` completes a phase when the loader nears a piece's end.
    Workspace {
        cutter: Cutter,
        partials: Partials,
        notice: Barrier,
        in_segments: bool,
    },
}

pub struct Scheduler {
    order: Order,
    batch: Batch,
    sight: Sight,
    units: i32,
    block_keys: i32,
    packer: Option<Packer>,
    splitter: Splitter,
    pub board: Board,
}

impl Scheduler {
    /// A scheduler that runs at most `depth` tiles ahead of its `readers`, which are warps.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        Division { units, block_keys, split }: Division,
        depth: u32,
        readers: u32,
    ) -> Self {
        let (is_dense, splitter) = match split {
            Split::Never => (structure.is_dense(), Splitter::Never),
            Split::Cluster(_) => (
                structure.queries.storage == Storage::Batched,
                Splitter::Cluster(parameters.scalar(|call| call.grid(0).clustering as i32)),
            ),
            Split::Workspace(_) => {
                let cutter = Cutter::declare(parameters, structure, block_keys);
                let partials = Partials::declare(parameters, structure.v_width, units);
                let (notice, in_segments) = (shared.barriers(&[1]), structure.batch_invariant);
                (false, Splitter::Workspace { cutter, partials, notice, in_segments })
            }
        };
        let is_paired = structure.visibility.causal && split == Split::Never;
        Self {
            order: match is_dense {
                true => Order::Dense(dense::Order::declare(parameters, is_paired)),
                false => Order::Ragged(ragged::Order::declare(parameters, structure, 0)),
            },
            batch: Batch::declare(parameters, structure),
            sight: Sight::declare(parameters, structure),
            units: units as i32,
            block_keys: block_keys as i32,
            packer: (split != Split::Never).then(|| Packer::declare(parameters, structure)),
            splitter,
            board: Board::new(shared, depth, units * Unit::bytes(split != Split::Never), readers),
        }
    }

    /// One of the units of the tile announced at `tile`.
    pub fn unit(&self, tile: &Shared, index: impl Value<i32>) -> Unit {
        Unit::at(self.record(tile, var(index)), self.packer.is_some())
    }

    /// One thread calls this before it loads a tile's keys, and [`Scheduler::loading_block`] for each block.
    pub fn loading_tile(&self, keys: I32) {
        self.give_notice(|| keys.le((NOTICE_BLOCKS - 1) * self.block_keys));
    }

    pub fn loading_block(&self, keys_left: I32) {
        let most = NOTICE_BLOCKS * self.block_keys;
        self.give_notice(|| keys_left.le(most) & keys_left.gt(most - self.block_keys));
    }

    /// The scheduling warp's whole job.
    pub fn run(&self) {
        self.board.fill(|poster| {
            let round = var(0);
            let announce = |tile: Tile, piece: Piece| {
                self.announce(poster, &tile, piece, round);
                if let Splitter::Workspace { notice, .. } = self.splitter {
                    notice.wait(round & 1);
                }
                round.set(round + 1);
            };
            let whole = |tile| announce(tile, Piece::whole());
            let tiles_per_stream = |queries, _| Divisor::constant(self.units).divide_up(self.arrange(queries).units);
            match (&self.order, &self.splitter) {
                (order, &Splitter::Cluster(shift)) => {
                    let count = var(1) << shift;
                    let own = |tile| announce(tile, Piece { index: cta_index() & (count - 1), count, slot: var(0) });
                    match order {
                        Order::Dense(order) => order.nth(&self.batch, cta_index() >> shift, own),
                        Order::Ragged(order) => order.nth(&self.batch, cta_index() >> shift, tiles_per_stream, own),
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
        if let Splitter::Workspace { notice, .. } = self.splitter {
            when(is_due(), || notice.arrive());
        }
    }

    fn record(&self, tile: &Shared, index: I32) -> Shared {
        tile.plus(index * Unit::bytes(self.packer.is_some()) as i32)
    }

    fn arrange(&self, queries: Span<I32>) -> Arrangement {
        match &self.packer {
            Some(packer) => packer.arrange(queries.room, self.batch.group),
            None => Arrangement::plain(queries.room, self.batch.group),
        }
    }

    /// The first key of a piece of a tile that sees keys up to `end`, and one past its last.
    fn keys_of(&self, piece: Piece, end: I32) -> (I32, I32) {
        let blocks = Divisor::constant(self.block_keys).divide_up(end);
        let keys = match self.splitter {
            Splitter::Never => return (var(0), end),
            Splitter::Cluster(shift) => ((blocks + piece.count - 1) >> shift) * self.block_keys,
            Splitter::Workspace { in_segments: true, .. } => piece.count.eq(1).select(end, SEGMENT_KEYS),
            Splitter::Workspace { .. } => quotient_up(blocks, piece.count) * self.block_keys,
        };
        let first = piece.index * keys;
        (first, first + (end - first).min(keys).max(0))
    }

    /// Each lane works out one of the tile's units.
    fn announce(&self, poster: &Poster, tile: &Tile, piece: Piece, round: I32) {
        let (&Tile { sequence, kv_head, queries, keys, .. }, group) = (tile, self.batch.group.value);
        let Arrangement { packing, packs, units } = self.arrange(queries);
        let index = units - 1 - (tile.rank * self.units + lane().min(self.units - 1));
        let (slab, pack) = packs.divide(index.max(0));
        let (slab_rows, member) = (var(UNIT_ROWS) >> packing, pack << packing);
        // A tile may have more places than the stream has units left. Those lie past every row.
        let first_row = index.lt(0).select(queries.room, slab * slab_rows);
        let extent = self.sight.over(queries.len, keys.len);
        let end = extent.run_key_end(first_row, slab_rows);
        let [least_end, most_end] = [I32::min, I32::max].map(|extreme| end.reduce_quad(extreme).uniform());
        let (first_key, tile_key_end) = self.keys_of(piece, most_end);
        let within_piece = |end: I32| if self.packer.is_some() { end.min(tile_key_end).max(first_key) } else { end };
        let fields = Fields {
            sequence,
            kv_head,
            queries,
            keys,
            first_row,
            head: kv_head * group + member,
            heads: (group - member).min(var(1) << packing),
            packing,
            first_key,
            key_end: within_piece(end),
            common_key_end: within_piece(least_end),
            tile_key_end,
            piece: piece.index,
            pieces: piece.count,
            entry: piece.slot * self.units + lane(),
        };
        let vectors = (0..Unit::bytes(self.packer.is_some()) as i32).step_by(16).zip(fields.vectors());

        // Consumers take the longest unit in turn, so that none falls ever further behind.
        let seat = (round & 1).eq(0).select(lane(), var(self.units - 1) - lane());
        poster.post(|record| {
            let record = self.record(record, seat);
            when(lane().lt(self.units), || vectors.clone().for_each(|(at, words)| record.plus(at).store_all(&words)));
        });
        if let Splitter::Workspace { partials, .. } = &self.splitter {
            await_earlier_grids();
            when(lane().lt(self.units) & piece.count.gt(1), || {
                let record = partials.entry(fields.entry);
                vectors.for_each(|(at, words)| record.plus(i64::from(at)).store_all(&words));
            });
            sync_warp();
        }
    }
}

/// Gives the entries from `first` on a record of no pieces. All CTAs share the work.
fn close_entries(partials: &Partials, first: I32) {
    await_earlier_grids();
    let entry = first + cta_index() * WARP as i32 + lane();
    repeat(|exit| {
        exit.when(entry.ge(partials.entries));
        for offset in (0..i64::from(Unit::LONG_BYTES)).step_by(16) {
            partials.entry(entry).plus(offset).store_all(&[var(0); 4]);
        }
        entry.set(entry + cta_count() * WARP as i32);
    });
    sync_warp();
}
