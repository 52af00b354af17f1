"""Recognises boolean masks that only pad and hide the future, so that kernels can skip keys instead of reading them."""

from typing import Any

import torch
from torch import Tensor

_ATTRIBUTE = "_rapt_spans"


def attach_spans(mask: Tensor) -> None:
    """Notes on a `[B, 1, Sq, Sk]` mask the options of `attention` that hide exactly the same keys, if any do.

    This waits for the device, so it suits a mask that many layers will share.
    """
    if not _is_recording(mask) and not mask.is_inference() and mask.numel() and (options := _find_spans(mask)):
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


def _find_spans(mask: Tensor) -> dict[str, Any] | None:
    queries, keys = mask.shape[2:]
    query = torch.arange(queries, device=mask.device)[:, None]
    key = torch.arange(keys, device=mask.device)

    # In every pattern tried, the last query sees all of a sequence's keys.
    last_row = mask[:, :1, -1:].to(torch.uint8)
    start, used = last_row.argmax(-1, keepdim=True), last_row.sum(-1, keepdim=True)
    spans = {"k_start": start.flatten(), "seqused_k": used.flatten()}
    patterns: list[tuple[dict[str, Any], Tensor]] = [
        ({"causal": False}, used),
        ({"causal": True, "align": "bottom-right"}, used + (query + 1 - queries)),
        ({"causal": True, "align": "top-left"}, used.minimum(query + 1)),
    ]
    for options, seen in patterns:
        if torch.equal(mask, ((key >= start) & (key < start + seen)).expand_as(mask)):
            return spans | options
    return None
