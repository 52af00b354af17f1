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

/// The registers of each thread in the first warpgroup and in the others, once they have traded. A lone consumer has
/// all that a thread can have without trading.
fn traded_registers(consumers: u32) -> Option<(u32, u32)> {
    [None, Some((24, 240)), Some((32, 160)), Some((32, 112))][consumers as usize - 1]
}

fn consumer_registers(consumers: u32) -> i32 {
    traded_registers(consumers).map_or(255, |(_, consumer)| consumer as i32)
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

/// Starts a CTA, and gives each warp its job and its index among the warps that have that job.
fn assign_roles(shared: &SharedMemory, consumers: u32, produce: impl FnOnce(I32), consume: impl FnOnce(I32)) {
    let (warp, registers) = (warp_index(), traded_registers(consumers));
    admit_later_grids();
    when(thread_index().eq(0), || shared.initialise_barriers());
    sync_cta((1 + consumers) * WARPGROUP);
    branch(
        warp.lt(WARPS_PER_GROUP as i32),
        || {
            registers.inspect(|&(producer, _)| shrink_registers(producer));
            produce(warp);
        },
        || {
            registers.inspect(|&(_, consumer)| grow_registers(consumer));
            consume(warp - WARPS_PER_GROUP as i32);
        },
    );
}

/// A computing warp's warpgroup, and the first of its 16 rows in that group's 64.
fn seat(warp: I32) -> (I32, I32) {
    (warp >> WARPS_PER_GROUP.ilog2() as i32, (warp & (WARPS_PER_GROUP as i32 - 1)) * 16)
}
