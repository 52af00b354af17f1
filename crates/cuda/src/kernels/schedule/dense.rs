//! The order of tiles when the host knows every length. Each CTA works out its own, with no shared state.

use rapt_core::{Band, Operand};
use rapt_ptx::*;

use super::{Batch, Tile};
use crate::kernels::{Call, Structure};

/// How causal tiles, whose lengths fall evenly with rank, are balanced over workers, which are CTAs.
///
/// Streams form groups whose tiles are listed longest first. In the paired rounds a worker takes one tile from each
/// end of a list, which always adds up to the same work and keeps few streams in the cache at once. The last group is
/// larger; what the paired rounds leave of it is dealt out back and forth, longest first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pairing {
    /// Pairs that each worker takes.
    pub rounds: i32,
    /// Streams in each group but the last: as few as give an even number of tiles.
    group_streams: i32,
    group_pairs: i32,
    /// Pairs in all groups but the last.
    early_pairs: i32,
    last_streams: i32,
    /// Pairs that the paired rounds take from the last group.
    last_pairs: i32,
}

impl Pairing {
    /// Pairs as many tiles as fill whole rounds, less `spare_rounds`, which leaves more to even out the end.
    pub fn new(streams: i32, tiles_per_stream: i32, workers: i32, spare_rounds: i32) -> Self {
        let rounds = (streams * tiles_per_stream / (2 * workers) - spare_rounds).max(0);
        let group_streams = 1 + tiles_per_stream % 2;
        let group_pairs = group_streams * tiles_per_stream / 2;
        let groups = rounds * workers / group_pairs;
        let early_pairs = groups * group_pairs;
        let last_streams = streams - groups * group_streams;
        Self {
            rounds,
            group_streams,
            group_pairs,
            early_pairs,
            last_streams,
            last_pairs: rounds * workers - early_pairs,
        }
    }
}

/// The launch arguments of a [`Pairing`].
struct Pairs {
    rounds: I32,
    group_streams: Divisor,
    group_pairs: Divisor,
    early_pairs: I32,
    last_streams: Divisor,
    last_pairs: I32,
}

pub struct Order {
    streams: I32,
    tiles_per_stream: Divisor,
    /// The key heads or, if `heads_lead`, the sequences: what neighbouring streams differ in.
    minor: Divisor,
    heads_lead: Option<Pred>,
    /// Under a band, how many streams take turns; with 1, tiles are paired instead.
    abreast: Option<Divisor>,
    workers: Divisor,
    pairs: Option<Pairs>,
}

impl Order {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, is_paired: bool) -> Self {
        let minor =
            |call: &Call| if call.grid(0).heads_lead { call.problem().batch } else { call.problem().kv_heads() };
        let is_banded = is_paired && structure.band != Band::default();
        Self {
            streams: parameters.scalar(|call| call.grid(0).streams),
            tiles_per_stream: parameters.divisor(|call| call.grid(0).tiles_per_stream),
            minor: parameters.divisor(move |call| minor(call) as i32),
            heads_lead: structure
                .has(Operand::Bias)
                .then(|| parameters.scalar(|call| i32::from(call.grid(0).heads_lead)).eq(1)),
            abreast: is_banded.then(|| parameters.divisor(|call| call.grid(0).abreast)),
            workers: parameters.divisor(|call| call.grid(0).ctas as i32),
            pairs: is_paired.then(|| Pairs {
                rounds: parameters.scalar(|call| call.grid(0).pairing.rounds),
                group_streams: parameters.divisor(|call| call.grid(0).pairing.group_streams),
                group_pairs: parameters.divisor(|call| call.grid(0).pairing.group_pairs),
                early_pairs: parameters.scalar(|call| call.grid(0).pairing.early_pairs),
                last_streams: parameters.divisor(|call| call.grid(0).pairing.last_streams),
                last_pairs: parameters.scalar(|call| call.grid(0).pairing.last_pairs),
            }),
        }
    }

    /// Runs `body` on this CTA's tiles; `body` advances `round`.
    pub fn each(&self, batch: &Batch, round: I32, body: impl FnOnce(Tile)) {
        let (worker, workers) = (cta_index(), cta_count());
        repeat(|exit| {
            let paired = || match &self.pairs {
                Some(pairs) => self.balanced(pairs, worker, workers, round, exit),
                None => self.rotated(round * workers + worker),
            };
            let (stream, rank) = self.abreast.map_or_else(paired, |abreast| {
                let (stream, rank) = self.side_by_side(abreast, round * workers + worker);
                when(abreast.value.eq(1), || {
                    let found = paired();
                    stream.set(found.0);
                    rank.set(found.1);
                });
                (stream, rank)
            });
            exit.when(stream.ge(self.streams));
            body(self.tile(batch, stream, rank));
        });
    }

    /// Runs `body` on one tile. Only the number of query slots need be known on the host.
    pub fn nth(&self, batch: &Batch, index: I32, body: impl FnOnce(Tile)) {
        let (stream, rank) = self.tiles_per_stream.divide(index);
        batch.await_lengths();
        body(self.tile(batch, stream, rank));
    }

    fn tile(&self, batch: &Batch, stream: I32, rank: I32) -> Tile {
        let (major, minor) = self.minor.divide(stream);
        let (sequence, kv_head) =
            self.heads_lead.map_or((major, minor), |leads| (leads.select(minor, major), leads.select(major, minor)));
        let (queries, keys) = batch.spans(sequence);
        Tile { sequence, kv_head, rank, queries, keys }
    }

    /// The stream and rank of the `index`th of equally long tiles. A stream's last tile may have fewer units, so ranks
    /// turn from round to round, or the same workers would get all of those.
    fn rotated(&self, index: I32) -> (I32, I32) {
        let (stream, place) = self.tiles_per_stream.divide(index);
        let (first_round, _) = self.workers.divide(index - place);
        (stream, self.tiles_per_stream.divide(place + first_round).1)
    }

    /// The stream and rank of the `index`th tile, where several streams go through their ranks together. Heads that
    /// lie side by side in memory are then read at the same time.
    fn side_by_side(&self, abreast: Divisor, index: I32) -> (I32, I32) {
        let (line, member) = abreast.divide(index);
        let (group, rank) = self.tiles_per_stream.divide(line);
        (group * abreast.value + member, rank)
    }

    /// The stream and rank of a worker's tile in `round`.
    fn balanced(&self, pairs: &Pairs, worker: I32, workers: I32, round: I32, exit: &Exit) -> (I32, I32) {
        let tiles = |streams: Divisor| streams.value * self.tiles_per_stream.value;
        let is_even = (round & 1).eq(0);
        let from_either_end = |pair: I32, streams: Divisor| is_even.select(pair, tiles(streams) - 1 - pair);
        let pair = (round >> 1) * workers + worker;
        let dealt_round = round - pairs.rounds * 2;

        let (group, pair_in_group) = pairs.group_pairs.divide(pair);
        let (early_rank, member) = pairs.group_streams.divide(from_either_end(pair_in_group, pairs.group_streams));
        let early_stream = group * pairs.group_streams.value + member;

        let dealt = pairs.last_pairs + dealt_round * workers + is_even.select(worker, workers - 1 - worker);
        let is_dealt = dealt_round.ge(0);
        exit.when(is_dealt & dealt.ge(tiles(pairs.last_streams) - pairs.last_pairs));
        let position = is_dealt.select(dealt, from_either_end(pair - pairs.early_pairs, pairs.last_streams));
        let (last_rank, member) = pairs.last_streams.divide(position);
        let last_stream = self.streams - pairs.last_streams.value + member;

        let is_early = pair.lt(pairs.early_pairs);
        (is_early.select(early_stream, last_stream), is_early.select(early_rank, last_rank))
    }
}
