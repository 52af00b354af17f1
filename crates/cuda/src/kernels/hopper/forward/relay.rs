//! How a unit's two warpgroups share values that are too wide for one. The first computes the weights and relays them;
//! each sums half of the columns.

use rapt_ptx::*;

use crate::kernels::hopper::WARPS_PER_GROUP;
use crate::kernels::softmax::Totals;

/// One message, in which each thread has two factors and then some vectors of words.
pub struct Relay(Ring);

pub struct Leader(Sender);
pub struct Follower(Receiver);

impl Relay {
    pub fn bytes(block_keys: u32) -> u32 {
        4 * WARPGROUP * (2 + block_keys / 4)
    }

    pub fn declare(shared: &mut SharedMemory, block_keys: u32) -> Self {
        Self(Ring::written_by(WARPS_PER_GROUP, shared, 1, Self::bytes(block_keys), WARPS_PER_GROUP))
    }

    pub fn leader(&self) -> Leader {
        Leader(self.0.sender())
    }

    pub fn follower(&self) -> Follower {
        Follower(self.0.receiver())
    }
}

/// Where the thread's factors lie in a message, and its vectors.
fn places(message: Shared) -> (Shared, impl Iterator<Item = Shared>) {
    let (thread, threads) = (thread_index() & (WARPGROUP as i32 - 1), WARPGROUP as i32);
    let first = message.plus(thread * 16);
    (message.plus(thread * 8), (0..).map(move |index| first.plus(threads * (8 + 16 * index))))
}

fn words_of(totals: Totals) -> [U32; 4] {
    let [lse, reference, log_sum] = totals.statistics();
    [lse, reference, log_sum, log_sum].map(Reg::cast)
}

impl Leader {
    /// Passes on a block's weights, and what the sums so far must first be multiplied by.
    pub fn send_block(&self, factors: [F32; 2], weights: &Fragments) {
        self.send(factors, weights.pairs());
    }

    pub fn send_totals(&self, totals: Totals) {
        self.send(totals.factors, &words_of(totals));
    }

    fn send(&self, factors: [F32; 2], words: &[U32]) {
        let slot = self.0.acquire();
        let (factors_at, vectors_at) = places(slot.data);
        factors_at.store_all(&factors);
        words.chunks(4).zip(vectors_at).for_each(|(vector, at)| at.store_all(vector));
        slot.hand_over();
    }
}

impl Follower {
    /// Fills in a block's weights, and returns its factors.
    pub fn receive_block(&self, weights: &Fragments) -> [F32; 2] {
        self.receive(weights.pairs())
    }

    pub fn receive_totals(&self) -> Totals {
        let totals = Totals::blank();
        Totals { factors: self.receive(&words_of(totals)), ..totals }
    }

    fn receive(&self, words: &[U32]) -> [F32; 2] {
        let slot = self.0.wait();
        let (factors_at, vectors_at) = places(*slot.data());
        let factors = factors_at.load_all();
        for (vector, at) in words.chunks(4).zip(vectors_at) {
            vector.iter().zip(at.load_all::<u32, 4>()).for_each(|(word, value)| word.set(value));
        }
        sync_warp();
        slot.release();
        factors
    }
}
