"""The adapter for NumPy arrays."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _native

_FRAMEWORK = sys.modules[__name__]


def attention(tensors: list[Any], options: tuple[Any, ...], out_dtype: object) -> Any:
    arrays = [_plain(name, given) for name, given in zip(_native.OPERANDS, tensors, strict=True)]
    return _native.attention(_FRAMEWORK, arrays, options, out_dtype)


def _plain(name: str, array: object) -> NDArray[Any] | None:
    """Gives an array that DLPack can describe."""
    if array is None:
        return None
    if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"{name} must be a plain numpy.ndarray when q is a NumPy array, not {type(array).__name__}")
    is_native = array.dtype.isnative and array.flags.aligned
    if name == "out" and not (is_native and array.flags.writeable):
        raise ValueError("out must be writeable, aligned and in this machine's byte order")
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
