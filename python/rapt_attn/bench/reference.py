"""Float64 attention on a sample of rows or heads, to check results against."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from operator import and_
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .inputs import Inputs

# About ten times the error of a fused kernel: this catches faults and does not grade rounding.
TOLERANCE = {"bf16": 3e-2, "fp16": 4e-3, "fp32": 1e-4}
_SCORES_AT_ONCE = 1 << 24
# A single row's gradient can cancel to nothing, so errors are relative to this many.
_ROWS_JUDGED_TOGETHER = 64


class Output(NamedTuple):
    """A contender's result: `out` shaped like q, and `lse` like q without its last axis."""

    out: Tensor
    lse: Tensor | None = None


class Gradients(NamedTuple):
    """A contender's gradients and, which matters only under dropout, the output that they belong to."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None
    out: Tensor | None = None


def _sample(rng: Random, size: int, ends: int, others: int) -> list[int]:
    every = range(size)
    return sorted({*every[:ends], *every[-ends:], *rng.choices(every, k=others)})


def _scores(x: Inputs, q: Tensor, k: Tensor, bias: Tensor | None, at: tuple[Any, Tensor, Tensor]) -> Tensor:
    """Takes `[..., tokens, H, D]` and gives `[..., rows, H, keys]`, as bias is.

    `at` holds the sequence, the heads, and the keys that q's rows lie level with.
    """
    b, h, i, j = at[0], at[1][:, None], at[2][:, None, None], torch.arange(k.size(-3), device=k.device)
    scores: Tensor = torch.einsum("...qhd,...khd->...qhk", q, k) * q.size(-1) ** -0.5 + (0 if bias is None else bias)
    score_mod, mask_mod, _ = x.functions
    masks = [j <= i] if x.case.causal else []
    if x.case.window:
        masks += [i - j <= x.case.window[0], j - i <= x.case.window[1]]
    if x.case.shifted and x.mask is not None:
        masks.append(x.mask[b, 0, i, j])
    if mask_mod:
        masks.append(mask_mod(b, h, i, j))
    scores = score_mod(scores, b, h, i, j) if score_mod else scores
    return scores.masked_fill(~reduce(and_, masks), -torch.inf) if masks else scores


class Reference:
    """The first, the last and some random rows, of several heads of several sequences."""

    def __init__(self, inputs: Inputs) -> None:
        c, sample = inputs.case, partial(_sample, Random(0))
        self._packed = c.layout == "packed"
        q, k, v = (self._batched(t) for t in (inputs.q, inputs.k, inputs.v))
        heads = inputs.ints(sample(c.hq, 1, 2)).long()
        shared = heads // (c.hq // c.hkv)
        starts = [0, *accumulate(c.lengths)]
        places, outs, lses = [], [], []
        for sequence in sample(c.batch, 1, 2):
            queries, keys = c.sequences[sequence]
            batch, start = (0, starts[sequence]) if self._packed else (sequence, 0)
            rows = inputs.ints(sample(queries, 4, 24)).long()
            own_q = q[batch, start : start + queries][rows][:, heads].double()
            held = (t[inputs.page_table[batch]].flatten(0, 1) if c.layout == "paged" else t[batch] for t in (k, v))
            own_k, own_v = (t[start : start + keys][:, shared].double() for t in held)
            bias = None if inputs.bias is None else inputs.bias[batch % len(inputs.bias), heads, rows[:, None]]
            scores = _scores(inputs, own_q, own_k, bias, (sequence, heads, rows + keys - queries))
            outs.append(torch.einsum("qhk,khd->qhd", scores.softmax(-1), own_v))
            lses.append(scores.logsumexp(-1))
            places.append(torch.stack([torch.full_like(rows, batch), start + rows]))

        batches, tokens = torch.cat(places, 1)
        self._index = (batches[:, None], tokens[:, None], heads)
        self._out, self._lse = torch.cat(outs), torch.cat(lses)

    def _batched(self, t: Tensor) -> Tensor:
        return t[None] if self._packed else t

    def _sampled(self, t: Tensor) -> Tensor:
        return self._batched(t.detach())[self._index].double()

    def error(self, result: Output) -> float:
        """The worst row's relative L2 error, or its LSE's error if larger. NaN is infinite."""
        distance = (self._sampled(result.out) - self._out).norm(dim=-1)
        errors = distance / self._out.norm(dim=-1).clamp(min=1e-30)
        if result.lse is not None:
            lse_distance = (self._sampled(result.lse) - self._lse).abs()
            errors = errors.maximum(lse_distance / self._lse.abs().clamp(min=1))
        return float(errors.nan_to_num(torch.inf, torch.inf).max())


class Head:
    """One key head of one sequence, and its query heads, as `[tokens, H, D]`."""

    def __init__(self, inputs: Inputs, sequence: int, head: int) -> None:
        self.inputs, self._sequence, self._head = inputs, sequence, head
        starts = [0, *accumulate(inputs.case.lengths)]
        self._tokens = slice(*starts[sequence : sequence + 2]) if inputs.case.layout == "packed" else sequence

    def of(self, t: Tensor) -> Tensor:
        """A view of this head's part of a tensor that ends in (token, head, feature)."""
        return torch.unflatten(t.detach()[self._tokens], 1, (self.inputs.case.hkv, -1))[:, self._head]

    def parts(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> list[Tensor]:
        """Float64 copies of its part of these tensors, or of their gradients."""
        biases = [] if bias is None else [bias.transpose(1, 2).expand(self.inputs.case.batch, -1, -1, -1)]
        return [self.of(t).to(torch.float64, copy=True) for t in (q, k, v, *biases)]

    def weights(self, parts: Sequence[Tensor], rows: Tensor) -> Tensor:
        q, k, _, *bias = parts
        heads = self._head * q.size(1) + torch.arange(q.size(1), device=q.device)
        return _scores(self.inputs, q[rows], k, bias[0][rows] if bias else None, (self._sequence, heads, rows)).softmax(
            -1
        )

    def row_blocks(self) -> Sequence[Tensor]:
        queries, heads, _ = self.of(self.inputs.q).shape
        step = max(1, _SCORES_AT_ONCE // (len(self.of(self.inputs.k)) * heads))
        return torch.split(torch.arange(queries, device=self.inputs.device), step)

    def gradients(self, attend: Callable[[Tensor, Tensor, Tensor], Tensor] = lambda p, v, _: p @ v) -> list[Tensor]:
        """`attend` takes some rows' weights, the values and those rows' numbers, and gives their output."""
        x = self.inputs
        parts, dout = self.parts(x.q, x.k, x.v, x.bias), self.of(x.dout).double()
        leaves = [t.requires_grad_() for t in parts[: 3 + (x.case.bias == "learnt")]]
        totals = [torch.zeros_like(t) for t in leaves]
        for rows in self.row_blocks():
            out = attend(self.weights(parts, rows), parts[2][:, 0], rows)
            for total, part in zip(totals, torch.autograd.grad(out, leaves, dout[rows]), strict=True):
                total += part
        return totals


def checked_heads(inputs: Inputs) -> list[Head]:
    """The first, the last and a random key head, each in another sequence."""
    c, rng = inputs.case, Random(0)
    places = {(0, 0), (c.batch - 1, c.hkv - 1), (rng.randrange(c.batch), rng.randrange(c.hkv))}
    return [Head(inputs, *place) for place in places]


def block_error(found: Sequence[Tensor], exact: Sequence[Tensor], floor: float = 0.0) -> float:
    """The worst L2 error of a block of rows, relative to its size or to `floor`. NaN is infinite."""
    errors = []
    for tensor, right in zip(found, exact, strict=True):
        # A contender that was given repeated key heads has a gradient for each.
        distance = tensor.sum_to_size(right.shape) - right
        blocks = zip(*(torch.split(t, _ROWS_JUDGED_TOGETHER) for t in (distance, right)), strict=True)
        errors += [wrong.norm() / whole.norm().clamp(min=floor + 1e-30) for wrong, whole in blocks]
    return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())


def _shared_bias_gradient(x: Inputs) -> Tensor:
    """The last head's, summed over every sequence."""
    assert x.bias is not None
    q, k, v, dout = (t[:, :, -1:].double() for t in (x.q, x.k, x.v, x.dout))
    bias = x.bias[0, -1].double().requires_grad_()
    sequences, rows = (torch.arange(size, device=x.device) for size in q.shape[:2])
    scores = _scores(x, q, k, bias[:, None], (sequences[:, None, None, None], x.ints([x.case.hq - 1]), rows))
    return torch.autograd.grad(torch.einsum("bqhk,bkhd->bqhd", scores.softmax(-1), v), bias, dout)[0]


class GradientReference:
    """Every row of the checked heads."""

    def __init__(self, inputs: Inputs) -> None:
        self._exact = [(head, head.gradients()) for head in checked_heads(inputs)]
        self._shared = _shared_bias_gradient(inputs) if inputs.case.bias == "shared" else None

    def error(self, result: Gradients) -> float:
        errors, dbias = [], result.dbias
        if self._shared is not None:
            errors, dbias = [torch.inf if dbias is None else block_error([dbias[0, -1]], [self._shared])], None
        for head, exact in self._exact:
            # With a single key, all of dq and dk cancel.
            floor = 1e-2 * float(exact[2][-_ROWS_JUDGED_TOGETHER:].norm())
            errors.append(block_error(head.parts(*result[:3], dbias), exact, floor))
        return max(errors)
