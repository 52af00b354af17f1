"""FlashAttention-3's interface. `num_splits`, `pack_gqa`, `sm_margin` and the longest lengths are hints.

`s_aux` holds attention sinks, as in the builds on the Hugging Face Hub.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from .. import attention, attention_qkv, backward, merge
from ._kvcache import attend_to_cache, new_tokens
from ._shared import Options, outside_autograd, refuse, scoring

Window = tuple[int, int]

flash_attn_interface = sys.modules[__name__]
"""The Hub's builds are packages, with the operators in a module of this name."""


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention on `[B, S, H, D]`. With `return_attn_probs` it gives `(out, lse)`."""
    descales = (q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, descales)
    return attention(q, k, v, qv=qv, sinks=s_aux, deterministic=deterministic, return_lse=return_attn_probs, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[B, S, 3, H, D]`, or `[B, S, Hq + 2 * Hkv, D]` with `num_heads_q`."""
    descales = (q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, descales)
    options |= {"deterministic": deterministic, "return_lse": return_attn_probs}
    if qkv.ndim != 4:
        return attention_qkv(qkv, **options)
    if num_heads_q is None or not 0 < num_heads_q < qkv.shape[2] or (qkv.shape[2] - num_heads_q) % 2:
        raise ValueError(f"num_heads_q is {num_heads_q}, but must leave k and v equal shares of {qkv.shape[2]} heads")
    q, k, v = qkv.tensor_split((num_heads_q, (qkv.shape[2] + num_heads_q) // 2), 2)
    return attention(q, k, v, **options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention on packed `[tokens, H, D]`."""
    descales = (q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, descales)
    options |= _lengths(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    return attention(q, k, v, qv=qv, sinks=s_aux, deterministic=deterministic, return_lse=return_attn_probs, **options)


@outside_autograd
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Writes any `k` and `v` into the cache at `cache_seqlens`, and attends to it."""
    descales = (q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, window_size, attention_chunk, softcap, descales)
    options |= {"qv": qv, "sinks": s_aux, "cu_seqlens_q": cu_seqlens_q, "return_lse": return_softmax_lse}
    new = new_tokens(k, v, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, rotary_seqlens)
    cache = (cache_seqlens, cache_batch_idx, cache_leftpad, page_table)
    result = attend_to_cache(q, k_cache, v_cache, new, *cache, options)
    return _with_partial_results(*result) if return_softmax_lse else result


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges `[splits, B, S, H, D]` outputs by their `[splits, B, S, H]` LSEs."""
    merged, lse = merge(out_partial, lse_partial.mT, out_dtype=out_dtype)
    if out is not None and (out.shape, out.dtype) != (merged.shape, merged.dtype):
        found, needed = (f"{list(tensor.shape)} of {tensor.dtype}" for tensor in (out, merged))
        raise ValueError(f"out is {found}, but must be {needed}")
    return merged if out is None else out.copy_(merged), lse.mT


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    *hints: Any,
    **named_hints: Any,
) -> Tensor:
    """Gives an empty tensor, since Rapt's kernels schedule themselves."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """Gives the output, the LSE and two empty tensors."""
    descales = (q_descale, k_descale, v_descale)
    options = _options(softmax_scale, causal, (window_size_left, window_size_right), attention_chunk, softcap, descales)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_q": seqused_q}
    options |= {"qv": qv, "out": out_, "return_lse": True}
    if cu_seqlens_k is not None:
        refuse("appending to packed keys", k_new=k_new)
    new = new_tokens(k_new, v_new, rotary_cos, rotary_sin, rotary_interleaved, cu_seqlens_k_new, seqlens_rotary)
    return _with_partial_results(
        *attend_to_cache(q, k, v, new, seqused_k, kv_batch_idx, leftpad_k, page_table, options)
    )


# The peer spells `sequed` so.
@outside_autograd
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> None:
    """Writes `dq`, `dk` and `dv`."""
    options = scoring(softmax_scale, is_causal, (window_size_left, window_size_right), softcap)
    options |= _lengths(cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k) | {"dq": dq, "dk": dk, "dv": dv}
    backward(dout, q, k, v, out, lse=softmax_lse, wrt=(), deterministic=deterministic, **options)


def _options(scale: float | None, causal: bool, window: Window, chunk: int, softcap: float, descales: Any) -> Options:
    q, k, v = descales
    if q is not None or k is not None or v is not None:
        refuse("FP8", q_descale=q, k_descale=k, v_descale=v)
    options = scoring(scale, causal, window, softcap)
    if chunk > 0:
        options["chunk"] = chunk
    return options


def _lengths(cu_seqlens_q: Any, cu_seqlens_k: Any, seqused_q: Any, seqused_k: Any) -> Options:
    return {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "seqused_q": seqused_q, "seqused_k": seqused_k}


def _with_partial_results(out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
    """The peer also returns the outputs and LSEs of its splits, which are empty when it makes none."""
    return out, lse, lse.new_empty(0), lse.new_empty(0)
