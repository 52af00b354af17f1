"""What has to be known about torch's state, and about a call's tensors, before their memory is read."""

from collections.abc import Callable, Collection, Iterable

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._C._functorch import is_batchedtensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .._arguments import SETTINGS, Call, tensors_of

# Recent torch is removing TorchScript.
_is_jit_tracing = getattr(torch._C, "_is_tracing", bool)

TRACERS = [(_len_torch_dispatch_stack, 0), (_are_functorch_transforms_active, False), (_is_jit_tracing, False)]
"""What `is_traced` asks outside `torch.compile`, and the answers while nothing is watching."""


def is_traced() -> bool:
    """Whether something that sees only operators is watching, and the tensors may hold no data."""
    if is_dynamo_compiling():
        return True
    return any([ask() for ask, _ in TRACERS])


def _any_requires_grad(*arguments: object) -> bool:
    return any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in arguments)


# Torch's own is quicker, but old torch lacks it, and torch.compile cannot follow it.
any_requires_grad: Callable[..., bool] = getattr(torch._C, "_any_requires_grad", _any_requires_grad)


def needs_gradient(arguments: Iterable[object]) -> bool:
    return is_grad_enabled() and (_any_requires_grad if is_dynamo_compiling() else any_requires_grad)(*arguments)


def refuse_gradient(what: str, tensors: Iterable[object]) -> None:
    if needs_gradient(tensors):
        raise NotImplementedError(
            f"{what} has no backward pass, but a tensor requires grad; call it under torch.no_grad()"
        )


def has_unusual(arguments: Iterable[tuple[str, object]]) -> bool:
    """Whether an eager call's tensors have to go through `all_plain`."""
    for name, tensor in arguments:
        if tensor.is_neg() if type(tensor) is Tensor else tensor is not None and name not in SETTINGS:
            return True
    return forward_ad._current_level >= 0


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
