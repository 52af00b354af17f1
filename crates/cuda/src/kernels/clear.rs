//! The kernel that zeroes the tile counters, one in each lane. Unlike a memset, it overlaps its neighbours' launches.

use rapt_ptx::*;

use super::Call;

pub fn generate() -> Program<Call> {
    record("rapt_clear", WARP, 1, |parameters, _| {
        let counter = Global(parameters.scalar(|call: &Call| call.counter(0)));
        admit_later_grids();
        await_earlier_grids();
        counter.plus((lane() * 4).widen()).store(var(0i32));
    })
}
