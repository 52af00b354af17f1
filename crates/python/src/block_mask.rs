//! Makes the map behind `rapt_attn.block_mask`, and checks its sizes against a call's.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use rapt_attn::Operand::{BlockMask, CuSeqlensK, CuSeqlensQ, K, Q};
use rapt_attn::{Attention, DType, Operands, TensorSpec};

use crate::arguments;
use crate::call::{Call, Workspace};
use crate::error::raise;
use crate::framework::Framework;
use crate::plans;

/// Sequences, heads, queries and keys. Each is absent where any number will do.
pub type Sizes = [Option<usize>; 4];

/// Gives the map, on `like`'s device. `arguments` holds a mask's program, its tables, its sizes and any lengths.
pub fn make<'py>(
    framework: &Framework<'py>,
    like: &Bound<'py, PyAny>,
    arguments: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, mut call, (tensors, settings)) = (like.py(), Call::new(framework), arguments::read(framework, arguments)?);
    call.read("the block mask", like, |_| Ok(()))?;
    let mut specs: Operands<_> = call.add_all(&tensors)?.into_iter().collect();
    let functions = settings.functions.unwrap_or_default();
    let [batch, heads, queries, keys] = functions.mapped.map(|size| size.unwrap_or(1));
    for (operand, boundaries, shape) in
        [(Q, CuSeqlensQ, [batch, queries, heads, 1]), (K, CuSeqlensK, [batch, keys, 1, 1])]
    {
        let shape = &shape[usize::from(specs.get(boundaries).is_some())..];
        specs.set(operand, TensorSpec::contiguous(operand, DType::F16, shape).map_err(raise)?);
    }
    let (attention, device) = (functions.added_to(Attention::new(), &specs)?, plans::device(py, call.place)?);
    let plan = py.detach(|| attention.plan_block_mask_raw(&device, &specs)).map_err(raise)?;
    let map = framework.allocator(like, &plan.problem().views[BlockMask].shape, DType::I32)?.allocate(py)?;
    call.add(BlockMask, &map, |_| Ok(()))?;
    call.run(
        Workspace::From(None),
        // SAFETY: the plan was made for the specs of the call's tensors, which stay alive.
        |addresses| unsafe { plan.run_host(addresses) },
        // SAFETY: likewise, and for their device. Mapping needs no workspace.
        |addresses, workspace, stream| unsafe { plan.run_raw(addresses, workspace, stream) },
    )?;
    Ok(map)
}

/// The map's own shape is too coarse to tell.
pub fn check_sizes(mapped: Sizes, attention: &Attention, specs: &Operands<TensorSpec>) -> PyResult<()> {
    if mapped == Sizes::default() {
        return Ok(());
    }
    let others = specs.iter().filter(|(operand, _)| *operand != BlockMask).map(|(operand, &spec)| (operand, spec));
    let problem = attention.problem(&others.collect()).map_err(raise)?;
    let found = [problem.batch, problem.heads(), problem.query_slots(), problem.key_slots()];
    for ((name, made), found) in ["sequences", "heads", "queries", "keys"].into_iter().zip(mapped).zip(found) {
        if let Some(made) = made.filter(|&made| made != found) {
            let message = format!("mask_mod is a block mask for {made} {name}, but the call has {found}");
            return Err(PyValueError::new_err(message));
        }
    }
    Ok(())
}
