"""Between xFormers' three layouts and Rapt's."""

from typing import Any

import torch
from torch import Tensor

from ...._shared import Options
from .attn_bias import BIASES, AttentionBias

Bias = Tensor | AttentionBias | None


def arguments(
    query: Tensor, key: Tensor, value: Tensor, bias: Bias, scale: float | None, keeps_heads: bool = False
) -> tuple[Tensor, Tensor, Tensor, Options]:
    """The arguments of `rapt_attn.attention`. With `keeps_heads`, k and v keep the heads that they repeat."""
    rank = query.ndim
    if not (3 <= rank <= 5 and rank == key.ndim == value.ndim):
        raise ValueError(
            f"query, key and value have {rank}, {key.ndim} and {value.ndim} axes, but must all have 3, 4 or 5"
        )
    if rank == 5 and not query.shape[2] == key.shape[2] == value.shape[2]:
        raise ValueError(f"query has {query.shape[2]} groups of heads, so key and value must have as many")
    is_learnt = torch.is_grad_enabled() and (key.requires_grad or value.requires_grad)
    if rank > 3 and key.stride(-2) == value.stride(-2) == 0 and not (keeps_heads or is_learnt):
        key, value = key[..., :1, :], value[..., :1, :]
    q, k, v = (query, key, value) if rank == 4 else map(heads_joined, (query, key, value))

    options = _options(bias)
    if scale is not None:
        options["scale"] = scale
    if rank != 4 and (table := options.get("bias")) is not None and table.ndim == rank:
        options["bias"] = table[:, None] if rank == 3 else table.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    if "cu_seqlens_q" in options:
        if not len(q) == len(k) == len(v) == 1:
            raise ValueError(f"attn_bias is a {type(bias).__name__}, so query, key and value must have a batch of 1")
        if (page := options.pop("page_size", None)) is None:
            return q[0], k[0], v[0], options
        if k.shape[1] % page:
            raise ValueError(f"key has {k.shape[1]} slots, but must be whole pages of attn_bias's {page}")
        return q[0], k.view(-1, page, *k.shape[2:]), v.view(-1, page, *v.shape[2:]), options
    return q, k, v, options


def heads_joined(tensor: Tensor) -> Tensor:
    return tensor[:, :, None] if tensor.ndim == 3 else tensor.flatten(2, -2)


def rows_like(query: Tensor, out: Tensor) -> Tensor:
    return out if out.ndim == query.ndim == 4 else out.view(*query.shape[:-1], out.shape[-1])


def lse_like(query: Tensor, lse: Tensor) -> Tensor:
    return lse.view(len(query), *(query.shape[2:-1] or (1,)), query.shape[1])


def _options(bias: Any) -> Options:
    if bias is None:
        return {}
    if isinstance(bias, Tensor):
        return {"bias": bias}
    # A caller's subclass could mean anything.
    if type(bias) not in BIASES:
        raise TypeError(f"attn_bias must be a tensor, one of xFormers' own classes or None, not {type(bias).__name__}")
    options: Options = bias._band() | bias._tensors()
    return options
