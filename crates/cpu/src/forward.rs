//! A planned forward pass, and the loop that feeds its tiles to threads.

use std::cell::Cell;
use std::fmt;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use rapt_core::{Addresses, DType, Error, Operand, Operands, Pass, Problem, Result};

use crate::grid::Scratch;
use crate::isa::{InstructionSet, Isa, Job};
use crate::kernel::Kernel;
use crate::pool;
use crate::schedule::{self, Blocking, Schedule};
use crate::tensor::{Element, Tensor};

/// The widest head. It bounds each thread's working memory.
const MAX_WIDTH: usize = 1 << 16;

thread_local! {
    static SCRATCH: Cell<Scratch> = Cell::default();
}

/// The forward pass of one problem, ready to run on any tensors that fit it.
#[derive(Clone, Debug)]
pub struct Forward {
    problem: Problem,
    instruction_set: InstructionSet,
    blocking: Blocking,
}

impl Forward {
    /// Plans `problem` for the best instruction set that this CPU has.
    pub fn new(problem: &Problem) -> Result<Self> {
        Self::with_instruction_set(problem, InstructionSet::best())
    }

    /// Plans `problem` for one of [`InstructionSet::available`].
    pub fn with_instruction_set(problem: &Problem, instruction_set: InstructionSet) -> Result<Self> {
        if problem.pass == Pass::Backward || problem.has(Operand::Stats) || problem.dropout.is_some() {
            return Err(Error::Unsupported("backward, stats and dropout are not built yet on the CPU".into()));
        }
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
        let uses_pairs = dtype == DType::BF16 && !schedule::has_few_rows(problem);
        let instruction_set = if uses_pairs { instruction_set } else { instruction_set.without_pairs() };
        Ok(Self { problem: problem.clone(), instruction_set, blocking: Blocking::new(problem) })
    }

    /// Computes the output, and the LSE if the problem has one.
    ///
    /// # Safety
    ///
    /// Each operand must be host memory at its address, laid out as its view says. Until the call returns, nothing
    /// may write to the inputs, and nothing else may touch the outputs, which must not overlap any other operand.
    pub unsafe fn run(&self, addresses: &Addresses) -> Result<()> {
        let is_empty = |operand| self.problem.views.get(operand).is_none_or(|view| view.shape.contains(&0));
        if is_empty(Operand::Out) && is_empty(Operand::Lse) {
            return Ok(());
        }
        let mut tensors = Operands::default();
        for (operand, view) in self.problem.views.iter() {
            // SAFETY: the caller's promise. Only outputs are stored to, and the schedule gives each row to one tile.
            tensors.set(operand, unsafe { Tensor::new(view, addresses[operand]) });
        }
        self.instruction_set.dispatch(self.problem.dtype(), Call { plan: self, tensors: &tensors })
    }
}

impl fmt::Display for Forward {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (Blocking { rows, keys }, threads) = (self.blocking, pool::threads());
        let plural = if threads == 1 { "" } else { "s" };
        write!(f, "{}, tiles of {rows} rows by {keys} keys, {threads} thread{plural}", self.instruction_set)
    }
}

struct Call<'a> {
    plan: &'a Forward,
    tensors: &'a Operands<Tensor<'a>>,
}

impl Job for Call<'_> {
    type Output = Result<()>;

    fn run<I: Isa, E: Element>(self, isa: I) -> Result<()> {
        let Forward { problem, blocking, .. } = self.plan;
        let kernel = Kernel::<I, E>::new(isa, problem, self.tensors, *blocking);
        let clear = |entry, slots| kernel.clear(entry, slots);
        let schedule = Schedule::new(problem, self.tensors, *blocking, pool::threads(), clear)?;
        let (splits, tasks) = (schedule.splits, schedule.tiles * schedule.splits);
        let parts: Vec<_> = (0..if splits > 1 { tasks } else { 0 }).map(|_| OnceLock::new()).collect();

        let next_task = AtomicUsize::new(0);
        pool::run(schedule.workers, &|| {
            let mut scratch = SCRATCH.take();
            while let task = next_task.fetch_add(1, Ordering::Relaxed)
                && task < tasks
            {
                let tile = schedule.tile(task / splits);
                let progress = kernel.attend(&tile, [task % splits, splits], &mut scratch);
                match parts.get(task) {
                    Some(part) => _ = part.set(progress.to_part()),
                    None => kernel.finish(&tile, &progress),
                }
            }
            SCRATCH.set(scratch);
        })?;

        // Merging in a fixed order gives the same bits whichever thread finished first.
        let mut parts: Vec<_> = parts.into_iter().filter_map(OnceLock::into_inner).collect();
        for (number, parts) in parts.chunks_mut(splits).enumerate() {
            if let [first, rest @ ..] = parts {
                let mut progress = first.progress();
                rest.iter_mut().for_each(|part| kernel.merge(&mut progress, &part.progress()));
                kernel.finish(&schedule.tile(number), &progress);
            }
        }
        Ok(())
    }
}
