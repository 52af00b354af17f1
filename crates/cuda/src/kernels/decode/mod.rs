//! Forward for streams of at most 16 rows, on any GPU. Such a call takes as long as its keys take to arrive.
//!
//! A *tile* is one unit: a stream's rows or, if a packed sequence has more, 16 of them. A CTA's warps take its blocks
//! of keys in turn. Each loads and multiplies its own, and waits for no other until they add up their partials.

mod gather;
mod share;
mod stream;

use std::fmt;

use rapt_core::{Problem, Storage};
use rapt_ptx::device::Swizzle;
use rapt_ptx::*;

use super::partial::Layout;

use super::{Call, Structure};
use gather::Gather;
use share::Shares;
use stream::Stream;

/// The rows of a warp's products.
pub const ROWS: u32 = 16;
const WIDEST: u32 = 256;

/// How the decoding kernel divides its work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Decoding {
    /// In a CTA: 4 or 8.
    pub warps: u32,
    /// The keys that a warp takes at a time: 16 or 32.
    pub block_keys: u32,
    /// CTAs that fit on a multiprocessor.
    pub residents: u32,
    /// How CTAs share tiles. Its number is a launch argument.
    pub sharing: Sharing,
}

/// How CTAs share the keys of a decoding call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Sharing {
    /// Each tile has a cluster of this many CTAs, which may be 1.
    Cluster(u32),
    /// All tiles' keys, end to end, are cut into this many equal runs. Partials go to the workspace.
    Runs(u32),
}

impl Decoding {
    /// The decoding without its launch arguments, so that equal classes have equal code.
    pub(crate) fn class(self) -> Self {
        let sharing = if let Sharing::Cluster(_) = self.sharing { Sharing::Cluster(1) } else { Sharing::Runs(1) };
        Self { sharing, ..self }
    }

    /// Whether the kernel can compute such a 16-bit forward pass at all.
    pub(crate) fn serves(problem: &Problem, structure: &Structure) -> bool {
        // A packed batch with no more tokens than sequences nearly always has one in each.
        let queries = match structure.queries.storage {
            Storage::Batched => problem.query_slots(),
            _ if problem.query_slots() <= problem.batch => 1,
            _ => return false,
        };
        problem.query_slots() * problem.heads() > 0
            && queries * problem.group().next_power_of_two() <= ROWS as usize
            && structure.qk_width.max(structure.v_width) <= WIDEST
            && structure.maps.is_empty()
            && !(structure.is_latent() || structure.has_dropout || structure.batch_invariant)
    }

    /// The keys of a tile that a CTA takes at a time: a *round*.
    pub(crate) fn round_keys(self) -> u32 {
        self.warps * self.block_keys
    }

    pub(crate) fn shared_bytes(self, structure: &Structure) -> u32 {
        let inbox = if let Sharing::Cluster(_) = self.sharing { gather::inbox_bytes(structure) } else { 0 };
        SharedMemory::HEADER + self.warps * self.warp_bytes(structure) + inbox
    }

    /// Whether the next call may start only once this one computes. Otherwise several calls' clusters crowd the same multiprocessors.
    fn admits_late(self) -> bool {
        matches!(self.sharing, Sharing::Cluster(_))
    }

    fn shapes(self, structure: &Structure) -> [TileShape; 3] {
        let Structure { qk_width, v_width, .. } = *structure;
        [(ROWS, qk_width), (self.block_keys, qk_width), (self.block_keys, v_width)]
            .map(|(rows, width)| TileShape::holding(rows, width, Swizzle::B128))
    }

    /// A warp's queries, keys and values, and later its partials.
    fn warp_bytes(self, structure: &Structure) -> u32 {
        let tiles: u32 = self.shapes(structure).iter().map(|shape| shape.bytes()).sum();
        tiles.max(ROWS * Layout::of(structure.v_width).stride() as u32).next_multiple_of(SharedMemory::ALIGNMENT)
    }
}

impl fmt::Display for Decoding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "decoding by {} warps of {} keys", self.warps, self.block_keys)?;
        match self.sharing {
            Sharing::Cluster(1) => Ok(()),
            Sharing::Cluster(size) => write!(f, ", keys split over clusters of {size}"),
            Sharing::Runs(runs) => write!(f, ", keys cut into {runs} equal runs"),
        }
    }
}

/// Each warp's buffer.
#[derive(Clone, Copy)]
struct Buffers {
    first: Shared,
    bytes: i32,
}

impl Buffers {
    fn of(self, warp: impl Value<i32>) -> Shared {
        self.first.plus(var(warp) * self.bytes)
    }
}

pub fn generate(structure: &Structure, decoding: Decoding) -> Program<Call> {
    let (threads, bytes) = (decoding.warps * WARP, decoding.warp_bytes(structure));
    record("rapt_decode", threads, decoding.residents, |parameters, shared| {
        let buffers = Buffers { first: shared.reserve(decoding.warps * bytes), bytes: bytes as i32 };
        let shares = Shares::declare(parameters, structure, decoding);
        let stream = Stream::declare(parameters, structure, decoding);
        let gather = Gather::declare(parameters, shared, structure, decoding, buffers);
        (!decoding.admits_late()).then(admit_later_grids);
        gather.open(shared);
        shares.each(|unit| {
            let (out, totals) = stream.attend(unit, buffers.of(warp_index()));
            gather.deliver(unit, &out, totals);
        });
    })
}
