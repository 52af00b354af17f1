"""The keywords of attention's entry points, and how a call is passed to the adapters and the extension."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, Literal, TypedDict, TypeVar

from ._block_mask import BlockMask
from ._native import TABLES

Call = dict[str, Any]
"""Arguments by name, starting with q, k and v. Any may be left out, which costs less than its default."""
Function = TypeVar("Function", bound=Callable[..., Any])


class _Shared(TypedDict, total=False):
    layout: Literal["bshd", "bhsd"]
    scale: float | None
    causal: bool
    align: Literal["bottom-right", "top-left"]
    window: tuple[int | None, int | None] | None
    chunk: int | None
    mask: Any
    bias: Any
    softcap: float | None
    alibi_slopes: Any
    sinks: Any
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | BlockMask | None
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seqused_q: Any
    seqused_k: Any
    k_start: Any
    batch_invariant: bool


class TrainingOptions(_Shared, total=False):
    """Those that both passes take."""

    dropout: float
    seed: Any
    deterministic: bool


class InferenceOptions(_Shared, total=False):
    """Those that a plan takes."""

    qv: Any
    page_table: Any
    page_indptr: Any
    out: Any
    out_dtype: Any
    return_lse: bool


class AttentionOptions(TrainingOptions, InferenceOptions, total=False):
    descale: tuple[Any, Any, Any] | None
    precision: Literal["fp8"] | None
    return_stats: bool


TRAINING, INFERENCE, ATTENTION = (
    frozenset(options.__annotations__) for options in (TrainingOptions, InferenceOptions, AttentionOptions)
)
_NOT_BUILT = ("descale", "precision")
READY = ATTENTION - {"window", "score_mod", "mask_mod", "dropout", "seed", *_NOT_BUILT}
"""The options that the extension takes as they are."""

_FLAGS = ("causal", "batch_invariant", "deterministic", "return_lse", "return_stats")
DEFAULTS: Call = {"layout": "bshd", "align": "bottom-right", "dropout": 0.0} | dict.fromkeys(_FLAGS, False)
"""Those that are not None."""
SETTINGS = frozenset(
    {*DEFAULTS, "scale", "left", "right", "chunk", "softcap", "out_dtype", "program", "integers", "floats", "mapped"}
)
"""What a translated call may hold beside tensors."""

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", *TABLES)
GRADIENTS = tuple(f"d{name}" for name in DIFFERENTIABLE)
OUTPUTS = frozenset({"out", "lse", "status", "workspace"})
APPEND_OUTPUTS = frozenset({"k", "v", "out", "status"})


def taking(options: type) -> Callable[[Function], Function]:
    """Shows a function's `**options` one by one to `help` and `inspect`."""

    def spell_out(function: Function) -> Function:
        signature, parameter = inspect.signature(function), inspect.Parameter
        *own, _ = signature.parameters.values()
        keywords = [
            parameter(name, parameter.KEYWORD_ONLY, default=DEFAULTS.get(name), annotation=annotation)
            for name, annotation in options.__annotations__.items()
        ]
        function.__signature__ = signature.replace(parameters=own + keywords)  # type: ignore[attr-defined]
        return function

    return spell_out


def refuse_others(function: str, options: Collection[str], accepted: Collection[str]) -> None:
    for name in options:
        if name not in accepted:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")


def translate(call: Call, adapter: Any, is_planned: bool = False) -> Any:
    """Replaces the options that the extension does not know. Gives the trace of the functions, if there are any."""
    for name in _NOT_BUILT:
        if call.pop(name, None) is not None:
            raise NotImplementedError(f"rapt_attn does not support {name} yet; only the default is accepted")
    if (window := call.pop("window", None)) is not None:
        call["left"], call["right"] = _sides(window)

    score_mod, mask_mod = call.pop("score_mod", None), call.pop("mask_mod", None)
    if score_mod is None and mask_mod is None:
        return None
    # Old versions of torch.compile cannot tell a closure's type.
    if not callable(mask_mod) and isinstance(mask_mod, BlockMask):
        trace = mask_mod._resume(call, adapter, is_planned)
    else:
        trace = adapter.Trace(call["q"].device)
        if mask_mod is not None:
            trace.add_mask_mod(_function("mask_mod", mask_mod))
    if score_mod is not None:
        trace.add_score_mod(_function("score_mod", score_mod))
    call.update(trace.arguments())
    return trace


def _function(name: str, function: Any) -> Any:
    if not callable(function):
        accepted = "a function, a result of rapt_attn.block_mask" if name == "mask_mod" else "a function"
        raise TypeError(f"{name} must be {accepted} or None, not {type(function).__name__}")
    return function


def _sides(window: Any) -> tuple[Any, Any]:
    """The extension checks each."""
    if not isinstance(window, (tuple, list)):
        raise TypeError(f"window must be a pair (left, right) or None, not {type(window).__name__}")
    if len(window) != 2:
        raise ValueError(f"window has {len(window)} entries, but must be a pair (left, right)")
    return window[0], window[1]


def tensors_of(call: Call) -> Call:
    return {name: value for name, value in call.items() if value is not None and name not in SETTINGS}


def thirds(qkv: Any, axis: int, names: tuple[str, ...] = ("q", "k", "v")) -> Call:
    """Views of the q, k and v in `qkv`."""
    if not isinstance(axis, int):
        raise TypeError(f"axis must be an int, not {type(axis).__name__}")
    if not -qkv.ndim <= axis < qkv.ndim or qkv.shape[axis] != 3:
        raise ValueError(f"qkv has shape {list(qkv.shape)}, but must have an axis {axis} of size 3")
    return {name: qkv[(slice(None),) * (axis % qkv.ndim) + (third,)] for third, name in enumerate(names)}


def merge_names(parts: int) -> list[str]:
    """What errors call a merge's outputs and then its LSEs."""
    return [f"{name}[{part}]" for name in ("outs", "lses") for part in range(parts)]


def as_int64(seed: int) -> int:
    """The signed integer with the same 64 bits."""
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"seed is {seed}, but must fit in 64 bits")
    return seed - 2**64 if seed >= 2**63 else seed
