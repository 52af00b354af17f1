//! Attention's two passes, from Python's tensors to a launch.

use std::sync::Arc;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use rapt_attn::Operand::{DOut, K, Lse, Out, Q, Stats, V};
use rapt_attn::{Attention, Device, Operand, Operands, Options, Pass, Plan, TensorSpec};

use crate::arguments::{self, Results, Settings, Tensors, missing};
use crate::block_mask;
use crate::call::{Call, Specs, Workspace};
use crate::error::raise;
use crate::framework::{Allocator, Framework};
use crate::plans::{self, Request};

/// A plan, and how to allocate what its caller does not pass.
pub struct Prepared {
    pub plan: Plan,
    pub specs: Operands<TensorSpec>,
    /// What a forward call gives back, in order.
    results: Vec<(Operand, Allocator)>,
    pub workspace: Option<Allocator>,
}

/// Gives `out`, or a tuple of it and the other results asked for. On a GPU, their work has only been queued.
pub fn forward<'py>(
    framework: &Framework<'py>,
    tensors: &Tensors<'py>,
    settings: Settings,
) -> PyResult<Bound<'py, PyAny>> {
    let mut call = Call::new(framework);
    let prepared = Prepared::forward(&mut call, tensors, settings)?;
    prepared.run_forward(
        &mut call,
        |operand| tensors.get(operand).cloned(),
        Workspace::From(prepared.workspace.as_ref()),
    )
}

/// Fills the gradients that are among `arguments`.
pub fn backward<'py>(framework: &Framework<'py>, arguments: &Bound<'py, PyDict>) -> PyResult<()> {
    let (mut call, (tensors, settings)) = (Call::new(framework), arguments::read(framework, arguments)?);
    let specs = call.add_all(&tensors)?;
    let prepared =
        plans::find(&call, Request::Attention(Pass::Backward, settings), specs, |device, request, specs| {
            let specs = with_required(specs, &[Q, K, V, Out, DOut])?;
            Prepared::new(framework, tensors.require(Q)?, device, request.settings(), specs)
        })?;
    prepared.run(&mut call, Workspace::From(prepared.workspace.as_ref()))
}

impl Prepared {
    /// Adds `tensors` to `call`, and finds their plan.
    pub fn forward<'py>(
        call: &mut Call<'_, 'py>,
        tensors: &Tensors<'py>,
        mut settings: Settings,
    ) -> PyResult<Arc<Self>> {
        let specs = call.add_all(tensors)?;
        settings.options.v_in_k = call.addresses.get(K) == call.addresses.get(V) && v_leads_k(&specs);
        plans::find(call, Request::Attention(Pass::Forward, settings), specs, |device, request, specs| {
            let (q, settings, mut specs) = (tensors.require(Q)?, request.settings(), with_required(specs, &[Q, K, V])?);
            let mut allocators = Vec::new();
            for (operand, spec) in result_specs(&settings.options, &specs, settings.results)? {
                allocators.push((operand, call.reader.framework.allocator(q, spec.shape(), spec.dtype())?));
                specs.set(operand, *specs.get(operand).unwrap_or(&spec));
            }
            Ok(Self { results: allocators, ..Self::new(call.reader.framework, q, device, settings, specs)? })
        })
    }

    #[cold]
    fn new<'py>(
        framework: &Framework<'py>,
        q: &Bound<'py, PyAny>,
        device: &Device,
        settings: &Settings,
        specs: Operands<TensorSpec>,
    ) -> PyResult<Self> {
        let mut attention = Attention::from(settings.options);
        if let Some(functions) = &settings.functions {
            attention = functions.added_to(attention, &specs)?;
            block_mask::check_sizes(functions.mapped, &attention, &specs)?;
        }
        let plan = q.py().detach(|| attention.plan_raw(device, &specs)).map_err(raise)?;
        let workspace = framework.workspace_allocator(q, plan.workspace_bytes())?;
        Ok(Self { plan, specs, results: Vec::new(), workspace })
    }

    /// Allocates the results that `call` lacks, and runs. `given` finds the others.
    pub fn run_forward<'py>(
        &self,
        call: &mut Call<'_, 'py>,
        given: impl Fn(Operand) -> Option<Bound<'py, PyAny>>,
        workspace: Workspace,
    ) -> PyResult<Bound<'py, PyAny>> {
        let py = call.reader.framework.py();
        let mut result = |(operand, allocator): &(Operand, Allocator)| {
            if let Some(object) = call.addresses.get(*operand).and_then(|_| given(*operand)) {
                return Ok(object);
            }
            let object = allocator.allocate(py)?;
            call.add(*operand, &object, |_| Ok(())).map(|()| object)
        };
        let results = match &self.results[..] {
            [out] => result(out)?,
            several => PyTuple::new(py, several.iter().map(result).collect::<PyResult<Vec<_>>>()?)?.into_any(),
        };
        self.run(call, workspace).map(|()| results)
    }

    fn run(&self, call: &mut Call, workspace: Workspace) -> PyResult<()> {
        call.run(
            workspace,
            // SAFETY: the plan was made for the specs of the call's tensors, which stay alive.
            |addresses| unsafe { self.plan.run_host(addresses) },
            // SAFETY: likewise, and for their device; the workspace has the plan's size.
            |addresses, workspace, stream| unsafe { self.plan.run_raw(addresses, workspace, stream) },
        )
    }
}

pub fn with_required(specs: &[(Operand, TensorSpec)], required: &[Operand]) -> PyResult<Operands<TensorSpec>> {
    let specs: Operands<_> = specs.iter().copied().collect();
    required.iter().find(|&&operand| specs.get(operand).is_none()).map_or(Ok(specs), |&operand| Err(missing(operand)))
}

/// Whether v would be the first columns of k, if the two had one address.
fn v_leads_k(specs: &Specs) -> bool {
    let [_, (K, k), (V, v), ..] = &specs[..] else { return false };
    k.strides() == v.strides() && v.shape().last() < k.shape().last()
}

/// The results of a forward call, as they are when Rapt allocates them.
fn result_specs(options: &Options, given: &Operands<TensorSpec>, results: Results) -> PyResult<Specs> {
    let (q, v) = (&given[Q], &given[V]);
    let dtype = match (given.get(Out).map(TensorSpec::dtype), results.out_dtype) {
        (Some(found), Some(dtype)) if found != dtype => {
            return Err(PyValueError::new_err(format!("out_dtype is {dtype}, but out has dtype {found}")));
        }
        (found, dtype) => found.or(dtype).unwrap_or(q.dtype()),
    };
    let specs = [
        (Out, true, options.out_spec(q, v, dtype)),
        (Lse, results.lse, options.lse_spec(q)),
        (Stats, results.stats, options.stats_spec(q)),
    ];
    let wanted = specs.into_iter().filter(|(_, is_wanted, _)| *is_wanted);
    wanted.map(|(operand, _, spec)| Ok((operand, spec.map_err(raise)?))).collect()
}
