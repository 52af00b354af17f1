"""Recognises boolean masks that lengths, causality, a window or chunks can stand for, so that no layer reads them."""

from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "_rapt_spans"


def attach_spans(mask: Tensor, local_size: int | None) -> None:
    """Notes on a `[B, 1, Sq, Sk]` mask the options of `attention` that hide exactly the same keys, if any do.

    `local_size` is that of its window or its chunks, if it may have either.
    This waits for the device, so it suits a mask that many layers will share.
    """
    if (
        not _is_recording(mask)
        and not mask.is_inference()
        and mask.numel()
        and (options := _find_spans(mask, local_size))
    ):
        setattr(mask, _ATTRIBUTE, (mask._version, options))


def spans_of(mask: Tensor, shape: tuple[int, ...]) -> dict[str, Any] | None:
    """Gives the options noted on `mask`, if they still hold for scores of this shape."""
    if _is_recording(mask) or mask.shape != shape:
        return None
    version, options = getattr(mask, _ATTRIBUTE, (None, None))
    return options if options and version == mask._version else None


def _is_recording(mask: Tensor) -> bool:
    """Whether this work may be replayed later, when the mask holds other values."""
    return torch.compiler.is_compiling() or (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def _find_spans(mask: Tensor, size: int | None) -> dict[str, Any] | None:
    queries, keys = mask.shape[2:]
    seen = mask[:, :1].any(2, keepdim=True).to(torch.uint8)
    start, used = seen.argmax(-1, keepdim=True), seen.sum(-1, keepdim=True)
    query, key = torch.arange(queries, device=mask.device)[:, None], torch.arange(keys, device=mask.device) - start
    diagonals = {"bottom-right": query + (used - queries), "top-left": query}

    patterns: list[dict[str, Any]] = [{}, {"causal": True}]
    if size:
        patterns = [
            {"causal": True, "window": (size - 1, 0)},
            {"window": (size, size)},
            {"causal": True, "chunk": size},
            *patterns,
        ]
    options: dict[str, Any]
    # Alignment matters only to a pattern that has a diagonal.
    for options in (it | {"align": align} for it in patterns for align in diagonals if it or align == "top-left"):
        visible, diagonal = (key >= 0) & (key < used), diagonals[options["align"]]
        if options.get("causal"):
            visible = visible & (key <= diagonal)
        if window := options.get("window"):
            visible = visible & (key >= diagonal - window[0]) & (key <= diagonal + window[1])
        if chunk := options.get("chunk"):
            visible = visible & (key // chunk == diagonal // chunk)
        if torch.equal(mask, visible.expand_as(mask)):
            return {"k_start": start.flatten(), "seqused_k": used.flatten()} | options
    return None
