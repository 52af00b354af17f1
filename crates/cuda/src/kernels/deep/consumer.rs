//! The warpgroups that compute.

use std::ops::Range;

use rapt_core::Pass;
use rapt_ptx::*;

use super::blend::{Blend, Weights};
use super::dots::Magnitudes;
use super::engine::Multiplier;
use super::notes::Note;
use super::relay::Link;
use super::softmax::Softmax;
use super::stream::Stream;
use super::tiles::{Block, Tile};
use super::weighing::Weigher;
use super::{Cta, Owner, Role, WARPS_PER_GROUP};
use crate::kernels::dropout::{HeadDropout, Seeded};

pub(super) struct Consumer<'a> {
    pub cta: &'a Cta<'a>,
    pub role: &'a Role,
    pub unit: I32,
    pub multiplier: Multiplier,
    pieces: Receiver,
    /// One end awaits own rows, and a second lets go of them.
    resident: Option<[Receiver; 2]>,
    notes: Option<Receiver>,
    pub link: Link,
    dropout: Option<Seeded>,
}

/// One block of a tile under way.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub tile: Tile<'a>,
    pub block: Block,
    pub resident: Option<&'a Shared>,
    pub own: &'a [Option<Magnitudes>; 2],
    /// The streamed rows that position hides from none of the warp's.
    pub unhidden: &'a Range<I32>,
    pub dropout: Option<&'a HeadDropout>,
    /// Whether the code being generated is only for blocks that need no [care](Consumer::needs_care).
    pub is_plain: bool,
}

impl Cta<'_> {
    /// The whole job of the `warp`th computing warp.
    pub(super) fn consume(&self, warp: I32) {
        let (sweep, group) = (self.sweep, warp >> WARPS_PER_GROUP.ilog2() as i32);
        let warp_row = (warp & (WARPS_PER_GROUP as i32 - 1)) * 16;
        let run = |role: usize, unit: I32| {
            let consumer = Consumer {
                cta: self,
                role: &sweep.roles[role],
                unit,
                multiplier: Multiplier { engine: sweep.engine, half: self.structure.half, warp_row },
                pieces: self.rings[role % self.rings.len()].receiver(),
                resident: self.resident.map(|ring| [ring.receiver(), ring.receiver()]),
                notes: self.notes.as_ref().map(|notes| notes.ring.receiver()),
                link: self.relay.link(role),
                dropout: self.dropout.as_ref().map(|dropout| dropout.seeded()),
            };
            self.scheduler.each_tile(|tile| consumer.compute(tile));
        };
        if sweep.roles.len() == 1 { run(0, group) } else { branch(group.eq(0), || run(0, var(0)), || run(1, var(0))) }
    }
}

impl Consumer<'_> {
    /// The first of the warp's own rows.
    pub fn first_row(&self, tile: Tile) -> I32 {
        tile.first_row(self.unit) + self.multiplier.warp_row
    }

    /// The thread's first or second own row.
    pub fn row(&self, tile: Tile, row: usize) -> I32 {
        self.first_row(tile) + Accumulator::row_in_warp(row)
    }

    fn compute(&self, tile: Tile) {
        let (cta, sweep) = (self.cta, self.cta.sweep);
        let blends: Vec<_> = self.role.sums.iter().map(|sum| Blend::new(sum, cta.structure.is_single())).collect();
        let softmax = Softmax::new(cta.scores.remaining_scale);
        let mut weigher = Weigher::Softmax(softmax);
        when(tile.has_blocks(), || {
            if sweep.pass == Pass::Backward {
                weigher = cta.output.own_summary(self, tile).map_or(Weigher::StreamedSummary, Weigher::OwnSummary);
            }
            let magnitudes = [0, 1].map(|side| self.role.dots[side].then(|| self.own_magnitudes(tile, side)));
            let unhidden = tile.seen_by_all(self.first_row(tile));
            let unhidden = &(unhidden.start.uniform()..unhidden.end.uniform());
            let slot = self.resident.as_ref().map(|[first, _]| cta.receive(first));
            let resident = slot.as_ref().map(Filled::data);
            let own = [0, 1].map(|side| magnitudes[side].and_then(|magnitudes| self.own(side, magnitudes, resident)));
            tile.each_head(|head| {
                let query_head = if sweep.owner == Owner::Keys { head } else { tile.head(self.unit) };
                let dropout = self.dropout.map(|seeded| seeded.of_head(tile.sequence(), query_head));
                tile.each_block(head, Some(self.unit), |block| {
                    let (own, dropout) = (&own, dropout.as_ref());
                    let step = Step { tile, block, resident, own, unhidden, dropout, is_plain: false };
                    self.step(&step, &weigher, &blends);
                });
            });
            tile.has_maps().then(|| self.release_own_rows());
        });
        match &weigher {
            Weigher::Softmax(softmax) => cta.output.write_results(self, tile, &blends[0], softmax),
            _ => blends.iter().for_each(|blend| cta.output.write_gradient(self, tile, blend)),
        }
    }

    fn release_own_rows(&self) {
        self.resident.iter().for_each(|[_, second]| self.cta.release(second.wait()));
    }

    fn step(&self, step: &Step, weigher: &Weigher, blends: &[Blend]) {
        let (cta, slot) = (self.cta, self.notes.as_ref().map(Receiver::wait));
        let note = cta.notes.as_ref().zip(slot.as_ref()).map(|(notes, slot)| notes.read(slot));
        let needs_care = note.filter(|_| cta.structure.is_single()).map(|note| self.needs_care(step, note));
        let mut stream = Stream::new(cta, self.role, &self.pieces);
        // Only forward has the registers to keep a table's entries while it multiplies.
        let scores = (cta.sweep.pass == Pass::Forward && self.role.dots[0]).then(|| self.scores(step));
        let scaled = [0, 1].map(|side| self.role.dots[side].then(|| self.multiply(step, &mut stream, side)));

        let weigh = |step: &Step| {
            let dots = [0, 1].map(|side| scaled[side].as_ref().map(|scaled| self.restore(step, note, side, scaled)));
            let (weights, progress) = match weigher {
                Weigher::Softmax(softmax) => self.weigh(step, scores.as_ref(), softmax, dots),
                _ => (self.differentiate(step, weigher, note, dots), None),
            };
            let prepare = |blend: &Blend| {
                let weights = weights[blend.sum.side()].as_ref().expect("each sum has its weights");
                blend.prepare(self, step, note, weights, progress)
            };
            blends.iter().map(prepare).collect::<Vec<_>>()
        };
        // Each branch stalls a warp that has its scheduler to itself, so nearly all split blocks take a form with none.
        let weights = needs_care.map_or_else(
            || weigh(step),
            |needs_care| {
                let weights: Vec<_> = blends.iter().map(|_| Weights::undefined(cta.sweep.block)).collect();
                let set = |is_plain| {
                    weights.iter().zip(weigh(&Step { is_plain, ..*step })).for_each(|(all, own)| all.set(&own))
                };
                branch(needs_care, || set(false), || set(true));
                weights
            },
        );
        slot.into_iter().for_each(|slot| cta.release(slot));
        // The next tile's own rows can then load while this one ends.
        step.tile.is_last(step.block).into_iter().for_each(|is_last| when(is_last, || self.release_own_rows()));

        blends.iter().zip(&weights).for_each(|(blend, weights)| blend.add(self, step, &mut stream, weights));
        stream.finish();
    }

    /// Whether a block of split rows has a lossy or immoderate one, or may be partly hidden.
    fn needs_care(&self, step: &Step, note: Note) -> Pred {
        let streamed = (0..2).filter(|&side| self.role.uses(side) > 0).map(|side| note.has_lossy_row(side));
        let own = step.own.iter().flatten().map(|own| own.needs_care);
        let reasons = streamed.chain(own).chain(step.block.is_whole.map(|is_whole| !is_whole));
        reasons.fold(self.is_at_an_edge(step), |any, reason| any | reason).any_in_warp()
    }
}
