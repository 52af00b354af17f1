//! The order in which CTAs draw the tiles of a dense batch.
//!
//! A tile should start a fixed time after the one before it in its stream: late enough not to wait for its sums, and
//! soon enough to find them in the cache. So in each *round* of tickets, each rank takes its next stream, and lower
//! ranks are a few streams ahead. What comes before the first round and after the last is drawn rank by rank, which
//! also leaves the shortest causal tiles for the end.

use rapt_ptx::*;

use crate::kernels::Call;

/// The bits of a fraction of a stream.
const FRACTION: i32 = 8;

/// The sizes of that order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Skew {
    /// How far each rank is ahead of the next.
    pitch: i32,
    rounds: i32,
    early_tiles: i32,
}

impl Skew {
    /// Each rank is `pitch` streams ahead of the next, and the rounds leave at least `last_streams` of the first.
    pub fn new(streams: i32, ranks: i32, pitch: f64, last_streams: i32) -> Self {
        let pitch = (pitch * f64::from(1 << FRACTION)).round() as i32;
        let start = |rank: i32| ((ranks - 1 - rank) * pitch) >> FRACTION;
        match streams - last_streams - start(0) {
            ..=0 => Self::default(),
            rounds => Self { pitch, rounds, early_tiles: (0..ranks).map(start).sum() },
        }
    }
}

pub struct Order {
    streams: I32,
    ranks: Divisor,
    pitch: I32,
    rounds: I32,
    early_tiles: I32,
    counter: Global,
}

impl Order {
    /// The order of the call's `index`th sweep.
    pub fn declare(parameters: &mut Parameters<Call>, index: usize) -> Self {
        Self {
            streams: parameters.scalar(move |call| call.grid(index).streams),
            ranks: parameters.divisor(move |call| call.grid(index).tiles_per_stream),
            pitch: parameters.scalar(move |call| call.grid(index).skew.pitch),
            rounds: parameters.scalar(move |call| call.grid(index).skew.rounds),
            early_tiles: parameters.scalar(move |call| call.grid(index).skew.early_tiles),
            counter: Global(parameters.scalar(move |call| call.counter(index))),
        }
    }

    /// Runs `body` on the stream and rank of each tile that this CTA draws.
    pub fn each(&self, body: impl FnOnce(I32, I32)) {
        repeat(|exit| {
            let ticket = draw(self.counter);
            exit.when(ticket.ge(self.streams * self.ranks.value));
            let (in_rounds, round_tiles) = (ticket - self.early_tiles, self.rounds * self.ranks.value);
            let (round, rank) = self.ranks.divide(in_rounds.max(0));
            let stream = self.start(rank) + round;
            let is_early = in_rounds.lt(0);
            when(is_early | in_rounds.ge(round_tiles), || {
                let left = is_early.select(ticket, in_rounds - round_tiles);
                // Each lane tries a rank. A band's tiles are short, and there may be thousands in a stream.
                let own_rank = lane();
                repeat(|exit| {
                    let first = is_early.select(0, self.start(own_rank) + self.rounds);
                    let end = is_early.select(self.start(own_rank), self.streams);
                    let count = own_rank.lt(self.ranks.value).select(end - first, 0);
                    let so_far = count.prefix_sum();
                    let holder: I32 = so_far.le(left).ballot().count_ones().cast();
                    rank.set(own_rank.in_lane(holder & 31));
                    stream.set((end + left - so_far).in_lane(holder & 31));
                    exit.when(holder.lt(WARP as i32));
                    left.set(left - so_far.in_lane(31));
                    own_rank.set(own_rank + WARP as i32);
                });
            });
            body(stream, rank);
        });
    }

    /// The stream that `rank` takes in the first round.
    fn start(&self, rank: I32) -> I32 {
        ((self.ranks.value - 1 - rank) * self.pitch) >> FRACTION
    }
}

/// The next ticket, in a whole warp.
pub fn draw(counter: Global) -> I32 {
    let ticket = var(0);
    when(lane().eq(0), || ticket.set(counter.fetch_add(1)));
    ticket.uniform()
}
