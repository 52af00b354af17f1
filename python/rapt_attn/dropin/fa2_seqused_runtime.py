"""FlashRT's attention into static buffers, on `[B, S, H, D]` tensors. Its workspaces are hints."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import attention
from .._arguments import OUTPUTS, Call
from .._torch import direct, operators
from .._torch.checks import all_plain, has_unusual, is_traced

__all__ = [
    "COMPILED_HEAD_DIM_BUCKETS",
    "SPLIT_HEAD_DIMS",
    "SUPPORTED_HEAD_DIMS",
    "FA2Workspace",
    "allocate_outputs",
    "allocate_workspace",
    "forward",
    "forward_seqused_static",
    "forward_static",
    "recommended_num_splits",
]

SUPPORTED_HEAD_DIMS = COMPILED_HEAD_DIM_BUCKETS = tuple(range(8, 257, 8))
SPLIT_HEAD_DIMS: tuple[int, ...] = ()
"""Those for which the caller has to bring a workspace."""


@dataclass(frozen=True)
class FA2Workspace:
    softmax_lse_accum: Tensor
    out_accum: Tensor
    num_sms: int
    num_splits: int


def recommended_num_splits(batch: int, seqlen_q: int, seqlen_k: int, heads_q: int, head_dim: int, num_sms: int) -> int:
    """Gives 1, since Rapt splits keys by itself."""
    return 1


def allocate_workspace(q: Tensor, k: Tensor, *, num_sms: int | None = None) -> FA2Workspace | None:
    """Gives None, as the peer does for a call that needs none."""
    return None


def allocate_outputs(q: Tensor) -> tuple[Tensor, Tensor]:
    """Gives places for the output and the LSE."""
    if q.ndim != 4:
        raise ValueError(f"q has shape {list(q.shape)}, but must be [B, S, H, D]")
    batch, queries, heads, _ = q.shape
    return torch.empty_like(q), q.new_empty(batch, heads, queries, dtype=torch.float32)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    use_split_kv: bool = True,
) -> Tensor:
    """Attention into a new tensor. `use_split_kv` is a hint."""
    out: Tensor = attention(q, k, v, scale=softmax_scale, causal=causal)
    return out


def forward_static(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    out: Tensor,
    softmax_lse: Tensor,
    workspace: FA2Workspace | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Writes `out` and `softmax_lse`, and gives `out`."""
    _write({"q": q, "k": k, "v": v, "out": out, "lse": softmax_lse, "scale": softmax_scale, "causal": causal})
    if causal and q.shape[1] > k.shape[1]:
        softmax_lse[..., : q.shape[1] - k.shape[1]] = math.inf
    return out


def forward_seqused_static(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    seqused_k: Tensor,
    *,
    out: Tensor,
    softmax_lse: Tensor,
    workspace: FA2Workspace | None = None,
    softmax_scale: float | None = None,
) -> Tensor:
    """`forward_static` on each sequence's first `seqused_k` keys, which each replay of a graph reads afresh."""
    _write({"q": q, "k": k, "v": v, "out": out, "lse": softmax_lse, "scale": softmax_scale, "seqused_k": seqused_k})
    return out


def _write(call: Call) -> None:
    """Only a plan takes a place for the LSE in public, and a plan would keep the caller's tensors alive."""
    traced = is_traced()
    if traced or has_unusual(call.items()):
        call = all_plain(call, OUTPUTS, traced)
    if traced:
        call["status"] = call["q"].new_zeros(1, dtype=torch.int64)
        operators.attention_into(*operators.flat(call, operators.INTO))
    else:
        direct.attention(call, None)
        torch.autograd.graph.increment_version((call["out"], call["lse"]))
