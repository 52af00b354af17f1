"""The adapter for NumPy arrays."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arguments import (
    APPEND_OUTPUTS,
    DIFFERENTIABLE,
    GRADIENTS,
    OUTPUTS,
    Call,
    as_int64,
    merge_names,
    tensors_of,
    thirds,
)
from ._functions.numpy import NumpyTrace
from ._native import APPEND_OPERANDS

if TYPE_CHECKING:
    from ._plan import Plan

_FRAMEWORK = sys.modules[__name__]
Trace = NumpyTrace


def attention(call: Call, axis: int | None) -> Any:
    if call.get("seed") is None and call.get("dropout"):
        call["seed"] = int(np.random.randint(2**63, dtype=np.int64))
    call = _plain_call(call, OUTPUTS)
    return _native.attention(_FRAMEWORK, call if axis is None else call | thirds(call["q"], axis))


def backward(call: Call, wanted: Sequence[str]) -> Call:
    call = _plain_call(call, GRADIENTS)
    for name in wanted:
        if call.get(f"d{name}") is None and call[name] is not None:
            call[f"d{name}"] = np.empty_like(call[name])
    _native.backward(_FRAMEWORK, call)
    return {name: call.get(f"d{name}") for name in DIFFERENTIABLE}


def append(tensors: list[Any], layout: str, pairing: str) -> Any:
    *others, q, out, status = _all_plain(APPEND_OPERANDS, tensors, APPEND_OUTPUTS)
    out = np.empty_like(q) if out is None and q is not None else out
    _native.append(_FRAMEWORK, [*others, q, out, status], layout, pairing)
    return out


def merge(outs: list[Any], lses: list[Any], layout: str, out_dtype: Any) -> list[Any]:
    count = len(outs)
    parts = _all_plain(merge_names(count), outs + lses, ())
    dtype = parts[0].dtype if out_dtype is None else out_dtype
    whole = [np.empty(parts[0].shape, dtype), np.empty(parts[count].shape, np.float32)]
    _native.merge(_FRAMEWORK, [whole, *(parts[part::count] for part in range(count))], layout)
    return whole


class Stamp:
    """A copy of an array, to notice a change by."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.tensor, self.copy = array, np.array(array)

    def holds_for(self, array: Any) -> bool:
        return bool(np.array_equal(array, self.copy, equal_nan=self.copy.dtype.kind not in "biu"))


def checked(lengths: Call) -> Call:
    return _plain_call(lengths, ())


def map_blocks(like: NDArray[Any], call: Call) -> Any:
    return _native.block_mask(_FRAMEWORK, like, checked(call))


def new_status(like: NDArray[Any]) -> NDArray[Any]:
    return np.zeros(1, np.int64)


def plan(call: Call) -> _native.Planned:
    return _native.Planned(_FRAMEWORK, _plain_call(call, OUTPUTS))


def run_plan(plan: "Plan", given: Call) -> Any:
    # The plan's own arrays are passed too, since any that had to be copied may have changed.
    arrays = tensors_of(plan._call) | {"status": None} | {name: x for name, x in given.items() if x is not None}
    return plan._native.run(_plain_call(arrays, OUTPUTS))


def _plain_call(call: Call, outputs: Collection[str]) -> Call:
    if isinstance(call.get("seed"), Integral):
        call["seed"] = np.array(as_int64(int(call["seed"])), np.int64)
    return call | {name: _plain(name, array, name in outputs) for name, array in tensors_of(call).items()}


def _all_plain(names: Iterable[str], arrays: Iterable[Any], outputs: Collection[str]) -> list[Any]:
    return [_plain(name, array, name in outputs) for name, array in zip(names, arrays, strict=False)]


def _plain(name: str, array: object, is_output: bool) -> NDArray[Any] | None:
    """Gives an array that DLPack can describe."""
    if array is None:
        return None
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a plain numpy.ndarray, as the first tensor is, not {type(array).__name__}")
    is_native = array.dtype.isnative and array.flags.aligned
    if is_output and not (is_native and array.flags.writeable):
        raise ValueError(f"{name} must be writeable, aligned and in this machine's byte order")
    return array if is_native else array.astype(array.dtype.newbyteorder("="))


def allocator(like: NDArray[Any], shape: tuple[int, ...], dtype: str) -> Callable[[], NDArray[Any]]:
    return partial(np.empty, shape, dtype)


def dtype_name(dtype: Any) -> str | None:
    try:
        return str(np.dtype(dtype).name)
    except TypeError:
        return None


def export(array: NDArray[Any]) -> object:
    # NumPy cannot export ml_dtypes' bfloat16, but can export its bits.
    return array.view(np.uint16) if array.dtype.type.__name__ == "bfloat16" else array


def threads() -> None:
    return None
