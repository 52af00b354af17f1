"""The adapter for torch tensors."""

import sys
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from . import _native

_FRAMEWORK = sys.modules[__name__]
_OUT = _native.OPERANDS.index("out")
# Recent torch is removing TorchScript.
_is_jit_tracing = getattr(torch._C, "_get_tracing_state", lambda: None)


def attention(tensors: list[Any], options: tuple[Any, ...], out_dtype: object) -> Any:
    if is_dynamo_compiling():
        return torch.compiler.disable(attention)(tensors, options, out_dtype)  # type: ignore[no-untyped-call]
    if _is_jit_tracing() or _are_functorch_transforms_active() or (_len_torch_dispatch_stack() and _is_fx_tracing()):
        raise NotImplementedError(
            "rapt_attn cannot run under torch.jit.trace, torch.export, make_fx or torch.func yet; "
            "eager mode, torch.compile and CUDA graphs are supported"
        )
    out, has_duals = tensors[_OUT], forward_ad._current_level >= 0
    for tensor in tensors:
        if tensor is not None and (type(tensor) is not Tensor or tensor.requires_grad or tensor.is_neg() or has_duals):
            tensors = [_plain(name, given) for name, given in zip(_native.OPERANDS, tensors, strict=True)]
            break
    result = _native.attention(_FRAMEWORK, tensors, options, out_dtype)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return result


def _is_fx_tracing() -> bool:
    modes = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(mode) is not None for mode in (modes.PROXY, modes.FAKE))


def _plain(name: str, tensor: object) -> Tensor | None:
    """Gives a tensor whose memory holds its values and that nothing is lost by reading."""
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, as q is, not {type(tensor).__name__}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{name} must be an ordinary torch.Tensor that holds its data, not a {type(tensor).__name__}")
    tangent = forward_ad.unpack_dual(tensor).tangent  # type: ignore[no-untyped-call]
    if tangent is not None or (tensor.requires_grad and torch.is_grad_enabled()):
        raise NotImplementedError(
            f"{name} needs a gradient, which rapt_attn cannot compute yet; detach it or use torch.inference_mode()"
        )
    if name == "out" and tensor.is_neg():
        raise ValueError("out is a lazily negated view; pass an ordinary tensor")
    return tensor.resolve_neg()


def empty(like: Tensor, shape: tuple[int, ...], dtype: str | None) -> Tensor:
    # DLPack's allocator would give a tensor that `record_stream` silently ignores.
    return like.new_empty(shape) if dtype is None else like.new_empty(shape, dtype=getattr(torch, dtype))


def dtype_name(dtype: object) -> str | None:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else None


def export(tensor: Tensor) -> object:
    # Unlike `__dlpack__`, this accepts any GPU, current or not. Only torch before 2.10 needs it.
    return to_dlpack(tensor)


def stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


threads = torch.get_num_threads
