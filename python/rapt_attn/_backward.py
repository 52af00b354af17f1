"""The backward pass, for callers without autograd."""

from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from ._arguments import sides
from ._frameworks import adapter_for

_NAMES = ("q", "k", "v", "bias", "sinks")


class Gradients(NamedTuple):
    """Each is None unless it was asked for."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any


class GradientsWithSinks(NamedTuple):
    """`Gradients`, of a call that has sinks."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any
    dsinks: Any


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
    dsinks: Any = None,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    align: Literal["bottom-right", "top-left"] = "bottom-right",
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    mask: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    k_start: Any = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """Computes the gradients of a call of `attention`, whose inputs and options must be passed again unchanged.

    Args:
        dout: The gradient with respect to `out`, with any strides.
        out: What `attention` returned.
        stats: What it returned for `return_stats=True`.
        lse: What it returned for `return_lse=True`. It can stand in for `stats`, but is inaccurate on huge scores.
        dlse: The gradient with respect to the LSE.
        wrt: Which of `"q"`, `"k"`, `"v"`, `"bias"` and `"sinks"` to compute gradients for.
        dq: Where to write q's gradient, which is then computed whatever `wrt` says; q's dtype or float32.
        dk: Likewise, for k.
        dv: Likewise, for v.
        dbias: Likewise, for the bias, summed over the axes along which that is broadcast.
        dsinks: Likewise, for the sinks.
        seed: With dropout, the seed that `attention` was given.

    Returns:
        The named tuple `(dq, dk, dv, dbias)`, which has `dsinks` at its end if the call has sinks.

    Raises:
        The same errors as `attention`.
    """
    if isinstance(wrt, str) or not isinstance(wrt, Collection):
        raise TypeError(f'wrt must be a collection of names, such as ("q", "k"), not {type(wrt).__name__}')
    for name in wrt:
        if name not in _NAMES:
            raise ValueError(f"wrt holds {name!r}, but may hold only 'q', 'k', 'v', 'bias' and 'sinks'")
    for name, tensor in (("bias", bias), ("sinks", sinks)):
        if name in wrt and tensor is None:
            raise ValueError(f"wrt holds {name!r}, but the call has no {name}")

    inputs = [q, k, v, mask, bias, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, k_start, seed, None, None, None]
    tensors = [*inputs, alibi_slopes, sinks, out, lse, stats, dout, dlse, dq, dk, dv, dbias, dsinks]
    options = (layout, scale, causal, align, dropout, *sides(window), chunk, softcap, batch_invariant, deterministic)
    gradients = adapter_for(type(q)).backward(tensors, options, [name in wrt for name in _NAMES])
    return Gradients(*gradients[:-1]) if sinks is None else GradientsWithSinks(*gradients)
