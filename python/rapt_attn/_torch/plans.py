"""Planned calls on torch tensors."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.compiler import is_dynamo_compiling

from .. import _native
from .._arguments import OUTPUTS, Call, tensors_of
from . import direct, operators, shortcut
from .checks import all_plain, is_traced, refuse_gradient

if TYPE_CHECKING:
    from .._plan import Plan


def new_status(like: Tensor) -> Tensor:
    # A check may clear it outside inference mode.
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int64, device=like.device)


def plan(call: Call) -> _native.Planned:
    if is_traced():
        raise NotImplementedError("a plan cannot be made while a tracer is recording; make it first, and trace its run")
    # The plan keeps its tensors, so none may stand in for the caller's.
    return _native.Planned(direct, all_plain(call, call, traced=False))


def run_plan(plan: "Plan", given: Call) -> Any:
    if not is_dynamo_compiling() and (result := shortcut.run(plan._native, given)) is not None:
        return result
    traced = is_traced()
    given = all_plain(given, OUTPUTS, traced)
    refuse_gradient("a plan", {**plan._call, **tensors_of(given)}.values())
    if traced:
        return _traced_run(plan, given)
    result = plan._native.run(given)
    _increment_version(result if type(result) is tuple else (result,))
    return result


def _traced_run(plan: "Plan", given: Call) -> Any:
    """Tracers see an operator that finds the same kernel by itself, and takes its workspace from torch."""
    call, results = dict(plan._call), [name for name, _, _ in plan._results]
    for name, tensor in given.items():
        if tensor is not None and name != "workspace":
            if name not in results and name not in tensors_of(call):
                raise TypeError(f"{name} is not a tensor of this plan")
            call[name] = tensor
    for name, shape, dtype in plan._results:
        if call.get(name) is None:
            call[name] = call["q"].new_empty(shape, dtype=getattr(torch, dtype))
    operators.attention_into(*operators.flat(call, operators.INTO))
    return (call["out"], call["lse"]) if "lse" in results else call["out"]
