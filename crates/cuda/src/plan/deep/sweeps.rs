//! Chooses sweeps by structure alone, so that sizes neither compile anything nor change a row's bits.

use rapt_core::{Operand, Pass};

use super::cost;
use crate::kernels::Structure;
use crate::kernels::deep::{Engine, Owner, Role, Sum, Sweep, split};

/// The most columns that a warpgroup may sum; each is tried.
const SUM_WIDTHS: [u32; 5] = [512, 256, 192, 128, 64];
const BLOCKS: [u32; 3] = [64, 32, 16];
const MOST_SLOTS: u32 = 8;

pub struct Planner<'a> {
    pub structure: &'a Structure,
    pub engine: Engine,
    pub shared_bytes: u32,
}

/// How a CTA's warpgroups divide a tile: its units, and the roles of each.
#[derive(Clone, Copy)]
struct Crew {
    units: u32,
    roles: usize,
}

const CREWS: [Crew; 3] = [Crew { units: 2, roles: 1 }, Crew { units: 1, roles: 2 }, Crew { units: 1, roles: 1 }];

impl Planner<'_> {
    /// The sweeps of least estimated cost that sum these operands.
    pub fn cheapest(&self, owner: Owner, operands: &[Operand]) -> Option<Vec<Sweep>> {
        let clocks = |sweep: &Sweep| cost::clocks(self.structure, sweep);
        let plans = CREWS.into_iter().flat_map(|crew| {
            let mut divisions = SUM_WIDTHS.map(|most| self.roles(owner, operands, crew, most)).to_vec();
            divisions.dedup();
            divisions.retain(|roles| roles.len().is_multiple_of(crew.roles));
            let best = move |roles: &[Role]| least(self.layouts(owner, crew, self.with_dots(roles)), clocks);
            divisions
                .into_iter()
                .filter_map(move |roles| roles.chunks(crew.roles).map(best).collect::<Option<Vec<_>>>())
        });
        least(plans, |sweeps| sweeps.iter().map(clocks).sum())
    }

    /// The roles of all sweeps, where none sums more than `most_columns`.
    fn roles(&self, owner: Owner, operands: &[Operand], crew: Crew, most_columns: u32) -> Vec<Role> {
        let Structure { qk_width, v_width, .. } = *self.structure;
        let cut = |&operand: &Operand| {
            let width = if matches!(operand, Operand::DQ | Operand::DK) { qk_width } else { v_width };
            let end = width.next_multiple_of(8);
            let step = end.div_ceil(end.div_ceil(most_columns)).next_multiple_of(64);
            (0..end).step_by(step as usize).map(move |start| Sum { operand, columns: start..end.min(start + step) })
        };
        let sums: Vec<_> = operands.iter().flat_map(cut).collect();
        let are_few = crew.roles == 1 && sums.iter().map(|sum| sum.columns.len() as u32).sum::<u32>() <= most_columns;
        let role = |sums: &[Sum]| Role { sums: sums.into(), ..Role::default() };
        let mut roles: Vec<_> = sums.chunks(if are_few { usize::MAX } else { 1 }).map(role).collect();
        // Blocks of keys hide the queries past the end, which must add nothing to a table.
        if owner == Owner::Keys && self.structure.has_table_gradients() {
            let last = roles.pop().unwrap_or_default();
            roles.push(Role { feeds_tables: true, ..last });
        }
        roles
    }

    /// A sweep's roles, of which the first takes the scores and the last dP.
    fn with_dots(&self, roles: &[Role]) -> Vec<Role> {
        let (mut roles, last) = (roles.to_vec(), roles.len() - 1);
        roles[0].dots = [true, self.structure.has(Operand::Qv)];
        roles[last].dots[1] |= roles.iter().any(Role::needs_ds);
        roles
    }

    /// Each way to lay out the buffers of a sweep of these roles that fits.
    fn layouts(&self, owner: Owner, Crew { units, .. }: Crew, roles: Vec<Role>) -> impl Iterator<Item = Sweep> {
        let (structure, engine) = (self.structure, self.engine);
        let (pass, widest) = (Pass::of(&structure.dtypes), structure.qk_width.max(structure.v_width));
        // The pieces of split dots decide their bits, so every sweep of both passes has the same.
        let pieces: &[u32] = match structure.is_single() {
            false => &[128, 64],
            true if engine == Engine::Warpgroup && widest <= 128 => &[128],
            true => &[64],
        };
        let sums_are_whole = roles.iter().flat_map(|role| &role.sums).all(|sum| sum.columns.start == 0);
        let sizes = pieces.iter().flat_map(|&piece| BLOCKS.map(|block| (piece, block)));
        let forms = sizes.flat_map(|size| [(size, true, false), (size, true, true), (size, false, false)]);
        forms.filter_map(move |((piece, block), is_resident, holds)| {
            let can_hold = widest <= piece && sums_are_whole;
            let is_sound = (can_hold || !holds) && (is_resident || !split::has_raw_queries(structure));
            let roles = is_sound.then(|| roles.clone())?;
            self.fit(Sweep { engine, pass, owner, roles, units, block, piece, slots: 0, is_resident, holds })
        })
    }

    /// The sweep with as many slots as there is room for, if it fits at all.
    fn fit(&self, sweep: Sweep) -> Option<Sweep> {
        let structure = self.structure;
        let has_registers =
            sweep.roles.iter().all(|role| cost::registers(structure, &sweep, role) <= sweep.registers());
        let room = has_registers.then(|| self.shared_bytes.checked_sub(sweep.shared_bytes(structure)))??;
        let slots = (room / (sweep.rings() * sweep.slot_bytes(structure))).min(MOST_SLOTS);
        (slots >= 2).then_some(Sweep { slots, ..sweep })
    }
}

fn least<T>(choices: impl Iterator<Item = T>, cost: impl Fn(&T) -> f64) -> Option<T> {
    choices.map(|choice| (cost(&choice), choice)).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}
