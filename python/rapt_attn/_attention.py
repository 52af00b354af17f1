"""The forward pass, which hands its arguments to the adapter for q's framework."""

import sys
from typing import TYPE_CHECKING, Any, TypeVar

from ._arguments import ATTENTION, AttentionOptions, refuse_others, taking, translate
from ._frameworks import SHORTCUTS, adapter_for

if TYPE_CHECKING:
    from typing_extensions import Unpack

Tensor = TypeVar("Tensor")


@taking(AttentionOptions)
def attention(q: Tensor, k: Tensor, v: Tensor, **options: "Unpack[AttentionOptions]") -> Any:
    """Computes `softmax(scale * q @ k.T + bias) @ v` without storing the scores.

    All tensors are torch tensors on one device, or all are NumPy arrays, with any strides. The same kind comes back.
    In torch, `out` and `lse` are differentiable with respect to q, k, v, bias, sinks and what `score_mod` captures.

    Args:
        q: Queries, `[B, Sq, Hq, D]`, or `[tokens, Hq, D]` with `cu_seqlens_q`.
        k: Keys, `[B, Sk, Hkv, D]`, or `[tokens, Hkv, D]` with `cu_seqlens_k`. `Hkv` divides `Hq`.
        v: Values, shaped like `k` but for their width.
        layout: `"bhsd"` if heads come before tokens.
        scale: What scores are multiplied by; by default `1 / sqrt(D)`, or `1 / sqrt(D + Dv)` with `qv`.
        causal: Whether keys past the diagonal are hidden.
        align: Where each sequence's diagonal ends, or starts, when its queries and keys differ in number.
        window: How many keys before the diagonal are visible, and how many past it; None is no limit.
        chunk: Cuts the keys into chunks of this size, and hides all but the one that holds the diagonal.
        mask: Booleans that broadcast to `[B, Hq, Sq, Sk]`; True attends.
        bias: Floats that broadcast to `[B, Hq, Sq, Sk]`, added to the scaled scores.
        softcap: Turns each scaled score into `softcap * tanh(score / softcap)`, before anything is added.
        alibi_slopes: `[Hq]` or `[B, Hq]` floats, by which a score falls for each key between it and the diagonal.
        sinks: `[Hq]` unscaled logits, which join each row's softmax and LSE, and have no value.
        score_mod: Replaces each score, after the bias, with `score_mod(score, b, h, i, j)`. It is traced on every call.
        mask_mod: Hides the keys for which `mask_mod(b, h, i, j)` is false. It may be a `block_mask`.
        dropout: The probability that a weight is dropped; the others are scaled up to match.
        seed: Decides which: an int, or one int64 on q's device. By default it is drawn from the framework's generator.
        cu_seqlens_q: `[B + 1]` boundaries of the sequences packed in `q`.
        cu_seqlens_k: `[B + 1]` boundaries of the sequences packed in `k` and `v`.
        seqused_q: `[B]` numbers of queries in use.
        seqused_k: `[B]` numbers of keys in use, counted from each sequence's first.
        k_start: `[B]` slots of each sequence's first key.
        qv: A second part of the queries, shaped like the result, which adds `qv @ v.T` to `q @ k.T`.
        page_table: `[B, entries]` pages of each sequence. `k` and `v` are then `[pages, page, Hkv, D]`.
        page_indptr: `[B + 1]` boundaries of each sequence's pages in a `page_table` that has one axis.
        batch_invariant: Whether a row must have the same bits alone, in any batch, in chunks and in pages.
        deterministic: Whether gradients must have the same bits in every run. The forward pass always does.
        out: Where to write the result.
        out_dtype: The result's type: that of `q`, or float32.
        return_lse: Whether to return `(out, lse)`, with each row's float32 log-sum-exp.
        return_stats: Whether to return, last, the statistics that `backward` needs.

    Raises:
        TypeError: An argument has the wrong type, or a function does something that cannot be traced.
        ValueError: An argument has the wrong value, shape, dtype or device.
        NotImplementedError: An option not listed here is set, or the device has no kernel for the call.
        RuntimeError: The driver or the device failed.
    """
    torch = sys.modules.get("torch")
    shortcut = None if torch is None or torch.compiler.is_dynamo_compiling() else SHORTCUTS.get(type(q))
    if shortcut is not None and (result := shortcut(q, k, v, options)) is not None:
        return result
    refuse_others("attention", options, ATTENTION)
    call, adapter = {"q": q, "k": k, "v": v, **options}, adapter_for(type(q))
    translate(call, adapter)
    return adapter.attention(call, None)


@taking(AttentionOptions)
def attention_qkv(qkv: Any, *, axis: int = -3, **options: "Unpack[AttentionOptions]") -> Any:
    """`attention` on q, k and v that are stacked in one tensor, whose gradient is then written in one piece.

    Args:
        qkv: Such as `[B, S, 3, H, D]`, or `[tokens, 3, H, D]` with `cu_seqlens_q` and `cu_seqlens_k`.
        axis: The axis of size 3. The others are as `attention` expects them.
        options: Those of `attention`.
    """
    if axis is None:
        raise TypeError("axis must be an int, not None")
    refuse_others("attention_qkv", options, ATTENTION)
    call, adapter = {"q": qkv, "k": None, "v": None, **options}, adapter_for(type(qkv), "qkv")
    translate(call, adapter)
    return adapter.attention(call, axis)
