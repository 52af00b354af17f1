//! Plans the problems whose rows are too deep for the other kernels.

use rapt_core::{DType, Error, Operand, Pass, Problem, Result, Storage};
use rapt_ptx::device::Properties;

use super::grid::{Grid, long_sequence, most_units};
use super::{Plan, Workspace, backward};
use crate::Family;
use crate::kernels::deep::split::{self, Split};
use crate::kernels::deep::{Engine, Owner, Role, Sum, Sweep};
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Kind, Structure, is_tileable, ledger};

/// The widest 16-bit heads of the other backward kernels.
const SHALLOW_WIDTH: usize = 256;
/// What a consumer needs for addresses, counters and each row's state, and more under dropout.
const SPARE_REGISTERS: [u32; 2] = [32, 12];
const MOST_SLOTS: u32 = 8;

/// What a multiprocessor gets from the second-level cache in a clock, and in how many clocks it arrives.
const CACHE_BYTES: f64 = 30.0;
const LATENCY_CLOCKS: f64 = 1000.0;
/// What shared memory delivers in a clock.
const SHARED_BYTES: f64 = 128.0;
/// The instructions that a score takes in each role, for each term.
const INSTRUCTIONS: f64 = 8.0;
/// Clocks for which a warpgroup stalls at each piece.
const PIECE_CLOCKS: f64 = 120.0;

/// Whether the problem is one of these.
pub fn suits(problem: &Problem) -> bool {
    let is_wide = problem.qk_width().max(problem.v_width()) > SHALLOW_WIDTH;
    !problem.only_maps && (problem.dtype() == DType::F32 || is_wide && problem.pass == Pass::Backward)
}

pub fn plan(problem: &Problem, structure: Structure, device: &Properties) -> Result<Plan> {
    let entries = if problem.pass == Pass::Backward { ledger::slabs(problem) * problem.heads() } else { 0 };
    let attention = attention(problem, &structure, device)?;
    let has_counters = problem.pass == Pass::Backward || attention.iter().any(|(_, grid)| grid.needs_counter);
    Ok(Plan {
        problem: problem.clone(),
        attention,
        workspace: Workspace::new(problem, &structure, has_counters, [ledger::entry_bytes(problem, false), entries])?,
        tiling: None,
        family: Family::of(device)?,
        decoding: None,
        multiprocessors: device.multiprocessors,
        structure,
    })
}

/// The pass's sweeps, each with its grid.
fn attention(problem: &Problem, structure: &Structure, device: &Properties) -> Result<Vec<(Kind, Grid)>> {
    let engine = if Family::of(device)? == Family::Hopper { Engine::Warpgroup } else { Engine::Warp };
    let planner = Planner { structure, engine, shared_bytes: device.shared_bytes_each(1) };
    let owners = [(Owner::Keys, &[Operand::DV, Operand::DK][..]), (Owner::Queries, &[Operand::DQ])];
    let owners = if problem.pass == Pass::Forward { &[(Owner::Queries, &[Operand::Out][..])][..] } else { &owners };
    let mut sweeps = Vec::new();
    for &(owner, operands) in owners {
        let operands: Vec<_> = operands.iter().copied().filter(|&operand| structure.has(operand)).collect();
        sweeps.extend(planner.cheapest(owner, &operands).ok_or_else(|| {
            Error::Unsupported(format!("{} has too little shared memory for heads this wide", device.name))
        })?);
    }
    let launch = |(index, sweep): (usize, Sweep)| {
        let grid = grid(problem, structure, &sweep, device);
        (Kind::Deep(structure.clone(), sweep, index), grid)
    };
    Ok(sweeps.into_iter().enumerate().map(launch).collect())
}

/// The kernels that run before the sweeps and that only they need, each with its number of CTAs.
pub fn preludes(plan: &Plan) -> Vec<(Kind, u32)> {
    if !plan.is_deep() {
        return Vec::new();
    }
    // Opening the ledger clears two counters, and a forward pass clears all.
    let clear = (plan.problem.pass == Pass::Backward && plan.attention.len() > 2).then_some((Kind::Clear, 1));
    clear.into_iter().chain(split(plan)).collect()
}

/// The kernel that splits float32 inputs, if there are any.
fn split(Plan { problem, structure, .. }: &Plan) -> Option<(Kind, u32)> {
    let operands = || split::operands(structure).map(|operand| (operand, &problem.views[operand]));
    let splits = operands().map(|(operand, view)| {
        let width = view.shape[3] as u32;
        Split { operand, width, in_vectors: is_tileable(view) && width.is_multiple_of(4) }
    });
    let ctas: usize = operands().map(|(_, view)| split::ctas(view)).sum();
    (ctas > 0).then(|| (Kind::Split(splits.collect()), ctas as u32))
}

fn grid(problem: &Problem, structure: &Structure, sweep: &Sweep, device: &Properties) -> Grid {
    let most_tiles = match sweep.owner {
        Owner::Keys => backward::most_key_tiles(problem, (sweep.units * UNIT_ROWS as u32) as usize),
        Owner::Queries => most_units(problem),
    };
    // Only streams of equal length are known to fill their tiles.
    let streams = (problem.batch * problem.kv_heads()).max(1) as u128;
    let most_tiles = match (sweep.owner, problem.queries.storage) {
        (Owner::Queries, Storage::Batched) => streams * (most_tiles / streams).div_ceil(sweep.units.into()),
        _ => most_tiles,
    };
    let ctas = most_tiles.min(device.multiprocessors.into()) as u32;
    let interleaved_tiles = (1 + i32::from(problem.visibility.causal)) * ctas as i32;
    // Forward's CTAs take equal tiles in turn.
    let are_equal = structure.is_dense() && !structure.has_diagonal() && structure.maps.is_empty();
    let needs_counter = !are_equal && most_tiles > ctas.into();
    Grid { ctas, long_sequence: long_sequence(problem), interleaved_tiles, needs_counter, ..Grid::default() }
}

/// Chooses sweeps by structure alone, so that sizes neither compile anything nor change a row's bits.
struct Planner<'a> {
    structure: &'a Structure,
    engine: Engine,
    shared_bytes: u32,
}

/// How a CTA's warpgroups divide a tile.
#[derive(Clone, Copy)]
enum Crew {
    Units(u32),
    Pair,
}

impl Planner<'_> {
    /// The sweeps of least estimated cost that sum these operands.
    fn cheapest(&self, owner: Owner, operands: &[Operand]) -> Option<Vec<Sweep>> {
        let crews = [Crew::Units(2), Crew::Pair, Crew::Units(3), Crew::Units(1)];
        let divisions = crews.into_iter().flat_map(|crew| [512, 256, 192, 128, 64].map(|most| (crew, most)));
        let plans = divisions.filter_map(|(crew, most_columns)| {
            let sweep = |roles| self.best_layout(owner, crew, roles);
            let (sweeps, costs): (Vec<_>, Vec<_>) =
                self.divide(owner, operands, crew, most_columns)?.into_iter().map(sweep).collect::<Option<_>>()?;
            Some((sweeps, costs.iter().sum::<f64>()))
        });
        plans.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(sweeps, _)| sweeps)
    }

    /// Each sweep's roles, where none sums more than `most_columns`.
    fn divide(&self, owner: Owner, operands: &[Operand], crew: Crew, most_columns: u32) -> Option<Vec<Vec<Role>>> {
        let structure = self.structure;
        let cut = |&operand: &Operand| {
            let end = if matches!(operand, Operand::DQ | Operand::DK) { structure.qk_width } else { structure.v_width }
                .next_multiple_of(8);
            let step = end.div_ceil(end.div_ceil(most_columns)).next_multiple_of(64);
            (0..end).step_by(step as usize).map(move |start| Sum { operand, columns: start..end.min(start + step) })
        };
        let sums: Vec<_> = operands.iter().flat_map(cut).collect();
        let are_few = sums.iter().map(|sum| sum.columns.len() as u32).sum::<u32>() <= most_columns;
        let mut roles: Vec<_> = match crew {
            Crew::Units(_) if are_few && !sums.is_empty() => vec![Role { sums, ..Role::default() }],
            _ => sums.into_iter().map(|sum| Role { sums: vec![sum], ..Role::default() }).collect(),
        };
        // Blocks of keys hide the queries past the end, which must add nothing to a table.
        if owner == Owner::Keys && structure.has_table_gradients() {
            roles.resize_with(roles.len().max(1), Role::default);
            roles.last_mut()?.feeds_tables = true;
        }
        let needs_second = |roles: &[Role]| structure.has(Operand::Qv) || roles.iter().any(Role::needs_ds);
        let size = if let Crew::Pair = crew { 2 } else { 1 };
        let sweep = |roles: &[Role]| {
            let (mut roles, needs_second) = (roles.to_vec(), needs_second(roles));
            roles[0].dots[0] = true;
            let taker = if structure.has(Operand::Qv) { 0 } else { roles.len() - 1 };
            roles[taker].dots[1] = needs_second;
            roles
        };
        roles.len().is_multiple_of(size).then(|| roles.chunks(size).map(sweep).collect())
    }

    /// The cheapest buffers for a sweep of these roles, and its cost.
    fn best_layout(&self, owner: Owner, crew: Crew, roles: Vec<Role>) -> Option<(Sweep, f64)> {
        let (structure, engine) = (self.structure, self.engine);
        let widest = structure.qk_width.max(structure.v_width);
        // The pieces of split dots decide their bits, so every sweep of both passes has the same.
        let pieces: &[u32] = match (split::terms(structure), engine) {
            (1, _) => &[128, 64],
            (_, Engine::Warpgroup) if widest <= 128 => &[128],
            _ => &[64],
        };
        let units = if let Crew::Units(units) = crew { units } else { 1 };
        let pass = Pass::of(&structure.dtypes);
        let base = Sweep {
            engine,
            pass,
            owner,
            roles,
            units,
            block: 64,
            piece: 64,
            slots: 0,
            is_resident: true,
            holds: false,
            takes_turns: units > 1,
        };
        let mut layouts = Vec::new();
        for (&piece, block) in pieces.iter().flat_map(|piece| [64, 32, 16].map(|block| (piece, block))) {
            let is_whole =
                widest <= piece && base.roles.iter().flat_map(|role| &role.sums).all(|sum| sum.columns.start == 0);
            for (is_resident, holds) in [(true, false), (true, true), (false, false)] {
                layouts.extend(
                    (!holds || is_whole)
                        .then(|| self.fit(Sweep { piece, block, is_resident, holds, ..base.clone() }))
                        .flatten(),
                );
            }
        }
        layouts
            .into_iter()
            .map(|sweep| (self.clocks(&sweep), sweep))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(cost, sweep)| (sweep, cost))
    }

    /// The sweep with as many slots and pinned rows as there is room for, if it fits at all.
    fn fit(&self, mut sweep: Sweep) -> Option<Sweep> {
        let structure = self.structure;
        if split::has_raw_queries(structure) && !sweep.is_resident {
            return None;
        }
        let room = self.shared_bytes.checked_sub(sweep.shared_bytes(structure))?;
        sweep.slots = (room / (sweep.rings() * sweep.slot_bytes(structure))).min(MOST_SLOTS);
        let (registers, can_pin) = (sweep.registers(), sweep.is_resident && split::terms(structure) == 2);
        for index in 0..sweep.roles.len() {
            let mut spare = registers.checked_sub(self.registers(&sweep, &sweep.roles[index]))?;
            let (role, piece) = (&mut sweep.roles[index], sweep.piece);
            for (side, width) in [structure.qk_width, structure.v_width].into_iter().enumerate() {
                let needed = width.next_multiple_of(16) / 4;
                role.pins[side] = can_pin && role.dots[side] && width <= piece && needed <= spare;
                spare -= u32::from(role.pins[side]) * needed;
            }
        }
        (sweep.slots >= 2).then_some(sweep)
    }

    /// What a role's threads need, without pinned rows.
    fn registers(&self, sweep: &Sweep, role: &Role) -> u32 {
        let (structure, terms, block) = (self.structure, split::terms(self.structure), sweep.block / 2);
        let widths = || role.sums.iter().map(|sum| sum.columns.len() as u32);
        // In blocks of scores: the dots, and what is read or derived beside them.
        let dots = 1 + u32::from(role.needs_ds() || role.dots[1]);
        let expression = u32::from(structure.modifies_scores()) * if sweep.pass == Pass::Forward { 1 } else { 2 };
        let weighing = (dots + expression + 1) * block;
        let fresh = if terms == 2 { widths().max().unwrap_or(0).min(sweep.piece) / 2 } else { 0 };
        let blending = role.sums.len() as u32 * (2 * terms - 1) * block / 2 + fresh;
        widths().sum::<u32>() / 2
            + weighing.max(blending)
            + SPARE_REGISTERS[0]
            + u32::from(structure.has_dropout) * SPARE_REGISTERS[1]
    }

    /// The clocks that a multiprocessor takes for 64 × 64 scores.
    fn clocks(&self, sweep: &Sweep) -> f64 {
        let (structure, block, units) = (self.structure, f64::from(sweep.block), f64::from(sweep.units));
        let (terms, depths) = (
            f64::from(split::terms(structure)),
            [structure.qk_width, structure.v_width].map(|width| width.next_multiple_of(16)),
        );
        let (products, rereads) = (2.0 * terms - 1.0, if sweep.engine == Engine::Warp { 4.0 } else { 1.0 });
        let (mut tensor, mut shared, mut alone, mut issue) = (0.0, 0.0, 0.0_f64, 0.0);
        for role in &sweep.roles {
            let dotted = (0..2).filter(|&side| role.dots[side]);
            let own: f64 =
                dotted.clone().map(|side| f64::from(depths[side]) * if role.pins[side] { 1.0 } else { products }).sum();
            let widths = dotted.map(|side| depths[side]).chain(role.sums.iter().map(|sum| sum.columns.len() as u32));
            let (columns, pieces) =
                (f64::from(widths.clone().sum::<u32>()), widths.map(|width| width.div_ceil(sweep.piece)).sum::<u32>());
            let (multiplying, weighing) = (
                products * columns * block / 32.0,
                INSTRUCTIONS * terms * block / 2.0 * (0.5 + role.sums.len() as f64 / 2.0),
            );
            tensor += units * multiplying;
            shared += units * 2.0 * (products * columns * block * rereads + own * f64::from(UNIT_ROWS));
            issue += units * weighing;
            alone = alone.max(multiplying + 2.0 * weighing + PIECE_CLOCKS * f64::from(pieces));
        }
        let rings: Vec<_> = (0..sweep.rings() as usize).map(|ring| sweep.pieces(structure, ring)).collect();
        let loaded = f64::from(rings.iter().flatten().map(|piece| sweep.piece_bytes(structure, piece)).sum::<u32>());
        // A slot that is being read has nothing on its way.
        let busy = if sweep.holds {
            2.5
        } else if sweep.units > 1 {
            1.5
        } else {
            1.0
        };
        let ahead = (f64::from(sweep.slots) - busy).max(0.25);
        let waiting = rings.iter().map(|pieces| pieces.len() as f64 * LATENCY_CLOCKS / ahead).fold(0.0, f64::max);
        // Limits that lie close together delay each other.
        let limits = [tensor, (shared + loaded) / SHARED_BYTES, loaded / CACHE_BYTES, waiting, issue, alone];
        limits.iter().map(|clocks| clocks.powi(6)).sum::<f64>().powf(1.0 / 6.0) * f64::from(UNIT_ROWS) / block / units
    }
}
