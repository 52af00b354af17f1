"""Checks results under dropout, where every contender and every call draws its own mask.

A checked head's values are zero, but for one key in each feature. Each output is then a single weight, which shows
whether it was dropped, and no other part of the mask bears on the output, dQ, dK or those keys' dV.
"""

import math
from random import Random

import torch
from torch import Tensor

from .inputs import Inputs
from .reference import Gradients, Head, Output, block_error, checked_heads

# FlashAttention-2 rounds the probability to eight bits.
_ROUNDING = 2**-8
_DEVIATIONS = 6


class _Probe:
    def __init__(self, head: Head) -> None:
        x, values = head.inputs, head.of(head.inputs.v)
        self._head, self._p = head, x.case.dropout
        self._keys = x.ints(sorted(Random(0).sample(range(len(values)), min(len(values), x.case.d)))).long()
        # Outputs of the usual size stay clear of float16's subnormal numbers.
        value = 2.0 ** round(math.log2(len(values)) / 2)
        values.zero_()[self._keys, 0, torch.arange(len(self._keys), device=x.device)] = value
        parts = head.parts(x.q, x.k, x.v, x.bias)
        weights = torch.cat([head.weights(parts, rows)[..., self._keys] for rows in head.row_blocks()])
        self._if_kept = weights * value / (1 - self._p)

    def error(self, result: Output | Gradients) -> float:
        assert result.out is not None
        out = self._head.of(result.out)[..., : len(self._keys)].double()
        kept, visible = out != 0, int((self._if_kept > 0).sum())
        chance = _DEVIATIONS * math.sqrt(self._p * (1 - self._p) / visible)
        if abs(1 - int(kept.sum()) / visible - self._p) > chance + _ROUNDING:
            return math.inf
        found, exact = [out], [self._if_kept * kept]
        if isinstance(result, Gradients):

            def attend(weights: Tensor, values: Tensor, rows: Tensor) -> Tensor:
                return (weights[..., self._keys] * kept[rows] / (1 - self._p)) @ values[self._keys]

            for tensors, gradients in ((found, self._head.parts(*result[:4])), (exact, self._head.gradients(attend))):
                tensors += [*gradients[:2], gradients[2][self._keys], *gradients[3:]]
        return block_error(found, exact)


class DropoutReference:
    """Overwrites the values of the checked heads."""

    def __init__(self, inputs: Inputs) -> None:
        self._probes = [_Probe(head) for head in checked_heads(inputs)]

    def error(self, result: Output | Gradients) -> float:
        """As for gradients. It is infinite if the share of weights that were dropped is wrong."""
        return max(probe.error(result) for probe in self._probes)
