//! Turns an append or a merge into launches.

use std::cell::RefCell;
use std::fmt;

use rapt_core::Operand::{Cos, DLse, DOut, K, KNew, Lse, Out, Q, Sin, V, VNew};
use rapt_core::{
    Addresses, AppendProblem, DType, Error, MergeProblem, Operand, Operands, Pass, Problem, Result, TensorSpec, View,
};
use rapt_ptx::WARP;
use rapt_ptx::device::{Argument, Function, Launch, Stream};

use super::{Kind, Shapes, THREADS, Task, append, merge, runs};
use crate::Family;
use crate::Gpu;
use crate::gpu::device_error;

/// The parts that one launch merges, whose addresses and strides have to fit in its 4 KB of arguments.
const MOST_PARTS: usize = 16;
const WORKSPACE_ALIGNMENT: usize = 256;

/// An append or a merge, planned and compiled. `Display` says in one line what was chosen.
pub struct Serving {
    gpu: Gpu,
    steps: Vec<Step>,
    workspace_bytes: usize,
}

struct Step {
    function: Function,
    ctas: u32,
    run: i32,
    /// Where the first arguments, which are addresses, come from.
    sources: Vec<Source>,
    arguments: Vec<Argument>,
}

#[derive(Clone, Copy)]
enum Source {
    Given { group: usize, operand: Operand },
    Workspace { offset: usize },
}

/// The tensors of an append, or of a merge's whole or one of its parts.
type Group = Operands<(Source, View)>;

fn given(group: usize, views: &Operands<View>) -> Group {
    views.map(|operand, &view| (Source::Given { group, operand }, view))
}

fn only(group: &Group, operands: [Operand; 2]) -> Group {
    operands.into_iter().map(|operand| (operand, group[operand])).collect()
}

fn longest_run(groups: &[Group], operands: &[Operand]) -> i32 {
    runs::longest(groups.iter().flat_map(|group| operands.iter().filter_map(|&operand| Some(&group.get(operand)?.1))))
}

impl Serving {
    /// Plans an append, which is one launch.
    pub fn append(gpu: &Gpu, problem: &AppendProblem) -> Result<Self> {
        let (mut plan, groups) = (Self::empty(gpu)?, [given(0, &problem.views)]);
        let (structure, run) =
            (append::Structure::of(problem), longest_run(&groups, &[K, V, KNew, VNew, Q, Out, Cos, Sin]));
        plan.add(
            Task::Append(structure),
            &groups,
            run,
            problem.batch,
            [structure.warps(&problem.views, run), WARP.into()],
        )?;
        Ok(plan)
    }

    /// Plans a merge, which up to 16 parts is one launch.
    pub fn merge(gpu: &Gpu, problem: &MergeProblem) -> Result<Self> {
        let groups: Vec<_> = problem.views.iter().enumerate().map(|(group, views)| given(group, views)).collect();
        let mut plan = Self::empty(gpu)?;
        plan.add_merge(problem.pass, groups[0], &groups[1..])?;
        Ok(plan)
    }

    /// How much scratch [`Serving::run`] needs; usually none.
    pub fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// Queues the call on `stream`. `addresses` are grouped as the problem's views are.
    ///
    /// # Safety
    /// As for [`Prepared::run`](crate::Prepared::run), except that an output may be the same tensor as the input that
    /// it replaces.
    pub unsafe fn run(&self, addresses: &[Addresses], workspace: u64, stream: Stream) -> Result<()> {
        thread_local!(static ARGUMENTS: RefCell<Vec<Argument>> = RefCell::default());
        ARGUMENTS.with_borrow_mut(|arguments| {
            self.steps.iter().try_for_each(|step| {
                arguments.clone_from(&step.arguments);
                for (argument, &source) in arguments.iter_mut().zip(&step.sources) {
                    *argument = Argument::Scalar(match source {
                        Source::Given { group, operand } => addresses[group][operand],
                        Source::Workspace { offset } => workspace + offset as u64,
                    });
                }
                let launch = Launch { function: step.function, ctas: step.ctas, cluster: 1, arguments, stream };
                // SAFETY: the kernel was compiled for this GPU, and the caller vouches for the memory.
                unsafe { self.gpu.device().launch(&launch) }.map_err(device_error)
            })
        })
    }

    fn empty(gpu: &Gpu) -> Result<Self> {
        Family::of(gpu.device().properties())?;
        Ok(Self { gpu: gpu.clone(), steps: Vec::new(), workspace_bytes: 0 })
    }

    /// Too many parts are merged in bundles, through float32 results in the workspace.
    fn add_merge(&mut self, pass: Pass, whole: Group, parts: &[Group]) -> Result<()> {
        let (_, out) = parts[0][Out];
        if parts.len() <= MOST_PARTS {
            let (groups, width) = ([&[whole], parts].concat(), out.shape[3] as i32);
            let (run, rows) = (longest_run(&groups, &[Out, DOut]), out.shape[..3].iter().product::<usize>());
            return self.add(Task::Merge { width }, &groups, run, 0, [rows as u128, merge::lanes(width, run).into()]);
        }
        let mut bundles = Vec::new();
        for members in parts.chunks(MOST_PARTS) {
            let operands = &[Out, Lse, DOut, DLse][..if pass == Pass::Forward { 2 } else { 4 }];
            let reserve = |&operand: &Operand| {
                let (_, like) = members[0][operand.primal().unwrap_or(operand)];
                let spec = TensorSpec::contiguous(operand, DType::F32, &like.shape)?;
                let offset = self.workspace_bytes;
                self.workspace_bytes =
                    offset.saturating_add(spec.byte_range().len().next_multiple_of(WORKSPACE_ALIGNMENT));
                Ok((operand, (Source::Workspace { offset }, spec.broadcast_view())))
            };
            let bundle = operands.iter().map(reserve).collect::<Result<Group>>()?;
            let results: Vec<_> = members.iter().map(|member| only(member, [Out, Lse])).collect();
            self.add_merge(Pass::Forward, only(&bundle, [Out, Lse]), &results)?;
            bundles.push(bundle);
        }
        self.add_merge(pass, whole, &bundles)?;
        let mut gradients = bundles.iter().zip(parts.chunks(MOST_PARTS)).filter(|_| pass == Pass::Backward);
        gradients.try_for_each(|(bundle, members)| self.add_merge(pass, only(bundle, [DOut, DLse]), members))
    }

    /// Adds a launch with `teams` of this many threads each, unless there are none.
    fn add(&mut self, task: Task, groups: &[Group], run: i32, batch: usize, [teams, threads]: [u128; 2]) -> Result<()> {
        if teams > Problem::MAX_AXIS as u128 {
            return Err(Error::Unsupported(format!(
                "the call has {teams} rows to move; on a GPU it may have at most 2^30"
            )));
        }
        let ctas = (teams * threads).div_ceil(THREADS.into()) as u32;
        if ctas == 0 {
            return Ok(());
        }
        let kind =
            Kind { dtypes: groups.iter().map(|group| group.map(|_, (_, view)| view.dtype)).collect(), run, task };
        let kernel = self.gpu.serving_kernels().compile(self.gpu.device(), kind, Kind::generate)?;
        let views = groups.iter().map(|group| group.map(|_, &(_, view)| view)).collect();
        let sources = groups.iter().flat_map(|group| group.iter().map(|(_, &(source, _))| source)).collect();
        let arguments = kernel.program.arguments(&Shapes { views, batch });
        self.steps.push(Step { function: kernel.function, ctas, run, sources, arguments });
        Ok(())
    }
}

impl fmt::Display for Serving {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.steps[..] {
            [Step { ctas, run, .. }] => write!(f, "one launch of {ctas} CTAs, in runs of {run} columns"),
            steps => write!(f, "{} launches, {} bytes of workspace", steps.len(), self.workspace_bytes),
        }
    }
}
