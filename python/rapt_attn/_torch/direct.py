"""Calls the extension on ordinary tensors, and gives it what it asks of torch."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from .. import _native
from .._arguments import DIFFERENTIABLE, DQ, Options, Results, Tensors, thirds

_FRAMEWORK = sys.modules[__name__]


def attention(tensors: Tensors, options: Options, results: Results, axis: int | None) -> Any:
    """With an `axis`, the first tensor holds q, k and v."""
    if axis is not None:
        tensors = thirds(tensors[0], axis) + tensors[3:]
    return _native.attention(_FRAMEWORK, tensors, options, results)


def backward(tensors: Tensors, options: Options, wanted: Sequence[bool], axis: int | None) -> list[Any]:
    """Gives the gradients: those that `tensors` has a place for, and new ones where they are `wanted`."""
    gradients = [
        torch.empty_like(tensors[primal]) if place is None and is_wanted and tensors[primal] is not None else place
        for primal, is_wanted, place in zip(DIFFERENTIABLE, wanted, tensors[DQ:], strict=True)
    ]
    tensors = tensors[:DQ] + gradients
    if axis is not None:
        tensors[:3] = thirds(tensors[0], axis)
        if gradients[0] is not None:
            tensors[DQ : DQ + 3] = thirds(gradients[0], axis)
    if torch.are_deterministic_algorithms_enabled():
        options = (*options[:-1], True)
    _native.backward(_FRAMEWORK, tensors, options)
    return gradients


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
