//! How the two warpgroups of a pair pass each other a block's dots.

use rapt_ptx::*;

use super::{Sweep, WARPS_PER_GROUP};

/// The ring from each role to the other, if it sends anything.
pub struct Relay([Option<Ring>; 2]);

/// One role's ends.
pub struct Link {
    sender: Option<Sender>,
    receiver: Option<Receiver>,
}

/// Whether each role sends. The first has the scores, and the second dP.
fn senders(sweep: &Sweep) -> [bool; 2] {
    let is_pair = sweep.roles.len() == 2;
    [is_pair, is_pair && sweep.roles[0].needs_ds()]
}

fn message_bytes(sweep: &Sweep) -> u32 {
    WARPGROUP * 2 * sweep.block
}

impl Relay {
    pub fn bytes(sweep: &Sweep) -> u32 {
        senders(sweep).into_iter().map(u32::from).sum::<u32>() * message_bytes(sweep)
    }

    pub fn declare(shared: &mut SharedMemory, sweep: &Sweep) -> Self {
        let mut ring = || Ring::written_by(WARPS_PER_GROUP, shared, 1, message_bytes(sweep), WARPS_PER_GROUP);
        Self(senders(sweep).map(|sends| sends.then(&mut ring)))
    }

    pub fn link(&self, role: usize) -> Link {
        Link { sender: self.0[role].map(Ring::sender), receiver: self.0[1 - role].map(Ring::receiver) }
    }
}

/// Where each of the thread's vectors lies in a message.
fn places(message: Shared) -> impl Iterator<Item = Shared> {
    let first = message.plus((thread_index() & (WARPGROUP as i32 - 1)) * 16);
    (0..).step_by(16 * WARPGROUP as usize).map(move |offset| first.plus(offset))
}

impl Link {
    /// Passes on a block, if the partner needs it.
    pub fn send(&self, block: &Accumulator) {
        let Some(sender) = &self.sender else { return };
        let slot = sender.acquire();
        block.registers().chunks(4).zip(places(slot.data)).for_each(|(vector, at)| at.store_all(vector));
        slot.hand_over();
    }

    pub fn receive(&self, columns: u32) -> Accumulator {
        let slot = self.receiver.as_ref().expect("the partner sends what a role lacks").wait();
        let elements = places(*slot.data()).take(columns as usize / 8).flat_map(Shared::load_all::<f32, 4>);
        let block = Accumulator::from_registers(elements.collect());
        sync_warp();
        slot.release();
        block
    }
}
