"""Float64 attention on a sample of rows, to check results against."""

from itertools import accumulate
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from .inputs import Inputs

# About ten times the error of a fused kernel: this catches faults and does not grade rounding.
TOLERANCE = {"bf16": 3e-2, "fp16": 4e-3, "fp32": 1e-4}


class Output(NamedTuple):
    """A contender's result: `out` shaped like q, and `lse` like q without its last axis."""

    out: Tensor
    lse: Tensor | None = None


class Reference:
    """The first, the last and some random rows, of several heads of several sequences."""

    def __init__(self, inputs: Inputs) -> None:
        c, rng = inputs.case, Random(0)

        def sample(size: int, ends: int, others: int) -> list[int]:
            every = range(size)
            return sorted({*every[:ends], *every[-ends:], *rng.choices(every, k=others)})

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
            scores = torch.einsum("qhd,khd->qhk", own_q, own_k) * c.d**-0.5
            if c.causal:
                future = torch.arange(keys, device=inputs.device) > rows[:, None, None]
                scores = scores.masked_fill(future, -torch.inf)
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
