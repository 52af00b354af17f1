"""The backward pass, for callers without autograd."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from ._frameworks import adapter_for

_NAMES = ("q", "k", "v", "bias")


class Gradients(NamedTuple):
    """Each is None unless it was asked for."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any


def backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    stats: Any = None,
    *,
    lse: Any = None,
    dlse: Any = None,
    wrt: Collection[str] = ("q", "k", "v"),
    dq: Any = None,
    dk: Any = None,
    dv: Any = None,
    dbias: Any = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    align: Literal["bottom-right", "top-left"] = "bottom-right",
    mask: Any = None,
    bias: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    k_start: Any = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
) -> Gradients:
    """Computes the gradients of a call of `attention`, whose inputs and options must be passed again unchanged.

    Args:
        dout: The gradient with respect to `out`, with any strides.
        out: What `attention` returned.
        stats: What it returned for `return_stats=True`.
        lse: What it returned for `return_lse=True`. It can stand in for `stats`, but is inaccurate on huge scores.
        dlse: The gradient with respect to the LSE.
        wrt: Which of `"q"`, `"k"`, `"v"` and `"bias"` to compute gradients for.
        dq: Where to write q's gradient, which is then computed whatever `wrt` says; q's dtype or float32.
        dk: Likewise, for k.
        dv: Likewise, for v.
        dbias: Likewise, for the bias, summed over the axes along which that is broadcast.
        seed: With dropout, the seed that `attention` was given.

    Raises:
        The same errors as `attention`.
    """
    if isinstance(wrt, str) or not isinstance(wrt, Collection):
        raise TypeError(f'wrt must be a collection of names, such as ("q", "k"), not {type(wrt).__name__}')
    for name in wrt:
        if name not in _NAMES:
            raise ValueError(f"wrt holds {name!r}, but may hold only 'q', 'k', 'v' and 'bias'")
    if "bias" in wrt and bias is None:
        raise ValueError("wrt holds 'bias', but the call has no bias")

    inputs = [q, k, v, mask, bias, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, k_start, seed, None, None, None]
    tensors = [*inputs, out, lse, stats, dout, dlse, dq, dk, dv, dbias]
    options = (layout, scale, causal, align, dropout, batch_invariant, deterministic)
    return Gradients(*adapter_for(type(q)).backward(tensors, options, [name in wrt for name in _NAMES]))
