"""What FlashInfer's single and batched calls share."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import attention
from .._shared import Options, outside_autograd, places, rotated, scoring

_ENCODINGS = ("NONE", "ROPE_LLAMA", "ALIBI")


@dataclass
class Settings:
    """How scores are made, under the peer's names."""

    causal: bool = False
    pos_encoding_mode: str = "NONE"
    window_left: int = -1
    logits_soft_cap: float | None = None
    sm_scale: float | None = None
    rope_scale: float | None = None
    rope_theta: float | None = None

    def __post_init__(self) -> None:
        if self.pos_encoding_mode not in _ENCODINGS:
            raise ValueError(f"pos_encoding_mode is {self.pos_encoding_mode!r}, but must be one of {_ENCODINGS}")
        if self.pos_encoding_mode == "ALIBI" and self.logits_soft_cap:
            raise NotImplementedError("logits_soft_cap cannot be combined with pos_encoding_mode='ALIBI'")


@outside_autograd
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    settings: Settings,
    options: Options,
    scales: tuple[Any, Any, Any],
    return_lse: bool,
    lse: Tensor | None = None,
) -> Any:
    """q is packed, and the keys are packed or paged with heads after tokens, or all three are a batch of one."""
    q_scale, k_scale, v_scale = scales
    scale = settings.sm_scale
    if q_scale is not None or k_scale is not None:
        factors = (q.shape[-1] ** -0.5 if scale is None else scale, q_scale, k_scale)
        scale = math.prod(float(factor) for factor in factors if factor is not None)
    # A custom mask stands in for the causal one.
    causal = settings.causal and options.get("mask") is None and options.get("mask_mod") is None
    options = options | scoring(scale, causal, (settings.window_left, -1), settings.logits_soft_cap)
    if settings.pos_encoding_mode == "ALIBI":
        options["score_mod"] = _alibi(q.shape[-2], q.device)
    elif settings.pos_encoding_mode == "ROPE_LLAMA":
        q, k, v = _turn(q, k, v, settings, options)

    result = attention(q, k, v, return_lse=return_lse, **options)
    out = result[0] if return_lse else result
    if v_scale is not None and (isinstance(v_scale, Tensor) or v_scale != 1):
        out *= v_scale
    if q.ndim == 4:
        return (out[0], peers_lse(result[1][0])) if return_lse else out[0]
    return (out, peers_lse(result[1], lse)) if return_lse else out


def tokens_first(kv_layout: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    if kv_layout not in ("NHD", "HND"):
        raise ValueError(f"kv_layout is {kv_layout!r}, but must be 'NHD' or 'HND'")
    return (k, v) if kv_layout == "NHD" else (k.transpose(-3, -2), v.transpose(-3, -2))


def unpacked(bits: Tensor) -> Tensor:
    """Each byte's lowest bit comes first."""
    return (bits.reshape(-1, 1) >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1).flatten().bool()


def peers_lse(lse: Tensor, place: Tensor | None = None) -> Tensor:
    shape = lse.shape[::-1]
    if place is not None and (place.shape, place.dtype) != (shape, lse.dtype):
        raise ValueError(f"lse is {list(place.shape)} of {place.dtype}, but must be {list(shape)} of {lse.dtype}")
    return torch.div(lse.T, math.log(2), out=lse.new_empty(shape) if place is None else place)


def natural_lse(lse: Tensor) -> Tensor:
    return lse.transpose(0, -1) * math.log(2)


def _alibi(heads: int, device: torch.device) -> Callable[..., Any]:
    """The slopes of Press et al.'s ALiBi, on a distance that has a sign and counts from the top left."""
    whole, head = 1 << heads.bit_length() - 1, torch.arange(heads, device=device)
    slopes = torch.exp2(-8 / whole * torch.where(head < whole, head + 1, head - whole + 0.5))
    return lambda score, b, h, i, j: score + slopes[h] * (j - i)


def _turn(q: Tensor, k: Tensor, v: Tensor, settings: Settings, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    """Rotates copies of the queries and the keys. Pages are gathered, and `options` gets their new table."""
    if q.ndim == 4:
        of_k = torch.arange(k.shape[1], device=q.device)
        of_q = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)
        return _turned(q, of_q, settings), _turned(k, of_k, settings), v

    if (table := options.get("page_table")) is None:
        lengths, (_, of_k) = options["cu_seqlens_k"].diff(), places(options["cu_seqlens_k"], len(k))
    else:
        # Sequences may share a page, and entries that are not in use may hold anything.
        pages = table.clamp(0, len(k) - 1)
        k, v, options["page_table"] = k[pages], v[pages], torch.arange(len(table), device=q.device)
        lengths, (_, of_k) = options["seqused_k"], places(options["page_indptr"] * k.shape[1], len(k) * k.shape[1])
    sequence, place = places(options["cu_seqlens_q"], len(q))
    of_q = place + (lengths - options["cu_seqlens_q"].diff())[sequence]
    return _turned(q, of_q, settings), _turned(k, of_k, settings), v


def _turned(x: Tensor, positions: Tensor, settings: Settings) -> Tensor:
    exponents = torch.arange(0, x.shape[-1], 2, dtype=torch.float32, device=x.device) / x.shape[-1]
    angles = positions[:, None] * ((settings.rope_theta or 1e4) ** -exponents / (settings.rope_scale or 1.0))
    return rotated(x, angles.cos(), angles.sin(), torch.arange(len(angles), device=x.device).view(x.shape[:-2]))
