"""The adapter for torch tensors. It sends each call the cheapest way that autograd and any tracer will see."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version, _is_any_autocast_enabled

from .._arguments import DQ, DROPOUT, GRADIENTS, OUT, OUTPUTS, QV, SEED, Options, Results, Tensors, as_int64
from .._native import OPERANDS
from . import autograd, direct
from .checks import NEEDS_GRADIENT, UNUSUAL, all_plain, is_traced, needs_gradient, survey
from .plans import new_status, plan, run_plan
from .serving import append, merge

__all__ = ["append", "attention", "backward", "merge", "new_status", "plan", "run_plan"]

_LOWER_PRECISION_OF = (torch.float32, torch.float16, torch.bfloat16)


def attention(tensors: Tensors, options: Options, results: Results, axis: int | None) -> Any:
    out = tensors[OUT]
    if options[DROPOUT] or tensors[SEED] is not None:
        tensors[SEED] = _seed(tensors[SEED], tensors[0])
    # As with torch's own operations, a call with `out` is left as it is.
    if _is_any_autocast_enabled() and out is None:
        for place in (0, 1, 2, QV):
            tensors[place] = _autocast(tensors[place])

    traced = is_traced()
    if found := traced or survey(tensors):
        if traced or found == UNUSUAL:
            tensors = all_plain(OPERANDS, tensors, OUTPUTS, traced)
        if traced or found == NEEDS_GRADIENT or needs_gradient(tensors):
            record = autograd.attention if out is None else partial(_recorded_into, out)
            return record(tensors[:OUT], options, results, axis, traced)
    result = direct.attention(tensors, options, results, axis)
    if out is not None:
        _increment_version((out,))
    return result


def backward(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> list[Any]:
    if tensors[SEED] is not None:
        tensors[SEED] = _seed(tensors[SEED], tensors[0])
    traced = is_traced()
    if traced or survey(tensors) == UNUSUAL:
        tensors = all_plain(OPERANDS, tensors, GRADIENTS, traced)
    places = [place for place in tensors[DQ:] if place is not None]
    if not places:
        return autograd.backward(tensors[:DQ], options, wanted, None)
    if traced or needs_gradient(tensors):
        raise NotImplementedError(
            "dq, dk, dv, dbias and dsinks cannot be passed while autograd or a tracer is recording; "
            "call backward eagerly under torch.no_grad(), or let it allocate them"
        )
    gradients = direct.backward(tensors, options, wanted, None)
    _increment_version(places)
    return gradients


def _recorded_into(
    out: Tensor, inputs: Tensors, options: Options, results: Results, axis: int | None, traced: bool
) -> Any:
    return_lse, return_stats, out_dtype = results
    if out_dtype not in (None, out.dtype):
        raise ValueError(f"out_dtype is {out_dtype}, but out has dtype {out.dtype}")
    outputs = autograd.attention(inputs, options, (return_lse, return_stats, out.dtype), axis, traced)
    result, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    if (out.shape, out.device) != (result.shape, result.device):
        found, needed = (f"{list(tensor.shape)} on {tensor.device}" for tensor in (out, result))
        raise ValueError(f"out has shape {found}, but must be {needed}")
    return (out.copy_(result), *others) if others else out.copy_(result)


def _seed(seed: Any, q: Tensor) -> Any:
    """Makes the seed on the device, so that the host never waits and each replay of a graph draws its own."""
    if seed is None:
        return torch.randint(2**63 - 1, (), dtype=torch.int64, device=q.device)
    if isinstance(seed, Integral):
        return torch.full((), as_int64(int(seed)), dtype=torch.int64, device=q.device)
    return seed


def _autocast(tensor: Any) -> Any:
    if isinstance(tensor, Tensor) and tensor.dtype in _LOWER_PRECISION_OF:
        device = tensor.device.type
        if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor
