"""Where packed sequences lie, on the host and on the device. Callers read the fields by the peer's names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor


def on_device(values: Sequence[int], device: Any) -> Tensor:
    """By default, that is a GPU if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    is_gpu = torch.device(device).type == "cuda"
    return torch.tensor(values, dtype=torch.int32, pin_memory=is_gpu).to(device, non_blocking=is_gpu)


@dataclass(eq=False)
class Movable:
    def to(self, device: Any) -> Any:
        parts = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: x.to(device) for name, x in parts.items() if isinstance(x, (Tensor, Movable))})


@dataclass(eq=False)
class SeqLenInfo(Movable):
    """Sequences that lie end to end."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @staticmethod
    def from_seqlens(seqlens: Iterable[int], *, device: Any = None) -> "SeqLenInfo":
        lengths = list(seqlens)
        starts = [0, *accumulate(lengths)]
        return SeqLenInfo(on_device(starts, device), max(lengths, default=0), min(lengths, default=0), starts)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cuts `[1, tokens, ...]` into batches with these numbers of sequences."""
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise ValueError(f"the tensor has shape {list(x.shape)}, but must be [1, {starts[-1]}, ...]")
        firsts = [0, *accumulate(batch_sizes or [1] * (len(starts) - 1))]
        return [torch.unflatten(x[0, starts[a] : starts[b]], 0, (b - a, -1)) for a, b in pairwise(firsts)]


@dataclass(eq=False)
class SpacedSeqLenInfo(SeqLenInfo):
    """Sequences with slots between them."""

    seqlen: Tensor
    seqlen_py: list[int]
    padding: int | None = None

    @staticmethod
    def from_starts(
        starts: Sequence[int], seqlens: Sequence[int], device: Any, padding: int | None = None
    ) -> "SpacedSeqLenInfo":
        if len(starts) != len(seqlens) + 1:
            raise ValueError(
                f"kv_seqstarts has {len(starts)} entries, but needs one more than kv_seqlen's {len(seqlens)}"
            )
        extremes = max(seqlens, default=0), min(seqlens, default=0)
        return SpacedSeqLenInfo(
            on_device(starts, device), *extremes, list(starts), on_device(seqlens, device), list(seqlens), padding
        )

    @staticmethod
    def from_seqlens_padded(seqlens: Sequence[int], padding: int, *, device: Any = None) -> "SpacedSeqLenInfo":
        if max(seqlens, default=0) > padding:
            raise ValueError(f"kv_seqlen holds {max(seqlens)}, but each sequence has only {padding} slots")
        return SpacedSeqLenInfo.from_starts([b * padding for b in range(len(seqlens) + 1)], seqlens, device, padding)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))
