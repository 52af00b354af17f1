//! Which keys of which tiles a CTA takes. Every warp works that out for itself.

use std::ops::Range;

use rapt_core::{Span, Storage};
use rapt_ptx::*;

use super::{Decoding, ROWS, Sharing};
use crate::kernels::lengths::Sight;
use crate::kernels::schedule::pieces::{Piece, quotient};
use crate::kernels::schedule::{Batch, Fields, Unit};
use crate::kernels::{Call, Structure};

pub struct Shares {
    batch: Batch,
    sight: Sight,
    sequences: I32,
    is_packed: bool,
    kv_heads: Divisor,
    packing: I32,
    /// The binary logarithm of a round's keys.
    round: i32,
    cut: Cut,
}

enum Cut {
    /// With the binary logarithm of the cluster's size.
    Cluster(I32),
    /// Runs are measured in rounds, and a tile counts for `overhead` more than it has.
    Runs { runs: Divisor, overhead: I32 },
}

/// A sequence, and the keys that any of its queries sees.
struct Sequence {
    index: I32,
    queries: Span<I32>,
    keys: Span<I32>,
    seen: Range<I32>,
    rounds: I32,
    /// Of each of its streams.
    tiles: I32,
}

impl Shares {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, decoding: Decoding) -> Self {
        Self {
            batch: Batch::declare(parameters, structure),
            sight: Sight::declare(parameters, structure),
            is_packed: structure.queries.storage != Storage::Batched,
            sequences: parameters.scalar(|call| call.problem().batch as i32),
            kv_heads: parameters.divisor(|call| call.problem().kv_heads() as i32),
            packing: parameters.scalar(|call| call.grid(0).packing as i32),
            round: decoding.round_keys().ilog2() as i32,
            cut: match decoding.sharing {
                Sharing::Cluster(_) => Cut::Cluster(parameters.scalar(|call| call.grid(0).cluster().ilog2() as i32)),
                Sharing::Runs(_) => Cut::Runs {
                    runs: parameters.divisor(|call| call.grid(0).ctas as i32),
                    overhead: parameters.scalar(|call| call.grid(0).pieces.overhead as i32),
                },
            },
        }
    }

    /// Runs `body` on the unit of each of the CTA's pieces.
    pub fn each(&self, body: impl FnOnce(Unit)) {
        self.batch.await_lengths();
        match self.cut {
            Cut::Cluster(shift) => {
                let (count, (index, kv_head)) = (var(1) << shift, self.kv_heads.divide(cta_index() >> shift));
                let (sequence, piece) = (self.sequence(index), cta_index() & (count - 1));
                let each = (sequence.rounds + count - 1) >> shift;
                let rounds = piece * each..(piece + 1) * each;
                body(self.unit(&sequence, [kv_head, var(0)], rounds, Piece { index: piece, count, slot: var(0) }));
            }
            Cut::Runs { runs, overhead } => self.each_in_run(runs, overhead, body),
        }
    }

    fn each_in_run(&self, runs: Divisor, overhead: I32, body: impl FnOnce(Unit)) {
        let length = |sequence: &Sequence| sequence.rounds.max(1) + overhead;
        // Each lane measures some neighbouring sequences.
        let count = self.sequences + self.batch.queries.gaps();
        let (each, own) = ((count + 31) >> 5, var(0));
        for_each(lane() * each, ((lane() + 1) * each).min(count), 1, |index| {
            let sequence = self.sequence(index);
            own.set(own + length(&sequence) * sequence.tiles * self.kv_heads.value);
        });
        let ends = own.prefix_sum();
        let total = ends.in_lane(31);
        let run = runs.divide_up(total).max(overhead + 1);
        let (at, end) = (cta_index() * run, ((cta_index() + 1) * run).min(total));
        let first_lane: I32 = ends.le(at).ballot().count_ones().min(31).cast();
        let (index, start) = (first_lane * each, (ends - own).in_lane(first_lane));
        repeat(|exit| {
            exit.when(at.ge(end));
            let sequence = self.sequence(index.min(count - 1));
            let length = length(&sequence);
            let next = start + length * sequence.tiles * self.kv_heads.value;
            when(at.lt(next), || {
                let tile = quotient(at - start, length);
                let (first, (rank, kv_head)) = (start + tile * length, self.kv_heads.divide(tile));
                let [first_run, last_run] = [first, first + length - 1].map(|place| quotient(place, run));
                let (index, stop) = (cta_index() - first_run, (first + length).min(end));
                let slot = cta_index() * 2 + index.eq(0).select(1, 0);
                let rounds = (at - first - overhead).max(0)..stop - first - overhead;
                body(self.unit(
                    &sequence,
                    [kv_head, rank],
                    rounds,
                    Piece { index, count: last_run - first_run + 1, slot },
                ));
                at.set(stop);
            });
            when(at.ge(next), || {
                index.set(index + 1);
                start.set(next);
            });
        });
    }

    /// Past the batch come the gaps around packed queries, whose rows must be cleared.
    fn sequence(&self, place: I32) -> Sequence {
        let index = place.min(self.sequences - 1);
        let ((mut queries, mut keys), mut tiles) = (self.batch.spans(index), var(1));
        if self.is_packed {
            let (is_gap, gap) = (place.gt(index), self.batch.queries.gap(place.eq(self.sequences), self.sequences));
            let pick = |gap: I32, own: I32| is_gap.select(gap, own);
            queries = Span {
                start: pick(gap.start, queries.start),
                len: pick(gap.len, queries.len),
                room: pick(gap.room, queries.room),
            };
            keys = Span { start: pick(var(0), keys.start), ..keys };
            tiles = (queries.room + self.tile_queries() - 1) >> (var(ROWS.ilog2() as i32) - self.packing);
        }
        let extent = self.sight.over(queries.len, keys.len);
        let (start, end) = (extent.keys_of(var(0)).start, extent.run_key_end(var(0), queries.len));
        let rounds = ((end - start).max(0) + ((1 << self.round) - 1)) >> self.round;
        Sequence { index, queries, keys, seen: start..end, rounds, tiles }
    }

    fn tile_queries(&self) -> I32 {
        var(ROWS as i32) >> self.packing
    }

    fn unit(&self, sequence: &Sequence, [kv_head, rank]: [I32; 2], rounds: Range<I32>, piece: Piece) -> Unit {
        let key =
            |round: I32| (sequence.seen.start + (round.min(sequence.rounds) << self.round)).min(sequence.seen.end);
        let (first_key, key_end) = (key(rounds.start), key(rounds.end));
        let first_row = rank * self.tile_queries();
        let room = sequence.queries.room.min(first_row + self.tile_queries());
        Unit::of(&Fields {
            sequence: sequence.index,
            kv_head,
            queries: Span { room, ..sequence.queries },
            keys: sequence.keys,
            first_row,
            head: kv_head * self.batch.group.value,
            heads: self.batch.group.value,
            packing: self.packing,
            first_key,
            key_start: first_key,
            common_key_start: first_key,
            key_end,
            common_key_end: key_end,
            tile_key_end: key_end,
            piece: piece.index,
            pieces: piece.count,
            entry: piece.slot,
        })
    }
}
