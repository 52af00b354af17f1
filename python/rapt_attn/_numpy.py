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
    DQ,
    DROPOUT,
    GRADIENTS,
    OUTPUTS,
    SEED,
    Options,
    Results,
    Tensors,
    as_int64,
    merge_names,
    thirds,
)
from ._native import APPEND_OPERANDS, OPERANDS

if TYPE_CHECKING:
    from ._plan import Plan

_FRAMEWORK = sys.modules[__name__]


def attention(tensors: Tensors, options: Options, results: Results, axis: int | None) -> Any:
    if tensors[SEED] is None and options[DROPOUT]:
        tensors[SEED] = int(np.random.randint(2**63, dtype=np.int64))
    arrays = _all_plain(OPERANDS, _with_seed(tensors), OUTPUTS)
    if axis is not None:
        arrays[:3] = thirds(arrays[0], axis)
    return _native.attention(_FRAMEWORK, arrays, options, results)


def backward(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> list[Any]:
    arrays = _all_plain(OPERANDS, _with_seed(tensors), GRADIENTS)
    for place, (primal, is_wanted) in enumerate(zip(DIFFERENTIABLE, wanted, strict=True), DQ):
        if is_wanted and arrays[place] is None and arrays[primal] is not None:
            arrays[place] = np.empty_like(arrays[primal])
    _native.backward(_FRAMEWORK, arrays, options)
    return arrays[DQ:]


def append(tensors: Tensors, layout: str, pairing: str) -> Any:
    *others, q, out, status = _all_plain(APPEND_OPERANDS, tensors, APPEND_OUTPUTS)
    out = np.empty_like(q) if out is None and q is not None else out
    _native.append(_FRAMEWORK, [*others, q, out, status], layout, pairing)
    return out


def merge(outs: Tensors, lses: Tensors, layout: str, out_dtype: Any) -> Tensors:
    count = len(outs)
    parts = _all_plain(merge_names(count), outs + lses, ())
    dtype = parts[0].dtype if out_dtype is None else out_dtype
    whole = [np.empty(parts[0].shape, dtype), np.empty(parts[count].shape, np.float32)]
    _native.merge(_FRAMEWORK, [whole, *(parts[part::count] for part in range(count))], layout)
    return whole


def new_status(like: NDArray[Any]) -> NDArray[Any]:
    return np.zeros(1, np.int64)


def plan(tensors: dict[str, Any], options: Options, results: Results) -> _native.Planned:
    return _native.Planned(_FRAMEWORK, _all_plain(tensors, tensors.values(), OUTPUTS), options, results)


def run_plan(plan: "Plan", given: dict[str, Any]) -> Any:
    # The plan's own arrays are passed too, since any that had to be copied may have changed.
    tensors = plan._tensors | {name: array for name, array in given.items() if array is not None}
    del tensors["status"]
    return plan._native.run(dict(zip(tensors, _all_plain(tensors, tensors.values(), OUTPUTS), strict=True)))


def _with_seed(tensors: Tensors) -> Tensors:
    if isinstance(tensors[SEED], Integral):
        tensors[SEED] = np.array(as_int64(int(tensors[SEED])), np.int64)
    return tensors


def _all_plain(names: Iterable[str], arrays: Iterable[Any], outputs: Collection[str]) -> Tensors:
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
