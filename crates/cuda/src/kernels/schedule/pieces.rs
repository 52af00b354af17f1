//! Cutting the keys of long sequences into *pieces*, whose partials go to the workspace.
//!
//! Every CTA surveys the batch and comes to the same longest piece, so that uneven lengths balance without the host.

use rapt_ptx::*;

use crate::kernels::{Call, Structure};

/// Under batch invariance, keys are summed in *segments* of this many, counted from the sequence's first.
pub const SEGMENT_KEYS: i32 = 2048;
/// Pieces of fewer times their overhead are cut only if each then has a CTA to itself.
const LEAST_OVERHEADS: i32 = 8;
/// With at most a tile for this many CTAs, one piece for each CTA is balanced enough.
pub const FEW_TILES: i32 = 4;
/// Bounds each lane's term of a sum, and a running sum, so that neither overflows.
const LANE_LIMIT: i32 = 1 << 24;
const SUM_LIMIT: i32 = 1 << 30;

/// One of the pieces of a tile.
#[derive(Clone, Copy)]
pub struct Piece {
    pub index: I32,
    pub count: I32,
    pub slot: I32,
}

impl Piece {
    pub fn whole() -> Self {
        Self { index: var(0), count: var(1), slot: var(0) }
    }
}

/// What the host knows of [`Cutter::cut`].
pub fn longest_piece(
    Survey { tiles, blocks, most }: Survey<usize>,
    ctas: usize,
    wanted: usize,
    overhead: usize,
) -> usize {
    let single_round = blocks.div_ceil((ctas + 1).saturating_sub(tiles).max(1));
    let several = blocks.div_ceil(wanted.max(1)).max(LEAST_OVERHEADS as usize * overhead);
    let is_balanced = tiles <= ctas && most <= 3 * (blocks / ctas / 2 + overhead);
    let among_many = if is_balanced { most } else { single_round.min(several) };
    if tiles * FEW_TILES as usize <= ctas { single_round } else { among_many }.max(1)
}

pub struct Cutter {
    block_keys: Divisor,
    /// The most keys that a tile can have.
    reach: I32,
    overhead: I32,
    in_segments: bool,
    /// About how many pieces a large batch should make.
    wanted: Divisor,
    slots: I32,
}

/// A batch's tiles that have keys, all their blocks, and the most that one has.
#[derive(Clone, Copy)]
pub struct Survey<I = I32> {
    pub tiles: I,
    pub blocks: I,
    pub most: I,
}

/// How a batch is being cut.
pub struct Cut<'a> {
    cutter: &'a Cutter,
    /// The most blocks in a piece.
    longest: I32,
    /// The keys from which a sequence is started before others.
    pub long_sequence: I32,
    /// The slots of the sequences that the walk has passed.
    pub used: I32,
}

/// What each lane's sequence gets.
#[derive(Clone, Copy)]
pub struct Allotment {
    /// For each tile.
    pub pieces: I32,
    pub first_slot: I32,
    slots: I32,
}

/// One past the segment that holds `key`.
pub fn segment_end(key: I32) -> I32 {
    (key & -SEGMENT_KEYS) + SEGMENT_KEYS
}

pub fn quotient(a: I32, b: I32) -> I32 {
    (a.cast::<u32>() / b.cast::<u32>()).cast()
}

pub fn quotient_up(a: I32, b: I32) -> I32 {
    quotient(a + b - 1, b)
}

fn bounded_product(a: I32, b: I32) -> I32 {
    (a.widen() * b.widen()).saturate().min(LANE_LIMIT)
}

impl Survey {
    pub fn empty() -> Self {
        Self { tiles: var(0), blocks: var(0), most: var(0) }
    }
}

impl Cutter {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, block_keys: u32) -> Self {
        Self {
            block_keys: Divisor::constant(block_keys as i32),
            reach: parameters.scalar(|call| call.grid(0).pieces.reach as i32),
            overhead: parameters.scalar(|call| call.grid(0).pieces.overhead as i32),
            in_segments: structure.batch_invariant,
            wanted: parameters.divisor(|call| call.grid(0).pieces.wanted.max(1) as i32),
            slots: parameters.scalar(|call| call.grid(0).pieces.slots as i32),
        }
    }

    /// Adds each lane's sequence.
    pub fn count(&self, survey: Survey, tiles: I32, keys: I32) {
        let blocks = self.block_keys.divide_up(keys.min(self.reach));
        survey.most.set(survey.most.max(tiles.gt(0).select(blocks, 0).reduce_warp(I32::max)));
        let terms = [keys.min(1), blocks].map(|each| bounded_product(tiles, each));
        for (sum, term) in [survey.tiles, survey.blocks].into_iter().zip(terms) {
            sum.set((sum + term.reduce_warp(|a, b| a + b)).min(SUM_LIMIT));
        }
    }

    /// Each tile has under one piece more than its share, so `single_round` leaves no CTA with two.
    pub fn cut(&self, Survey { tiles, blocks, most }: Survey) -> Cut<'_> {
        let single_round = quotient_up(blocks, (cta_count() + 1 - tiles).max(1));
        let several = self.wanted.divide_up(blocks).max(self.overhead * LEAST_OVERHEADS);
        // Whole tiles that all start at once are best unless the longest is well over a fair share.
        let is_balanced = tiles.le(cta_count()) & most.le(((quotient(blocks, cta_count()) >> 1) + self.overhead) * 3);
        let is_few = tiles.le(cta_count() / FEW_TILES);
        let longest = is_few.select(single_round, is_balanced.select(most, single_round.min(several))).max(1);
        let long_sequence = quotient(blocks, tiles.max(1)).min(longest >> 1) * self.block_keys.value;
        Cut { cutter: self, longest, long_sequence, used: var(0) }
    }
}

impl Cut<'_> {
    /// Cuts each lane's sequence, unless the workspace is full.
    pub fn allot(&self, tiles: I32, keys: I32) -> Allotment {
        let keys = keys.min(self.cutter.reach);
        let pieces = quotient_up(self.cutter.block_keys.divide_up(keys), self.longest);
        let pieces = match self.cutter.in_segments {
            true => pieces.gt(1).select(Divisor::constant(SEGMENT_KEYS).divide_up(keys), 1),
            false => pieces,
        };
        let slots = pieces.gt(1).select(bounded_product(tiles, pieces), 0);
        let end = self.used + slots.prefix_sum();
        let fits = pieces.gt(1) & end.le(self.cutter.slots);
        Allotment { pieces: fits.select(pieces, 1), first_slot: end - slots, slots: fits.select(slots, 0) }
    }

    pub fn pass(&self, allotment: Allotment) {
        self.used.set(self.used + allotment.slots.reduce_warp(|a, b| a + b));
    }
}
