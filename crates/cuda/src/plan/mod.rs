//! Decides how a problem runs: its tiling, its grid and its scratch.

mod classes;
mod cost;
mod grid;
mod workspace;

use std::fmt;

use rapt_core::{DType, Error, Operand, Pass, Problem, Result};
use rapt_ptx::device::Properties;
use rapt_ptx::ir::Half;

use crate::Tiling;
use crate::kernels::{Kind, REPACKED_ROWS_PER_CTA, Structure};
use grid::Grid;
use workspace::Workspace;

const MAX_WIDTH: usize = 256;

/// A problem and every decision about it.
pub struct Plan {
    pub problem: Problem,
    structure: Structure,
    tiling: Tiling,
    pub grid: Grid,
    pub workspace: Workspace,
}

impl Plan {
    /// Plans `problem` with the tiling of least estimated cost, unless one is `forced`.
    pub fn new(problem: &Problem, device: &Properties, forced: Option<Tiling>) -> Result<Self> {
        let structure = structure(problem, device)?;
        let tiling = match forced {
            Some(tiling) if tiling.fits(&structure) => tiling,
            Some(tiling) => return Err(Error::Unsupported(format!("{tiling:?} does not fit this problem"))),
            None => cost::cheapest(classes::of(&structure), problem, &structure, device),
        };
        let grid = Grid::new(problem, &structure, tiling, device);
        let workspace = Workspace::new(problem, grid.needs_counter)?;
        Ok(Self { problem: problem.clone(), structure, tiling, grid, workspace })
    }

    /// The kernels to run, in order, each with its number of CTAs.
    pub fn launches(&self) -> Vec<(Kind, u32)> {
        if self.grid.ctas == 0 {
            return Vec::new();
        }
        let copies = self.workspace.copies.iter().map(|(operand, (_, view))| {
            (Kind::Repack(operand), workspace::distinct_rows(view).div_ceil(REPACKED_ROWS_PER_CTA as usize) as u32)
        });
        let clear = self.workspace.has_counter.then_some((Kind::Clear, 1));
        copies.chain(clear).chain([(self.attention(), self.grid.ctas)]).collect()
    }

    fn attention(&self) -> Kind {
        Kind::Hopper(self.structure.clone(), self.tiling)
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "Hopper, {}, {} CTAs", self.tiling, self.grid.ctas)?;
        self.workspace.copies.iter().try_for_each(|(operand, _)| write!(f, ", {} repacked", operand.name()))
    }
}

/// The structure of a problem that this device can run.
fn structure(problem: &Problem, device: &Properties) -> Result<Structure> {
    let refuse = |why: String| Err(Error::Unsupported(why));
    let unbuilt = [
        (problem.pass == Pass::Backward, "the backward pass"),
        (problem.has(Operand::Stats), "saving stats for the backward pass"),
        (problem.dropout.is_some(), "dropout"),
    ];
    if let Some((_, feature)) = unbuilt.iter().find(|(is_used, _)| *is_used) {
        return refuse(format!("{feature} is not built yet on GPUs; it runs on the CPU"));
    }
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
    Ok(Structure::of(problem, half))
}

fn h100() -> Properties {
    Properties { name: "H100".into(), capability: (9, 0), multiprocessors: 132, l2_bytes: 50 << 20 }
}

/// The tile classes that the planner chooses among for problems of this structure.
pub fn tilings(problem: &Problem) -> Result<Vec<Tiling>> {
    Ok(classes::of(&structure(problem, &h100())?))
}

/// The PTX of the attention kernel that an H100 would run for `problem`. It needs no GPU.
pub fn ptx(problem: &Problem) -> Result<String> {
    Ok(Plan::new(problem, &h100(), None)?.attention().generate().kernel.to_string())
}

/// Like [`ptx`], overruling the cost model.
pub fn ptx_with(problem: &Problem, tiling: Tiling) -> Result<String> {
    Ok(Plan::new(problem, &h100(), Some(tiling))?.attention().generate().kernel.to_string())
}
