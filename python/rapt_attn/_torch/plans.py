"""Planned calls on torch tensors."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _increment_version

from .. import _native
from .._arguments import OUTPUTS, Options, Results
from . import direct, operators
from .checks import all_plain, is_traced, needs_gradient, refuse_gradient, survey

if TYPE_CHECKING:
    from .._plan import Plan


def new_status(like: Tensor) -> Tensor:
    # A check may clear it outside inference mode.
    with torch.inference_mode(False):
        return torch.zeros(1, dtype=torch.int64, device=like.device)


def plan(tensors: dict[str, Any], options: Options, results: Results) -> _native.Planned:
    if is_traced():
        raise NotImplementedError("a plan cannot be made while a tracer is recording; make it first, and trace its run")
    # The plan keeps its tensors, so none may stand in for the caller's.
    return direct.plan(all_plain(tensors, tensors.values(), tensors, traced=False), options, results)


def run_plan(plan: "Plan", given: dict[str, Any]) -> Any:
    traced = is_traced()
    if traced or (given and survey(given.values())) or needs_gradient(plan._trainable):
        given = dict(zip(given, all_plain(given, given.values(), OUTPUTS, traced), strict=True))
        tensors = plan._tensors | {name: tensor for name, tensor in given.items() if tensor is not None}
        refuse_gradient("a plan", tensors.values())
        if traced:
            return _traced_run(plan, tensors)
    result = plan._native.run(given)
    _increment_version(result if type(result) is tuple else (result,))
    return result


def _traced_run(plan: "Plan", tensors: dict[str, Any]) -> Any:
    """Tracers see an operator that finds the same kernel by itself, and takes its workspace from torch."""
    tensors.pop("workspace", None)
    results = [name for name, _, _ in plan._results]
    for name, tensor in tensors.items():
        if tensor is not None and name not in results and plan._tensors.get(name) is None:
            raise TypeError(f"{name} is not a tensor of this plan")
    for name, shape, dtype in plan._results:
        if tensors[name] is None:
            tensors[name] = tensors["q"].new_empty(shape, dtype=getattr(torch, dtype))
    *inputs, out, lse, status = tensors.values()
    operators.attention_into(*inputs, *plan._options, None, out, lse, status)
    return out if lse is None else (out, lse)
