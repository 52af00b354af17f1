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
from .._arguments import DIFFERENTIABLE, DQ, Options, Results, Tensors, thirds

_FRAMEWORK = sys.modules[__name__]
_GUARDS: Any = torch._C._dynamo.guards


def attention(tensors: Tensors, options: Options, results: Results, axis: int | None) -> Any:
    """With an `axis`, the first tensor holds q, k and v."""
    if axis is not None:
        tensors = thirds(tensors[0], axis) + tensors[3:]
    return _native.attention(_FRAMEWORK, tensors, options, results)


def backward(tensors: Tensors, options: Options, wanted: Sequence[bool], axis: int | None) -> list[Any]:
    """Gives the gradients: those that `tensors` has a place for, and new ones where they are `wanted`."""
    gradients = tensors[DQ:] or [None] * len(DIFFERENTIABLE)
    for place, primal in enumerate(DIFFERENTIABLE):
        if wanted[place] and gradients[place] is None and tensors[primal] is not None:
            gradients[place] = torch.empty_like(tensors[primal])
    tensors = tensors[:DQ] + gradients
    if axis is not None:
        tensors[:3] = thirds(tensors[0], axis)
        if gradients[0] is not None:
            tensors[DQ : DQ + 3] = thirds(gradients[0], axis)
    if _get_deterministic_algorithms():
        options = (*options[:-1], True)
    _native.backward(_FRAMEWORK, tensors, options)
    return gradients


def plan(tensors: Tensors, options: Options, results: Results) -> _native.Planned:
    return _native.Planned(_FRAMEWORK, tensors, options, results)


def allocator(like: Tensor, shape: tuple[int, ...], dtype: str) -> Callable[[], Tensor]:
    """Allocates as Inductor's code does, which skips the dispatcher and takes a third of the time.

    DLPack's allocator would give a tensor that `record_stream` silently ignores.
    """
    strides = tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
    device, element = like.device, getattr(torch, dtype)
    if device.type == "cpu":
        return partial(_GUARDS._empty_strided_cpu, shape, strides, element)
    on_current_gpu, current_gpu, own_gpu = _GUARDS._empty_strided_cuda, torch._C._cuda_getDevice, device.index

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
