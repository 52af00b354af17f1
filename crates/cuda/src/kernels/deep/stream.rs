//! A consumer's end of its ring of pieces.

use rapt_ptx::*;

use super::source::is_gathered;
use super::{Cta, Engine, Role};

/// Takes one block's pieces, in the order in which they are loaded.
pub(super) struct Stream<'a> {
    cta: &'a Cta<'a>,
    receiver: &'a Receiver,
    /// Where pieces are held: those that have arrived, the sides that have not, and how many uses each side has left.
    held: [Option<Filled>; 2],
    awaited: Vec<usize>,
    uses: [usize; 2],
}

impl<'a> Stream<'a> {
    pub fn new(cta: &'a Cta<'a>, role: &Role, receiver: &'a Receiver) -> Self {
        let awaited = (0..2).rev().filter(|&side| cta.sweep.holds && cta.sweep.streams(side)).collect();
        Self { cta, receiver, held: [None, None], awaited, uses: [0, 1].map(|side| role.uses(side)) }
    }

    /// Lends `multiply` the next piece, which is of `side`.
    pub fn lend(&mut self, side: usize, multiply: impl FnOnce(&Shared)) {
        if !self.cta.sweep.holds {
            let piece = self.cta.receive(self.receiver);
            multiply(piece.data());
            return self.cta.release(piece);
        }
        self.await_sides_to(side);
        multiply(self.held[side].as_ref().expect("a piece is held until its last use").data());
        self.uses[side] -= 1;
        self.release_if_spent(side);
    }

    /// Lets go of what only the partner uses.
    pub fn finish(mut self) {
        self.await_sides_to(1);
    }

    fn await_sides_to(&mut self, last: usize) {
        while let Some(side) = self.awaited.pop_if(|side| *side <= last) {
            self.held[side] = Some(self.cta.receive(self.receiver));
            self.release_if_spent(side);
        }
    }

    fn release_if_spent(&mut self, side: usize) {
        self.held[side].take_if(|_| self.uses[side] == 0).into_iter().for_each(|piece| self.cta.release(piece));
    }
}

impl Cta<'_> {
    /// Waits for tiles that the tensor cores will read.
    pub(super) fn receive(&self, receiver: &Receiver) -> Filled {
        let slot = receiver.wait();
        if self.sweep.engine == Engine::Warpgroup && is_gathered(self.structure, self.sweep) {
            publish_shared();
        }
        slot
    }

    /// Gives such tiles back, once every lane has read them.
    pub(super) fn release(&self, slot: Filled) {
        sync_warp();
        slot.release();
    }
}
