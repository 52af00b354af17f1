"""What has to be known about torch's state, and about a call's tensors, before their memory is read."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._C._functorch import is_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._arguments import SETTINGS, Call, tensors_of

INERT, NEEDS_GRADIENT, UNUSUAL = range(3)
"""What `survey` finds. Unusual tensors have to go through `all_plain`."""

# Recent torch is removing TorchScript.
_is_jit_tracing = getattr(torch._C, "_get_tracing_state", lambda: None)


def is_traced() -> bool:
    """Whether something that sees only operators is watching, and the tensors may hold no data."""
    return bool(
        is_dynamo_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_jit_tracing()
    )


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    if is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False


def refuse_gradient(what: str, tensors: Iterable[Tensor | None]) -> None:
    if needs_gradient(tensors):
        raise NotImplementedError(
            f"{what} has no backward pass, but a tensor requires grad; call it under torch.no_grad()"
        )


def survey(arguments: Iterable[tuple[str, object]]) -> int:
    """Tells in one pass, since it runs on every call, what an eager call has to do about its tensors."""
    found, is_recording = INERT if forward_ad._current_level < 0 else UNUSUAL, is_grad_enabled()
    for name, tensor in arguments:
        if type(tensor) is Tensor:
            if tensor.is_neg():
                return UNUSUAL
            if is_recording and tensor.requires_grad:
                found, is_recording = found or NEEDS_GRADIENT, False
        elif tensor is not None and name not in SETTINGS:
            return UNUSUAL
    return found


def all_plain(call: Call, outputs: Collection[str], traced: bool) -> Call:
    """The call, with tensors that nothing is lost by reading. Those that `outputs` names are written to."""
    return {
        **call,
        **{name: _plain(name, tensor, traced, name in outputs) for name, tensor in tensors_of(call).items()},
    }


def _plain(name: str, tensor: object, traced: bool, is_output: bool) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, as the first tensor is, not {type(tensor).__name__}")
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
