"""The public function, which hands its arguments to the adapter for q's framework."""

import importlib
import sys
from collections.abc import Callable
from typing import Any, Literal, TypeVar

Tensor = TypeVar("Tensor")
Adapter = Callable[[list[Any], tuple[Any, ...], Any], Any]

_FRAMEWORKS = {"torch": "Tensor", "numpy": "ndarray"}
_adapters: dict[type, Adapter] = {}

_NOT_BUILT = (
    "window", "chunk", "softcap", "alibi_slopes", "sinks", "score_mod", "mask_mod", "seed", "qv", "page_table",
    "descale", "precision",
)  # fmt: skip


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    align: Literal["bottom-right", "top-left"] = "bottom-right",
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    mask: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    score_mod: Callable[..., Any] | None = None,
    mask_mod: Callable[..., Any] | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    k_start: Any = None,
    qv: Any = None,
    page_table: Any = None,
    descale: tuple[Any, Any, Any] | None = None,
    precision: Literal["fp8"] | None = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_dtype: Any = None,
    return_lse: bool = False,
) -> Any:
    """Computes `softmax(scale * q @ k.T + bias) @ v` without storing the scores.

    All tensors are torch tensors on one device, or all are NumPy arrays, with any strides. The same kind comes back.

    Args:
        q: Queries, `[B, Sq, Hq, D]`, or `[tokens, Hq, D]` with `cu_seqlens_q`.
        k: Keys, `[B, Sk, Hkv, D]`, or `[tokens, Hkv, D]` with `cu_seqlens_k`. `Hkv` divides `Hq`.
        v: Values, shaped like `k` but for their width.
        layout: `"bhsd"` if heads come before tokens.
        scale: What scores are multiplied by; `1 / sqrt(D)` by default.
        causal: Whether keys past the diagonal are hidden.
        align: Where each sequence's diagonal ends, or starts, when its queries and keys differ in number.
        mask: Booleans that broadcast to `[B, Hq, Sq, Sk]`; True attends.
        bias: Floats that broadcast to `[B, Hq, Sq, Sk]`, added to the scaled scores.
        cu_seqlens_q: `[B + 1]` boundaries of the sequences packed in `q`.
        cu_seqlens_k: `[B + 1]` boundaries of the sequences packed in `k` and `v`.
        seqused_q: `[B]` numbers of queries in use.
        seqused_k: `[B]` numbers of keys in use, counted from each sequence's first.
        k_start: `[B]` slots of each sequence's first key.
        deterministic: Has no effect, as the forward pass always is.
        out: Where to write the result.
        out_dtype: The result's type: that of `q`, or float32.
        return_lse: Whether to return `(out, lse)`, with each row's float32 log-sum-exp.

    Raises:
        TypeError: An argument has the wrong type.
        ValueError: An argument has the wrong value, shape, dtype or device.
        NotImplementedError: An option not listed here is set, or a tensor needs a gradient.
        RuntimeError: The driver or the device failed.
    """
    # Spelled out, because a loop over the names would slow every call.
    if (
        window is not None or chunk is not None or softcap is not None or alibi_slopes is not None or sinks is not None
        or score_mod is not None or mask_mod is not None or seed is not None or qv is not None
        or page_table is not None or descale is not None or precision is not None or dropout or batch_invariant
    ):  # fmt: skip
        raise _not_built(locals())
    adapter = _adapters.get(type(q)) or _find_adapter(q)
    tensors = [q, k, v, out, mask, bias, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, k_start]
    return adapter(tensors, (layout, scale, causal, align, return_lse), out_dtype)


def _not_built(arguments: dict[str, Any]) -> NotImplementedError:
    names = [name for name in _NOT_BUILT if arguments[name] is not None]
    names += [name for name in ("dropout", "batch_invariant") if arguments[name]]
    return NotImplementedError(f"rapt_attn does not support {' or '.join(names)} yet; only the default is accepted")


def _find_adapter(q: object) -> Adapter:
    for framework, tensor_class in _FRAMEWORKS.items():
        # Whoever holds a framework's tensor has imported that framework.
        if isinstance(q, getattr(sys.modules.get(framework), tensor_class, ())):
            adapter: Adapter = importlib.import_module(f"._{framework}", __package__).attention
            return _adapters.setdefault(type(q), adapter)
    raise TypeError(f"q must be a torch.Tensor or a numpy.ndarray, not {type(q).__name__}")
