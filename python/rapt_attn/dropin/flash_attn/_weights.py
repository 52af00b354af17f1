"""`S_dmask`, the matrix of weights that FlashAttention-2 returns so that its dropout can be tested."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ... import attention
from .._shared import Options, outside_autograd, places, refuse

_ROUNDING = 128


@outside_autograd
def signed_weights(q: Tensor, k: Tensor, options: Options, longest: tuple[int, int]) -> Tensor:
    """`[B, H, Sq, Sk]` weights over their row's greatest, negated where dropped, with both lengths rounded up."""
    refuse("returning the weights", block_table=options.get("page_table"), leftpad_k=options.get("k_start"))
    queries, keys = (-(-int(length) // _ROUNDING) * _ROUNDING for length in longest)
    weights = _weights(q, k, keys, options | {"dropout": 0.0, "seed": None})
    # Equal scores keep any weight from vanishing, so a zero is one that was dropped.
    is_kept = _weights(torch.zeros_like(q), k, keys, options | {"alibi_slopes": None}) != 0
    weights /= weights.amax(-1, keepdim=True).clamp_min(torch.finfo(weights.dtype).tiny)
    weights = weights.where(is_kept, -weights).to(q.dtype)

    boundaries = options.get("cu_seqlens_q")
    if boundaries is None:
        return pad(weights.transpose(1, 2), (0, 0, 0, queries - q.shape[1]))
    rows = boundaries[:-1, None] + torch.arange(queries, device=q.device)
    return pad(weights, (0, 0, 0, 0, 0, 1))[rows.where(rows < boundaries[1:, None], len(q))].transpose(1, 2)


def _weights(q: Tensor, k: Tensor, keys: int, options: Options) -> Tensor:
    """With columns of the identity matrix as the values, the output is the weights."""
    boundaries, width = options.get("cu_seqlens_k"), k.shape[-1]
    place = torch.arange(k.shape[1], device=k.device) if boundaries is None else places(boundaries, len(k))[1]
    parts = []
    for columns in torch.arange(keys + -keys % width, device=k.device).view(-1, width):
        identity = (place[:, None, None] == columns).to(k.dtype).expand_as(k)
        parts.append(attention(q, k, identity, out_dtype=torch.float32, **options))
    return torch.cat(parts, -1)[..., :keys]
