"""A mask's sparsity, worked out once for all the layers that share it."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from ._frameworks import adapter_on
from ._functions.trace import HEAD, SEQUENCE, Trace

_LENGTHS = ("cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "k_start")
_ANY = -1


class BlockMask:
    """What `block_mask` returns. Pass it as `mask_mod`."""

    def __init__(self, adapter: Any, like: Any, trace: Trace, sizes: list[int], lengths: dict[str, Any]) -> None:
        # Its own copies keep the function and the map in step, even if a change goes unnoticed.
        self._captured = [adapter.Stamp(tensor) for tensor in trace.captured]
        self._lengths = {name: adapter.Stamp(tensor) for name, tensor in lengths.items()}
        self._trace, self._sizes = trace, sizes
        trace.captured = [stamp.copy for stamp in self._captured]
        self._map = adapter.map_blocks(like, {**trace.arguments(), **lengths, "mapped": sizes})

    def __deepcopy__(self, _: Any) -> "BlockMask":
        """It never changes, and a copy could not tell whether its tensors have."""
        return self

    def _resume(self, call: dict[str, Any], adapter: Any, is_planned: bool) -> Trace:
        """Adds the map to the call, and gives a trace that holds the mask."""
        if type(self._trace) is not adapter.Trace or self._trace.device != call["q"].device:
            found, needed = f"{self._trace.library} on {self._trace.device}", f"{adapter.Trace.library} on "
            raise ValueError(f"mask_mod is a block mask for {found}, but the call is for {needed}{call['q'].device}")
        for stamp in self._captured:
            if stamp.holds_for(stamp.tensor) is False:
                raise ValueError("mask_mod is a block mask, and a tensor that it reads has changed since it was made")
        if call.get("page_table") is not None:
            call["mapped"] = [*self._sizes[:3], _ANY]
        else:
            call["mapped"] = self._sizes
            # A plan's lengths may change between runs.
            if self._has_lengths_of(call) and not (is_planned and self._lengths):
                call["block_mask"] = self._map
        return self._trace.copy()

    def _has_lengths_of(self, call: dict[str, Any]) -> bool:
        """Raises if it has not, and is false if that cannot be known. The call then maps the mask itself."""
        is_known = True
        for name in _LENGTHS:
            given, stamp = call.get(name), self._lengths.get(name)
            if (given is None) != (stamp is None):
                made, has = ("without", "one") if stamp is None else ("with", "none")
                raise ValueError(f"mask_mod is a block mask that was made {made} {name}, but the call has {has}")
            if stamp is not None:
                holds = stamp.holds_for(given)
                if holds is False:
                    raise ValueError(f"{name} must be the tensor that the block mask was made with, unchanged since")
                is_known = is_known and holds is True
        return is_known


def block_mask(
    mask_mod: Callable[..., Any],
    batch: int | None,
    heads: int | None,
    queries: int,
    keys: int,
    *,
    device: Any,
    **lengths: Any,
) -> BlockMask:
    """Works out which blocks of scores `mask_mod` hides, so that the calls that are given the result need not.

    It keeps the function as it is now, with a copy of each tensor that it reads. It never waits for the device.

    Args:
        mask_mod: As for `attention`.
        batch: The number of sequences; None if the function does not use `b` and there are no lengths.
        heads: The number of query heads; None if the function does not use `h`.
        queries: The length of q's token axis.
        keys: That of k's.
        device: A torch device or its name, or `"numpy"` for calls on arrays.
        lengths: The calls' own `cu_seqlens_q`, `cu_seqlens_k`, `seqused_q`, `seqused_k` and `k_start`, if any.

    Raises:
        The same errors as `attention`.
    """
    for name in lengths:
        if name not in _LENGTHS:
            raise TypeError(f"block_mask() got an unexpected keyword argument {name!r}")
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function, not {type(mask_mod).__name__}")
    adapter, like = adapter_on(device)
    trace, lengths = adapter.Trace(like.device), {name: x for name, x in lengths.items() if x is not None}
    trace.add_mask_mod(mask_mod)
    sizes = [
        _size("batch", batch, bool(trace.reads & SEQUENCE or lengths)),
        _size("heads", heads, bool(trace.reads & HEAD)),
        _size("queries", queries, True),
        _size("keys", keys, True),
    ]
    return BlockMask(adapter, like, trace, sizes, adapter.checked(lengths))


def _size(name: str, size: Any, matters: bool) -> int:
    if size is None and not matters:
        return _ANY
    if isinstance(size, bool) or not isinstance(size, (int, Integral)):
        raise TypeError(f"{name} must be an int{', as the mask depends on it' * matters}, not {type(size).__name__}")
    if not 0 <= int(size) <= 2**30:
        raise ValueError(f"{name} is {size}, but must be from 0 to 2**30")
    return int(size) if matters else _ANY
