//! Which keys of which tiles a CTA takes. Every warp works that out for itself.

use std::ops::Range;

use rapt_core::Span;
use rapt_ptx::*;

use super::{Decoding, Sharing};
use crate::kernels::lengths::Sight;
use crate::kernels::schedule::pieces::{Piece, quotient};
use crate::kernels::schedule::{Batch, Fields, Unit};
use crate::kernels::{Call, Structure};

pub struct Shares {
    batch: Batch,
    sight: Sight,
    sequences: I32,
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
}

impl Shares {
    pub fn declare(parameters: &mut Parameters<Call>, structure: &Structure, decoding: Decoding) -> Self {
        Self {
            batch: Batch::declare(parameters, structure),
            sight: Sight::declare(parameters, structure),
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
                body(self.unit(&sequence, kv_head, rounds, Piece { index: piece, count, slot: var(0) }));
            }
            Cut::Runs { runs, overhead } => self.each_in_run(runs, overhead, body),
        }
    }

    fn each_in_run(&self, runs: Divisor, overhead: I32, body: impl FnOnce(Unit)) {
        let length = |sequence: &Sequence| sequence.rounds.max(1) + overhead;
        // Each lane measures some neighbouring sequences.
        let (each, own) = ((self.sequences + 31) >> 5, var(0));
        for_each(lane() * each, ((lane() + 1) * each).min(self.sequences), 1, |index| {
            own.set(own + length(&self.sequence(index)) * self.kv_heads.value);
        });
        let ends = own.prefix_sum();
        let total = ends.in_lane(31);
        let run = runs.divide_up(total).max(overhead + 1);
        let (at, end) = (cta_index() * run, ((cta_index() + 1) * run).min(total));
        let first_lane: I32 = ends.le(at).ballot().count_ones().min(31).cast();
        let (index, start) = (first_lane * each, (ends - own).in_lane(first_lane));
        repeat(|exit| {
            exit.when(at.ge(end));
            let sequence = self.sequence(index.min(self.sequences - 1));
            let length = length(&sequence);
            let next = start + length * self.kv_heads.value;
            when(at.lt(next), || {
                let kv_head = quotient(at - start, length);
                let first = start + kv_head * length;
                let [first_run, last_run] = [first, first + length - 1].map(|place| quotient(place, run));
                let (index, stop) = (cta_index() - first_run, (first + length).min(end));
                let slot = cta_index() * 2 + index.eq(0).select(1, 0);
                let rounds = (at - first - overhead).max(0)..stop - first - overhead;
                body(self.unit(&sequence, kv_head, rounds, Piece { index, count: last_run - first_run + 1, slot }));
                at.set(stop);
            });
            when(at.ge(next), || {
                index.set(index + 1);
                start.set(next);
            });
        });
    }

    fn sequence(&self, index: I32) -> Sequence {
        let (queries, keys) = self.batch.spans(index);
        let extent = self.sight.over(queries.len, keys.len);
        let (start, end) = (extent.keys_of(var(0)).start, extent.unit_key_end(var(0)));
        let rounds = ((end - start).max(0) + ((1 << self.round) - 1)) >> self.round;
        Sequence { index, queries, keys, seen: start..end, rounds }
    }

    fn unit(&self, sequence: &Sequence, kv_head: I32, rounds: Range<I32>, piece: Piece) -> Unit {
        let key =
            |round: I32| (sequence.seen.start + (round.min(sequence.rounds) << self.round)).min(sequence.seen.end);
        let (first_key, key_end) = (key(rounds.start), key(rounds.end));
        Unit::of(&Fields {
            sequence: sequence.index,
            kv_head,
            queries: sequence.queries,
            keys: sequence.keys,
            first_row: var(0),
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
