//! The order in which a CTA keeps to a *run* of streams, and takes the same *stretch* of neighbouring tiles from each.
//!
//! A solo sweep does, and so does one that must add to a bias's sums in a fixed order. Streams that share their bias
//! form a *class*. A run's are all of one class, and each run of a class has its own part of the sums.

use std::ops::Range;

use rapt_ptx::*;

use crate::kernels::Call;

/// The sizes of that order.
#[derive(Clone, Copy, Debug, Default)]
pub struct Runs {
    /// A multiple of the classes, unless each run is one stream.
    pub count: i32,
    pub classes: i32,
    /// Whether each sequence is a class.
    pub is_by_sequence: bool,
    /// The parts of the bias's sums: one for all runs, or one for each run of a class.
    pub parts: i32,
    /// The stretches of a stream, and the tiles in each but the last, which takes the rest.
    pub stretches: i32,
    pub length: i32,
    /// How many sums of dQ a solo CTA has.
    pub sums: i32,
}

pub struct Stretch {
    pub stream: I32,
    /// They may reach past the stream's end.
    pub ranks: Range<I32>,
    pub part: I32,
    pub ends_run: Pred,
}

pub struct Order {
    streams: I32,
    count: I32,
    classes: Divisor,
    /// The streams of a sequence if each is a class, and otherwise 0.
    sequence_streams: I32,
    parts: I32,
    stretches: Divisor,
    length: I32,
    /// Hands out tickets, unless no CTA waits for another.
    counter: Option<Global>,
}

impl Order {
    /// The order of the call's `index`th sweep.
    pub fn declare(parameters: &mut Parameters<Call>, index: usize, is_solo: bool) -> Self {
        let runs = move |call: &Call| call.grid(index).runs;
        Self {
            streams: parameters.scalar(move |call| call.grid(index).streams),
            count: parameters.scalar(move |call| runs(call).count),
            classes: parameters.divisor(move |call| runs(call).classes),
            sequence_streams: parameters
                .scalar(move |call| i32::from(runs(call).is_by_sequence) * call.problem().kv_heads() as i32),
            parts: parameters.scalar(move |call| runs(call).parts),
            stretches: parameters.divisor(move |call| runs(call).stretches),
            length: parameters.scalar(move |call| runs(call).length),
            counter: (!is_solo).then(|| Global(parameters.scalar(move |call| call.counter(index)))),
        }
    }

    /// Runs `body` on each of this CTA's stretches.
    pub fn each(&self, body: impl FnOnce(Stretch)) {
        let ticket = cta_index() - cta_count();
        repeat(|exit| {
            match self.counter {
                Some(counter) => ticket.set(super::order::draw(counter)),
                None => ticket.set(ticket + cta_count()),
            }
            let (run, stretch) = self.stretches.divide(ticket);
            exit.when(run.ge(self.count));
            let place = var(run);
            repeat(|exit| {
                let (member, class) = self.classes.divide(place);
                let first = stretch * self.length;
                let ends_run = place.ge(self.streams - self.count);
                body(Stretch {
                    stream: self.sequence_streams.gt(0).select(class * self.sequence_streams + member, place),
                    ranks: first..stretch.eq(self.stretches.value - 1).select(i32::MAX, first + self.length),
                    part: self.classes.divide(run).0.min(self.parts - 1),
                    ends_run,
                });
                exit.when(ends_run);
                place.set(place + self.count);
            });
        });
    }
}
