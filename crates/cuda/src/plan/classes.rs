//! The few tilings that problems of one structure choose among.

use rapt_ptx::device::Swizzle;

use crate::Tiling;
use crate::kernels::Structure;

pub fn of(structure: &Structure) -> Vec<Tiling> {
    let base = Tiling {
        consumers: 2,
        block_keys: 128,
        last_widths: 2,
        stages: 2,
        q_slots: 1,
        q_in_registers: false,
        overlap: false,
        staged: structure.can_stage_out(),
        cluster: 1,
        swizzle: Swizzle::B128,
    };
    let keys = if structure.score.is_some() { &[64, 32][..] } else { &[128, 96, 64][..] };
    keys.iter()
        .map(|&block_keys| Tiling { block_keys, ..base })
        .filter(|t| t.fits(structure) && t.spare_registers(structure) >= 40)
        .take(1)
        .collect()
}
