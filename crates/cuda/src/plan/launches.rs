//! The kernels of a plan, in the order in which they run.

use rapt_core::{Operand, Pass};

use super::{Plan, backward, deep, workspace};
use crate::kernels::bias_gradient::Folding;
use crate::kernels::repack::{self, Repack};
use crate::kernels::{Kind, sparsity};

impl Plan {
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
