"""Twins of `torch.nn.attention.varlen` and `torch.nn.attention.flex_attention`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import BlockMask, attention
from ._shared import packed_keys, refuse, scoring

__all__ = ["flex_attention", "varlen_attn", "varlen_attn_out"]

_PARTLY_HIDDEN, _VISIBLE = 1, 2


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    out: Tensor | None = None,
) -> Any:
    """Attention on packed `[tokens, H, D]` tensors. `max_q`, `max_k` and `num_splits` are hints."""
    _check_heads(query.shape[-2], key.shape[-2], enable_gqa)
    options = scoring(scale, False, window_size) | packed_keys(cu_seq_k, seqused_k, block_table)
    return_lse = return_aux is not None and return_aux.lse
    return attention(query, key, value, cu_seqlens_q=cu_seq_q, out=out, return_lse=return_lse, **options)


def varlen_attn_out(out: Tensor, *arguments: Any, **options: Any) -> Any:
    """`varlen_attn`, into `out`."""
    return varlen_attn(*arguments, **options, out=out)


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """Attention on `[B, H, S, D]` tensors. `block_mask` is torch's or Rapt's, and `kernel_options` are hints."""
    if return_aux is not None:
        if return_lse:
            raise ValueError("return_lse and return_aux were both given; pass only return_aux")
        refuse("returning each row's highest score", max_scores=return_aux.max_scores or None)
        return_lse = return_aux.lse
    if not query.ndim == key.ndim == value.ndim == 4:
        found = f"{query.ndim}, {key.ndim} and {value.ndim}"
        raise ValueError(f"query, key and value have {found} axes, but each must be [B, H, S, D]")
    _check_heads(query.shape[1], key.shape[1], enable_gqa)
    if key.shape[0] == 1 != query.shape[0]:
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    if block_mask is not None and not isinstance(block_mask, BlockMask):
        block_mask = _mask_mod(block_mask, query.shape[2], key.shape[2])

    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    result = attention(q, k, v, scale=scale, score_mod=score_mod, mask_mod=block_mask, return_lse=return_lse)
    out, lse = result if return_lse else (result, None)
    out = out.transpose(1, 2)
    if return_aux is not None:
        from torch.nn.attention.flex_attention import AuxOutput

        return out, AuxOutput(lse=lse)
    return (out, lse) if return_lse else out


def _check_heads(heads: int, kv_heads: int, enable_gqa: bool) -> None:
    if heads != kv_heads and not enable_gqa:
        raise ValueError(f"query has {heads} heads and key {kv_heads}, but they may differ only with enable_gqa=True")


def _mask_mod(blocks: Any, queries: int, keys: int) -> Callable[..., Any]:
    """The function alone is not enough: a mask that was built from lists of blocks hides those that it leaves out."""
    if tuple(blocks.seq_lengths) != (queries, keys):
        found = "{} queries and {} keys".format(*blocks.seq_lengths)
        raise ValueError(f"block_mask was made for {found}, but the call has {queries} and {keys}")
    (height, width), function = blocks.BLOCK_SIZE, blocks.mask_mod
    batch, heads, rows = blocks.kv_num_blocks.shape
    columns = -(-keys // width)
    # The lists' unused entries go to a spare column.
    states = blocks.kv_num_blocks.new_zeros(batch, heads, rows, columns + 1)
    for state, counts, indices in (
        (_PARTLY_HIDDEN, blocks.kv_num_blocks, blocks.kv_indices),
        (_VISIBLE, blocks.full_kv_num_blocks, blocks.full_kv_indices),
    ):
        if counts is not None:
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            states.scatter_(-1, torch.where(is_listed, indices, columns).clamp(0, columns).long(), state)

    def mask_mod(b: Any, h: Any, i: Any, j: Any) -> Any:
        # A mask that does not read b or h is worked out once for all of them.
        state = states[b % batch if batch > 1 else 0, h % heads if heads > 1 else 0, i // height, j // width]
        return (state == _VISIBLE) | ((state == _PARTLY_HIDDEN) & function(b, h, i, j))

    return mask_mod
