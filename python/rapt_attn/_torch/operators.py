"""The two passes as torch operators, which is how tracers see them.

An operator's arguments are flat. Each starts with a call's input tensors, its options and its packing axis.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .. import _native
from .._arguments import DIFFERENTIABLE, DQ, OUT, Options, Tensors, thirds
from . import direct

_OPTIONS = (
    *("str layout", "float? scale", "bool causal", "str align", "float? dropout"),
    *("int? left", "int? right", "int? chunk", "float? softcap"),
    *("bool batch_invariant", "bool deterministic"),
)
_SHARED = ("Tensor q", *(f"Tensor? {name}" for name in _native.OPERANDS[1:OUT]), *_OPTIONS, "int? axis")
_FORWARD = (*_SHARED, "bool return_lse", "bool return_stats", "ScalarType? out_dtype")
_INTO = (*_SHARED, "Tensor(a!) out", "Tensor(b!)? lse", "Tensor(c!) status")
_BACKWARD = (
    *_SHARED,
    *(f"Tensor? {name}" for name in _native.OPERANDS[OUT:DQ]),
    *(f"bool wants_{name}" for name in _native.OPERANDS[DQ:]),
)
# The tensors whose first axis, in a dense call, is the batch.
_BATCHED = ("q", "k", "v", "qv", *_native.OPERANDS[OUT:DQ])


def split(arguments: Sequence[Any]) -> tuple[Tensors, Options, int | None, Any]:
    """Gives the input tensors, the options, the packing axis and the operator's own arguments."""
    end = len(_SHARED)
    return list(arguments[:OUT]), tuple(arguments[OUT : end - 1]), arguments[end - 1], tuple(arguments[end:])


def spread(gradients: Iterable[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """An operator gives only the gradients that are wanted. This puts None in the others' places."""
    found = iter(gradients)
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _run_attention(*arguments: Any) -> list[Tensor]:
    """Gives out, then the LSE and the statistics if they are asked for."""
    inputs, options, axis, results = split(arguments)
    outputs = direct.attention(inputs, options, results, axis)
    return list(outputs) if isinstance(outputs, tuple) else [outputs]


def _run_attention_into(*arguments: Any) -> None:
    inputs, options, axis, outputs = split(arguments)
    direct.attention([*inputs, *outputs], options, (False, False, None), axis)


def run_backward(*arguments: Any) -> list[Tensor]:
    """Gives the gradients that are wanted."""
    inputs, options, axis, own = split(arguments)
    saved, wanted = own[: DQ - OUT], own[DQ - OUT :]
    gradients = direct.backward([*inputs, *saved], options, wanted, axis)
    return [gradient for gradient in gradients if gradient is not None]


def _fake_attention(*arguments: Any) -> list[Tensor]:
    inputs, options, axis, (return_lse, return_stats, out_dtype) = split(arguments)
    q, _, v = inputs[:3] if axis is None else thirds(inputs[0], axis)
    if v is None:
        raise TypeError("v must be a tensor, not None")
    if q.ndim not in (3, 4):
        raise ValueError(f"q has shape {list(q.shape)}, but must have four axes or, when packed, three")
    rows = q.shape[:-1] if _native.has_heads_first(options) and q.ndim == 4 else q.transpose(-3, -2).shape[:-1]
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=out_dtype)
    shapes = [rows] * return_lse + [(*rows, 2)] * return_stats
    return [out, *(q.new_empty(shape, dtype=torch.float32) for shape in shapes)]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    wanted = arguments[-len(DIFFERENTIABLE) :]
    return [torch.empty_like(arguments[place]) for place, wants in zip(DIFFERENTIABLE, wanted, strict=True) if wants]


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


def _vmap(operator: Any, schema: Sequence[str], info: Any, dims: Sequence[int | None], *arguments: Any) -> Any:
    """A dense call takes the mapped axis into its batch."""
    mapped = _mapped_first(info.batch_size, list(arguments), dims)
    tensors = {name.split()[1]: x for name, x in zip(schema, mapped, strict=True) if isinstance(x, Tensor)}
    if not (set(tensors) <= set(_BATCHED) and "k" in tensors and tensors["q"].ndim == 5):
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
attention.register_vmap(partial(_vmap, attention, _FORWARD))
backward = define("backward", _BACKWARD, run_backward, _fake_backward)
backward.register_vmap(partial(_vmap, backward, _BACKWARD))
attention_into = define_mutating("attention_into", _INTO, _run_attention_into)
