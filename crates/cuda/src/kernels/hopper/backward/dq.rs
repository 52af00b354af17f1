//! A step's share of dQ, from the gradients of its scores that all consumers have left in shared memory.

use std::ops::Range;

use rapt_ptx::*;

use super::Cta;
use super::outbox::Packer;
use super::tiles::KeyTile;

impl Cta<'_> {
    /// The whole job of the assistant's `warp`th warp.
    pub(super) fn assist(&self, warp: I32) {
        let (keys, ds) = (self.k.ring.receiver(), self.ds.expect("an assistant has dQ to do").receiver());
        assert_eq!(self.outbox.query_chunks().len(), 1, "each step has to go to one courier");
        let packer = self.outbox.packer(self.outbox.ring.in_turn(self.sweep.consumers), warp * 16);
        await_earlier_grids();
        self.scheduler.each_tile(|tile| {
            let k = keys.wait();
            for_each(0, tile.steps().uniform(), 1, |index| {
                self.compute_dq(tile, index, ds.wait(), self.shapes.k.at(k.data()), &packer);
            });
            k.release();
        });
    }

    /// Computes and packs the share of the tile's `index`th step, in a whole warpgroup.
    pub(super) fn compute_dq(&self, tile: KeyTile, index: I32, slot: Filled, k: SharedTile, packer: &Packer) {
        let (step, ds) = (tile.step(index), self.shapes.ds.at(slot.data()));
        let multiply =
            |columns: &Range<u32>| multiply_turned(self.structure.half, ds, k.columns(columns.clone())).wait();
        let pack = |dq, columns: &Range<u32>| packer.pack_queries(&dq, columns.start, tile, step, self.scores.scale);
        let chunks = self.outbox.query_chunks();
        let (last, earlier) = chunks.split_last().expect("heads have columns");
        earlier.iter().for_each(|columns| pack(multiply(columns), columns));
        let dq = multiply(last);
        slot.release();
        pack(dq, last);
    }
}
