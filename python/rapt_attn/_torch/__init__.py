"""The adapter for torch tensors. It sends each call the cheapest way that autograd and any tracer will see."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch._C._functorch import is_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._arguments import DQ, DROPOUT, OUT, SEED, Options, Results, Tensors, as_int64
from .._native import OPERANDS
from . import autograd, direct
from .autograd import is_traced

_LOWER_PRECISION_OF = (torch.float32, torch.float16, torch.bfloat16)


def attention(tensors: Tensors, options: Options, results: Results, axis: int | None) -> Any:
    out = tensors[OUT]
    if options[DROPOUT] or tensors[SEED] is not None:
        tensors[SEED] = _seed(tensors[SEED], tensors[0])
    # As with torch's own operations, a call with `out` is left as it is.
    if _is_any_autocast_enabled() and out is None:
        tensors[:3] = [_autocast(tensor) for tensor in tensors[:3]]

    traced = is_traced()
    is_unusual, requires_grad = traced or forward_ad._current_level >= 0, False
    # One loop serves both questions, since it runs on every call.
    for tensor in tensors:
        if tensor is not None:
            is_unusual = is_unusual or type(tensor) is not Tensor or tensor.is_neg()
            requires_grad = requires_grad or is_unusual or tensor.requires_grad
    if is_unusual:
        tensors = _all_plain(tensors, traced, outputs=OUT)
        requires_grad = autograd.needs_gradient(tensors)
    if traced or (requires_grad and torch.is_grad_enabled()):
        return _recorded_attention(tensors, options, results, axis)
    result = direct.attention(tensors, options, results, axis)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


def backward(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> list[Any]:
    if tensors[SEED] is not None:
        tensors[SEED] = _seed(tensors[SEED], tensors[0])
    traced = is_traced()
    tensors = _all_plain(tensors, traced, outputs=DQ)
    places = [place for place in tensors[DQ:] if place is not None]
    if not places:
        return autograd.backward(tensors[:DQ], options, wanted, None)
    if traced or autograd.needs_gradient(tensors):
        raise NotImplementedError(
            "dq, dk, dv and dbias cannot be passed while autograd or a tracer is recording; "
            "call backward eagerly under torch.no_grad(), or let it allocate them"
        )
    gradients = direct.backward(tensors, options, wanted, None)
    for place in places:
        torch.autograd.graph.increment_version(place)
    return gradients


def _recorded_attention(tensors: Tensors, options: Options, results: Results, axis: int | None) -> Any:
    return_lse, return_stats, out_dtype = results
    out = tensors[OUT]
    if out is not None:
        if out_dtype not in (None, out.dtype):
            raise ValueError(f"out_dtype is {out_dtype}, but out has dtype {out.dtype}")
        out_dtype = out.dtype
    outputs = autograd.attention(tensors[:OUT], options, (return_lse, return_stats, out_dtype), axis)
    if out is not None:
        if (out.shape, out.device) != (outputs[0].shape, outputs[0].device):
            found, needed = (f"{list(tensor.shape)} on {tensor.device}" for tensor in (out, outputs[0]))
            raise ValueError(f"out has shape {found}, but must be {needed}")
        outputs[0] = out.copy_(outputs[0])
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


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


def _all_plain(tensors: Tensors, traced: bool, outputs: int) -> Tensors:
    """Gives tensors that nothing is lost by reading. Those from place `outputs` on are written to."""
    return [
        None if tensor is None else _plain(OPERANDS[place], tensor, traced, place >= outputs)
        for place, tensor in enumerate(tensors)
    ]


def _plain(name: str, tensor: object, traced: bool, is_output: bool) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, as q is, not {type(tensor).__name__}")
    if _has_tangent(tensor):
        raise NotImplementedError(f"{name} has a tangent, but rapt_attn differentiates only in reverse mode")
    if traced:
        return tensor
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} must be an ordinary torch.Tensor that holds its data, not a {type(tensor).__name__}")
    if is_output and tensor.is_neg():
        raise ValueError(f"{name} is a lazily negated view; pass an ordinary tensor")
    return tensor.resolve_neg()


def _has_tangent(tensor: Tensor) -> bool:
    if forward_ad._current_level < 0:
        return False
    # A mapped tensor cannot be asked, and its tangent must not be lost.
    if not is_dynamo_compiling() and is_batchedtensor(tensor):
        return True
    return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]
