//! Decides how a problem runs: its tiling, its grid and its scratch.

mod backward;
mod classes;
mod cost;
mod grid;
mod sweeps;
mod workspace;

use std::fmt;

use rapt_core::{DType, Error, Operand, Pass, Problem, Result};
use rapt_ptx::device::Properties;
use rapt_ptx::ir::Half;

pub use grid::Grid;

use crate::Tiling;
use crate::kernels::repack::{self, Repack};
use crate::kernels::{Kind, Structure};
use workspace::Workspace;

const MAX_WIDTH: usize = 256;

/// A problem and every decision about it.
pub struct Plan {
    pub problem: Problem,
    structure: Structure,
    /// Forward's kernel, or backward's sweeps.
    pub attention: Vec<(Kind, Grid)>,
    pub workspace: Workspace,
    multiprocessors: u32,
}

impl Plan {
    /// Plans `problem`; a forward pass with the tiling of least estimated cost, unless one is `forced`.
    pub fn new(problem: &Problem, device: &Properties, forced: Option<Tiling>) -> Result<Self> {
        let structure = structure(problem, device)?;
        let forward = |tiling| {
            vec![(Kind::Forward(structure.clone(), tiling), Grid::forward(problem, &structure, tiling, device))]
        };
        let attention = match (problem.pass, forced) {
            (Pass::Forward, None) => forward(cost::cheapest(classes::of(&structure), problem, &structure, device)),
            (Pass::Forward, Some(tiling)) if tiling.fits(&structure) => forward(tiling),
            (_, Some(tiling)) => return Err(Error::Unsupported(format!("{tiling:?} does not fit this problem"))),
            (Pass::Backward, None) => backward::attention(problem, &structure, device),
        };
        let needs_counter = attention.iter().any(|(_, grid)| grid.needs_counter);
        let workspace = Workspace::new(problem, &structure, needs_counter, backward::ledger(problem, &attention))?;
        Ok(Self { problem: problem.clone(), structure, attention, workspace, multiprocessors: device.multiprocessors })
    }

    /// The kernels to run, in order, each with its number of CTAs.
    pub fn launches(&self) -> Vec<(Kind, u32)> {
        let (structure, problem) = (&self.structure, &self.problem);
        let mut launches = self.repacks(false);
        match problem.pass {
            Pass::Forward if self.attention[0].1.ctas == 0 => return Vec::new(),
            Pass::Forward => launches.extend(self.workspace.has_counters.then_some((Kind::Clear, 1))),
            Pass::Backward if self.attention.is_empty() => return Vec::new(),
            Pass::Backward => launches.extend(backward::preludes(problem, structure, self.multiprocessors)),
        }
        launches
            .extend(self.attention.iter().map(|(kind, grid)| (kind.clone(), grid.ctas)).filter(|(_, ctas)| *ctas > 0));
        launches.extend(self.repacks(true));
        launches
    }

    /// The kernels that copy the outputs out of the workspace, or the inputs into it.
    fn repacks(&self, outputs: bool) -> Vec<(Kind, u32)> {
        let copies = self
            .workspace
            .copies
            .iter()
            .filter(|(operand, _)| self.problem.pass.outputs().contains(operand) == outputs);
        let repacks = copies.map(|(operand, (_, view))| {
            let given = self.problem.views[operand].dtype;
            let dtypes = if outputs { [view.dtype, given] } else { [given, view.dtype] };
            let ctas = workspace::distinct_rows(view).div_ceil(repack::ROWS_PER_CTA as usize) as u32;
            (Kind::Repack(Repack { operand, is_output: outputs, dtypes }), ctas)
        });
        repacks.collect()
    }

    fn ptx(&self) -> Vec<String> {
        self.attention.iter().map(|(kind, _)| kind.generate().kernel.to_string()).collect()
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("Hopper")?;
        for (kind, grid) in &self.attention {
            match kind {
                Kind::Forward(_, tiling) => write!(f, ", {tiling}")?,
                Kind::Backward(_, sweep, _) => write!(f, ", {sweep}")?,
                _ => {}
            }
            write!(f, ", {} CTAs", grid.ctas)?;
        }
        self.workspace.copies.iter().try_for_each(|(operand, _)| write!(f, ", {} repacked", operand.name()))
    }
}

/// Refuses a device that no kernel runs on.
pub fn check_capability(Properties { name, capability: (major, minor), .. }: &Properties) -> Result<()> {
    match (major, minor) {
        (9, 0) => Ok(()),
        _ => Err(Error::Unsupported(format!(
            "{name} has compute capability {major}.{minor}; Rapt's GPU kernels need 9.0 (Hopper)"
        ))),
    }
}

/// The structure of a problem that this device can run.
fn structure(problem: &Problem, device: &Properties) -> Result<Structure> {
    let refuse = |why: String| Err(Error::Unsupported(why));
    check_capability(device)?;
    let half = match problem.dtype() {
        DType::F16 => Half::F16,
        DType::BF16 => Half::BF16,
        other => return refuse(format!("q is {other}; on a GPU it must be float16 or bfloat16")),
    };
    for (operand, width) in [(Operand::Q, problem.qk_width()), (Operand::V, problem.v_width())] {
        if !(1..=MAX_WIDTH).contains(&width) {
            return refuse(format!("{} has head width {width}; on a GPU it must be 1 to {MAX_WIDTH}", operand.name()));
        }
    }
    if let Some(operand) = [Operand::PageTable, Operand::Qv, Operand::Status].into_iter().find(|&it| problem.has(it)) {
        return refuse(format!("{operand} was given, but no GPU kernel takes it"));
    }
    if problem.batch_invariant {
        return refuse("batch_invariant is set, but no GPU kernel is".into());
    }
    let units = grid::most_units(problem);
    if units > Problem::MAX_AXIS as u128 {
        return refuse(format!("q has {units} blocks of 64 rows; on a GPU it may have at most 2^30"));
    }
    let structure = Structure::of(problem, half);
    if problem.pass == Pass::Backward {
        backward::check(problem, &structure)?;
    }
    Ok(structure)
}

fn h100() -> Properties {
    let clusters = [66, 32, 15, 7];
    Properties { name: "H100".into(), capability: (9, 0), multiprocessors: 132, l2_bytes: 50 << 20, clusters }
}

/// The tile classes that the planner chooses among for problems of this structure. Backward has no choice.
pub fn tilings(problem: &Problem) -> Result<Vec<Tiling>> {
    let structure = structure(problem, &h100())?;
    Ok(if problem.pass == Pass::Forward { classes::of(&structure) } else { Vec::new() })
}

/// The PTX of each attention kernel that an H100 would run for `problem`, with `tiling` if one is given. It needs no GPU.
pub fn ptx(problem: &Problem, tiling: Option<Tiling>) -> Result<Vec<String>> {
    Ok(Plan::new(problem, &h100(), tiling)?.ptx())
}
