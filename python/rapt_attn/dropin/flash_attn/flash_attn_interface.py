"""FlashAttention-2's functions, and the operators that libraries call for each pass."""

import math
from typing import Any

import torch
from torch import Tensor

from ... import attention, attention_qkv, backward
from .._kvcache import attend_to_cache, new_tokens
from .._shared import Options, outside_autograd, packed_keys, scoring, skipping
from ._weights import signed_weights

Window = tuple[int, int]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on `[B, S, H, D]`. With `return_attn_probs` it gives `(out, lse, S_dmask)`."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return _forward(q, k, v, options, True)[:3] if return_attn_probs else attention(q, k, v, **options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[B, S, 2, H, D]`."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    k, v = _unstacked("kv", kv, 2)
    return _forward(q, k, v, options, True)[:3] if return_attn_probs else attention(q, k, v, **options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[B, S, 3, H, D]`."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    if not return_attn_probs:
        return attention_qkv(qkv, **options)
    q, k, v = _unstacked("qkv", qkv, 3)
    return _forward(q, k, v, options, True)[:3]


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed `[tokens, H, D]`. The longest lengths only size `S_dmask`."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    options |= packed_keys(cu_seqlens_k, None, block_table)
    options["cu_seqlens_q"] = cu_seqlens_q

    def run(q: Tensor, k: Tensor, v: Tensor) -> Any:
        if return_attn_probs:
            return _forward(q, k, v, options, True, (max_seqlen_q, max_seqlen_k))[:3]
        return attention(q, k, v, **options)

    if block_table is not None and torch.is_grad_enabled():
        return _Paged.apply(run, q, k, v)
    return run(q, k, v)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[tokens, 2, H, D]`."""
    k, v = _unstacked("kv", kv, 2)
    settings = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *settings, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[tokens, 3, H, D]`."""
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    options["cu_seqlens_q"] = options["cu_seqlens_k"] = cu_seqlens
    if not return_attn_probs:
        return attention_qkv(qkv, **options)
    q, k, v = _unstacked("qkv", qkv, 3)
    return _forward(q, k, v, options, True, (max_seqlen, max_seqlen))[:3]


@outside_autograd
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes any `k` and `v` into the cache at `cache_seqlens`, and attends to it. `num_splits` is a hint."""
    options = _options(0.0, softmax_scale, causal, window_size, softcap, alibi_slopes, False)
    options["return_lse"] = return_softmax_lse
    new = new_tokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    cache = (cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    result = attend_to_cache(q, k_cache, v_cache, new, *cache, options)
    return (result[0], _peers_lse(result[1])) if return_softmax_lse else result


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
) -> tuple[Tensor, ...]:
    """Gives `(out, lse, S_dmask, rng_state)`."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False)
    return _forward(q, k, v, options, return_softmax)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, ...]:
    """Rows outside every sequence are always zeroed, whatever `zero_tensors` says."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, False)
    options |= skipping(packed_keys(cu_seqlens_k, seqused_k, block_table), leftpad_k)
    options["cu_seqlens_q"] = cu_seqlens_q
    return _forward(q, k, v, options, return_softmax, (max_seqlen_q, max_seqlen_k))


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    rng_state: Tensor | None = None,
) -> None:
    """Writes `dq`, `dk` and `dv`."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    _backward((dout, q, k, v, out), softmax_lse, rng_state, options | {"dq": dq, "dk": dk, "dv": dv})


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """Writes `dq`, `dk` and `dv`."""
    window = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window, softcap, alibi_slopes, deterministic)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "dq": dq, "dk": dk, "dv": dv}
    _backward((dout, q, k, v, out), softmax_lse, rng_state, options)


_wrapped_flash_attn_forward, _wrapped_flash_attn_varlen_forward = _flash_attn_forward, _flash_attn_varlen_forward
_wrapped_flash_attn_backward, _wrapped_flash_attn_varlen_backward = _flash_attn_backward, _flash_attn_varlen_backward
USE_TRITON_ROCM = False


class _Paged(torch.autograd.Function):
    """As in the peer, a paged call may be recorded, and fails only if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, run: Any, *qkv: Tensor) -> Any:
        return run(*qkv)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError("a call with block_table has no backward pass")


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys of `S_dmask` are scaled by one maximum, which here is all of them."""
    return 2**30


def _options(
    dropout: float,
    scale: float | None,
    causal: bool,
    window: Window,
    softcap: float,
    slopes: Tensor | None,
    deterministic: bool,
) -> Options:
    options = scoring(scale, causal, window, softcap)
    if dropout:
        options["dropout"] = dropout
    if slopes is not None:
        options["alibi_slopes"] = slopes
    if deterministic:
        options["deterministic"] = True
    return options


def _unstacked(name: str, stack: Tensor, parts: int) -> tuple[Tensor, ...]:
    if stack.ndim < 3 or stack.shape[-3] != parts:
        raise ValueError(f"{name} has shape {list(stack.shape)}, but must be [..., {parts}, H, D]")
    return stack.unbind(-3)


def _peers_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 gives +inf in a row that sees no key."""
    return lse.nan_to_num(math.nan, math.inf, math.inf)


def _forward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, has_weights: bool, longest: Window | None = None
) -> tuple[Tensor, ...]:
    weights = q.new_empty(0)
    if "dropout" in options:
        state = torch.randint(2**63 - 1, (2,), device=q.device)
        options["seed"] = state[0]
    else:
        state = q.new_empty(2, dtype=torch.int64)
    out, lse = attention(q, k, v, return_lse=True, **options)
    if has_weights and "dropout" in options:
        weights = signed_weights(q, k, options, longest or (q.shape[1], k.shape[1]))
    return out, _peers_lse(lse), weights, state


@outside_autograd
def _backward(tensors: tuple[Tensor, ...], lse: Tensor, state: Tensor | None, options: Options) -> None:
    if "dropout" in options:
        if state is None:
            raise ValueError("rng_state is missing; with dropout, it must be what the forward operator returned")
        options["seed"] = state[0]
    backward(*tensors, lse=lse.nan_to_num(math.nan, -math.inf, -math.inf), wrt=(), **options)
