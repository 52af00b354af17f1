"""How the public functions, the adapters and the extension pass a call to one another."""

from typing import Any, NamedTuple

from ._native import OPERANDS

Tensors = list[Any]
"""A tensor or None for each of `OPERANDS`. A forward call's list ends with `out`, or with `lse` and a status."""
Options = tuple[Any, ...]
"""`(layout, scale, causal, align, dropout, left, right, chunk, softcap, batch_invariant, deterministic)`."""
Results = tuple[Any, Any, Any]
"""`(return_lse, return_stats, out_dtype)`."""

BIAS, SEED, QV, PAGE_TABLE, OUT, DQ = map(OPERANDS.index, ("bias", "seed", "qv", "page_table", "out", "dq"))
SLOPES, SINKS = map(OPERANDS.index, ("alibi_slopes", "sinks"))
DROPOUT = 4

DIFFERENTIABLE = (0, 1, 2, BIAS, SINKS)
"""Where the tensors lie whose gradients start at `DQ`."""

OUTPUTS = frozenset({"out", "lse", "status", "workspace"})
APPEND_OUTPUTS = frozenset({"k", "v", "out", "status"})
GRADIENTS = frozenset(OPERANDS[DQ:])
FORWARD_OPERANDS = (*OPERANDS[: OUT + 2], "status")


class Packed(NamedTuple):
    """Stands in for q when one tensor holds q, k and v."""

    qkv: Any
    axis: int


def thirds(qkv: Any, axis: int) -> list[Any]:
    """Views of the q, k and v in `qkv`."""
    if not isinstance(axis, int):
        raise TypeError(f"axis must be an int, not {type(axis).__name__}")
    if not -qkv.ndim <= axis < qkv.ndim or qkv.shape[axis] != 3:
        raise ValueError(f"qkv has shape {list(qkv.shape)}, but must have an axis {axis} of size 3")
    return [qkv[(slice(None),) * (axis % qkv.ndim) + (third,)] for third in range(3)]


def sides(window: Any) -> tuple[Any, Any]:
    """The `left` and `right` of a window. The extension checks each."""
    if window is None:
        return None, None
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window must be a pair (left, right) or None, not {type(window).__name__}")
    if len(window) != 2:
        raise ValueError(f"window has {len(window)} entries, but must be a pair (left, right)")
    return window[0], window[1]


def merge_names(parts: int) -> list[str]:
    """What errors call a merge's outputs and then its LSEs."""
    return [f"{name}[{part}]" for name in ("outs", "lses") for part in range(parts)]


def as_int64(seed: int) -> int:
    """The signed integer with the same 64 bits."""
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed is {seed}, but must fit in 64 bits")
    return seed - 2**64 if seed >= 2**63 else seed
