//! Where the scheduling warp posts tiles for a CTA's other warps.

use rapt_ptx::*;

use super::Lockstep;

/// A ring of records. A record's first word is never negative, except in the one that says that no tile follows.
pub enum Board {
    Ring(Ring),
    /// One record, which every warp reads after it has posted it.
    InStep(Lockstep, Shared),
}

/// The scheduling warp's side of a [`Board`].
pub enum Poster {
    Ring(Sender),
    InStep(Lockstep, Shared),
}

impl Board {
    /// Room for `depth` records of `bytes`, each of which all `readers`, which are warps, follow.
    pub fn new(shared: &mut SharedMemory, depth: u32, bytes: u32, readers: u32) -> Self {
        Self::Ring(Ring::new(shared, depth, bytes, readers))
    }

    /// Runs `schedule`, and then says that no tile follows.
    pub fn fill(&self, schedule: impl FnOnce(&Poster)) {
        let poster = match *self {
            Self::Ring(ring) => Poster::Ring(ring.sender()),
            Self::InStep(lockstep, record) => return schedule(&Poster::InStep(lockstep, record)),
        };
        schedule(&poster);
        poster.post(|record| when(elect(), || record.store_all(&[var(-1i32)])));
    }

    /// Runs `body` on the record of each of the CTA's tiles, in a whole warp.
    pub fn each_tile(&self, body: impl FnOnce(&Shared)) {
        self.follow(Reg::uniform, body, |slot| {
            sync_warp();
            slot.release();
            // Without this the assembler takes the whole loop for divergent, and gives up its uniform registers.
            sync_warp();
        });
    }

    /// Like [`Board::each_tile`], in a warp where only one thread runs.
    pub fn each_tile_alone(&self, body: impl FnOnce(&Shared)) {
        self.follow(|value| value, body, Filled::release_alone);
    }

    fn follow(&self, agree: impl Fn(I32) -> I32, body: impl FnOnce(&Shared), release: impl FnOnce(Filled)) {
        let Self::Ring(ring) = self else { unreachable!("warps in step have nobody to follow") };
        let receiver = ring.receiver();
        repeat(|exit| {
            let slot = receiver.wait();
            exit.when(agree(slot.data().load()).lt(0));
            body(slot.data());
            release(slot);
        });
    }
}

impl Poster {
    /// The thread's lane, if its warp is the one that writes records, and otherwise more than any.
    pub fn writer(&self) -> I32 {
        if let Self::Ring(_) = self { lane() } else { thread_index() }
    }

    /// Lets the whole warp write the next record, which stays as it is until the warp posts again.
    pub fn post(&self, write: impl FnOnce(&Shared)) -> Shared {
        match self {
            Self::Ring(sender) => {
                let slot = sender.acquire();
                let record = slot.data;
                write(&record);
                slot.hand_over();
                record
            }
            Self::InStep(lockstep, record) => {
                lockstep.write(|| write(record));
                *record
            }
        }
    }
}
