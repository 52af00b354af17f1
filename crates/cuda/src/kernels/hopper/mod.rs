//! Attention on Hopper: persistent CTAs whose first warpgroup schedules and copies, and whose others compute.

pub mod backward;
pub mod forward;

use rapt_ptx::device::Swizzle;

use rapt_ptx::*;

use super::Structure;
use super::addressing::Tiles;

const WARPS_PER_GROUP: u32 = WARPGROUP / WARP;

/// A tensor, and the ring through which its tiles reach the consumers.
struct Feed {
    tiles: Tiles,
    ring: Ring,
}

/// A CTA's warpgroups: a producer, the consumers, and perhaps an assistant.
#[derive(Clone, Copy)]
struct Crew {
    consumers: u32,
    /// The registers of each of the producer's threads, and of the assistant's.
    producer_registers: u32,
    assistant_registers: Option<u32>,
}

impl Crew {
    fn threads(self) -> u32 {
        (1 + self.consumers + u32::from(self.assistant_registers.is_some())) * WARPGROUP
    }

    /// What every thread starts with.
    fn launch_registers(self, residents: u32) -> u32 {
        65536 / residents / self.threads() / 8 * 8
    }

    /// What a consumer's thread has once the warpgroups have traded, where a multiprocessor holds this many CTAs. A
    /// lone consumer has the most there is without.
    fn consumer_registers(self, residents: u32) -> u32 {
        let all = self.launch_registers(residents) * self.threads() / WARPGROUP;
        let left = all - self.producer_registers - self.assistant_registers.unwrap_or(0);
        (left / self.consumers / 8 * 8).min(255)
    }

    /// Starts a CTA, and gives each warp its job and its index among the warps that have that job.
    fn assign_roles(self, shared: &SharedMemory, roles: [&dyn Fn(I32); 3]) {
        admit_later_grids();
        self.assign_roles_among(1, shared, roles);
    }

    /// Likewise, where a multiprocessor holds this many CTAs. It is for the roles to admit later grids.
    fn assign_roles_among(self, residents: u32, shared: &SharedMemory, [produce, consume, assist]: [&dyn Fn(I32); 3]) {
        let (warp, trades) = (warp_index(), self.consumers * residents > 1);
        let [first_consumer, first_assistant] = [1, 1 + self.consumers].map(|groups| (groups * WARPS_PER_GROUP) as i32);
        when(thread_index().eq(0), || shared.initialise_barriers());
        sync_cta(self.threads());
        let produce = || {
            trades.then(|| shrink_registers(self.producer_registers));
            produce(warp);
        };
        let consume = || {
            trades.then(|| grow_registers(self.consumer_registers(residents)));
            consume(warp - first_consumer);
        };
        let compute = || match self.assistant_registers {
            None => consume(),
            Some(registers) => branch(warp.lt(first_assistant), consume, || {
                shrink_registers(registers);
                assist(warp - first_assistant);
            }),
        };
        branch(warp.lt(first_consumer), produce, compute);
    }
}

/// Whether buffers of these sizes fit in a CTA's shared memory.
fn fits_shared(buffers: &[u32]) -> bool {
    fits_shared_among(1, buffers)
}

/// Likewise, where a multiprocessor holds this many CTAs. The system keeps a kilobyte for each.
fn fits_shared_among(residents: u32, buffers: &[u32]) -> bool {
    let padded = buffers.iter().map(|bytes| bytes.next_multiple_of(SharedMemory::ALIGNMENT));
    SharedMemory::HEADER + padded.sum::<u32>() <= (228 / residents - 1) * 1024
}

/// Panels of 64 columns take the fewest copies, but where panels of 32 pad less, the room is worth more.
pub fn best_swizzle(structure: &Structure) -> Swizzle {
    let padded = |columns| [structure.qk_width, structure.v_width].map(|width| width.next_multiple_of(columns));
    if padded(32) == padded(64) { Swizzle::B128 } else { Swizzle::B64 }
}

/// A computing warp's warpgroup, and the first of its 16 rows in that group's 64.
fn seat(warp: I32) -> (I32, I32) {
    (warp >> WARPS_PER_GROUP.ilog2() as i32, (warp & (WARPS_PER_GROUP as i32 - 1)) * 16)
}
