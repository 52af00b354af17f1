"""The adapter for torch tensors. It sends each call the cheapest way that autograd and any tracer will see."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version, _is_any_autocast_enabled

from .._arguments import DIFFERENTIABLE, GRADIENTS, OUTPUTS, Call, as_int64
from .._functions.torch import TorchTrace as Trace
from . import autograd, direct
from .block_masks import Stamp, checked, map_blocks
from .checks import all_plain, has_unusual, is_traced, needs_gradient
from .plans import new_status, plan, run_plan
from .serving import append, merge

__all__ = [
    "Stamp",
    "Trace",
    "append",
    "attention",
    "backward",
    "checked",
    "map_blocks",
    "merge",
    "new_status",
    "plan",
    "run_plan",
]

_LOWER_PRECISION_OF = (torch.float32, torch.float16, torch.bfloat16)


def attention(call: Call, axis: int | None) -> Any:
    out = call.get("out")
    _make_seed(call, bool(call.get("dropout")))
    # As with torch's own operations, a call with `out` is left as it is.
    if _is_any_autocast_enabled() and out is None:
        for name in ("q", "k", "v", "qv"):
            call[name] = _autocast(call.get(name))

    traced = is_traced()
    if traced or has_unusual(call.items()):
        call = all_plain(call, OUTPUTS, traced)
    if traced or needs_gradient(call.values()):
        return autograd.attention(call, axis, traced) if out is None else _recorded_into(out, call, axis, traced)
    result = direct.attention(call, axis)
    if out is not None:
        _increment_version((out,))
    return result


def backward(call: Call, wanted: Sequence[str]) -> Call:
    _make_seed(call, False)
    traced = is_traced()
    if traced or has_unusual(call.items()):
        call = all_plain(call, GRADIENTS, traced)
    places = [call[name] for name in GRADIENTS if call.get(name) is not None]
    if not places:
        return autograd.backward(call, wanted, None)
    if traced or needs_gradient(call.values()):
        raise NotImplementedError(
            "dq, dk, dv, dbias and dsinks cannot be passed while autograd or a tracer is recording; "
            "call backward eagerly under torch.no_grad(), or let it allocate them"
        )
    given = [name for name in DIFFERENTIABLE if call.get(f"d{name}") is not None]
    gradients = direct.backward(call, [*wanted, *given], None)
    _increment_version(places)
    return gradients


def _recorded_into(out: Tensor, call: Call, axis: int | None, traced: bool) -> Any:
    if call.get("out_dtype") not in (None, out.dtype):
        raise ValueError(f"out_dtype is {call['out_dtype']}, but out has dtype {out.dtype}")
    outputs = autograd.attention({**call, "out": None, "out_dtype": out.dtype}, axis, traced)
    result, *others = outputs if isinstance(outputs, tuple) else (outputs,)
    if (out.shape, out.device) != (result.shape, result.device):
        found, needed = (f"{list(tensor.shape)} on {tensor.device}" for tensor in (out, result))
        raise ValueError(f"out has shape {found}, but must be {needed}")
    return (out.copy_(result), *others) if others else out.copy_(result)


def _make_seed(call: Call, draws: bool) -> None:
    """Makes the seed on the device, so that the host never waits and each replay of a graph draws its own."""
    seed = call.get("seed")
    if seed is None and draws:
        call["seed"] = torch.randint(2**63 - 1, (), dtype=torch.int64, device=call["q"].device)
    elif seed is not None and isinstance(seed, Integral):
        call["seed"] = torch.full((), as_int64(int(seed)), dtype=torch.int64, device=call["q"].device)


def _autocast(tensor: Any) -> Any:
    if isinstance(tensor, Tensor) and tensor.dtype in _LOWER_PRECISION_OF:
        device = tensor.device.type
        if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor
