//! A planned call, in either pass.

use std::fmt;

use rapt_core::{Addresses, DType, Error, Operands, Pass, Problem, Result};

use crate::isa::{InstructionSet, Isa, Job};
use crate::tensor::{Element, Tensor};
use crate::tile::Blocking;
use crate::{backward, forward, pool, score};

/// The widest head. It bounds each thread's working memory.
const MAX_WIDTH: usize = 1 << 16;

/// One problem, ready to run on any tensors that fit it.
#[derive(Clone, Debug)]
pub struct Plan {
    problem: Problem,
    instruction_set: InstructionSet,
    blocking: Blocking,
}

impl Plan {
    /// Plans `problem` for the best instruction set that this CPU has.
    pub fn new(problem: &Problem) -> Result<Self> {
        Self::with_instruction_set(problem, InstructionSet::best())
    }

    /// Plans `problem` for one of [`InstructionSet::available`].
    pub fn with_instruction_set(problem: &Problem, instruction_set: InstructionSet) -> Result<Self> {
        let dtype = problem.dtype();
        if !matches!(dtype, DType::F16 | DType::BF16 | DType::F32) {
            return Err(Error::Unsupported(format!("q is {dtype}; the CPU takes float16, bfloat16 or float32")));
        }
        for (name, width) in [("q", problem.qk_width()), ("v", problem.v_width())] {
            if width > MAX_WIDTH {
                return Err(Error::Unsupported(format!(
                    "{name} has heads {width} wide; the CPU takes up to {MAX_WIDTH}"
                )));
            }
        }
        // Both passes choose alike, so that backward finds the very scores that forward saw.
        let uses_pairs = dtype == DType::BF16 && (problem.batch_invariant || !forward::has_few_rows(problem));
        let instruction_set = if uses_pairs { instruction_set } else { instruction_set.without_pairs() };
        let blocking = match problem.pass {
            Pass::Forward => forward::blocking(problem),
            Pass::Backward => backward::blocking(problem),
        };
        Ok(Self { problem: problem.clone(), instruction_set, blocking })
    }

    /// What was chosen and why, in several lines.
    pub fn explain(&self) -> String {
        let problem = &self.problem;
        let reading = match (problem.pass, forward::reason_to_pack(problem)) {
            (Pass::Backward, _) => "always packed, as each is used by several products".into(),
            (Pass::Forward, Some(reason)) => format!("always packed, so that {reason}"),
            (Pass::Forward, None) => {
                format!("packed, unless a tile has at most {} rows, which would not repay it", forward::FEW_ROWS)
            }
        };
        let sharing = match problem.pass {
            Pass::Forward if problem.batch_invariant => "take whole tiles, as splitting keys would change a row's bits",
            Pass::Forward => "take tiles, longest first, and split their keys if there are too few tiles",
            Pass::Backward => "add to each gradient in a fixed order",
        };
        format!(
            "{self}\ntiles: the largest whose working memory stays in the second-level cache\nkeys: {reading}\nthreads: {sharing}"
        )
    }

    /// Computes the outputs that the problem has.
    ///
    /// # Safety
    ///
    /// Each operand must be host memory at its address, laid out as its view says. Until the call returns, nothing
    /// may write to the inputs, and nothing else may touch the outputs, which must not overlap any other operand.
    pub unsafe fn run(&self, addresses: &Addresses) -> Result<()> {
        let is_empty = |&operand| self.problem.views.get(operand).is_none_or(|view| view.shape.contains(&0));
        if self.problem.outputs().iter().all(is_empty) {
            return Ok(());
        }
        // SAFETY: the caller's promise. Only outputs are stored to, and the schedules give each element to one task.
        let tensors = unsafe { Tensor::all(&self.problem.views, addresses) };
        self.instruction_set.dispatch(self.problem.dtype(), Call { plan: self, tensors: &tensors })
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Blocking { rows, keys }, threads) = (self.blocking, pool::threads());
        let plural = if threads == 1 { "" } else { "s" };
        write!(f, "{}, tiles of {rows} rows by {keys} keys, {threads} thread{plural}", self.instruction_set)
    }
}

struct Call<'a> {
    plan: &'a Plan,
    tensors: &'a Operands<Tensor<'a>>,
}

impl Job for Call<'_> {
    type Output = Result<()>;

    fn run<I: Isa, E: Element>(self, isa: I) -> Result<()> {
        let Plan { problem, blocking, .. } = self.plan;
        match problem.pass {
            _ if problem.only_maps => score::survey(isa, problem, self.tensors),
            Pass::Forward => forward::run::<I, E>(isa, problem, self.tensors, *blocking),
            Pass::Backward => backward::run::<I, E>(isa, problem, self.tensors, *blocking),
        }
    }
}
