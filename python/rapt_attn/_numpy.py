"""The adapter for NumPy arrays."""

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native
from ._arguments import DIFFERENTIABLE, DQ, DROPOUT, OUT, SEED, Options, Results, Tensors, as_int64, thirds

_FRAMEWORK = sys.modules[__name__]


def attention(tensors: Tensors, options: Options, results: Results, axis: int | None) -> Any:
    if tensors[SEED] is None and options[DROPOUT]:
        tensors[SEED] = int(np.random.randint(2**63, dtype=np.int64))
    arrays = _all_plain(tensors, outputs=OUT)
    if axis is not None:
        arrays[:3] = thirds(arrays[0], axis)
    return _native.attention(_FRAMEWORK, arrays, options, results)


def backward(tensors: Tensors, options: Options, wanted: Sequence[bool]) -> list[Any]:
    arrays = _all_plain(tensors, outputs=DQ)
    for place, (primal, is_wanted) in enumerate(zip(DIFFERENTIABLE, wanted, strict=True), DQ):
        if is_wanted and arrays[place] is None and arrays[primal] is not None:
            arrays[place] = np.empty_like(arrays[primal])
    _native.backward(_FRAMEWORK, arrays, options)
    return arrays[DQ:]


def _all_plain(tensors: Tensors, outputs: int) -> Tensors:
    """The tensors from place `outputs` on are written to."""
    if isinstance(tensors[SEED], Integral):
        tensors[SEED] = np.array(as_int64(int(tensors[SEED])), np.int64)
    return [_plain(_native.OPERANDS[place], given, place >= outputs) for place, given in enumerate(tensors)]


def _plain(name: str, array: object, is_output: bool) -> NDArray[Any] | None:
    """Gives an array that DLPack can describe."""
    if array is None:
        return None
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a plain numpy.ndarray when q is a NumPy array, not {type(array).__name__}")
    is_native = array.dtype.isnative and array.flags.aligned
    if is_output and not (is_native and array.flags.writeable):
        raise ValueError(f"{name} must be writeable, aligned and in this machine's byte order")
    return array if is_native else array.astype(array.dtype.newbyteorder("="))


def empty(like: NDArray[Any], shape: tuple[int, ...], dtype: str | None) -> NDArray[Any]:
    return np.empty(shape, dtype or like.dtype)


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
