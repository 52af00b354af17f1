//! The sweeps that make up a backward pass. They follow from its structure alone.

use rapt_core::Operand;

use crate::kernels::Structure;
use crate::kernels::hopper::backward::Sweep;
use crate::kernels::hopper::best_swizzle;

/// The columns of dK and dV together that a consumer's registers can sum.
const MOST_COLUMNS: u32 = 256;

/// One sweep or, if dK and dV do not fit together, a second that computes the weights again for dV.
pub fn of(structure: &Structure) -> Vec<Sweep> {
    let [dq, dk, dv] = [Operand::DQ, Operand::DK, Operand::DV].map(|operand| structure.has(operand));
    let columns = [structure.qk_width, structure.v_width].map(|width| width.next_multiple_of(8));
    let shares = match dk && dv && columns[0] + columns[1] > MOST_COLUMNS {
        true => vec![[dq, dk, false], [false, false, dv]],
        false => vec![[dq, dk, dv]],
    };
    shares.into_iter().filter(|wanted| wanted.contains(&true)).map(|wanted| fit(structure, wanted)).collect()
}

/// The sweep with the most consumers, then the largest outbox, then the most buffering that fits.
fn fit(structure: &Structure, [dq, dk, dv]: [bool; 3]) -> Sweep {
    let swizzle = best_swizzle(structure);
    let widths = [structure.qk_width.max(structure.v_width), 128, 64];
    let shapes = [2, 1].into_iter().flat_map(|consumers| widths.map(|width| (consumers, width.min(widths[0]))));
    let mut sweeps = shapes.flat_map(|(consumers, width)| {
        let outbox_panels = 2 * width.div_ceil(swizzle as u32 / 2);
        [(4, 2), (3, 2), (2, 2), (3, 1), (2, 1)].map(|(stages, key_slots)| Sweep {
            dq,
            dk,
            dv,
            consumers,
            stages,
            key_slots,
            outbox_panels,
            swizzle,
        })
    });
    sweeps.find(|sweep| sweep.fits(structure)).expect("the last choice fits the widest heads")
}
