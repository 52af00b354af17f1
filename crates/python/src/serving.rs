//! Appending to a cache and merging results, from Python's tensors to a launch.

use std::mem;

use pyo3::prelude::*;
use pyo3::types::PyList;
use rapt_attn::Operand::{
    Cos, CuSeqlensQ, DLse, DOut, K, KNew, KStart, Lse, Out, PageIndptr, PageTable, Positions, Q, SequsedK, SequsedQ,
    Sin, Slots, Status, V, VNew,
};
use rapt_attn::{Append, Layout, Merge, Operand, Operands, Pairing};

use crate::arguments::Tensors;
use crate::attention::with_required;
use crate::call::{Call, Specs, Workspace};
use crate::error::raise;
use crate::framework::Framework;
use crate::plans::{self, Request};

/// The tensors of an append, in order.
pub const APPEND: [Operand; 17] = [
    K, V, KNew, VNew, CuSeqlensQ, SequsedQ, SequsedK, KStart, PageTable, PageIndptr, Slots, Cos, Sin, Positions, Q,
    Out, Status,
];
/// The tensors of each of a merge's groups, in order. A group's list may end early.
const MERGE: [Operand; 4] = [Out, Lse, DOut, DLse];

pub fn append<'py>(
    framework: &Framework<'py>,
    tensors: &Bound<'py, PyList>,
    layout: Layout,
    pairing: Pairing,
) -> PyResult<()> {
    let mut call = Call::new(framework);
    let specs = call.add_all(&Tensors::listed(&APPEND, tensors))?;
    let plan = plans::find(&call, Request::Append(layout, pairing), specs, |device, _, specs| {
        let (append, specs) = (Append::new().layout(layout).pairing(pairing), with_required(specs, &[K, KNew])?);
        framework.py().detach(|| append.plan_raw(device, &specs)).map_err(raise)
    })?;
    call.run(
        Workspace::From(None),
        // SAFETY: the plan was made for the specs of the call's tensors, which stay alive.
        |addresses| unsafe { plan.run_host(addresses) },
        // SAFETY: likewise, and for their device.
        |addresses, _, stream| unsafe { plan.run_raw(addresses, stream) },
    )
}

/// The first group is the whole, and the others are the parts.
pub fn merge<'py>(framework: &Framework<'py>, groups: &[Bound<'py, PyList>], layout: Layout) -> PyResult<()> {
    let mut call = Call::new(framework);
    let (mut specs, mut sizes, mut addresses) = (Specs::new(), Vec::new(), Vec::new());
    for group in groups {
        let own = call.add_all(&Tensors::listed(&MERGE, group))?;
        sizes.push(own.len());
        specs.extend(own);
        addresses.push(mem::take(&mut call.addresses));
    }
    let prepared = plans::find(&call, Request::Merge(layout, sizes.clone()), specs, |device, _, specs| {
        let mut specs = specs.iter().copied();
        let specs: Vec<Operands<_>> = sizes.iter().map(|&size| specs.by_ref().take(size).collect()).collect();
        let plan = framework.py().detach(|| Merge::new().layout(layout).plan_raw(device, &specs)).map_err(raise)?;
        let workspace = framework.workspace_allocator(&groups[1].get_item(0)?, plan.workspace_bytes())?;
        Ok((plan, workspace))
    })?;
    let (plan, workspace) = &*prepared;
    call.run(
        Workspace::From(workspace.as_ref()),
        // SAFETY: the plan was made for the specs of the groups' tensors, which stay alive.
        |_| unsafe { plan.run_host(&addresses) },
        // SAFETY: likewise, and for their device; the workspace has the plan's size.
        |_, workspace, stream| unsafe { plan.run_raw(&addresses, workspace, stream) },
    )
}
