"""Typical score and mask functions, written as for FlexAttention. Contenders and the reference share them."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

_CAP = 30.0
_DOCUMENTS = 8
_IMAGE_WIDTH, _RADIUS = 64, 6
_REACH, _DILATION = 512, 4
_SAMPLED_ROWS = 257


class Functions(NamedTuple):
    """`per_sequence` says whether the mask differs from one sequence to the next."""

    score_mod: Callable[..., Any] | None = None
    mask_mod: Callable[..., Any] | None = None
    per_sequence: bool = False


class Sizes(NamedTuple):
    batch: int
    heads: int
    tokens: int


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(4)


def _relative(sizes: Sizes, device: str) -> Functions:
    """A bias for each head and distance. In float32, FlexAttention's default tiles would not fit in shared memory."""
    middle = sizes.tokens - 1
    table = torch.randn(sizes.heads, 2 * middle + 1, generator=_generator()).to(device, torch.bfloat16)
    return Functions(score_mod=lambda score, b, h, i, j: score + table[h, i - j + middle])


def _prefix(sizes: Sizes, device: str) -> Functions:
    """Causal, but for a prompt that all tokens see."""
    prompts = torch.randint(sizes.tokens // 8, sizes.tokens // 2, (sizes.batch,), generator=_generator()).to(device)
    return Functions(mask_mod=lambda b, h, i, j: (j < prompts[b]) | (j <= i), per_sequence=True)


def _document(sizes: Sizes, device: str) -> Functions:
    """Causal inside each of the documents that a sequence is made of."""
    starts = torch.randint(sizes.tokens, (sizes.batch, _DOCUMENTS - 1, 1), generator=_generator())
    document = (torch.arange(sizes.tokens) >= starts).sum(1).to(device, torch.int32)
    return Functions(mask_mod=lambda b, h, i, j: (document[b, i] == document[b, j]) & (j <= i), per_sequence=True)


def _neighbourhood(sizes: Sizes, device: str) -> Functions:
    """A square of an image around each pixel, moved inward at the edges."""
    last_row = max(_RADIUS, (sizes.tokens - 1) // _IMAGE_WIDTH - _RADIUS)

    def is_near(b: Any, h: Any, i: Any, j: Any) -> Any:
        row = (i // _IMAGE_WIDTH).clamp(_RADIUS, last_row)
        column = (i % _IMAGE_WIDTH).clamp(_RADIUS, _IMAGE_WIDTH - 1 - _RADIUS)
        return ((row - j // _IMAGE_WIDTH).abs() <= _RADIUS) & ((column - j % _IMAGE_WIDTH).abs() <= _RADIUS)

    return Functions(mask_mod=is_near)


def _softcap(sizes: Sizes, device: str) -> Functions:
    """Causal, with capped scores."""
    return Functions(lambda score, b, h, i, j: _CAP * torch.tanh(score / _CAP), lambda b, h, i, j: j <= i)


def _dilated(sizes: Sizes, device: str) -> Functions:
    """Every few keys of a window."""
    return Functions(mask_mod=lambda b, h, i, j: (torch.abs(i - j) <= _REACH) & (torch.abs(i - j) % _DILATION == 0))


FUNCTIONS = {
    "relative": _relative,
    "prefix": _prefix,
    "document": _document,
    "neighbourhood": _neighbourhood,
    "softcap": _softcap,
    "dilated": _dilated,
}


@cache
def share_kept(name: str, sizes: Sizes) -> float:
    """The share of scores that the mask keeps, from evenly spaced rows."""
    if not (mask_mod := FUNCTIONS[name](sizes, "cpu").mask_mod):
        return 1.0
    rows = torch.linspace(0, sizes.tokens - 1, _SAMPLED_ROWS).long()
    kept = mask_mod(torch.arange(sizes.batch)[:, None, None], 0, rows[:, None], torch.arange(sizes.tokens))
    return float(kept.float().mean())
