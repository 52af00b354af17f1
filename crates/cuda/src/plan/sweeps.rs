//! The sweeps that make up a backward pass. They follow from its structure alone.

use rapt_core::Operand;

use crate::kernels::Structure;
use crate::kernels::hopper::backward::Sweep;
use crate::kernels::hopper::best_swizzle;

/// The registers that a consumer has for dK, dV, keys and values, beside those for a step's scores.
const REGISTERS: u32 = 128;
/// What a score expression's loads, or dropout's draws, need of those.
const EXTRA_WORK_REGISTERS: u32 = 32;
/// The widest head whose sums leave registers for an assistant, and what that takes from each consumer.
const WIDEST_ASSISTED: u32 = 96;
const ASSISTANT_REGISTERS: u32 = 32;

/// One sweep or, if dK and dV do not fit together, a second that computes the weights again for dV.
pub fn of(structure: &Structure) -> Vec<Sweep> {
    let [dq, dk, dv, dbias] =
        [Operand::DQ, Operand::DK, Operand::DV, Operand::DBias].map(|operand| structure.has(operand));
    let columns = [structure.qk_width, structure.v_width].map(|width| width.next_multiple_of(8));
    let shares = match dk && dv && (columns[0] + columns[1]) / 2 > REGISTERS {
        true => vec![[dq, dk, false, dbias], [false, false, dv, false]],
        false => vec![[dq, dk, dv, dbias]],
    };
    shares.into_iter().filter(|wanted| wanted.contains(&true)).map(|wanted| fit(structure, wanted)).collect()
}

/// The sweep with the most consumers, then the largest outbox, then the most buffering that fits.
fn fit(structure: &Structure, [dq, dk, dv, dbias]: [bool; 4]) -> Sweep {
    let swizzle = best_swizzle(structure);
    let [k, v] = [structure.qk_width, structure.v_width].map(|width| width.next_multiple_of(16));
    let has_extra_work = structure.score.is_some() || structure.has_dropout;
    let has_assistant = dq && !has_extra_work && k.max(v) <= WIDEST_ASSISTED;
    let reserved = u32::from(has_extra_work) * EXTRA_WORK_REGISTERS + u32::from(has_assistant) * ASSISTANT_REGISTERS;
    let spare = (REGISTERS - reserved).saturating_sub((u32::from(dk) * k + u32::from(dv) * v) / 2);
    let holds = [k / 4 <= spare, (k + v) / 4 <= spare];
    let widths = [structure.qk_width.max(structure.v_width), 128, 64];
    let shapes = [2, 1].into_iter().flat_map(|consumers| widths.map(|width| (consumers, width.min(widths[0]))));
    let mut sweeps = shapes.flat_map(|(consumers, width)| {
        let outbox_panels = 2 * width.div_ceil(swizzle.columns());
        [3, 2].map(|stages| Sweep {
            dq,
            dk,
            dv,
            dbias,
            consumers,
            has_assistant,
            stages,
            outbox_panels,
            holds,
            swizzle,
        })
    });
    sweeps.find(|sweep| sweep.fits(structure)).expect("the last choice fits the widest heads")
}
