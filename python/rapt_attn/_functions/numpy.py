"""Functions that capture NumPy arrays.

An array cannot hand its indexing over to an index, as a torch tensor does. So a function is copied, with each array
that it holds replaced by a view that can.
"""

from collections.abc import Callable, Iterator
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np

from .operations import FLOAT, INTEGER, TRUTH
from .trace import Trace, Value

_KINDS = {"b": TRUTH, "i": INTEGER, "u": INTEGER, "f": FLOAT}


class _Indexable(np.ndarray[Any, Any]):
    """`original` is the array that it stands for. What is computed from it has none."""

    original: Any = None

    def __getitem__(self, index: Any) -> Any:
        entries = index if isinstance(index, tuple) else (index,)
        for entry in entries:
            if isinstance(entry, Value):
                return entry.trace.read(self, entries)
        return super().__getitem__(index)


class NumpyTrace(Trace):
    library = "NumPy"
    tensor_type, dtypes = np.ndarray, (np.dtype(bool), np.dtype(np.int32), np.dtype(np.float32))

    def kind_of(self, dtype: Any) -> int | None:
        if dtype is None or isinstance(dtype, Value):
            return None if dtype is None else dtype.kind
        return FLOAT if np.dtype(dtype).name == "bfloat16" else _KINDS.get(np.dtype(dtype).kind)

    def table(self, tensor: Any) -> Any:
        is_readable = tensor.dtype.kind not in "iu" or tensor.dtype.name in ("int32", "int64")
        return tensor if is_readable else tensor.astype(np.int64)

    def read(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        return super().read(tensor if getattr(tensor, "original", None) is None else tensor.original, index)

    def run(self, function: Callable[..., Any], *values: Value) -> Any:
        return _indexable(function, ())(*values)


def _indexable(x: Any, callers: tuple[Any, ...]) -> Any:
    """Gives `x` itself if it holds no array."""
    if type(x) in (np.ndarray, np.memmap):
        view = x.view(_Indexable)
        view.original = x
        return view
    if any(x is caller for caller in callers):
        return x
    within = (*callers, x)
    if type(x) in (tuple, list):
        items = type(x)(_indexable(item, within) for item in x)
        return x if all(new is old for new, old in zip(items, x, strict=True)) else items
    if type(x) is dict:
        values = list(x.values())
        return x if (changed := _indexable(values, within)) is values else dict(zip(x, changed, strict=True))
    if isinstance(x, partial):
        function, arguments, keywords = _indexable((x.func, x.args, x.keywords), within)
        return partial(function, *arguments, **keywords)
    return _indexable_function(x, within) if isinstance(x, FunctionType) else x


def _indexable_function(function: FunctionType, within: tuple[Any, ...]) -> FunctionType:
    scope = function.__globals__
    # Other modules' functions are left alone, or the search would go through whole libraries.
    used = {name: scope[name] for name in _names(function.__code__) if name in scope}
    used = {name: x for name, x in used.items() if not isinstance(x, FunctionType) or x.__globals__ is scope}
    cells = function.__closure__ or ()
    held = (used, [cell.cell_contents if cell != CellType() else None for cell in cells])
    parts = (*held, function.__defaults__, function.__kwdefaults__)
    if (changed := _indexable(parts, within)) is parts:
        return function
    closure = [cell if new is old else CellType(new) for cell, old, new in zip(cells, held[1], changed[1], strict=True)]
    scope = scope if changed[0] is used else scope | changed[0]
    copy = FunctionType(function.__code__, scope, function.__name__, changed[2], tuple(closure))
    copy.__kwdefaults__ = changed[3]
    return copy


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
