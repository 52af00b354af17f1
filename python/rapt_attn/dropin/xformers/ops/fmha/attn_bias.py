"""xFormers' structured biases. Each is a band of visible keys, within sequences that may be packed, spaced or paged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...._shared import Options, refuse
from ._lengths import Movable, SeqLenInfo, SpacedSeqLenInfo


class AttentionBias(Movable):
    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """The tensor that this stands for, with 0 where a key is visible and -inf elsewhere. It is for tests."""
        band, bias = self._band(), torch.full(tuple(shape[-2:]), -torch.inf, dtype=dtype)
        left, right = band.get("window", (None, None))
        right = 0 if band.get("causal") else right
        for queries, keys in self._blocks(*shape[-2:]):
            offset = 0 if band.get("align") == "top-left" else len(keys) - len(queries)
            block = torch.ones(len(queries), len(keys), dtype=torch.bool)
            block = block if left is None else block.triu(offset - left)
            block = block if right is None else block.tril(offset + right)
            bias[queries[:, None], keys] = torch.where(block, 0.0, -torch.inf).to(dtype)
        return bias.to(device).expand(tuple(shape))

    def _band(self) -> Options:
        return {}

    def _tensors(self) -> Options:
        return {}

    def _blocks(self, queries: int, keys: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Each sequence's rows and columns."""
        yield torch.arange(queries), torch.arange(keys)


class _TopLeft(AttentionBias):
    def _band(self) -> Options:
        return {"causal": True, "align": "top-left"}


class _BottomRight(AttentionBias):
    def _band(self) -> Options:
        return {"causal": True}


class _LastKeys(AttentionBias):
    """Narrows a causal band to this many keys, counting the diagonal."""

    _window_size: int

    def __post_init__(self) -> None:
        if self._window_size < 1:
            raise ValueError(f"window_size is {self._window_size}, but must be at least 1")

    def _band(self) -> Options:
        return super()._band() | {"window": (self._window_size - 1, None)}


class _BothSides(AttentionBias):
    window_left: int
    window_right: int

    def __post_init__(self) -> None:
        if min(self.window_left, self.window_right) < 0:
            raise ValueError(
                f"window_left is {self.window_left} and window_right {self.window_right}, but neither may be negative"
            )

    def _band(self) -> Options:
        return {"window": (self.window_left, self.window_right)}


class LowerTriangularMask(_TopLeft):
    def __init__(self, device: Any = None) -> None:
        """It holds no tensor, so it suits any device."""

    def add_bias(self, bias: Tensor) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(bias)


class LowerTriangularMaskWithTensorBias(LowerTriangularMask):
    def __init__(self, bias: Tensor) -> None:
        self._bias = bias

    def to(self, device: Any) -> "LowerTriangularMaskWithTensorBias":
        return LowerTriangularMaskWithTensorBias(self._bias.to(device))

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        return super().materialize(shape, dtype, device) + self._bias

    def _tensors(self) -> Options:
        return {"bias": self._bias}


class LowerTriangularFromBottomRightMask(_BottomRight):
    def make_local_attention(self, window_size: int) -> "LowerTriangularFromBottomRightLocalAttentionMask":
        return LowerTriangularFromBottomRightLocalAttentionMask(window_size)


@dataclass(eq=False)
class LowerTriangularFromBottomRightLocalAttentionMask(_LastKeys, LowerTriangularFromBottomRightMask):
    _window_size: int


@dataclass(eq=False)
class LocalAttentionFromBottomRightMask(_BothSides):
    window_left: int
    window_right: int


@dataclass(eq=False)
class _Packed(AttentionBias):
    q_seqinfo: SeqLenInfo
    k_seqinfo: Any

    def _tensors(self) -> Options:
        return {"cu_seqlens_q": self.q_seqinfo.seqstart} | self._keys()

    def _keys(self) -> Options:
        return {"cu_seqlens_k": self.k_seqinfo.seqstart}

    def _blocks(self, queries: int, keys: int) -> Iterator[tuple[Tensor, Tensor]]:
        if queries != self.q_seqinfo.seqstart_py[-1]:
            raise ValueError(f"shape has {queries} queries, but the bias has {self.q_seqinfo.seqstart_py[-1]}")
        for rows, columns in zip(self.q_seqinfo.intervals(), self._columns(), strict=True):
            yield torch.arange(*rows), columns

    def _columns(self) -> Iterator[Tensor]:
        return (torch.arange(start, end) for start, end in self.k_seqinfo.intervals())


@dataclass(eq=False)
class BlockDiagonalMask(_Packed):
    _batch_sizes: Sequence[int] | None = None

    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqlen: Sequence[int] | None = None, *, device: Any = None
    ) -> Any:
        queries = SeqLenInfo.from_seqlens(q_seqlen, device=device)
        is_same = kv_seqlen is None or list(kv_seqlen) == list(q_seqlen)
        return cls(queries, queries if is_same else SeqLenInfo.from_seqlens(kv_seqlen or (), device=device))

    @classmethod
    def from_tensor_list(cls, tensors: Sequence[Tensor]) -> tuple[Any, Tensor]:
        """Packs `[B, M, ...]` tensors, and gives their bias first."""
        bias = cls.from_seqlens(_lengths_of(tensors), device=tensors[0].device)
        bias._batch_sizes = [len(tensor) for tensor in tensors]
        return bias, _joined(tensors)

    @classmethod
    def from_tensor_lists_qkv(
        cls, tensors_q: Sequence[Tensor], tensors_k: Sequence[Tensor], tensors_v: Sequence[Tensor] | None = None
    ) -> tuple[Any, Tensor, Tensor, Tensor | None]:
        bias = cls.from_seqlens(_lengths_of(tensors_q), _lengths_of(tensors_k), device=tensors_q[0].device)
        bias._batch_sizes = [len(tensor) for tensor in tensors_q]
        return bias, _joined(tensors_q), _joined(tensors_k), None if tensors_v is None else _joined(tensors_v)

    def split_queries(self, tensor: Tensor) -> list[Tensor]:
        return self.q_seqinfo.split(tensor, self._batch_sizes)

    def split_kv(self, tensor: Tensor) -> Any:
        return self.k_seqinfo.split(tensor, self._batch_sizes)

    def split(self, tensor: Tensor) -> list[Tensor]:
        if self.q_seqinfo.seqstart_py != self.k_seqinfo.seqstart_py:
            raise ValueError("the queries' and the keys' lengths differ, so call split_queries or split_kv")
        return self.split_queries(tensor)

    def make_causal(self) -> "BlockDiagonalCausalMask":
        return BlockDiagonalCausalMask(*self._parts())

    def make_causal_from_bottomright(self) -> "BlockDiagonalCausalFromBottomRightMask":
        return BlockDiagonalCausalFromBottomRightMask(*self._parts())

    def make_local_attention(self, window_size: int) -> "BlockDiagonalCausalLocalAttentionMask":
        return BlockDiagonalCausalLocalAttentionMask(*self._parts(), window_size)

    def make_local_attention_from_bottomright(
        self, window_size: int
    ) -> "BlockDiagonalCausalLocalAttentionFromBottomRightMask":
        return BlockDiagonalCausalLocalAttentionFromBottomRightMask(*self._parts(), window_size)

    def _parts(self) -> tuple[SeqLenInfo, SeqLenInfo, Sequence[int] | None]:
        return self.q_seqinfo, self.k_seqinfo, self._batch_sizes


def _lengths_of(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.shape[1] for tensor in tensors for _ in range(len(tensor))]


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten(0, 1) for tensor in tensors])[None]


class BlockDiagonalCausalMask(_TopLeft, BlockDiagonalMask):
    pass


class BlockDiagonalCausalFromBottomRightMask(_BottomRight, BlockDiagonalMask):
    pass


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionMask(_LastKeys, BlockDiagonalCausalMask):
    _window_size: int = 0


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionFromBottomRightMask(_LastKeys, BlockDiagonalCausalFromBottomRightMask):
    _window_size: int = 0


class BlockDiagonalPaddedKeysMask(_Packed):
    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_padding: int,
        kv_seqlen: Sequence[int],
        causal_diagonal: Any = None,
        *,
        device: Any = None,
    ) -> Any:
        refuse("it, nor does the peer", causal_diagonal=causal_diagonal)
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen, device))

    def make_paged(self, block_tables: Tensor, page_size: int, paged_type: Any) -> Any:
        return paged_type(self.q_seqinfo, self.k_seqinfo, block_tables, page_size)

    def make_local_attention(self, window_left: int, window_right: int) -> "BlockDiagonalLocalAttentionPaddedKeysMask":
        return BlockDiagonalLocalAttentionPaddedKeysMask(self.q_seqinfo, self.k_seqinfo, window_left, window_right)

    def _keys(self) -> Options:
        return super()._keys() | {"seqused_k": self.k_seqinfo.seqlen}


def _padded(
    queries: Sequence[int], padding: int, keys: Sequence[int], device: Any = None
) -> tuple[SeqLenInfo, SeqLenInfo]:
    return SeqLenInfo.from_seqlens(queries, device=device), SpacedSeqLenInfo.from_seqlens_padded(
        keys, padding, device=device
    )


class BlockDiagonalCausalWithOffsetPaddedKeysMask(_BottomRight, BlockDiagonalPaddedKeysMask):
    pass


@dataclass(eq=False)
class BlockDiagonalLocalAttentionPaddedKeysMask(_BothSides, BlockDiagonalPaddedKeysMask):
    window_left: int
    window_right: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_left: int, window_right: int
    ) -> Any:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_left, window_right)


@dataclass(eq=False)
class BlockDiagonalCausalLocalAttentionPaddedKeysMask(_LastKeys, _BottomRight, BlockDiagonalPaddedKeysMask):
    _window_size: int

    @classmethod
    def from_seqlens_local(
        cls, q_seqlen: Sequence[int], kv_padding: int, kv_seqlen: Sequence[int], window_size: int
    ) -> Any:
        return cls(*_padded(q_seqlen, kv_padding, kv_seqlen), window_size)


class BlockDiagonalGappyKeysMask(_Packed):
    @classmethod
    def from_seqlens(
        cls, q_seqlen: Sequence[int], kv_seqstarts: Sequence[int], kv_seqlen: Sequence[int], *, device: Any = None
    ) -> Any:
        return cls(
            SeqLenInfo.from_seqlens(q_seqlen, device=device),
            SpacedSeqLenInfo.from_starts(kv_seqstarts, kv_seqlen, device),
        )

    def make_paged(self, block_tables: Tensor, page_size: int, notional_padding: int, paged_type: Any) -> Any:
        """Sequence `b` owns the `notional_padding` slots from `b * notional_padding` on, which become its pages."""
        keys = self.k_seqinfo
        starts = [start - b * notional_padding for b, start in enumerate(keys.seqstart_py)]
        offsets = notional_padding * torch.arange(len(starts), dtype=torch.int32, device=keys.seqstart.device)
        paged = replace(keys, seqstart=keys.seqstart - offsets, seqstart_py=starts)
        return paged_type(self.q_seqinfo, paged, block_tables, page_size)

    def _keys(self) -> Options:
        return {"k_start": self.k_seqinfo.seqstart[:-1], "seqused_k": self.k_seqinfo.seqlen}


class BlockDiagonalCausalWithOffsetGappyKeysMask(_BottomRight, BlockDiagonalGappyKeysMask):
    pass


@dataclass(eq=False)
class _Paged(_Packed):
    block_tables: Tensor
    page_size: int

    def materialize(self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Any = "cpu") -> Tensor:
        """Its columns are the cache's slots, up to the end of the highest page in the table."""
        return super().materialize((*shape[:-1], (int(self.block_tables.max()) + 1) * self.page_size), dtype, device)

    def _keys(self) -> Options:
        return {"page_table": self.block_tables, "page_size": self.page_size, "seqused_k": self.k_seqinfo.seqlen}

    def _columns(self) -> Iterator[Tensor]:
        for pages, slots in zip(self.block_tables.cpu(), self._slots(), strict=True):
            yield pages[slots // self.page_size] * self.page_size + slots % self.page_size

    def _slots(self) -> Iterator[Tensor]:
        """Those that each sequence uses, of its own pages laid end to end."""
        return (torch.arange(length) for length in self.k_seqinfo.seqlen_py)


class PagedBlockDiagonalPaddedKeysMask(_Paged):
    _UNPAGED_TYPE: ClassVar[type] = BlockDiagonalPaddedKeysMask

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Any = None,
    ) -> Any:
        lengths = _padded(
            q_seqlen, block_tables.shape[1] * page_size, kv_seqlen, block_tables.device if device is None else device
        )
        return cls(*lengths, block_tables, page_size)


class PagedBlockDiagonalCausalWithOffsetPaddedKeysMask(_BottomRight, PagedBlockDiagonalPaddedKeysMask):
    _UNPAGED_TYPE: ClassVar[type] = BlockDiagonalCausalWithOffsetPaddedKeysMask


class PagedBlockDiagonalGappyKeysMask(_Paged):
    _UNPAGED_TYPE: ClassVar[type] = BlockDiagonalGappyKeysMask

    @classmethod
    def from_seqlens(
        cls,
        q_seqlen: Sequence[int],
        kv_seqstarts: Sequence[int],
        kv_seqlen: Sequence[int],
        block_tables: Tensor,
        page_size: int,
        *,
        device: Any = None,
    ) -> Any:
        device = block_tables.device if device is None else device
        gappy = BlockDiagonalGappyKeysMask.from_seqlens(q_seqlen, kv_seqstarts, kv_seqlen, device=device)
        return cls(gappy.q_seqinfo, gappy.k_seqinfo, block_tables, page_size)

    def _keys(self) -> Options:
        return super()._keys() | {"k_start": self.k_seqinfo.seqstart[:-1]}

    def _slots(self) -> Iterator[Tensor]:
        return _Packed._columns(self)


class PagedBlockDiagonalCausalWithOffsetGappyKeysMask(_BottomRight, PagedBlockDiagonalGappyKeysMask):
    _UNPAGED_TYPE: ClassVar[type] = BlockDiagonalCausalWithOffsetGappyKeysMask


def _descendants(kind: type) -> set[type]:
    return {kind}.union(*map(_descendants, kind.__subclasses__()))


BIASES = frozenset(kind for kind in _descendants(AttentionBias) - {AttentionBias} if not kind.__name__.startswith("_"))
PAGED_BIASES = BIASES & _descendants(_Paged)
VARLEN_BIASES = tuple(BIASES & _descendants(_Packed))
