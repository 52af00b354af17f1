//! Decides how a problem runs: its tiling, its grid and its scratch.

mod ampere;
mod backward;
mod batches;
mod classes;
mod cost;
mod decode;
mod deep;
mod forward;
mod grid;
mod launches;
mod route;
mod sweeps;
mod work;
mod workspace;

use std::fmt;

use rapt_core::{DType, Error, Operand, Pass, Problem, Result};
use rapt_ptx::Target;
use rapt_ptx::device::Properties;
use rapt_ptx::ir::Half;

pub use grid::Grid;
pub use route::Route;

use crate::kernels::{Kind, Structure, sparsity};
use crate::{Architecture, Family, Tiling};
use workspace::Workspace;

/// The widest keys and values.
const WIDTHS: [usize; 2] = [576, 512];

/// A problem and every decision about it.
pub struct Plan {
    pub problem: Problem,
    structure: Structure,
    family: Family,
    route: Route,
    /// Forward's kernels, or backward's sweeps.
    pub attention: Vec<(Kind, Grid)>,
    pub workspace: Workspace,
    multiprocessors: u32,
}

impl Plan {
    /// Plans `problem` by the route of least estimated cost, unless one is `forced`.
    pub fn new(problem: &Problem, device: &Properties, forced: Option<Route>) -> Result<Self> {
        let (mut structure, family) = (structure(problem, device)?, Family::of(device)?);
        let route = match forced {
            Some(route) => route.check(problem, &structure, device)?,
            None => Route::choose(problem, &structure, device)?,
        };
        let (attention, ledger) = route.kernels(problem, &mut structure, device)?;
        // The kernel that opens the ledger clears counters whether or not they are used.
        let has_counters = matches!(route, Route::Deep) && problem.pass == Pass::Backward
            || attention.iter().any(|(_, grid)| grid.needs_counter);
        let mut workspace = match route {
            Route::Mapping => Workspace::default(),
            _ => Workspace::new(problem, &structure, has_counters, ledger)?,
        };
        if structure.broadcasts_bias {
            workspace.add_bias_sums(problem, structure.bias_tally, backward::bias_parts(problem, &attention)?)?;
        }
        let multiprocessors = device.multiprocessors;
        Ok(Self { problem: problem.clone(), structure, family, route, attention, workspace, multiprocessors })
    }

    fn is_deep(&self) -> bool {
        matches!(self.route, Route::Deep)
    }

    /// Whether every tile adds its dQ to the ledger, whose sums must then start at zero.
    pub fn adds_to_ledger(&self) -> bool {
        self.attention.iter().any(|(kind, _)| matches!(kind, Kind::AmpereBackward(..)))
    }

    /// The CTAs in each of a kernel's clusters.
    pub fn cluster(&self, kind: &Kind) -> u32 {
        if let Kind::Forward(..) | Kind::Decode(..) = kind { self.attention[0].1.cluster() } else { 1 }
    }

    /// What was chosen and why, in several lines.
    pub fn explain(&self, device: &Properties) -> String {
        let (launches, bytes) = (self.launches().len(), self.workspace.bytes);
        let Self { problem, structure, .. } = self;
        let reasons = match self.route {
            Route::Tiled(tiling) => Some(forward::explain(problem, structure, tiling, &self.attention[0].1, device)),
            Route::Decoded(decoding) => Some(decode::explain(problem, structure, decoding, device)),
            Route::Mapping | Route::Backward | Route::Deep => None,
        };
        let lines = [self.to_string(), format!("Launches: {launches}. Workspace: {bytes} bytes.")];
        lines.into_iter().chain(reasons).collect::<Vec<_>>().join("\n")
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.family)?;
        match self.route {
            Route::Tiled(tiling) => write!(f, ", {tiling}")?,
            Route::Decoded(decoding) => write!(f, ", {decoding}")?,
            Route::Mapping | Route::Backward | Route::Deep => {}
        }
        for (kind, grid) in &self.attention {
            match kind {
                Kind::Combine(..) | Kind::CombineRuns(_) | Kind::Round(_) => continue,
                Kind::AmpereBackward(_, layout) => write!(f, ", {layout}")?,
                Kind::Backward(_, sweep, _) => write!(f, ", {sweep}")?,
                Kind::Deep(_, sweep, _) => write!(f, ", {sweep}")?,
                _ => {}
            }
            write!(f, ", {} CTAs", grid.ctas)?;
        }
        self.workspace.copies.iter().try_for_each(|(operand, _)| write!(f, ", {} repacked", operand.name()))
    }
}

/// The structure of a problem that this device can run.
fn structure(problem: &Problem, device: &Properties) -> Result<Structure> {
    let refuse = |why: String| Err(Error::Unsupported(why));
    let family = Family::of(device)?;
    let half = match problem.dtype() {
        DType::F16 | DType::F32 => Half::F16,
        DType::BF16 => Half::BF16,
        other => return refuse(format!("q is {other}; on a GPU it must be float16, bfloat16 or float32")),
    };
    let [most_qk, most_v] = WIDTHS;
    // The two pieces of a latent query lie side by side, in whole panels.
    let (most_qk, beside) = match problem.has(Operand::Qv) {
        true => (most_qk.saturating_sub(problem.v_width().next_multiple_of(64)), " beside this qv"),
        false => (most_qk, ""),
    };
    for (operand, width, most, beside) in
        [(Operand::V, problem.v_width(), most_v, ""), (Operand::Q, problem.qk_width(), most_qk, beside)]
    {
        if !(1..=most).contains(&width) {
            return refuse(format!("{operand} has head width {width}; on a GPU it must be 1 to {most}{beside}"));
        }
    }
    let units = grid::most_units(problem);
    if units > Problem::MAX_AXIS as u128 {
        return refuse(format!("q has {units} blocks of 64 rows; on a GPU it may have at most 2^30"));
    }
    let mut structure = Structure::of(problem, half);
    if forward::is_brief(problem, device) {
        structure.maps =
            structure.maps.iter().copied().filter(|&masking| sparsity::is_given(&structure, masking)).collect();
    }
    if family == Family::Ampere && !deep::suits(problem) {
        structure.narrow_pieces = ampere::narrow_pieces(problem);
    }
    if problem.pass == Pass::Backward {
        backward::check(problem, &structure)?;
    }
    Ok(structure)
}

fn h100() -> Properties {
    Architecture::SM_90.typical()
}

/// The tilings that an H100's planner chooses among for `problem`, its choice first. Backward and float32 have none.
pub fn tilings(problem: &Problem) -> Result<Vec<Tiling>> {
    tilings_on(&h100(), problem)
}

/// Like [`tilings`], for any device.
pub fn tilings_on(device: &Properties, problem: &Problem) -> Result<Vec<Tiling>> {
    let structure = structure(problem, device)?;
    let has_choice = problem.pass == Pass::Forward && !deep::suits(problem);
    let ranked = if has_choice { forward::ranked(problem, &structure, device) } else { Vec::new() };
    Ok(ranked.into_iter().map(|(tiling, _)| tiling).collect())
}

/// The clocks that the cost model expects an H100 to take for a forward `problem` with `tiling`.
pub fn estimate(problem: &Problem, tiling: Tiling) -> Result<f64> {
    let plan = Plan::new(problem, &h100(), Some(Route::Tiled(tiling)))?;
    Ok(cost::clocks(problem, &plan.structure, tiling, &h100()))
}

/// What an H100's planner chooses for `problem`, and why.
pub fn explain(problem: &Problem) -> Result<String> {
    Ok(Plan::new(problem, &h100(), None)?.explain(&h100()))
}

/// The PTX of each attention kernel that an H100 would run for `problem`, with `tiling` if one is given. It needs no GPU.
pub fn ptx(problem: &Problem, tiling: Option<Tiling>) -> Result<Vec<String>> {
    ptx_on(&h100(), problem, tiling)
}

/// Like [`ptx`], for any device.
pub fn ptx_on(device: &Properties, problem: &Problem, tiling: Option<Tiling>) -> Result<Vec<String>> {
    let (plan, target) = (Plan::new(problem, device, tiling.map(Route::Tiled))?, Target::of(device.capability));
    let target = target.expect("a device that has a plan has a target");
    Ok(plan.attention.iter().map(|(kind, _)| kind.generate().kernel.ptx(target)).collect())
}
