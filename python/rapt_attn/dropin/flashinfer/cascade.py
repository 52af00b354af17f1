"""Merging results over disjoint keys: `[tokens, H, D]` outputs, with their LSEs."""

from torch import Tensor

from ... import merge
from .._shared import outside_autograd
from ._call import natural_lse, peers_lse


@outside_autograd
def merge_state(v_a: Tensor, s_a: Tensor, v_b: Tensor, s_b: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = merge((v_a, v_b), (natural_lse(s_a), natural_lse(s_b)))
    return out, peers_lse(lse)


@outside_autograd
def merge_state_in_place(v: Tensor, s: Tensor, v_other: Tensor, s_other: Tensor, mask: Tensor | None = None) -> None:
    """With a `mask`, only the tokens that it marks change."""
    out, lse = merge_state(v, s, v_other, s_other)
    v.copy_(out if mask is None else out.where(mask.bool()[:, None, None], v))
    s.copy_(lse if mask is None else lse.where(mask.bool()[:, None], s))


@outside_autograd
def merge_states(v: Tensor, s: Tensor) -> tuple[Tensor, Tensor]:
    """The parts are stacked on the second axis."""
    out, lse = merge(v.unbind(1), natural_lse(s).unbind(1))
    return out, peers_lse(lse)
