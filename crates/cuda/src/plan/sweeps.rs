//! The sweeps that can make up a backward pass. They follow from its structure, and a few choices.

use rapt_core::{Operand, ScoreOp, ScoreProgram};
use rapt_ptx::device::Swizzle;

use crate::kernels::Structure;
use crate::kernels::hopper::backward::{Sweep, Timing};
use crate::kernels::hopper::best_swizzle;
use crate::kernels::schedule::UNIT_ROWS;

/// The registers that a consumer has for dK, dV, keys and values, beside those for a step's scores.
const REGISTERS: u32 = 128;
/// What an expression's loads or slopes, dropout's draws, or a bias's sums need of those.
const EXTRA_WORK_REGISTERS: u32 = 32;
/// The widest head whose sums leave registers for an assistant, and what that takes from each consumer.
const WIDEST_ASSISTED: u32 = 96;
const ASSISTANT_REGISTERS: u32 = 28;
/// More columns of dQ at once would not fit in registers.
const WIDEST_CHUNK: u32 = 128;

/// The most steps' entries of a table that are worth keeping.
const MOST_TABLE_SLOTS: u32 = 4;

/// What a problem's sizes and strides decide about its sweeps.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    /// Whether the bias's gradient must be summed in a fixed order.
    pub orders_bias: bool,
    /// Whether the copy engine can write that gradient. It writes whole vectors, even past the end of a row.
    pub tiles_bias: bool,
    /// Whether each stream has one step.
    pub has_single_steps: bool,
    /// Whether the first consumer has all the keys.
    pub has_few_keys: bool,
}

/// One sweep or, if dK and dV do not fit together, a second that computes the weights again for dV.
pub fn of(structure: &Structure, manner: Manner) -> Vec<Sweep> {
    let fit = |wanted| fit(structure, wanted, manner, false).expect("the last choice fits the widest heads");
    shares(structure).into_iter().map(fit).collect()
}

/// The one sweep that does it all with no kernel before it, if there is such a sweep.
pub fn solo(structure: &Structure, manner: Manner) -> Option<Sweep> {
    let [wanted] = shares(structure)[..] else { return None };
    let sweep = fit(structure, wanted, manner, true)?;
    // Along a band some tiles are computed twice, which tables' gradients would count.
    let suits = if structure.has_first_key() { sweep.dq && !sweep.dbias } else { sweep.has_assistant };
    let can_summarise = sweep.stages > 1 && structure.can_stage_out() && !structure.has(Operand::DSinks);
    (suits && can_summarise && structure.is_dense()).then(|| in_turns(structure, sweep, manner).unwrap_or(sweep))
}

/// The same solo sweep with the consumers taking turns, if one would otherwise be idle. Each has half of every ring,
/// and summarises its own units in the registers that would hold keys and values.
fn in_turns(structure: &Structure, sweep: Sweep, manner: Manner) -> Option<Sweep> {
    let can_turn =
        manner.has_single_steps && manner.has_few_keys && !manner.orders_bias && sweep.has_assistant && sweep.holds[1];
    let with_slots = |slots| Sweep {
        takes_turns: true,
        stages: slots,
        key_slots: slots,
        ds_slots: 2,
        table_slots: slots,
        holds: [false; 2],
        ..sweep
    };
    [4, 2].map(with_slots).into_iter().find(|sweep| can_turn && sweep.fits(structure))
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
fn fit(structure: &Structure, wanted: [bool; 4], manner: Manner, is_solo: bool) -> Option<Sweep> {
    with_tables(structure, layouts(structure, outline(structure, wanted, manner, is_solo)))
}

/// What a sweep does and keeps in registers. [`layouts`] gives it its buffers.
fn outline(structure: &Structure, [dq, dk, dv, dbias]: [bool; 4], manner: Manner, is_solo: bool) -> Sweep {
    let Structure { qk_width, v_width, has_dropout, .. } = *structure;
    let [k, v] = [qk_width, v_width].map(|width| width.next_multiple_of(16));
    let has_assistant = dq && k.max(v) <= WIDEST_ASSISTED;
    let [is_additive, passes_bias] = structure.score.as_ref().map_or([true, false], |score| {
        let derivative = score.derivative(|operand| operand == Operand::Bias);
        let is_additive = derivative.program.ops()[derivative.score] == ScoreOp::Gradient;
        [is_additive, is_additive && derivative.bias == Some(derivative.score)]
    });
    let mirrors_bias = dq && passes_bias && manner.tiles_bias && !has_dropout;

    let sums = (u32::from(dk) * k + u32::from(dv) * v) / 2;
    let spare = (REGISTERS - u32::from(has_assistant) * ASSISTANT_REGISTERS).saturating_sub(sums);
    let carries_bias = is_solo && structure.broadcasts_bias && manner.has_single_steps && spare >= EXTRA_WORK_REGISTERS;
    let spare = spare - u32::from(carries_bias) * EXTRA_WORK_REGISTERS;
    let timing = match structure.modifies_scores() {
        true if has_dropout || !is_additive && spare < EXTRA_WORK_REGISTERS => Timing::Late,
        true => Timing::Middle,
        false if has_dropout && !has_assistant => Timing::Late,
        false => Timing::Early,
    };
    let is_light = |op: &ScoreOp| match *op {
        ScoreOp::Load(table) => structure.table_routes.get(table).is_some(),
        op => matches!(op, ScoreOp::Score | ScoreOp::Add(..)),
    };
    let has_extra_work = has_dropout || !structure.score.iter().flat_map(ScoreProgram::ops).all(is_light);
    let spare = spare.saturating_sub(u32::from(has_extra_work) * EXTRA_WORK_REGISTERS);
    let holds = [k, k + v].map(|columns| columns / 4 <= spare);

    // Rows that start inside a sector cost the cache more requests than it can take, unless panels are wide.
    let splits_sectors = qk_width % 16 > 0 && (65..=WIDEST_ASSISTED).contains(&qk_width) && !is_solo;
    let has_few_keys = manner.has_few_keys && structure.modifies_scores();
    Sweep {
        dq,
        dk,
        dv,
        dbias,
        is_solo,
        has_runs: is_solo || dbias && manner.orders_bias,
        takes_turns: false,
        mirrors_bias,
        carries_bias,
        is_additive,
        timing,
        has_assistant,
        stages: 0,
        key_slots: 0,
        ds_slots: 0,
        table_slots: 0,
        table_keys: if has_few_keys { UNIT_ROWS as u32 } else { Sweep::TILE_KEYS },
        chunk: 0,
        staged_panels: 0,
        holds,
        swizzle: if splits_sectors { Swizzle::B128 } else { best_swizzle(structure) },
    }
}

/// The ways to give a sweep its buffers, but for tables, the best first.
fn layouts(structure: &Structure, outline: Sweep) -> Vec<Sweep> {
    let (Structure { qk_width, v_width, .. }, Sweep { dq, dk, dv, has_assistant, .. }) = (structure, outline);
    let whole = if dq { qk_width } else { qk_width.max(v_width) }.next_multiple_of(8);
    let half = whole.div_ceil(2).next_multiple_of(32);
    // A solo sweep's tiles are short, and consumers whose dQ lags would end each with two parcels in a row.
    let most_ds_slots = if outline.is_solo && !has_assistant { 1 } else { 2 };
    let layouts = [(whole, 2, 2), (half, 2, 2), (half, 2, 1), (half, 1, 1), (64, 2, 1), (64, 1, 1), (32, 1, 1)];
    let is_allowed = |&(chunk, _, ds_slots): &_| chunk <= whole.min(WIDEST_CHUNK) && ds_slots <= most_ds_slots;
    let mut layouts: Vec<(u32, u32, u32)> = layouts.into_iter().filter(is_allowed).collect();
    // A single stage is loaded while dQ is computed, so without dQ it is the last resort.
    layouts.sort_by_key(|&(_, stages, _)| !dq && stages == 1);
    let sweeps = layouts.into_iter().flat_map(|(chunk, least_stages, ds_slots)| {
        // Every chunk starts a panel.
        let swizzle = if chunk < whole && chunk % 64 > 0 { Swizzle::B64 } else { outline.swizzle };
        let panels = |width: &u32| width.div_ceil(swizzle.columns());
        let key_panels = (u32::from(dk) * panels(qk_width) + u32::from(dv) * panels(v_width)).max(1);
        [(2, 1, 1), (2, 0, 1), (2, 0, 2), (1, 0, 1), (1, 0, 2), (1, 0, key_panels)].map(
            |(key_slots, more_stages, key_parcels)| Sweep {
                stages: least_stages + more_stages,
                key_slots,
                ds_slots,
                chunk,
                staged_panels: u32::from(has_assistant) * key_panels.div_ceil(key_parcels),
                swizzle,
                ..outline
            },
        )
    });
    sweeps.collect()
}

/// The first of the sweeps that fits with room for tables. A second slot for those is worth less than one for units.
fn with_tables(structure: &Structure, sweeps: Vec<Sweep>) -> Option<Sweep> {
    let first = |(least_stages, table_slots): (u32, u32)| {
        let sweeps = sweeps.iter().filter(|sweep| sweep.stages >= least_stages);
        sweeps.map(|&sweep| Sweep { table_slots, ..sweep }).find(|sweep| sweep.fits(structure))
    };
    if structure.table_routes.iter().next().is_none() {
        return first((1, 0));
    }
    let sweep = [(2, 2), (2, 1), (1, 2), (1, 1), (1, 0)].into_iter().find_map(first)?;
    let most = MOST_TABLE_SLOTS.min(sweep.stages + 1);
    (0..=most).rev().map(|table_slots| Sweep { table_slots, ..sweep }).find(|sweep| sweep.fits(structure))
}
