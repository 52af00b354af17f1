"""Appending and merging torch tensors, eagerly or as operators."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version
from torch.autograd import Function

from .. import _native
from .._arguments import APPEND_OUTPUTS, merge_names
from .._native import APPEND_OPERANDS
from . import direct, operators
from .autograd import refuse_tangents, refuse_twice, route
from .checks import all_plain, has_unusual, is_traced, needs_gradient, refuse_gradient

_Q, _OUT = map(APPEND_OPERANDS.index, ("q", "out"))


def append(tensors: list[Any], layout: str, pairing: str) -> Any:
    traced = is_traced()
    if traced or has_unusual(zip(APPEND_OPERANDS, tensors, strict=True)):
        tensors = list(all_plain(dict(zip(APPEND_OPERANDS, tensors, strict=True)), APPEND_OUTPUTS, traced).values())
    refuse_gradient("append", tensors)
    if tensors[_OUT] is None and tensors[_Q] is not None:
        tensors[_OUT] = torch.empty_like(tensors[_Q])
    if traced:
        _append(*tensors, layout, pairing)
    else:
        _native.append(direct, tensors, layout, pairing)
        _increment_version([tensor for tensor in (*tensors[:2], tensors[_OUT]) if tensor is not None])
    return tensors[_OUT]


def merge(outs: list[Any], lses: list[Any], layout: str, out_dtype: Any) -> Sequence[Tensor]:
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        raise TypeError(f"out_dtype must be a torch.dtype, not {type(out_dtype).__name__}")
    traced, count, parts = is_traced(), len(outs), outs + lses
    if traced or has_unusual(zip(repeat("part"), parts)):
        parts = list(all_plain(dict(zip(merge_names(count), parts, strict=True)), (), traced).values())
    if traced or needs_gradient(parts):
        run = route(_Merge, _flat_merge) if traced else _Merge.apply
        return tuple(run(layout, out_dtype, *parts))
    return _run_merge(parts, layout, out_dtype)


def _run_append(*arguments: Any) -> None:
    _native.append(direct, list(arguments[:-2]), *arguments[-2:])


# `parts` holds every part's output, and then every part's LSE.
def _empty_whole(parts: Sequence[Tensor], layout: str, out_dtype: Any) -> list[Tensor]:
    out, lse = parts[0], parts[len(parts) // 2]
    return [out.new_empty(out.shape, dtype=out_dtype), out.new_empty(lse.shape, dtype=torch.float32)]


def _run_merge(parts: Sequence[Tensor], layout: str, out_dtype: Any) -> list[Tensor]:
    whole, count = _empty_whole(parts, layout, out_dtype), len(parts) // 2
    _native.merge(direct, [whole, *(list(parts[part::count]) for part in range(count))], layout)
    return whole


def _empty_gradients(parts: Sequence[Tensor], layout: str, dout: Tensor, dlse: Tensor, wanted: Sequence[bool]) -> Any:
    return [part.new_empty(part.shape) for part, is_wanted in zip(parts, wanted, strict=True) if is_wanted]


def _run_merge_backward(
    parts: Sequence[Tensor], layout: str, dout: Tensor, dlse: Tensor, wanted: Sequence[bool]
) -> Any:
    gradients, count = _empty_gradients(parts, layout, dout, dlse, wanted), len(parts) // 2
    tensors = [*parts, *_spread(gradients, wanted)]
    _native.merge(direct, [[None, None, dout, dlse], *(tensors[part::count] for part in range(count))], layout)
    return gradients


def _spread(gradients: Iterable[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    """An operator gives only the gradients that are wanted. This puts None in the others' places."""
    found = iter(gradients)
    return [next(found) if is_wanted else None for is_wanted in wanted]


def _flat_merge(layout: str, out_dtype: Any, *parts: Tensor) -> Any:
    return _merge(list(parts), layout, out_dtype)


def _save(ctx: Any, parts: Sequence[Tensor], layout: str) -> None:
    ctx.layout = layout
    ctx.save_for_backward(*parts)


def _gradients(ctx: Any, incoming: Sequence[Tensor], wanted: Sequence[bool]) -> list[Tensor | None]:
    arguments = (ctx.layout, wanted, *(gradient.resolve_neg() for gradient in incoming), *ctx.saved_tensors)
    run = route(_MergeBackward, _MergeBackward.forward) if is_traced() else _MergeBackward.apply
    return _spread(run(*arguments), wanted)


class _Merge(Function):
    generate_vmap_rule = True
    jvp = staticmethod(refuse_tangents)

    @staticmethod
    def forward(layout: str, out_dtype: Any, *parts: Tensor) -> tuple[Tensor, ...]:
        return tuple((_merge if is_traced() else _run_merge)(list(parts), layout, out_dtype))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs[2:], inputs[0])

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_gradients(ctx, incoming, ctx.needs_input_grad[2:])


class _MergeBackward(Function):
    generate_vmap_rule = True
    backward = jvp = staticmethod(refuse_twice)

    @staticmethod
    def forward(layout: str, wanted: Sequence[bool], dout: Tensor, dlse: Tensor, *parts: Tensor) -> tuple[Tensor, ...]:
        return tuple((_merge_backward if is_traced() else _run_merge_backward)(list(parts), layout, dout, dlse, wanted))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        """Nothing is needed to refuse."""


def _define(name: str, schema: Sequence[str], run: Any, fake: Any) -> Any:
    operator = operators.define(name, schema, run, fake)
    operator.register_vmap(partial(operators.each_entry, operator))
    return operator


_TENSORS = [f"Tensor({name}!)? {name}" if name in APPEND_OUTPUTS else f"Tensor? {name}" for name in APPEND_OPERANDS]
_append = operators.define_mutating("append", (*_TENSORS, "str layout", "str pairing"), _run_append)

_PARTS = ("Tensor[] parts", "str layout")
_merge = _define("merge", (*_PARTS, "ScalarType? out_dtype"), _run_merge, _empty_whole)
_merge_backward = _define(
    "merge_backward", (*_PARTS, "Tensor dout", "Tensor dlse", "bool[] wanted"), _run_merge_backward, _empty_gradients
)
_merge.register_autograd(
    lambda ctx, incoming: (_gradients(ctx, incoming, ctx.needs_input_grad[0]), None, None),
    setup_context=lambda ctx, inputs, output: _save(ctx, *inputs[:2]),
)
_merge_backward.register_autograd(refuse_twice)
