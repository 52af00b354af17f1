//! Attention on Hopper: persistent CTAs whose first warpgroup schedules and copies, and whose others compute.

pub mod backward;
pub mod forward;

use rapt_ptx::device::Swizzle;
use rapt_ptx::*;

use super::Structure;
use super::addressing::Tiles;

const WARPS_PER_GROUP: u32 = WARPGROUP / WARP;
/// Tiles that the scheduler may have announced at once.
const LOOKAHEAD: u32 = 3;

/// A tensor, and the ring through which its tiles reach the consumers.
struct Feed {
    tiles: Tiles,
    ring: Ring,
}

/// A CTA's warpgroups that compute, and the registers of each thread in the first warpgroup.
#[derive(Clone, Copy)]
struct Crew {
    consumers: u32,
    producer_registers: u32,
}

impl Crew {
    fn threads(self) -> u32 {
        (1 + self.consumers) * WARPGROUP
    }

    /// What a computing thread has once the warpgroups have traded. A lone consumer has the most there is without.
    fn consumer_registers(self) -> u32 {
        let at_launch = 65536 / self.threads() / 8 * 8;
        let traded = ((1 + self.consumers) * at_launch - self.producer_registers) / self.consumers / 8 * 8;
        traded.min(255)
    }

    /// Starts a CTA, and gives each warp its job and its index among the warps that have that job.
    fn assign_roles(self, shared: &SharedMemory, produce: impl FnOnce(I32), consume: impl FnOnce(I32)) {
        let (warp, trades) = (warp_index(), self.consumers > 1);
        admit_later_grids();
        when(thread_index().eq(0), || shared.initialise_barriers());
        sync_cta(self.threads());
        branch(
            warp.lt(WARPS_PER_GROUP as i32),
            || {
                trades.then(|| shrink_registers(self.producer_registers));
                produce(warp);
            },
            || {
                trades.then(|| grow_registers(self.consumer_registers()));
                consume(warp - WARPS_PER_GROUP as i32);
            },
        );
    }
}

/// Whether buffers of these sizes fit in a CTA's shared memory.
fn fits_shared(buffers: &[u32]) -> bool {
    let padded = buffers.iter().map(|bytes| bytes.next_multiple_of(SharedMemory::ALIGNMENT));
    SharedMemory::HEADER + padded.sum::<u32>() <= 227 * 1024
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
