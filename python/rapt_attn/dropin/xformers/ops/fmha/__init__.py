"""Attention on `[B, M, K]`, `[B, M, H, K]` or `[B, M, G, H, K]` tensors. `op` is a hint."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..... import attention, backward, merge
from ...._shared import outside_autograd, refuse
from . import attn_bias
from ._layout import Bias, arguments, heads_joined, lse_like, rows_like
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask
from .common import AttentionBwOpBase, AttentionFwOpBase, AttentionOp, AttentionOpBase, Inputs

__all__ = [
    "ALL_BW_OPS",
    "ALL_FW_OPS",
    "AttentionBias",
    "AttentionBwOpBase",
    "AttentionFwOpBase",
    "AttentionOp",
    "AttentionOpBase",
    "BlockDiagonalMask",
    "Inputs",
    "LowerTriangularMask",
    "MemoryEfficientAttentionCkOp",
    "MemoryEfficientAttentionCutlassFwdFlashBwOp",
    "MemoryEfficientAttentionCutlassOp",
    "MemoryEfficientAttentionFlashAttentionOp",
    "MemoryEfficientAttentionSplitKCkOp",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_backward",
    "memory_efficient_attention_forward",
    "memory_efficient_attention_forward_requires_grad",
    "memory_efficient_attention_partial",
    "merge_attentions",
]

# Each of the peer's back ends is Rapt.
ck = ck_splitk = cutlass = flash = flash3 = triton_splitk = SimpleNamespace(
    FwOp=AttentionFwOpBase, BwOp=AttentionBwOpBase
)
ALL_FW_OPS, ALL_BW_OPS = [AttentionFwOpBase], [AttentionBwOpBase]
MemoryEfficientAttentionCutlassOp = (AttentionFwOpBase, AttentionBwOpBase)
MemoryEfficientAttentionCutlassFwdFlashBwOp = MemoryEfficientAttentionFlashAttentionOp = (
    MemoryEfficientAttentionCutlassOp
)
MemoryEfficientAttentionCkOp = MemoryEfficientAttentionSplitKCkOp = MemoryEfficientAttentionCutlassOp


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`attn_bias` is added to the scaled scores, and `p` is dropout's probability."""
    q, k, v, options = arguments(query, key, value, attn_bias, scale)
    if p:
        options["dropout"] = p
    return rows_like(query, attention(q, k, v, out_dtype=output_dtype, **options))


@outside_autograd
def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """`memory_efficient_attention`, outside autograd."""
    return memory_efficient_attention(query, key, value, attn_bias, p, scale, output_dtype=output_dtype)


@outside_autograd
def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives the output and the LSE that `memory_efficient_attention_backward` takes."""
    return memory_efficient_attention_partial(
        query, key, value, attn_bias, p, scale, output_dtype=output_dtype or query.dtype
    )


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Gives an output, by default in float32, and an LSE for `merge_attentions`."""
    _refuse_dropout(p)
    q, k, v, options = arguments(query, key, value, attn_bias, scale)
    out, lse = attention(q, k, v, out_dtype=output_dtype or torch.float32, return_lse=True, **options)
    return rows_like(query, out), lse_like(query, lse)


@outside_autograd
def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the gradients of `query`, `key` and `value`."""
    _refuse_dropout(p)
    q, k, v, options = arguments(query, key, value, attn_bias, scale, keeps_heads=True)
    dout, out, lse = heads_joined(grad), heads_joined(output), lse.flatten(1, -2)
    if q.ndim == 3:
        dout, out, lse = dout[0], out[0], lse[0]
    dq, dk, dv, _ = backward(dout, q, k, v, out, lse=lse, **options)
    return dq.reshape(query.shape), dk.reshape(key.shape), dv.reshape(value.shape)


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Joins results over disjoint keys, which are in sequences or stacked on a first axis."""
    out, lse = merge(map(heads_joined, attn_split), (lse.flatten(1, -2) for lse in lse_split), out_dtype=output_dtype)
    return rows_like(attn_split[0], out), lse_like(attn_split[0], lse) if write_lse else None


def _refuse_dropout(p: float) -> None:
    refuse("dropout here, nor does the peer; call memory_efficient_attention", p=p or None)
