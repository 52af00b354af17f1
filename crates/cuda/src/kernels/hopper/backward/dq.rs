//! A step's share of dQ, from the gradients of its scores that all consumers have left in shared memory.

use std::ops::Range;

use rapt_ptx::*;

use super::outbox::Packer;
use super::record::KeyTile;
use super::{Cta, Sweep};

/// What a warpgroup needs to compute and pack dQ for a tile's steps.
pub(super) struct Dq<'a> {
    pub cta: &'a Cta<'a>,
    pub tile: KeyTile<'a>,
    pub k: SharedTile<'a>,
    pub packer: &'a Packer<'a>,
}

impl Cta<'_> {
    /// The whole job of the assistant's `warp`th warp.
    pub(super) fn assist(&self, warp: I32) {
        let (keys, ds) = (self.k.ring.receiver(), self.ds.expect("an assistant has dQ to do").receiver());
        let packer = self.outbox.packer(self.outbox.ring, var(Sweep::CONSUMERS as i32), warp * 16);
        let writer = self
            .solo
            .as_ref()
            .filter(|_| !self.sweep.consumer_summarises())
            .map(|solo| solo.writer(self, packer.group, warp * 16));
        await_earlier_grids();
        self.scheduler.each_tile(|tile| {
            writer.iter().for_each(|writer| writer.start_tile(tile));
            writer.iter().for_each(|writer| writer.prepare(tile, var(0)));
            let k = keys.wait();
            let dq = Dq { cta: self, tile, k: self.shapes.k.at(k.data()), packer: &packer };
            for_each(0, tile.steps().uniform(), 1, |index| {
                writer.iter().for_each(|writer| writer.prepare(tile, index + 1));
                dq.compute(index, ds.wait(), &self.outbox.chunks, |chunk| self.outbox.owner(tile.turn(index), chunk));
            });
            k.release();
            writer.iter().for_each(|writer| writer.end_tile(tile));
        });
    }
}

impl Dq<'_> {
    /// Computes these chunks of the `index`th step, each for the outbox that `owner` names.
    pub fn compute(&self, index: I32, slot: Filled, chunks: &[Range<u32>], owner: impl Fn(usize) -> I32) {
        let (cta, mut slot) = (self.cta, Some(slot));
        for (chunk, columns) in chunks.iter().enumerate() {
            let ds = cta.shapes.ds.at(slot.as_ref().expect("the last chunk releases it").data());
            let (half, k, sum) =
                (cta.structure.half, self.k.columns(columns.clone()), Accumulator::undefined(columns.len() as u32));
            let product = match cta.sweep.mirrors_bias {
                true => multiply_all(half, &sum, &[(Lhs::Shared(ds), k)], false, false),
                false => multiply_turned(half, ds, k),
            };
            let is_last = (!self.tile.is_shared(index)).any_in_warp();
            let (dq, outbox) = (product.wait(), owner(chunk));
            slot.take_if(|_| chunk + 1 == chunks.len()).into_iter().for_each(Filled::release);
            branch(
                is_last,
                || self.packer.pack_total(outbox, &dq, columns.start, self.tile, index, cta.scores.scale * cta.gain),
                || self.packer.pack_share(outbox, &dq),
            );
        }
    }
}
