"""Times either pass of a differentiable function."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from .call import Call
from .inputs import Inputs
from .reference import Gradients, Output


def unchanged(t: Tensor) -> Tensor:
    return t


def swapped(t: Tensor) -> Tensor:
    return t.transpose(1, 2)


def through_autograd(
    x: Inputs, attend: Callable[..., Tensor], tensors: Iterable[Tensor], view: Callable[[Tensor], Tensor] = unchanged
) -> Call:
    """Times the case's pass of `attend(q, k, v[, bias])`. `view` turns our order of axes into its own, and back."""
    # Autograd functions keep the LSE only for inputs that need a gradient.
    leaves = [view(t).detach().requires_grad_(x.case.training) for t in tensors]
    if x.bias is not None:
        leaves.append(x.bias.detach().requires_grad_(x.case.learns_bias and x.case.training))
    if x.case.timed == "forward":
        return Call(partial(attend, *leaves), lambda out: Output(view(out)))

    wanted, dout = [leaf for leaf in leaves if leaf.requires_grad], view(x.dout)

    def differentiate(out: Tensor) -> tuple[Tensor, ...]:
        return out, *torch.autograd.grad(out, wanted, dout, retain_graph=x.case.timed == "backward")

    def read(result: tuple[Tensor, ...]) -> Gradients:
        out, dq, dk, dv = map(view, result[:4])
        return Gradients(dq, dk, dv, result[4] if len(result) > 4 else None, out)

    if x.case.timed == "backward":
        return Call(partial(differentiate, attend(*leaves)), read)
    return Call(lambda: differentiate(attend(*leaves)), read)
