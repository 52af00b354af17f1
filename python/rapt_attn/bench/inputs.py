"""The tensors of a case."""

from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from . import activations
from .case import DTYPES, PAGE, Case


class Inputs:
    """`q`, `k` and `v` end in (token, head, feature), whatever their order in memory."""

    def __init__(self, case: Case, device: str) -> None:
        self.case, self.device = case, device
        self.q, self.k, *values = self._tensors()
        self.v = self.k[..., : case.latent] if case.latent else values[0]
        self.lengths = self.ints(list(case.lengths))
        self.starts = self.ints([0, *accumulate(case.lengths)])

    @cached_property
    def dout(self) -> Tensor:
        """The output's gradient, with its axes stored in q's order."""
        return torch.empty_like(self.q).normal_(generator=torch.Generator(self.device).manual_seed(1))

    @cached_property
    def bias(self) -> Tensor | None:
        """`[B, Hq, Sq, Sk]`, with rows that start at multiples of 8, as some peers require.

        For a mask, it is the bias that has the same effect.
        """
        c = self.case
        if not c.bias:
            return None
        padded = self.q.new_empty(c.batch, c.hq, c.sq, -(-c.sk // 8) * 8)
        if self.mask is not None:
            return (
                padded[:, :1].clone().zero_()[..., : c.sk].masked_fill_(~self.mask, -torch.inf).expand(-1, c.hq, -1, -1)
            )
        return padded.normal_(generator=torch.Generator(self.device).manual_seed(2))[..., : c.sk]

    @cached_property
    def mask(self) -> Tensor | None:
        """`[B, 1, Sq, Sk]`. As in a robot policy, a prompt ends in padding, and the queries are the last keys."""
        c = self.case
        if c.bias != "mask":
            return None
        mask = torch.ones(c.batch, 1, c.sq, c.sk, dtype=torch.bool, device=self.device)
        prompt = max(c.sk - c.sq, 0)
        mask[..., prompt - prompt // 25 : prompt] = mask[..., :1, prompt + 1 :] = False
        return mask

    @cached_property
    def page_table(self) -> Tensor:
        """Each sequence's pages, shuffled."""
        generator = torch.Generator(self.device).manual_seed(3)
        return torch.randperm(len(self.k), generator=generator, device=self.device).int().view(self.case.batch, -1)

    def ints(self, values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def _tensors(self) -> list[Tensor]:
        c = self.case
        if c.source:
            recorded, _ = activations.read(c.source)
            return [t.to(self.device).repeat(c.batch // len(t), 1, 1, 1) for t in recorded]

        generator = torch.Generator(self.device).manual_seed(0)
        randn = partial(torch.randn, generator=generator, dtype=DTYPES[c.dtype], device=self.device)
        sizes = [(c.sq, c.hq), (c.sk, c.hkv), (c.sk, c.hkv)][: 2 if c.latent else 3]
        match c.layout:
            case "bshd":
                return [randn((c.batch, s, h, c.d)) for s, h in sizes]
            case "bhsd":
                return [randn((c.batch, h, s, c.d)).transpose(1, 2) for s, h in sizes]
            case "bs3hd":
                return list(randn((c.batch, c.sq, 3, c.hq, c.d)).unbind(2))
            case "paged":
                pages = c.batch * -(-c.sk // PAGE)
                return [randn((c.batch, c.sq, c.hq, c.d)), *(randn((pages, PAGE, h, c.d)) for _, h in sizes[1:])]
            case "packed":
                return [randn((sum(c.lengths), h, c.d)) for _, h in sizes]
