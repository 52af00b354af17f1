"""Calls the extension on ordinary tensors, and gives it what it asks of torch."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _get_deterministic_algorithms
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _native
from .._arguments import GRADIENTS, Call, thirds

_FRAMEWORK = sys.modules[__name__]
_GUARDS: Any = torch._C._dynamo.guards


def attention(call: Call, axis: int | None) -> Any:
    """With an `axis`, the first tensor holds q, k and v."""
    return _native.attention(_FRAMEWORK, call if axis is None else call | thirds(call["q"], axis))


def backward(call: Call, wanted: Sequence[str], axis: int | None) -> Call:
    """Gives the gradient of each tensor that is `wanted`, in the place that the call has for it or in a new one."""
    call, gradients = dict(call), {}
    for name in wanted:
        if call.get(f"d{name}") is None and call[name] is not None:
            call[f"d{name}"] = torch.empty_like(call[name])
        gradients[name] = call.get(f"d{name}")
    if axis is not None:
        call |= thirds(call["q"], axis) | (thirds(call["dq"], axis, GRADIENTS[:3]) if "q" in wanted else {})
    if _get_deterministic_algorithms():
        call["deterministic"] = True
    _native.backward(_FRAMEWORK, call)
    return gradients


def allocator(like: Tensor, shape: tuple[int, ...], dtype: str) -> Callable[[], Tensor]:
    """Allocates as Inductor's code does, which skips the dispatcher and takes a third of the time.

    DLPack's allocator would give a tensor that `record_stream` silently ignores.
    """
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    device, element = like.device, getattr(torch, dtype)
    if device.type == "cpu":
        return partial(_GUARDS._empty_strided_cpu, shape, strides, element)
    on_current_gpu, current_gpu, own_gpu = _GUARDS._empty_strided_cuda, torch._C._cuda_getDevice, device.index
    if torch.cuda.device_count() == 1:
        return partial(on_current_gpu, shape, strides, element)

    def allocate() -> Any:
        if current_gpu() == own_gpu:
            return on_current_gpu(shape, strides, element)
        return torch.empty_strided(shape, strides, dtype=element, device=device)

    return allocate


def dtype_name(dtype: object) -> str | None:
    return str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else None


def export(tensor: Tensor) -> object:
    # Unlike `__dlpack__`, this accepts any GPU, current or not. Only torch before 2.10 needs it.
    return to_dlpack(tensor)


def stream(device: int) -> int:
    return torch.cuda.current_stream(device).cuda_stream


threads = torch.get_num_threads
