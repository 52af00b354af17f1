//! Decides how a problem runs: its tiling, its grid and its scratch.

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
use crate::kernels::schedule::UNIT_ROWS;
use crate::kernels::{Kind, Structure, summary, zero};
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
            (Pass::Backward, None) => {
                let sweeps = sweeps::of(&structure).into_iter().enumerate().map(|(index, sweep)| {
                    (Kind::Backward(structure.clone(), sweep, index), Grid::backward(problem, sweep, device))
                });
                sweeps.collect()
            }
        };
        let needs_counter = attention.iter().any(|(_, grid)| grid.needs_counter);
        let has_sums = attention.iter().any(|(kind, _)| matches!(kind, Kind::Backward(_, sweep, _) if sweep.dq && problem.key_slots() > sweep.tile_keys() as usize));
        let workspace = Workspace::new(problem, &structure, needs_counter, has_sums)?;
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
            Pass::Backward => {
                launches.extend(
                    zero::gradients(structure)
                        .next()
                        .map(|_| (Kind::Zero(structure.clone()), 4 * self.multiprocessors)),
                );
                launches.push((
                    Kind::Summary(structure.clone()),
                    (summary::slabs(problem) * problem.heads()).max(1) as u32,
                ));
            }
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

/// The structure of a problem that this device can run.
fn structure(problem: &Problem, device: &Properties) -> Result<Structure> {
    let refuse = |why: String| Err(Error::Unsupported(why));
    let (major, minor) = device.capability;
    if (major, minor) != (9, 0) {
        let name = &device.name;
        return refuse(format!("{name} has compute capability {major}.{minor}; Rapt's GPU kernels need 9.0 (Hopper)"));
    }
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
    let units = grid::most_units(problem);
    if units > Problem::MAX_AXIS as u128 {
        return refuse(format!("q has {units} blocks of 64 rows; on a GPU it may have at most 2^30"));
    }
    let structure = Structure::of(problem, half);
    if problem.pass == Pass::Backward {
        check_backward(problem, &structure)?;
    }
    Ok(structure)
}

fn check_backward(problem: &Problem, structure: &Structure) -> Result<()> {
    let rows = |operand: Operand| problem.views[operand].shape[..3].iter().map(|&size| size.max(1) as u128).product();
    let blocks =
        [grid::most_key_tiles(problem, UNIT_ROWS as u32), summary::slabs(problem) as u128 * problem.heads() as u128];
    if let Some(count) =
        zero::gradients(structure).map(rows).chain(blocks).find(|&count| count > Problem::MAX_AXIS as u128)
    {
        return Err(Error::Unsupported(format!(
            "the gradients have {count} blocks, or rows that must be zeroed; on a GPU at most 2^30 are accepted"
        )));
    }

    // Only sums of several terms depend on their order.
    let scores = [problem.batch, problem.heads(), problem.query_slots(), problem.key_slots()];
    let has_several_terms = |operand: Operand| match operand {
        Operand::DBias => problem.views[operand].shape.into_iter().zip(scores).any(|(own, all)| own == 1 && all > 1),
        _ => problem.batch > 1,
    };
    let mut unordered = zero::gradients(structure)
        .filter(|&operand| structure.is_summed_in_memory(operand) && has_several_terms(operand));
    match unordered.next().filter(|_| problem.deterministic) {
        Some(operand) => Err(Error::Unsupported(format!(
            "deterministic is set, but on a GPU {operand} is summed in no fixed order where a bias is broadcast or keys are pooled"
        ))),
        None => Ok(()),
    }
}

fn h100() -> Properties {
    Properties { name: "H100".into(), capability: (9, 0), multiprocessors: 132, l2_bytes: 50 << 20 }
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
