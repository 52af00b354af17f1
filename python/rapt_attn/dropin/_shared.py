"""Conventions that several peers have in common."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .. import append

Options = dict[str, Any]
"""Keywords of `rapt_attn.attention`."""

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
WIDEST = 512
"""The widest heads that every device takes in both passes."""
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def outside_autograd(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """`torch.no_grad()`, without its microseconds where gradients are off already."""

    @wraps(function)
    def run(*arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Result:
        if not torch.is_grad_enabled():
            return function(*arguments, **keywords)
        with torch.no_grad():
            return function(*arguments, **keywords)

    return run


def is_supported(tensor: Tensor) -> bool:
    return tensor.dtype in DTYPES and (tensor.is_cuda or tensor.is_cpu) and not tensor.is_nested


def refuse(reason: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} must be left at its default: Rapt does not support {reason}")


def scoring(scale: float | None, causal: bool, window: Sequence[int] | None, softcap: float | None = None) -> Options:
    """FlashAttention's conventions: a negative side of the window is no limit, and a cap of 0 is none.

    Options at their defaults are left out, which costs a call less.
    """
    options: Options = {} if scale is None else {"scale": scale}
    if window is not None:
        if len(window) != 2:
            raise ValueError(f"window_size is {window}, but must be a pair (left, right)")
        # Callers also pass tensors.
        left, right = int(window[0]), int(window[1])
        causal = causal or right == 0
        if left >= 0 or (right >= 0 and not causal):
            options["window"] = (left if left >= 0 else None, right if right >= 0 and not causal else None)
    if causal:
        options["causal"] = True
    if softcap:
        options["softcap"] = softcap
    return options


def packed_keys(cu_seqlens_k: Tensor | None, seqused_k: Tensor | None, page_table: Tensor | None) -> Options:
    """With pages, the peers' boundaries only give lengths."""
    if page_table is None:
        return {"cu_seqlens_k": cu_seqlens_k, "seqused_k": seqused_k}
    if seqused_k is None and cu_seqlens_k is not None:
        seqused_k = cu_seqlens_k.diff()
    return {"page_table": page_table, "seqused_k": seqused_k}


def skipping(lengths: Options, leftpad: Tensor | None) -> Options:
    """The peers' lengths count the slots that are skipped, and Rapt's do not."""
    if leftpad is None:
        return lengths
    used = lengths.get("seqused_k")
    return lengths | {"k_start": leftpad, "seqused_k": None if used is None else used - leftpad}


def places(boundaries: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each packed token's sequence, and its place there. Tokens past the end join the last sequence."""
    token = torch.arange(tokens, device=boundaries.device)
    sequence = torch.searchsorted(boundaries[1:-1].contiguous(), token, right=True)
    return sequence, token - boundaries[sequence]


def rotated(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, pairing: Any = "halves") -> Tensor:
    """Applies a rotary embedding to `[B, S, H, D]` or `[tokens, H, D]`, by appending it to a new cache."""
    cache = x.new_empty(x.shape if x.ndim == 4 else (1, *x.shape))
    if x.numel():
        slots = torch.arange(positions.numel(), device=x.device).view(positions.shape)
        append(cache, None, x, None, slots=slots, cos=cos, sin=sin, positions=positions, pairing=pairing)
    return cache.view(x.shape)
