"""The tensors of a case."""

import math
from functools import cached_property, partial
from itertools import accumulate

import torch
from torch import Tensor

from . import activations
from .case import DTYPES, PAGE, Case
from .functions import FUNCTIONS, Functions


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

    def make_all(self) -> None:
        """Makes now what would otherwise be made on first use."""
        _ = self.dout, self.bias, self.mask, self.functions

    @cached_property
    def functions(self) -> Functions:
        return FUNCTIONS[self.case.function](self.case.sizes, self.device) if self.case.function else Functions()

    @cached_property
    def bias(self) -> Tensor | None:
        """`[B, Hq, Sq, Sk]`, or `[1, Hq, Sq, Sk]` if shared. For a mask, it is the bias that has the same effect."""
        c, generator = self.case, torch.Generator(self.device).manual_seed(2)
        if c.bias == "shared":
            return self.q.new_empty(1, c.hq, c.sq, c.sk).normal_(generator=generator)
        if self.mask is not None:
            return self._aligned(1).masked_fill_(~self.mask, -torch.inf).expand(-1, c.hq, -1, -1)
        return self._aligned(c.hq).normal_(generator=generator) if c.bias else None

    @property
    def masked_bias(self) -> Tensor:
        """The shared bias and the mask in one tensor."""
        assert self.bias is not None
        joined = self._aligned(self.case.hq).copy_(self.bias)
        return joined if self.mask is None else joined.masked_fill_(~self.mask, -torch.inf)

    def _aligned(self, heads: int) -> Tensor:
        """A zero for each score, in rows that start at multiples of 8, as some peers require."""
        c = self.case
        return self.q.new_zeros(c.batch, heads, c.sq, -(-c.sk // 8) * 8)[..., : c.sk]

    @cached_property
    def mask(self) -> Tensor | None:
        """`[B, 1, Sq, Sk]`. As in a robot policy, a prompt ends in padding, and the queries are the last keys."""
        c = self.case
        if c.shifted:
            return self._shifted_mask()
        if c.bias != "mask":
            return None
        mask = torch.ones(c.batch, 1, c.sq, c.sk, dtype=torch.bool, device=self.device)
        prompt = max(c.sk - c.sq, 0)
        mask[..., prompt - prompt // 25 : prompt] = mask[..., :1, prompt + 1 :] = False
        return mask

    def _shifted_mask(self) -> Tensor:
        """Swin rolls an image by half a window, and keeps the pixels that wrap around apart from the others."""
        windows, side = self.case.shifted, math.isqrt(self.case.sq)
        wrapped = (torch.arange(windows * side, device=self.device) >= windows * side - side // 2).view(windows, side)
        regions = (2 * wrapped[:, None, :, None] + wrapped[None, :, None, :]).view(windows**2, 1, side**2)
        return (regions[..., None] == regions[..., None, :]).repeat(self.case.batch // windows**2, 1, 1, 1)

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
