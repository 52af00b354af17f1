"""The tensors of a case."""

from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from . import activations
from .case import DTYPES, Case


class Inputs:
    """`q`, `k` and `v` end in (token, head, feature), whatever their order in memory."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        self.q, self.k, self.v = self._tensors()
        self.starts = self.ints([0, *accumulate(case.lengths)])

    @cached_property
    def dout(self) -> Tensor:
        """The output's gradient, with its axes stored in q's order."""
        return torch.empty_like(self.q).normal_(generator=torch.Generator(self.device).manual_seed(1))

    @cached_property
    def bias(self) -> Tensor | None:
        """`[B, Hq, Sq, Sk]`, with rows that start at multiples of 8, as some peers require."""
        c = self.case
        if not c.bias:
            return None
        padded = self.q.new_empty(c.batch, c.hq, c.sq, -(-c.sk // 8) * 8)
        return padded.normal_(generator=torch.Generator(self.device).manual_seed(2))[..., : c.sk]

    def ints(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _tensors(self) -> list[Tensor]:
        c = self.case
        if c.source:
            recorded, _ = activations.read(c.source)
            return [t.to(self.device).repeat(c.batch // len(t), 1, 1, 1) for t in recorded]

        generator = torch.Generator(self.device).manual_seed(0)
        randn = partial(torch.randn, generator=generator, dtype=DTYPES[c.dtype], device=self.device)
        sizes = [(c.sq, c.hq), (c.sk, c.hkv), (c.sk, c.hkv)]
        match c.layout:
            case "bshd":
                return [randn((c.batch, s, h, c.d)) for s, h in sizes]
            case "bhsd":
                return [randn((c.batch, h, s, c.d)).transpose(1, 2) for s, h in sizes]
            case "bs3hd":
                return list(randn((c.batch, c.sq, 3, c.hq, c.d)).unbind(2))
            case "packed":
                return [randn((sum(c.lengths), h, c.d)) for _, h in sizes]
