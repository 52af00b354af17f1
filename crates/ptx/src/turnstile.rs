//! Lets warpgroups through a stretch of code one at a time, in a fixed order.

use crate::ir::Op;
use crate::record::emit;
use crate::{I32, Pred, Value, WARPGROUP, when};

/// One warpgroup's place in a round of turns. It uses the named barriers from 1 up.
pub struct Turnstile {
    own: I32,
    next: I32,
}

impl Turnstile {
    /// Joins as warpgroup `index` of `count`, which is at least 2. Warpgroup 0 goes first.
    pub fn join(index: I32, count: u32) -> Self {
        let is_last = index.eq(count as i32 - 1);
        let turnstile = Self { own: index + 1, next: is_last.select(1, index + 2) };
        when(is_last, || meet(turnstile.next, false));
        turnstile
    }

    /// Waits for the warpgroup's turn, if `in_turn`. All warpgroups must take equally many.
    pub fn take(&self, in_turn: Pred) -> Turn {
        when(in_turn, || meet(self.own, true));
        Turn { in_turn, next: self.next }
    }

    /// Takes the turn that is left over at the end, so that no barrier is left half full.
    pub fn leave(self) {
        when(self.own.eq(1), || meet(self.own, true));
    }
}

/// A warpgroup's turn, which the next one waits for.
#[must_use]
pub struct Turn {
    in_turn: Pred,
    next: I32,
}

impl Turn {
    /// Ends the turn.
    pub fn pass(self) {
        when(self.in_turn, || meet(self.next, false));
    }
}

fn meet(barrier: I32, wait: bool) {
    emit(Op::NamedBarrier { id: barrier.source(), threads: 2 * WARPGROUP, wait });
}
