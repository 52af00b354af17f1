//! The slabs that a tile visits where masks hide whole blocks.
//!
//! The scheduling warp lists them from the masks' maps, a page of *stops* at a time. A tile stops at a slab if any of
//! its stream's heads sees it there. The first page comes with the tile's record. Only the loader waits for later
//! ones and gives old ones back: every other warp is within a few steps of it.

use std::ops::Range;

use rapt_ptx::*;

use super::Sweep;
use super::record::{Field, KeyTile};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::sparsity::{Sparsity, bits_below};
use crate::kernels::{Call, Structure};

/// A lane describes each stop of a page.
const PAGE: i32 = WARP as i32;
const STOP_BYTES: i32 = 8;
/// Each tile has room for two pages.
pub const LIST_BYTES: u32 = (2 * PAGE * STOP_BYTES) as u32;
/// When the loader reaches these stops of a page, no warp reads the one before any more; and some may look at the next.
const FREEING_STOP: i32 = 16;
const AWAITING_STOP: i32 = 28;

/// The first bit of each field of a stop's first word. Three have a bit for each consumer.
const SEEN: i32 = 0;
const MASKED: i32 = 2;
const BOUNDARY: i32 = 4;
const SHARED: i32 = 6;
const SLAB: i32 = 7;

#[derive(Clone, Copy)]
pub struct Stop(Shared);

impl Stop {
    pub fn nth(list: Shared, place: I32) -> Self {
        Self(list.plus((place & (2 * PAGE - 1)) * STOP_BYTES))
    }

    pub fn slab(self) -> I32 {
        self.0.load::<i32>() >> SLAB
    }

    /// Whether any query sees any of a consumer's keys.
    pub fn is_seen_by(self, consumer: I32) -> Pred {
        self.has(var(1 << SEEN) << consumer)
    }

    /// Whether masks may hide some of them.
    pub fn is_masked_for(self, consumer: I32) -> Pred {
        self.has(var(1 << MASKED) << consumer)
    }

    pub fn is_masked(self) -> Pred {
        self.has(3 << MASKED)
    }

    /// Whether position may.
    pub fn is_boundary_for(self, consumer: I32) -> Pred {
        self.has(var(1 << BOUNDARY) << consumer)
    }

    /// Whether a later tile stops here too.
    pub fn is_shared(self) -> Pred {
        self.has(1 << SHARED)
    }

    pub fn earlier_tiles(self) -> I32 {
        self.0.plus(4).load()
    }

    fn has(self, bits: impl Value<i32>) -> Pred {
        (self.0.load::<i32>() & bits).gt(0)
    }
}

pub struct Itinerary {
    sparsity: Sparsity,
    /// One for each record.
    lists: Shared,
    records: i32,
    /// Its slot stands for the next page.
    pages: Ring,
}

impl Itinerary {
    /// Absent if the sweep reads no map.
    pub fn declare(
        parameters: &mut Parameters<Call>,
        shared: &mut SharedMemory,
        structure: &Structure,
        sweep: Sweep,
    ) -> Option<Self> {
        let records = sweep.records(structure);
        Some(Self {
            sparsity: Sparsity::declare(parameters, structure)?,
            lists: shared.reserve(records * LIST_BYTES),
            records: records as i32,
            pages: Ring::new(shared, 1, 0, 1),
        })
    }

    /// The scheduling warp's side.
    pub fn guide(&self) -> Guide<'_> {
        let pages = self.pages.sender();
        let _free_from_the_start = pages.acquire();
        Guide { itinerary: self, pages, tiles: var(0), next_slab: var(0) }
    }

    /// The loader's side, which one of its threads calls before each step.
    pub fn follower(&self) -> impl Fn(KeyTile, I32) {
        let (ring, pages) = (self.pages, self.pages.receiver());
        move |tile, index| {
            let group = tile.scheduler.batch.group;
            let (place, member) = group.divide(index);
            when(member.eq(0) & (place | (PAGE - 1)).lt(group.divide(tile.steps()).0 - 1), || {
                when((place & (PAGE - 1)).eq(FREEING_STOP), || ring.signal_free());
                when((place & (PAGE - 1)).eq(AWAITING_STOP), || drop(pages.wait()));
            });
        }
    }
}

pub struct Guide<'a> {
    itinerary: &'a Itinerary,
    pages: Sender,
    /// How many tiles it has started.
    tiles: I32,
    /// Where the search for the next page's stops begins.
    next_slab: I32,
}

impl Guide<'_> {
    /// Replaces the steps that position leaves with those that the masks leave too, and lists the first page.
    pub fn start(&self, tile: KeyTile) {
        let (group, Itinerary { lists, records, .. }) = (tile.scheduler.batch.group, self.itinerary);
        tile.set(Field::Stops, lists.plus((self.tiles & (*records - 1)) * LIST_BYTES as i32).0);
        self.tiles.set(self.tiles + 1);

        let (top, stops) = (tile.get(Field::TopSlab), var(0));
        for_each(0, group.divide(tile.steps()).0.uniform(), PAGE, |first| {
            self.next_slab.set(stops.eq(0).select(top - first, self.next_slab));
            stops.set(stops + self.is_stop(tile, top - first - lane()).ballot().count_ones().cast::<i32>());
        });
        sync_warp();
        tile.set(Field::Steps, stops * group.value);
        self.list_page(tile, var(0), stops.min(PAGE));
    }

    /// Lists the other pages, as room for them comes free.
    pub fn finish(&self, tile: KeyTile) {
        let stops = tile.scheduler.batch.group.divide(tile.steps()).0.uniform();
        for_each(PAGE, stops, PAGE, |first| {
            let page = self.pages.acquire();
            self.list_page(tile, first, (stops - first).min(PAGE));
            page.hand_over();
        });
    }

    fn list_page(&self, tile: KeyTile, first: I32, count: I32) {
        let (nth, found) = (|place: I32| Stop::nth(Shared(tile.get(Field::Stops)), first + place), var(0));
        repeat(|exit| {
            exit.when(found.ge(count));
            let slab = self.next_slab - lane();
            let is_stop = self.is_stop(tile, slab);
            let place = found + (is_stop.ballot() & bits_below(lane())).count_ones().cast::<i32>();
            let fits = place.lt(count);
            when(is_stop & fits, || nth(place).0.store_all(&[slab << SLAB]));
            let [passed, listed] = [fits, is_stop & fits].map(|holds| holds.ballot().count_ones().cast::<i32>());
            self.next_slab.set(self.next_slab - passed);
            found.set(found + listed);
        });
        sync_warp();
        when(lane().lt(count), || self.describe(tile, nth(lane())));
        sync_warp();
    }

    fn is_stop(&self, tile: KeyTile, slab: I32) -> Pred {
        let (is_stop, block) = (var(false), first_block(tile));
        when(slab.ge(0), || {
            let [any, _] = self.words(tile, slab, block >> 5);
            is_stop.set(((any >> (block & 31).cast::<u32>()) & 3).gt(0));
        });
        is_stop
    }

    /// Completes a stop that has only its slab.
    fn describe(&self, tile: KeyTile, stop: Stop) {
        let (slab, block) = (stop.slab(), first_block(tile));
        let (bits, earlier_tiles) = (slab << SLAB, var(0u32));
        let Range { start, end } = Sparsity::words_of(&tile.extent().unit_keys(slab * UNIT_ROWS));
        for_each(start, end, 1, |word| {
            let ([any, all], place) = (self.words(tile, slab, word), block - word * 32);
            let tiles = (any | any >> 1) & 0x5555_5555;
            earlier_tiles.set(earlier_tiles + (tiles & bits_below(place)).count_ones());
            let is_shared = (tiles >> (place + 2).max(0).cast::<u32>()).gt(0);
            // A shift by 32 or more, or by a negative number, leaves nothing.
            let [seen, masked] =
                [any, any & (all ^ u32::MAX)].map(|bits| ((bits >> place.cast::<u32>()) & 3).cast::<i32>());
            bits.set(bits | seen << SEEN | masked << MASKED | is_shared.select(1 << SHARED, 0));
        });
        let step = (tile.get(Field::TopSlab) - slab) * tile.scheduler.group();
        for consumer in 0..Sweep::CONSUMERS as i32 {
            let plain = tile.plain_steps(var(consumer));
            bits.set(bits | (step.lt(plain.start) | step.ge(plain.end)).select(1 << (BOUNDARY + consumer), 0));
        }
        stop.0.store_all(&[bits, earlier_tiles.cast()]);
    }

    /// A word of the blocks that any of the stream's heads sees from a slab, and one of those that all keep whole.
    fn words(&self, tile: KeyTile, slab: I32, word: I32) -> [U32; 2] {
        let (sparsity, group, [any, all]) = (&self.itinerary.sparsity, tile.scheduler.group(), [var(0), var(u32::MAX)]);
        for_each(0, sparsity.is_by_head().select(group, 1), 1, |member| {
            let head = tile.get(Field::KvHead) * group + member;
            let found = sparsity.blocks(tile.sequence(), tile.queries(), tile.get(Field::Keys), head, slab).words(word);
            any.set(any | found[0]);
            all.set(all & found[1]);
        });
        [any & Sparsity::bits_of(&tile.extent().unit_keys(slab * UNIT_ROWS), word), all]
    }
}

/// The first of the tile's two blocks of keys.
fn first_block(tile: KeyTile) -> I32 {
    tile.first_key() >> UNIT_ROWS.ilog2() as i32
}
