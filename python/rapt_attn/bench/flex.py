"""FlexAttention, compiled, with its block mask made beforehand."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .call import Adapter, Call
from .functions import Functions
from .inputs import Inputs
from .passes import swapped, through_autograd

_WIDEST_ELSEWHERE = 256


def load_flex() -> Adapter:
    # One forward call serves many backward calls.
    import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    return partial(_attention, import_module("torch.nn.attention.flex_attention"))


def _functions(x: Inputs) -> Functions:
    if (mask := x.mask) is not None:
        return Functions(mask_mod=lambda b, h, i, j: mask[b, 0, i, j], per_sequence=True)
    if x.case.window:
        left, right = x.case.window
        return Functions(mask_mod=lambda b, h, i, j: (i - j <= left) & (j - i <= right))
    return Functions(mask_mod=lambda b, h, i, j: j <= i) if x.case.causal else x.functions


def _attention(flex: Any, x: Inputs) -> Call | None:
    """Every case costs seconds of compilation, so it gets only those that few others take."""
    c = x.case
    if not (c.function or c.window or c.bias == "shared" or (c.d > _WIDEST_ELSEWHERE and not c.lengths)):
        return None
    score_mod, mask_mod, per_sequence = _functions(x)
    blocks = mask_mod and flex.create_block_mask(
        mask_mod, c.batch if per_sequence else None, None, c.sq, c.sk, x.device
    )

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
        modify = score_mod if bias is None else lambda score, b, h, i, j: score + bias[0, h, i, j]
        return flex.flex_attention(q, k, v, modify, blocks, enable_gqa=c.hq != c.hkv)

    torch.compiler.reset()  # After a few shapes, torch would stop compiling this function.
    return through_autograd(x, torch.compile(attend, dynamic=False), (x.q, x.k, x.v), swapped)
