"""FlashAttention's call that appends to a cache and then attends to it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import append, attention
from ._shared import Options, places, rotated, skipping


@dataclass
class NewTokens:
    k: Tensor
    v: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    is_interleaved: bool
    boundaries: Tensor | None = None
    first_positions: Tensor | None = None


def new_tokens(k: Tensor | None, v: Tensor | None, cos: Tensor | None, sin: Tensor | None, *others: Any) -> Any:
    """A `NewTokens`, or None without `k`."""
    if k is not None:
        return NewTokens(k, v, cos, sin, *others)
    if v is not None or cos is not None or sin is not None:
        raise ValueError("v, rotary_cos and rotary_sin describe new tokens, so they need k")
    return None


def attend_to_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    new: NewTokens | None,
    cached: Tensor | int | None,
    rows: Tensor | None,
    leftpad: Tensor | None,
    page_table: Tensor | None,
    options: Options,
) -> Any:
    """`cached` is where each sequence's old tokens end, and `rows` is its entry of the cache or of the table."""
    if isinstance(cached, int):
        boundaries = options.get("cu_seqlens_q")
        batch = len(q) if boundaries is None else len(boundaries) - 1
        cached = torch.full((batch,), cached, dtype=torch.int32, device=q.device)
    if rows is not None:
        # A batched cache is a paged one with one page for each sequence.
        page_table = rows[:, None] if page_table is None else page_table[rows]
    if new is None:
        return attention(q, k_cache, v_cache, **options, **skipping(_keys(cached, page_table), leftpad))
    if cached is None:
        raise ValueError("cache_seqlens is missing; it has to say where the new k and v go")

    added = new.k.shape[1] if new.boundaries is None else new.boundaries.diff()
    keys = skipping(_keys(cached + added, page_table), leftpad)
    writing: Options = keys | {"cu_seqlens_q": new.boundaries, "cos": new.cos, "sin": new.sin}
    if new.cos is not None and new.sin is not None:
        writing["pairing"] = "interleaved" if new.is_interleaved else "halves"
        first = cached if new.first_positions is None else new.first_positions
        if leftpad is not None or new.first_positions is not None:
            writing["positions"] = _positions(new.k, new.boundaries, first, 1)
        # Without a band, every query is at the first new token's position.
        step = int("causal" in options or "window" in options or "chunk" in options)
        boundaries = options.get("cu_seqlens_q")
        is_alike = boundaries is new.boundaries and q.shape[:-2] == new.k.shape[:-2]
        if is_alike and (step or (boundaries is None and q.shape[1] == 1)):
            writing["q"] = q
        else:
            q = rotated(q, new.cos, new.sin, _positions(q, boundaries, first, step), writing["pairing"])
    turned = append(k_cache, v_cache, new.k, new.v, **writing)
    return attention(q if turned is None else turned, k_cache, v_cache, **options, **keys)


def _keys(lengths: Tensor | None, page_table: Tensor | None) -> Options:
    return {"seqused_k": lengths, "page_table": page_table}


def _positions(x: Tensor, boundaries: Tensor | None, first: Tensor, step: int) -> Tensor:
    if boundaries is None:
        return first[:, None] + step * torch.arange(x.shape[1], device=x.device)
    sequence, place = places(boundaries, len(x))
    # Tokens that belong to no sequence must not point outside the tables.
    return first[sequence] + step * place.where(place < boundaries.diff()[sequence], 0)
