"""The two passes as torch operators, which is how tracers see them.

An operator's arguments are flat: a call's, in a fixed order, and its packing axis.
"""

from collections.abc import Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import _native
from .._arguments import DEFAULTS, Call, thirds
from . import direct

_INPUTS = (
    *("k", "v", "mask", "bias", "cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k", "k_start", "seed", "qv"),
    *("page_table", "page_indptr", "alibi_slopes", "sinks", "block_mask", *_native.TABLES),
)
_SAVED = ("out", "lse", "stats", "dout", "dlse")
_SHARED = (
    *("Tensor q", *(f"Tensor? {name}" for name in _INPUTS)),
    *("str layout", "float? scale", "bool causal", "str align", "float? dropout"),
    *("int? left", "int? right", "int? chunk", "float? softcap"),
    *("str? program", "SymInt[]? integers", "float[]? floats", "SymInt[]? mapped"),
    *("bool batch_invariant", "bool deterministic", "int? axis"),
)
_FORWARD = (*_SHARED, "bool return_lse", "bool return_stats", "ScalarType? out_dtype")
_INTO = (*_SHARED, "Tensor(a!) out", "Tensor(b!)? lse", "Tensor(c!) status")
_BACKWARD = (*_SHARED, *(f"Tensor? {name}" for name in _SAVED), "str wanted")
FORWARD, INTO, BACKWARD = (tuple(x.split()[1] for x in schema) for schema in (_FORWARD, _INTO, _BACKWARD))
# The tensors whose first axis, in a dense call, is the batch.
_BATCHED = ("q", "k", "v", "qv", *_SAVED)


def flat(call: Call, names: Sequence[str]) -> list[Any]:
    """The arguments of the operator that takes these names."""
    return [call.get(name, DEFAULTS.get(name)) for name in names]


def split(arguments: Sequence[Any], names: Sequence[str]) -> tuple[Call, int | None]:
    """The call and the packing axis."""
    call = dict(zip(names, arguments, strict=True))
    return call, call.pop("axis")


def _run_attention(*arguments: Any) -> list[Tensor]:
    """Gives out, then the LSE and the statistics if they are asked for."""
    outputs = direct.attention(*split(arguments, FORWARD))
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _run_attention_into(*arguments: Any) -> None:
    direct.attention(*split(arguments, INTO))


def run_backward(*arguments: Any) -> list[Tensor]:
    """Gives the gradients of the tensors that `wanted` names."""
    call, axis = split(arguments, BACKWARD)
    wanted = call.pop("wanted").split()
    return list(direct.backward(call, wanted, axis).values())


def _fake_attention(*arguments: Any) -> list[Tensor]:
    call, axis = split(arguments, FORWARD)
    q, v = itemgetter("q", "v")(call if axis is None else thirds(call["q"], axis))
    if v is None:
        raise TypeError("v must be a tensor, not None")
    if q.ndim not in (3, 4):
        raise ValueError(f"q has shape {list(q.shape)}, but must have four axes or, when packed, three")
    rows = q.shape[:-1] if _native.has_heads_first(call["layout"]) and q.ndim == 4 else q.transpose(-3, -2).shape[:-1]
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=call["out_dtype"])
    shapes = [rows] * call["return_lse"] + [(*rows, 2)] * call["return_stats"]
    return [out, *(q.new_empty(shape, dtype=torch.float32) for shape in shapes)]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    call, _ = split(arguments, BACKWARD)
    return [torch.empty_like(call[name]) for name in call["wanted"].split()]


def _mapped_first(size: int, x: Any, dim: Any) -> Any:
    if isinstance(x, list):
        return [_mapped_first(size, *pair) for pair in zip(x, dim or [None] * len(x), strict=True)]
    return x if not isinstance(x, Tensor) else x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)


def each_entry(operator: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    """A rule for `vmap` that runs the operator once for each entry."""
    mapped = _mapped_first(info.batch_size, list(arguments), dims)
    each = [operator(*tree_map_only(Tensor, itemgetter(entry), mapped)) for entry in range(info.batch_size)]
    outputs = [torch.stack(entries) for entries in zip(*each, strict=True)]
    return outputs, [0] * len(outputs)


def _vmap(operator: Any, names: Sequence[str], info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    """A dense call takes the mapped axis into its batch, unless functions would notice."""
    mapped = _mapped_first(info.batch_size, list(arguments), dims)
    tensors = {name: x for name, x in zip(names, mapped, strict=True) if isinstance(x, Tensor)}
    is_dense = set(tensors) <= set(_BATCHED) and "k" in tensors and tensors["q"].ndim == 5
    if not is_dense or arguments[names.index("program")]:
        return each_entry(operator, info, dims, *arguments)
    folded = operator(*(x.flatten(0, 1) if isinstance(x, Tensor) else x for x in mapped))
    return [output.unflatten(0, tensors["q"].shape[:2]) for output in folded], [0] * len(folded)


def define(name: str, schema: Sequence[str], run: Any, fake: Any) -> Any:
    """An operator that returns a list of new tensors."""
    signature = f"({', '.join(schema)}) -> Tensor[]"
    operator = torch.library.custom_op(f"rapt_attn::{name}", run, mutates_args=(), schema=signature)
    operator.register_fake(fake)
    return operator


def define_mutating(name: str, schema: Sequence[str], run: Any) -> Any:
    """An operator that writes to the arguments that `schema` marks, and returns nothing."""
    written = [argument.split()[1] for argument in schema if "!" in argument]
    return torch.library.custom_op(
        f"rapt_attn::{name}", run, mutates_args=written, schema=f"({', '.join(schema)}) -> ()"
    )


attention = define("attention", _FORWARD, _run_attention, _fake_attention)
attention.register_vmap(partial(_vmap, attention, FORWARD))
backward = define("backward", _BACKWARD, run_backward, _fake_backward)
backward.register_vmap(partial(_vmap, backward, BACKWARD))
attention_into = define_mutating("attention_into", _INTO, _run_attention_into)
