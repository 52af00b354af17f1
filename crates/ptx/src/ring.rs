//! Queues of shared-memory buffers between warps. A ring owns its barriers and their phases.

use crate::{Barrier, I32, Shared, SharedMemory, elect, sync_warp, var, when};

/// Slots that one thread fills and several warps read, in order.
#[derive(Clone, Copy)]
pub struct Ring {
    data: Shared,
    full: Barrier,
    empty: Barrier,
    slots: i32,
    slot_bytes: i32,
    /// How far apart its slots lie among those of the ring that it is part of.
    pitch: i32,
}

impl Ring {
    /// A ring whose slots are free again once `reading_warps` have released them.
    pub fn new(shared: &mut SharedMemory, slots: u32, slot_bytes: u32, reading_warps: u32) -> Self {
        Self::several(shared, 1, slots, slot_bytes, reading_warps)
    }

    /// The first of `count` like rings; [`Ring::nth`] gives the others.
    pub fn several(shared: &mut SharedMemory, count: u32, slots: u32, slot_bytes: u32, reading_warps: u32) -> Self {
        Self::reserve(shared, count, slots, slot_bytes, [1, reading_warps])
    }

    /// A ring whose slots are filled by `writing_warps` together, each of which calls [`Vacant::hand_over`].
    pub fn written_by(
        writing_warps: u32,
        shared: &mut SharedMemory,
        slots: u32,
        slot_bytes: u32,
        reading_warps: u32,
    ) -> Self {
        Self::reserve(shared, 1, slots, slot_bytes, [writing_warps, reading_warps])
    }

    fn reserve(shared: &mut SharedMemory, count: u32, slots: u32, slot_bytes: u32, arrivals: [u32; 2]) -> Self {
        let [full, empty] = arrivals.map(|each| shared.barriers(&vec![each; (count * slots) as usize]));
        let data = shared.reserve(count * slots * slot_bytes);
        Self { data, full, empty, slots: slots as i32, slot_bytes: slot_bytes as i32, pitch: 1 }
    }

    /// Where the first slot starts.
    pub fn start(self) -> Shared {
        self.data
    }

    /// One of the rings made by [`Ring::several`].
    pub fn nth(self, index: I32) -> Self {
        let slot = index * self.slots;
        let data = self.data.plus(slot * self.slot_bytes);
        Self { data, full: self.full.nth(slot), empty: self.empty.nth(slot), ..self }
    }

    /// The even or the odd slots, for one of two parties that take turns at the same end.
    pub fn every_other(self, parity: I32) -> Self {
        assert_eq!(self.slots % 2, 0);
        let (data, full, empty) =
            (self.data.plus(parity * self.slot_bytes), self.full.nth(parity), self.empty.nth(parity));
        Self { data, full, empty, slots: self.slots / 2, pitch: 2, ..self }
    }

    /// A reading end of all the one-slot rings made by [`Ring::several`]. Make it once, outside all loops.
    pub fn picker(self) -> Picker {
        assert_eq!(self.slots, 1);
        Picker { first: self, parities: var(0) }
    }

    /// Releases the slot of a ring that has only one, and carries no data, without waiting for it to be filled.
    pub fn signal_free(self) {
        assert_eq!((self.slots, self.slot_bytes), (1, 0));
        self.empty.arrive();
    }

    /// The filling end. Make it once, outside all loops.
    pub fn sender(self) -> Sender {
        Sender(Cursor { ring: self, slot: var(0), parity: var(1) })
    }

    /// A reading end. Make it once, outside all loops.
    pub fn receiver(self) -> Receiver {
        Receiver(Cursor { ring: self, slot: var(0), parity: var(0) })
    }
}

struct Cursor {
    ring: Ring,
    slot: I32,
    parity: I32,
}

impl Cursor {
    /// Waits on the current slot's entry of `ready` and moves on. Returns its index, its data and its entry of `done`.
    fn next(&self, ready: Barrier, done: Barrier) -> (I32, Shared, Barrier) {
        let (slot, parity) = self.advance();
        let slot = if self.ring.pitch > 1 { slot * self.ring.pitch } else { slot };
        ready.nth(slot).wait(parity);
        (slot, self.ring.data.plus(slot * self.ring.slot_bytes), done.nth(slot))
    }

    /// Moves on, and returns the slot and the parity that were current.
    fn advance(&self) -> (I32, I32) {
        let slots = self.ring.slots;
        if slots.count_ones() == 1 {
            // Here `slot` counts on past the end, and its upper bits give the lap.
            let current = (self.slot & (slots - 1), ((self.slot >> slots.ilog2() as i32) ^ self.parity) & 1);
            self.slot.set(self.slot + 1);
            current
        } else {
            let (current, wraps) = ((var(self.slot), var(self.parity)), self.slot.eq(slots - 1));
            self.parity.set(self.parity ^ wraps.select(1, 0));
            self.slot.set(wraps.select(0, self.slot + 1));
            current
        }
    }
}

/// The end of a ring that fills slots.
pub struct Sender(Cursor);

impl Sender {
    /// Waits for the next slot to be free.
    pub fn acquire(&self) -> Vacant {
        let (index, data, full) = self.0.next(self.0.ring.empty, self.0.ring.full);
        Vacant { index, data, full }
    }
}

/// A slot to fill. One arrival at `full` hands it to the readers.
#[must_use]
pub struct Vacant {
    /// Which of the ring's slots it is.
    pub index: I32,
    /// Where the slot starts.
    pub data: Shared,
    /// What readers wait on.
    pub full: Barrier,
}

impl Vacant {
    /// Says that the whole warp, all of which calls this, has written its part.
    pub fn hand_over(self) {
        sync_warp();
        when(elect(), || self.full.arrive());
    }
}

/// The end of a ring that reads slots.
pub struct Receiver(Cursor);

impl Receiver {
    /// Waits for the next slot to be filled.
    pub fn wait(&self) -> Filled {
        let (index, data, empty) = self.0.next(self.0.ring.full, self.0.ring.empty);
        Filled { index, data, empty }
    }

    /// Passes over a slot that other warps read.
    pub fn skip(&self) {
        self.0.advance();
    }
}

/// The reading end of several rings, which it takes in any order.
pub struct Picker {
    first: Ring,
    /// One bit for each ring.
    parities: I32,
}

impl Picker {
    /// Waits for the slot of the `index`th ring to be filled.
    pub fn wait(&self, index: I32) -> Filled {
        let (ring, parity) = (self.first.nth(index), (self.parities >> index) & 1);
        self.parities.set(self.parities ^ (var(1) << index));
        Receiver(Cursor { ring, slot: var(0), parity }).wait()
    }
}

/// A slot to read and then release.
#[must_use]
pub struct Filled {
    /// Which of the ring's slots it is.
    pub index: I32,
    data: Shared,
    empty: Barrier,
}

impl Filled {
    /// Where the slot starts. What is made from the reference keeps the slot from being released.
    pub fn data(&self) -> &Shared {
        &self.data
    }

    /// Gives the slot back on behalf of the whole warp, all of which calls this.
    pub fn release(self) {
        when(elect(), || self.empty.arrive());
    }

    /// Gives the slot back from a warp in which only one thread runs.
    pub fn release_alone(self) {
        self.empty.arrive();
    }
}
