"""Float64 attention on a sample of rows or heads, to check results against."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from random import Random
from typing import NamedTuple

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


def _sample(rng: Random, size: int, ends: int, others: int) -> list[int]:
    every = range(size)
    return sorted({*every[:ends], *every[-ends:], *rng.choices(every, k=others)})


def _scores(q: Tensor, k: Tensor, rows: Tensor, causal: bool) -> Tensor:
    """Takes `[tokens, H, D]`, where q holds `rows` of its sequence, and gives `[rows, H, keys]`."""
    scores: Tensor = torch.einsum("qhd,khd->qhk", q, k) * q.size(-1) ** -0.5
    future = torch.arange(len(k), device=k.device) > rows[:, None, None]
    return scores.masked_fill(future, -torch.inf) if causal else scores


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
            own_k, own_v = (t[batch, start : start + keys][:, shared].double() for t in (k, v))
            scores = _scores(own_q, own_k, rows, c.causal)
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


class GradientReference:
    """Every row of the first, the last and a random key head, each in another sequence, and of their query heads."""

    def __init__(self, inputs: Inputs) -> None:
        self._case = c = inputs.case
        rng, group, starts = Random(0), c.hq // c.hkv, [0, *accumulate(c.lengths)]
        self._places: list[tuple[int | slice, slice]] = []
        self._gradients: list[Sequence[Tensor]] = []
        for sequence, head in {(0, 0), (c.batch - 1, c.hkv - 1), (rng.randrange(c.batch), rng.randrange(c.hkv))}:
            tokens = slice(starts[sequence], starts[sequence + 1]) if c.layout == "packed" else sequence
            self._places.append((tokens, slice(head, head + 1)))
            q, dout = (t[tokens][:, head * group : (head + 1) * group].double() for t in (inputs.q, inputs.dout))
            k, v = (t[tokens][:, head : head + 1].double() for t in (inputs.k, inputs.v))
            self._gradients.append(_differentiate(q, k, v, dout, c.causal))

    def error(self, gradients: Sequence[Tensor]) -> float:
        """The worst relative L2 error of a block of rows. NaN is infinite."""
        errors = []
        for (tokens, head), exact in zip(self._places, self._gradients, strict=True):
            # With a single key, all of dq and dk cancel.
            floor = 1e-2 * float(exact[-1][-_ROWS_JUDGED_TOGETHER:].norm()) + 1e-30
            for gradient, right in zip(gradients, exact, strict=True):
                found = torch.unflatten(gradient.detach()[tokens], 1, (self._case.hkv, -1))[:, head].squeeze(1).double()
                # A contender that was given repeated key heads has a gradient for each.
                distance = found.sum_to_size(right.shape) - right
                blocks = zip(*(torch.split(t, _ROWS_JUDGED_TOGETHER) for t in (distance, right)), strict=True)
                errors += [wrong.norm() / whole.norm().clamp(min=floor) for wrong, whole in blocks]
        return float(torch.stack(errors).nan_to_num(torch.inf, torch.inf).max())


def _differentiate(q: Tensor, k: Tensor, v: Tensor, dout: Tensor, causal: bool) -> list[Tensor]:
    """Takes `[tokens, H, D]` with one key head, and goes through the queries a few at a time."""
    leaves = [t.requires_grad_() for t in (q, k, v)]
    totals = [torch.zeros_like(t) for t in leaves]
    step = max(1, _SCORES_AT_ONCE // (len(k) * q.size(1)))
    for rows in torch.split(torch.arange(len(q), device=q.device), step):
        out = _scores(q[rows], k, rows, causal).softmax(-1) @ v[:, 0]
        for total, part in zip(totals, torch.autograd.grad(out, leaves, dout[rows]), strict=True):
            total += part
    return totals
