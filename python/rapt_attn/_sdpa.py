"""torch's `scaled_dot_product_attention`. It uses only tensors' methods, so that importing it does not import torch."""

import math
from typing import TYPE_CHECKING, Any

from ._attention import attention

if TYPE_CHECKING:
    from torch import Tensor

    from .dropin._switch import Switch


def scaled_dot_product_attention(
    query: "Tensor",
    key: "Tensor",
    value: "Tensor",
    attn_mask: "Tensor | None" = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention`, on `[..., H, S, D]` tensors with two axes or more.

    Args:
        attn_mask: Booleans (True attends), floats to add to the scaled scores, or one of torch's `CausalBias`.
        dropout_p: The probability that a weight is dropped, in training or not.
        is_causal: Whether query `i` sees only the keys up to `i`, beside what `attn_mask` hides.
        scale: By default `1 / sqrt(D)`.
        enable_gqa: Whether the numbers of key and value heads may be any that divide the queries'.

    Raises:
        The same errors as `attention`.
    """
    options: dict[str, Any] = {"causal": True, "align": "top-left"} if is_causal else {}
    if scale is not None:
        options["scale"] = scale
    if dropout_p:
        options["dropout"] = dropout_p
    try:
        q, k, v = query.shape, key.shape, value.shape
        strides = query.stride()
        if attn_mask is not None and type(attn_mask).__name__ != "CausalBias":
            options["bias" if attn_mask.is_floating_point() else "mask"] = attn_mask
        elif attn_mask is not None:
            options |= _causal_bias(attn_mask, is_causal, q[-2], k[-2])
    except AttributeError:
        found = ", ".join(type(tensor).__name__ for tensor in (query, key, value, attn_mask))
        raise TypeError(f"query, key, value and any attn_mask must be torch tensors, not {found}") from None

    is_batched = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if not (is_batched and (q[1] == k[1] or enable_gqa)):
        return _broadcast(query, key, value, enable_gqa, options)
    if strides[1] < strides[2]:
        # As in torch, the result is laid out like the queries, so that callers can join its heads with a view.
        return attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), **options).transpose(1, 2)
    return attention(query, key, value, layout="bhsd", **options)


def replace_sdpa() -> "Switch":
    """Sends `F.scaled_dot_product_attention`, and the modules that call it, to Rapt.

    It lasts until the result's `restore()` is called or, in a `with` statement, until that ends.
    """
    from .dropin._switch import route_sdpa

    return route_sdpa()


def _causal_bias(bias: Any, is_causal: bool, queries: int, keys: int) -> dict[str, Any]:
    if is_causal:
        raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        found = f"{bias.seq_len_q} queries and {bias.seq_len_kv} keys"
        raise ValueError(f"attn_mask is a CausalBias for {found}, but the call has {queries} and {keys}")
    return {"causal": True, "align": "top-left" if bias.variant.name == "UPPER_LEFT" else "bottom-right"}


def _broadcast(query: Any, key: Any, value: Any, enable_gqa: bool, options: dict[str, Any]) -> Any:
    """Folds all the axes before the heads into one."""
    ranks = [query.ndim, key.ndim, value.ndim]
    shapes = f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
    if min(ranks) < 2:
        raise ValueError(f"{shapes}, but each must be [..., S, D]")
    rank = max(*ranks, 4)
    tensors = [tensor[(None,) * (rank - tensor.ndim)] for tensor in (query, key, value)]
    sizes = [next((x.shape[axis] for x in tensors if x.shape[axis] != 1), 1) for axis in range(rank - 2)]
    *batch, heads = sizes
    for tensor in tensors:
        own = tensor.shape[-3]
        if not _fits(tensor, batch):
            raise ValueError(f"{shapes}, but their leading axes must broadcast")
        if own not in (1, heads) and not (enable_gqa and own and heads % own == 0):
            raise ValueError(f"{shapes}, but their heads must broadcast or, with enable_gqa, divide the queries'")

    q, k, v = (_folded(tensor, batch) for tensor in tensors)
    if k.shape[1] != v.shape[1]:
        k, v = (x.repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    for name in ("mask", "bias"):
        if (table := options.get(name)) is not None:
            padded = table[(None,) * (rank - table.ndim)]
            if padded.ndim > rank or not _fits(padded, batch):
                raise ValueError(f"attn_mask has shape {list(table.shape)}, but must broadcast to the scores: {shapes}")
            options[name] = _folded(padded, [1] * len(batch) if math.prod(padded.shape[:-3]) == 1 else batch)
    out = attention(q.expand(-1, heads, -1, -1), k, v, layout="bhsd", **options)
    return out.view([*sizes, *out.shape[2:]][rank - max(ranks) :])


def _fits(tensor: Any, batch: list[int]) -> bool:
    return all(own in (1, size) for own, size in zip(tensor.shape[:-3], batch, strict=True))


def _folded(tensor: Any, batch: list[int]) -> Any:
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)
