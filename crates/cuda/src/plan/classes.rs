use crate::Tiling;
use crate::kernels::Structure;
use rapt_ptx::device::Swizzle;
pub fn of(structure: &Structure) -> Vec<Tiling> {
    vec![Tiling {
        consumers: 2,
        block_keys: 64,
        narrow_keys: 0,
        stages: 2,
        q_slots: 1,
        takes_turns: true,
        overlap: false,
        staged_panels: 2 * u32::from(structure.can_stage_out()),
        cluster: 1,
        swizzle: Swizzle::B128,
    }]
}
