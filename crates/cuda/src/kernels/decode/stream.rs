//! One warp's way through its blocks of keys. It asks for each buffer's next block as soon as it has used the last.

use std::slice::from_ref;

use rapt_core::Operand;
use rapt_ptx::warp::{Left, add_product, add_product_transposed};
use rapt_ptx::*;

use super::{Decoding, ROWS};
use crate::kernels::addressing::Rows;
use crate::kernels::ampere::loader::{Loader, Team};
use crate::kernels::pages::{Listing, PageTable, PagedRows, Place};
use crate::kernels::schedule::Unit;
use crate::kernels::scores::Scores;
use crate::kernels::softmax::{Softmax, Totals};
use crate::kernels::{Call, Structure};

/// The keys' and the values' places in a pair of things.
const KEYS: usize = 0;
const VALUES: usize = 1;

pub struct Stream<'a> {
    structure: &'a Structure,
    decoding: Decoding,
    queries: Loader,
    cache: Cache,
    scores: Scores,
}

enum Cache {
    Contiguous([Loader; 2]),
    Paged(PageTable, [PagedRows; 2]),
}

/// A warp's share of a piece.
struct Course<'a> {
    stream: &'a Stream<'a>,
    unit: Unit,
    /// Up to the piece's end.
    keys: Rows,
    q: SharedTile<'a>,
    blocks: [SharedTile<'a>; 2],
    /// The first key of the block whose turn it is, and where the page table says that the one after it is.
    first_key: I32,
    next: Option<Listing>,
}

impl<'a> Stream<'a> {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &'a Structure, decoding: Decoding) -> Self {
        let [_, k, v] = decoding.shapes(structure);
        let tensors = [(Operand::K, k, structure.qk_width), (Operand::V, v, structure.v_width)];
        let cache = match structure.paging {
            None => {
                Cache::Contiguous(tensors.map(|(operand, _, width)| Loader::of(parameters, structure, operand, width)))
            }
            Some(_) => Cache::Paged(
                PageTable::declare(parameters, structure),
                tensors.map(|(operand, shape, width)| PagedRows::declare(parameters, operand, shape, width)),
            ),
        };
        let queries = Loader::of(parameters, structure, Operand::Q, structure.qk_width);
        Self { structure, decoding, queries, cache, scores: Scores::declare(parameters, structure) }
    }

    /// The unit's output for the warp's keys, not yet normalised. The warp is then done with its `buffer`.
    pub fn attend(&self, unit: Unit, buffer: Shared) -> (Accumulator, Totals) {
        let [q, k, v] = self.decoding.shapes(self.structure);
        let (out, totals) = (Accumulator::zeros(v.columns), Totals::blank());
        let first_key = unit.first_key() + warp_index() * self.decoding.block_keys as i32;
        when(first_key.lt(unit.key_end()), || {
            let keys = Rows::of(self.structure.keys, unit.sequence(), unit.kv_head(), unit.keys());
            let entry = if let Cache::Paged(..) = self.cache { unit.sequence() } else { keys.entry };
            let (keys, q) = (Rows { entry, count: unit.key_end(), ..keys }, q.at(&buffer));
            let blocks = [q.followed_by(k), q.followed_by(k).followed_by(v)];
            totals.set(Course { stream: self, unit, keys, q, blocks, first_key, next: None }.run(&out));
        });
        (out, totals)
    }
}

impl Course<'_> {
    fn run(mut self, out: &Accumulator) -> Totals {
        let Stream { structure, decoding, scores, queries, .. } = self.stream;
        let (unit, mut rows) = (self.unit, Vec::new());
        Team::warp().each_row(self.q, ROWS, |row, _, _| {
            let head = Rows::of(structure.queries, unit.sequence(), unit.head_of(row), unit.queries());
            let query = unit.query_of(row);
            rows.push((queries.token(queries.start(head), query.min(head.count - 1)), query.ge(head.count)));
        });
        // Everything before this overlaps the previous kernel.
        await_earlier_grids();
        decoding.admits_late().then(admit_later_grids);
        let first = self.look_up(0);
        self.next = self.look_up(1);
        let rows = std::cell::RefCell::new(rows.into_iter());
        queries.gather(Team::warp(), self.q, ROWS, |_| rows.borrow_mut().next().expect("the same rows again"));
        let place = self.check(first);
        [KEYS, VALUES].into_iter().for_each(|tensor| self.start_loading(tensor, self.first_key, place));

        let weights = Fragments::undefined(decoding.block_keys);
        let softmax =
            self.step(out, &weights, |block| Softmax::start(structure.half, scores.remaining_scale, block, &weights));
        repeat(|exit| {
            exit.when(self.first_key.ge(self.keys.count));
            self.step(out, &weights, |block| softmax.step(block, &weights, |factors| out.scale_rows(factors)));
        });
        softmax.totals()
    }

    /// Takes in a block, whose scores `weigh` turns into `weights`, and moves on to the next.
    fn step<T>(&self, out: &Accumulator, weights: &Fragments, weigh: impl FnOnce(&Accumulator) -> T) -> T {
        let Stream { structure, scores, decoding, .. } = self.stream;
        let block =
            scores.block(self.unit.patch(scores.sight, var(0), self.first_key), decoding.block_keys).fetch(true);
        let (products, place) = (Accumulator::zeros(decoding.block_keys), self.check(self.next));
        self.next.into_iter().zip(self.look_up(2)).for_each(|(next, later)| next.set(later));
        let next_key = self.first_key + decoding.round_keys() as i32;
        let reload = |tensor| {
            sync_warp();
            branch(next_key.lt(self.keys.count), || self.start_loading(tensor, next_key, place), commit_copies);
        };

        await_older_block();
        add_product_transposed(structure.half, from_ref(&products), Left::Rows(self.q.into()), self.blocks[KEYS]);
        reload(KEYS);
        block.modify(&products);
        block.mask(&products);
        block.patch.hide(&products);
        let result = weigh(&products);

        await_older_block();
        add_product(structure.half, from_ref(out), Left::Registers(from_ref(weights)), self.blocks[VALUES]);
        reload(VALUES);
        self.first_key.set(next_key);
        result
    }

    /// Starts finding the lane's key of the block that is this many `rounds` ahead.
    fn look_up(&self, rounds: u32) -> Option<Listing> {
        let (Cache::Paged(table, _), decoding) = (&self.stream.cache, self.stream.decoding) else { return None };
        let own = lane() & (decoding.block_keys as i32 - 1);
        Some(table.look_up(self.keys, self.first_key + own + (rounds * decoding.round_keys()) as i32))
    }

    fn check(&self, listing: Option<Listing>) -> Option<Place> {
        let Cache::Paged(table, _) = &self.stream.cache else { return None };
        listing.map(|listing| table.check(self.keys, listing.copy()))
    }

    fn start_loading(&self, tensor: usize, first_key: I32, place: Option<Place>) {
        let (Rows { head, count, .. }, block) = (self.keys, self.blocks[tensor]);
        match &self.stream.cache {
            Cache::Contiguous(loaders) => {
                loaders[tensor].load(Team::warp(), block, loaders[tensor].start(self.keys), first_key, count)
            }
            Cache::Paged(_, pages) => {
                pages[tensor].copy(block, head, 0, place.expect("pages are looked up"), count - first_key)
            }
        }
        commit_copies();
    }
}

fn await_older_block() {
    await_copy_groups(1);
    sync_warp();
}
