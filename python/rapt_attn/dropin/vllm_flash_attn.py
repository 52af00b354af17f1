"""The interface of vLLM's fork of FlashAttention."""

from typing import Any

from torch import Tensor

from .. import attention
from ._peers import PEERS
from ._shared import packed_keys, refuse, scoring
from .flash_attn_interface import get_scheduler_metadata

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_varlen_func",
    "get_scheduler_metadata",
    "is_fa_version_supported",
]
__version__ = PEERS["vllm_flash_attn"].version


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:
    """Attention of packed queries on packed or paged keys.

    As in the peer, descales apply only to FP8 tensors, which Rapt refuses. vLLM passes them with any dtype.
    """
    if return_attn_probs:
        refuse("it here; return_softmax_lse gives the LSE", return_attn_probs=True)
    if cp_world_size != 1 or cp_rank != 0:
        raise NotImplementedError("cp_world_size must be 1 and cp_rank 0: Rapt does not support context parallelism")
    if cp_tot_seqused_k is not None:
        refuse("context parallelism", cp_tot_seqused_k=cp_tot_seqused_k)
    if softmax_scale is None and q_v is not None:
        softmax_scale = q.shape[-1] ** -0.5
    options = scoring(softmax_scale, causal, window_size, softcap) | packed_keys(cu_seqlens_k, seqused_k, block_table)
    options |= {"qv": q_v, "sinks": s_aux, "alibi_slopes": alibi_slopes, "deterministic": deterministic}
    if dropout_p:
        options["dropout"] = dropout_p
    return attention(q, k, v, cu_seqlens_q=cu_seqlens_q, out=out, return_lse=return_softmax_lse, **options)


def is_fa_version_supported(fa_version: int, device: Any = None) -> bool:
    return fa_version in (2, 3)


def fa_version_unsupported_reason(fa_version: int, device: Any = None) -> str | None:
    return None if is_fa_version_supported(fa_version) else "Rapt stands in for versions 2 and 3"
