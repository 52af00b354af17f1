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
mod sweeps;
mod work;
mod workspace;

use std::fmt;

use rapt_core::{DType, Error, Operand, Pass, Problem, Result};
use rapt_ptx::Target;
use rapt_ptx::device::Properties;
use rapt_ptx::ir::Half;

pub use grid::Grid;

use crate::kernels::ampere::forward::Layout;
use crate::kernels::bias_gradient::Folding;
use crate::kernels::repack::{self, Repack};
use crate::kernels::{Kind, Structure, sparsity};
use crate::{Architecture, Decoding, Family, Tiling};
use workspace::Workspace;

/// The widest keys and values.
const WIDTHS: [usize; 2] = [576, 512];

/// A problem and every decision about it.
pub struct Plan {
    pub problem: Problem,
    structure: Structure,
    family: Family,
    /// Forward's tiling.
    tiling: Option<Tiling>,
    /// What takes its place if the decoding kernel runs.
    decoding: Option<Decoding>,
    /// Forward's kernels, or backward's sweeps.
    pub attention: Vec<(Kind, Grid)>,
    pub workspace: Workspace,
    multiprocessors: u32,
}

impl Plan {
    /// Plans `problem`; a forward pass with the tiling of least estimated cost, unless one is `forced`.
    pub fn new(problem: &Problem, device: &Properties, forced: Option<Tiling>) -> Result<Self> {
        let mut plan = Self::without_bias_sums(problem, device, forced)?;
        if plan.structure.broadcasts_bias {
            plan.workspace.add_bias_sums(
                problem,
                plan.structure.bias_tally,
                backward::bias_parts(problem, &plan.attention)?,
            )?;
        }
        Ok(plan)
    }

    fn without_bias_sums(problem: &Problem, device: &Properties, forced: Option<Tiling>) -> Result<Self> {
        let (mut structure, family) = (structure(problem, device)?, Family::of(device)?);
        if deep::suits(problem) && forced.is_none() {
            return deep::plan(problem, structure, device);
        }
        if let (None, Some(decoding)) = (forced, decode::choose(problem, &structure, device)) {
            return Self::decoding(problem, device, decoding);
        }
        let fits = |tiling: Tiling| match family {
            Family::Hopper => tiling.fits(&structure),
            Family::Ampere => Layout { structure: &structure, tiling }.fits(device),
        };
        let too_wide = || {
            let (name, kibibytes, q, v) =
                (&device.name, device.shared_bytes >> 10, structure.qk_width, structure.v_width);
            Error::Unsupported(format!(
                "q and v have head widths {q} and {v}, too wide for the {kibibytes} KiB of shared memory of {name}; \
                 widths up to 512 fit, or 576 with the values in the keys"
            ))
        };
        let tiling = match (problem.pass, forced) {
            (Pass::Forward, None) => Some(forward::ranked(problem, &structure, device).first().ok_or_else(too_wide)?.0),
            (Pass::Forward, Some(tiling)) if !deep::suits(problem) && fits(tiling) => Some(tiling),
            (_, Some(tiling)) => return Err(Error::Unsupported(format!("{tiling:?} does not fit this problem"))),
            (Pass::Backward, None) => None,
        };
        structure.has_stencils = family == Family::Hopper
            && tiling.is_some_and(|tiling| forward::has_stencils(problem, &structure, tiling, device));
        let attention = match (family, tiling) {
            (Family::Hopper, Some(tiling)) => forward::attention(problem, &structure, tiling, device),
            (Family::Hopper, None) => backward::attention(problem, &mut structure, device),
            (Family::Ampere, Some(tiling)) => ampere::forward::attention(problem, &structure, tiling, device),
            (Family::Ampere, None) => {
                let layout = ampere::backward::layout(problem, &structure, device).ok_or_else(too_wide)?;
                ampere::backward::attention(problem, &structure, layout, device)?
            }
        };
        let needs_counter = attention.iter().any(|(_, grid)| grid.needs_counter);
        let ledger = match (family, tiling) {
            (_, Some(_)) => [attention[0].1.pieces.bytes, 1],
            (Family::Hopper, None) => backward::ledger(problem, &attention),
            (Family::Ampere, None) => ampere::backward::ledger(problem),
        };
        let workspace = if problem.only_maps {
            Workspace::default()
        } else {
            Workspace::new(problem, &structure, needs_counter, ledger)?
        };
        Ok(Self {
            problem: problem.clone(),
            structure,
            family,
            tiling,
            decoding: None,
            attention,
            workspace,
            multiprocessors: device.multiprocessors,
        })
    }

    /// Plans `problem` for the decoding kernel.
    pub fn decoding(problem: &Problem, device: &Properties, decoding: Decoding) -> Result<Self> {
        let structure = structure(problem, device)?;
        if !decode::fits(decoding, problem, &structure, device) {
            return Err(Error::Unsupported(format!("{decoding:?} does not fit this problem")));
        }
        let attention = decode::attention(problem, &structure, decoding);
        let workspace = Workspace::new(problem, &structure, false, [attention[0].1.pieces.bytes, 1])?;
        let (problem, multiprocessors) = (problem.clone(), device.multiprocessors);
        Ok(Self {
            problem,
            structure,
            family: Family::of(device)?,
            tiling: None,
            decoding: Some(decoding),
            attention,
            workspace,
            multiprocessors,
        })
    }

    /// The kernels to run, in order, each with its number of CTAs.
    pub fn launches(&self) -> Vec<(Kind, u32)> {
        let problem = &self.problem;
        if problem.only_maps {
            return self.surveys().collect();
        }
        let mut launches = self.repacks(false);
        launches.extend(self.surveys());
        launches.extend(
            self.structure
                .has_stencils
                .then(|| (Kind::Stencils(self.structure.clone()), sparsity::stencils::size(problem).1)),
        );
        match problem.pass {
            Pass::Forward if self.attention[0].1.ctas == 0 => return Vec::new(),
            Pass::Forward => launches.extend(self.workspace.has_counters.then_some((Kind::Clear, 1))),
            Pass::Backward if self.attention.is_empty() && !problem.has(Operand::DSinks) => return Vec::new(),
            Pass::Backward => launches.extend(backward::preludes(self)),
        }
        launches.extend(deep::preludes(self));
        launches
            .extend(self.attention.iter().map(|(kind, grid)| (kind.clone(), grid.ctas)).filter(|(_, ctas)| *ctas > 0));
        launches.extend(self.repacks(true));
        launches
    }

    fn is_deep(&self) -> bool {
        deep::suits(&self.problem)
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
        let reasons = self
            .tiling
            .map(|tiling| forward::explain(&self.problem, &self.structure, tiling, &self.attention[0].1, device));
        let reasons = reasons.or_else(|| Some(decode::explain(&self.problem, &self.structure, self.decoding?, device)));
        let lines = [self.to_string(), format!("Launches: {launches}. Workspace: {bytes} bytes.")];
        lines.into_iter().chain(reasons).collect::<Vec<_>>().join("\n")
    }

    /// The kernels that map the blocks of masks.
    fn surveys(&self) -> impl Iterator<Item = (Kind, u32)> {
        let Self { problem, structure, .. } = self;
        let maps =
            structure.maps.iter().filter(|&&masking| problem.only_maps || !sparsity::is_given(structure, masking));
        let surveys = maps.map(|&masking| {
            (Kind::Survey(structure.clone(), masking), sparsity::survey::grid(problem, masking)[1] as u32)
        });
        surveys.filter(|(_, ctas)| *ctas > 0)
    }

    /// The kernels that copy the outputs out of the workspace, or the inputs into it.
    fn repacks(&self, outputs: bool) -> Vec<(Kind, u32)> {
        let copies = self
            .workspace
            .copies
            .iter()
            .filter(|(operand, _)| self.problem.pass.outputs().contains(operand) == outputs);
        let repacks = copies.map(|(operand, (_, view))| {
            if operand == Operand::DBias {
                return (Kind::Fold(self.structure.clone()), Folding::of(&self.problem, view).ctas());
            }
            let given = self.problem.views[operand].dtype;
            let dtypes = if outputs { [view.dtype, given] } else { [given, view.dtype] };
            let ctas = workspace::distinct_rows(view).div_ceil(repack::ROWS_PER_CTA as usize) as u32;
            (Kind::Repack(Repack { operand, is_output: outputs, dtypes, tally: self.structure.tally(operand) }), ctas)
        });
        repacks.collect()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:?}", self.family)?;
        self.tiling.iter().try_for_each(|tiling| write!(f, ", {tiling}"))?;
        self.decoding.iter().try_for_each(|decoding| write!(f, ", {decoding}"))?;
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
    let plan = Plan::new(problem, &h100(), Some(tiling))?;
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
    let (plan, target) = (Plan::new(problem, device, tiling)?, Target::of(device.capability));
    let target = target.expect("a device that has a plan has a target");
    Ok(plan.attention.iter().map(|(kind, _)| kind.generate().kernel.ptx(target)).collect())
}
