"""Cases whose Q, K and V were recorded from a real model."""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from .case import DTYPES, Case

# Query rows, over all heads, that give each multiprocessor of a large GPU dozens of tiles.
_ROWS_THAT_FILL_A_GPU = 2**19
_TRUTH = {"true": True, "1": True, "false": False, "0": False}


def read(path: Path) -> tuple[list[Tensor], bool]:
    """The file's q, k and v, and whether its attention is causal."""
    try:
        with safe_open(path, "pt") as file:
            tensors = [file.get_tensor(name) for name in "qkv"]
            causal = (file.metadata() or {}).get("causal", "false")
    except (OSError, SafetensorError) as error:
        raise ValueError(f"{path}: {error}") from error
    if causal.lower() not in _TRUTH:
        raise ValueError(f"{path}: metadata 'causal' is {causal!r}; expected true or false")
    return tensors, _TRUTH[causal.lower()]


def recorded_case(path: Path, device: str) -> Case:
    """The file's problem. On a GPU its batch is repeated until it fills the card."""
    (q, k, v), causal = read(path)
    dtype = next((name for name, t in DTYPES.items() if t == q.dtype == k.dtype == v.dtype), None)
    if not (dtype and _is_self_attention(q, k, v)):
        found = ", ".join(f"{t.dtype} {list(t.shape)}" for t in (q, k, v))
        raise ValueError(
            f"{path}: q, k, v are {found}; expected q [B, S, H, D] and k, v [B, S, Hkv, D], "
            f"with Hkv dividing H, all in one of {', '.join(DTYPES)}"
        )
    batch, tokens, hq, d = q.shape
    if device == "cuda":
        batch *= math.ceil(_ROWS_THAT_FILL_A_GPU / (batch * tokens * hq))
    return Case(path.name, batch, tokens, tokens, hq, k.size(2), d, dtype, causal, source=path)


def _is_self_attention(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if any(t.dim() != 4 or t.numel() == 0 for t in (q, k, v)):
        return False
    batch, tokens, hq, d = q.shape
    return k.shape == v.shape == (batch, tokens, k.size(2), d) and hq % k.size(2) == 0
