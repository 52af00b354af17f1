//! The sweeps that can make up a backward pass. They follow from its structure alone.

use rapt_core::Operand;
use rapt_ptx::device::Swizzle;

use crate::kernels::Structure;
use crate::kernels::hopper::backward::Sweep;
use crate::kernels::hopper::best_swizzle;

/// The registers that a consumer has for dK, dV, keys and values, beside those for a step's scores.
const REGISTERS: u32 = 128;
/// What a score expression's loads, or dropout's draws, need of those.
const EXTRA_WORK_REGISTERS: u32 = 32;
/// The widest head whose sums leave registers for an assistant, and what that takes from each consumer.
const WIDEST_ASSISTED: u32 = 96;
const ASSISTANT_REGISTERS: u32 = 28;
/// More columns of dQ at once would not fit in registers.
const WIDEST_CHUNK: u32 = 128;

/// One sweep or, if dK and dV do not fit together, a second that computes the weights again for dV.
pub fn of(structure: &Structure) -> Vec<Sweep> {
    let fit = |wanted| fit(structure, wanted, false).expect("the last choice fits the widest heads");
    shares(structure).into_iter().map(fit).collect()
}

/// The one sweep that does it all with no kernel before it, if there is such a sweep.
pub fn solo(structure: &Structure) -> Option<Sweep> {
    let [wanted] = shares(structure)[..] else { return None };
    fit(structure, wanted, true).filter(|sweep| {
        sweep.has_assistant && structure.is_dense() && structure.can_stage_out() && !structure.has(Operand::DSinks)
    })
}

/// Which of dQ, dK, dV and the bias's gradient each sweep computes.
fn shares(structure: &Structure) -> Vec<[bool; 4]> {
    let [dq, dk, dv] = [Operand::DQ, Operand::DK, Operand::DV].map(|operand| structure.has(operand));
    let dbias = structure.has_table_gradients();
    let columns = [structure.qk_width, structure.v_width].map(|width| width.next_multiple_of(8));
    let shares = match dk && dv && (columns[0] + columns[1]) / 2 > REGISTERS {
        true => vec![[dq, dk, false, dbias], [false, false, dv, false]],
        false => vec![[dq, dk, dv, dbias]],
    };
    shares.into_iter().filter(|wanted| wanted.contains(&true)).collect()
}

/// The sweep with the largest parcels of dQ, and then the most buffering, that fits.
fn fit(structure: &Structure, [dq, dk, dv, dbias]: [bool; 4], is_solo: bool) -> Option<Sweep> {
    let Structure { qk_width, v_width, .. } = *structure;
    let [k, v] = [qk_width, v_width].map(|width| width.next_multiple_of(16));
    let has_assistant = dq && !structure.modifies_scores() && k.max(v) <= WIDEST_ASSISTED;
    let has_extra_work = structure.modifies_scores() || structure.has_dropout;
    let reserved = u32::from(has_extra_work) * EXTRA_WORK_REGISTERS + u32::from(has_assistant) * ASSISTANT_REGISTERS;
    let spare = (REGISTERS - reserved).saturating_sub((u32::from(dk) * k + u32::from(dv) * v) / 2);
    let holds = [k / 4 <= spare, (k + v) / 4 <= spare];
    // Rows that start inside a sector cost the cache more requests than it can take, unless panels are wide.
    let splits_sectors = qk_width % 16 > 0 && (65..=WIDEST_ASSISTED).contains(&qk_width) && !is_solo;
    let swizzle = if splits_sectors { Swizzle::B128 } else { best_swizzle(structure) };

    let whole = if dq { qk_width } else { qk_width.max(v_width) }.next_multiple_of(8);
    let half = whole.div_ceil(2).next_multiple_of(32);
    let layouts = [(whole, 2, 2), (half, 2, 2), (half, 2, 1), (half, 1, 1), (64, 2, 1), (64, 1, 1), (32, 1, 1)];
    let mut layouts: Vec<_> = layouts.into_iter().filter(|(chunk, ..)| *chunk <= whole.min(WIDEST_CHUNK)).collect();
    // A single stage is loaded while dQ is computed, so without dQ it is the last resort.
    layouts.sort_by_key(|&(_, stages, _)| !dq && stages == 1);
    let mut sweeps = layouts.into_iter().flat_map(|(chunk, least_stages, ds_slots)| {
        // Every chunk starts a panel.
        let swizzle = if chunk < whole && chunk % 64 > 0 { Swizzle::B64 } else { swizzle };
        let panels = |width: u32| width.div_ceil(swizzle.columns());
        let key_panels = (u32::from(dk) * panels(qk_width) + u32::from(dv) * panels(v_width)).max(1);
        [(2, 1, 1), (2, 0, 1), (2, 0, 2), (1, 0, 1), (1, 0, 2), (1, 0, key_panels)].map(
            |(key_slots, more_stages, key_parcels)| Sweep {
                dq,
                dk,
                dv,
                dbias,
                is_solo,
                has_assistant,
                stages: least_stages + more_stages,
                key_slots,
                ds_slots,
                chunk,
                staged_panels: u32::from(has_assistant) * key_panels.div_ceil(key_parcels),
                holds,
                swizzle,
            },
        )
    });
    sweeps.find(|sweep| sweep.fits(structure))
}
