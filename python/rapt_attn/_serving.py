"""What a server needs beside attention: writing to a cache, and joining partial results."""

from collections.abc import Iterable
from typing import Any, Literal

from ._frameworks import adapter_for


def append(
    k: Any,
    v: Any,
    k_new: Any,
    v_new: Any,
    *,
    layout: Literal["bshd", "bhsd"] = "bshd",
    cu_seqlens_q: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    k_start: Any = None,
    page_table: Any = None,
    page_indptr: Any = None,
    slots: Any = None,
    cos: Any = None,
    sin: Any = None,
    positions: Any = None,
    pairing: Literal["halves", "interleaved"] = "halves",
    q: Any = None,
    out: Any = None,
    status: Any = None,
) -> Any:
    """Writes new keys and values into a cache, in one launch, and gives `q` rotated, or None without `q`.

    The new tokens go to `slots`, or are the last of each sequence that the step's `attention` call will see. In that
    case `layout`, the lengths and the pages are that call's, so `seqused_k` includes the new tokens.

    Args:
        k: The cache of keys, shaped as `attention` takes it.
        v: The cache of values, or None if `k` holds them too.
        k_new: `[B, S, Hkv, D]`, or packed as `[tokens, Hkv, D]`.
        v_new: Likewise, or None without `v`.
        slots: For each new token, `page * page_size + row`; in a batched cache, `b * Sk + row`. Negative skips it.
        cos: `[positions, R / 2]` cosines of a rotary embedding, which turns the first R columns of `k_new`.
        sin: Its sines.
        positions: Each new token's row of `cos` and `sin`. With lengths, it defaults to its place in its sequence.
        pairing: Whether column `n` turns with `n + R / 2`, or `2n` with `2n + 1`.
        q: The new tokens' queries, to rotate likewise.
        out: Where to write them. It may be `q`.
        status: A `Plan.status`, so that `Plan.check` also reports this call's faults on a GPU.

    Raises:
        The same errors as `attention`, and `NotImplementedError` if autograd is recording a tensor.
    """
    lengths = [cu_seqlens_q, seqused_q, seqused_k, k_start, page_table, page_indptr]
    tensors = [k, v, k_new, v_new, *lengths, slots, cos, sin, positions, q, out, status]
    return adapter_for(type(k), "k").append(tensors, layout, pairing)


def merge(
    outs: Iterable[Any], lses: Iterable[Any], *, layout: Literal["bshd", "bhsd"] = "bshd", out_dtype: Any = None
) -> tuple[Any, Any]:
    """Gives the `(out, lse)` of attention over all the keys, from those over disjoint parts of them.

    A part whose LSE is -inf is ignored, whatever its output holds. In torch, both results are differentiable with
    respect to every part's output and LSE.

    Args:
        outs: Each part's output, or those stacked on a first axis. They may differ in dtype.
        lses: Each part's LSE, likewise.
        layout: That of the outputs.
        out_dtype: The result's; by default, that of the first part.

    Raises:
        The same errors as `attention`.
    """
    for name, parts in (("outs", outs), ("lses", lses)):
        if not hasattr(parts, "__iter__"):
            raise TypeError(f"{name} must be a sequence of tensors, or a stack of them, not {type(parts).__name__}")
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}, but both must have the same, at least 1")
    if any(part is None for part in outs + lses):
        raise TypeError("outs and lses must hold tensors, not None")
    out, lse = adapter_for(type(outs[0]), "each of outs").merge(outs, lses, layout, out_dtype)
    return out, lse
