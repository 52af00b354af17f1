"""The derivative of attention, written once and given to each of torch's ways of recording it."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from .._arguments import BIAS, DIFFERENTIABLE, OUT, PAGE_TABLE, QV, SINKS, SLOPES, Options, Results, Tensors, thirds
from . import direct, operators
from .checks import is_traced, needs_gradient, refuse_gradient


def attention(inputs: Tensors, options: Options, results: Results, axis: int | None, traced: bool) -> Any:
    """The forward pass, where autograd or a tracer records it."""
    # A mapped tensor does not show that it needs a gradient.
    saves = not traced or needs_gradient(inputs) or (torch.is_grad_enabled() and _are_functorch_transforms_active())
    if inputs[SLOPES] is not None and needs_gradient([inputs[SLOPES]]):
        _refuse_slopes()
    if inputs[PAGE_TABLE] is not None:
        refuse_gradient("a paged cache", inputs)
    elif saves and inputs[QV] is not None:
        inputs, axis = _with_qv_joined(inputs if axis is None else thirds(inputs[0], axis) + inputs[3:]), None
    if not traced:
        return _apply_eager(
            inputs[0], inputs[1], inputs[2], inputs[BIAS], inputs[SINKS], (inputs, options, results, axis)
        )
    return_lse, return_stats, out_dtype = results
    arguments = (*inputs, *options, axis, return_lse, return_stats or saves, out_dtype)
    outputs = route(_Transformed, operators.attention)(*arguments)
    outputs = outputs[:-1] if saves and not return_stats else outputs
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _with_qv_joined(inputs: Tensors) -> Tensors:
    """The same function without `qv`, which has no backward pass of its own. Misfits are left to be refused."""
    q, k, v, qv = *inputs[:3], inputs[QV]
    if k is None or v is None or len({(x.dtype, x.device) for x in (q, k, v, qv)}) > 1:
        return inputs
    if min(q.ndim, v.ndim) < 3 or qv.shape != (*q.shape[:-1], v.shape[-1]) or k.shape[:-1] != v.shape[:-1]:
        return inputs
    return [torch.cat([q, qv], -1), torch.cat([k, v], -1), *inputs[2:QV], None, *inputs[QV + 1 :]]


def backward(tensors: Tensors, options: Options, wanted: Sequence[bool], axis: int | None) -> list[Tensor | None]:
    """The backward pass. Its results remember where they came from, so that differentiating them is an error."""
    traced = is_traced()
    if not traced and not needs_gradient(tensors):
        return direct.backward(tensors, options, wanted, axis)
    run = route(_Backward, operators.backward) if traced else _Backward.apply
    return operators.spread(run(*tensors[:OUT], *options, axis, *tensors[OUT:], *wanted), wanted)


def route(transformed: Any, operator: Any) -> Any:
    """Chooses for a traced call. `torch.func` cannot differentiate an operator, nor functionalize a `Function`."""
    if is_dynamo_compiling():
        return operator
    transforms = {level.key() for level in get_interpreter_stack() or ()}
    return transformed.apply if transforms & {TransformType.Grad, TransformType.Jvp} else operator


def _keep(ctx: Any, inputs: Tensors, options: Options, axis: int | None, out: Tensor, stats: Tensor | None) -> None:
    ctx.options, ctx.axis = options, axis
    ctx.save_for_backward(*inputs, out, stats)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, wanted: Sequence[bool], dout: Tensor | None, dlse: Tensor | None) -> list[Tensor | None]:
    *inputs, out, stats = ctx.saved_tensors
    if stats is None:
        # The call was recorded while nothing needed a gradient, as in an exported program.
        with torch.no_grad():
            stats = operators.attention(*inputs, *ctx.options, ctx.axis, False, True, None)[-1]
    dout = out.new_zeros(()).expand_as(out) if dout is None else dout.resolve_neg()
    tensors = [*inputs, out, None, stats, dout, None if dlse is None else dlse.resolve_neg()]
    return backward(tensors, ctx.options, wanted, ctx.axis)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, options, axis, (ctx.has_lse, has_stats, _) = operators.split(inputs)
    _keep(ctx, tensors, options, axis, output[0], output[-1] if has_stats else None)
    if has_stats:
        ctx.mark_non_differentiable(output[-1])


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    if ctx.needs_input_grad[SLOPES]:
        _refuse_slopes()
    wanted = [ctx.needs_input_grad[place] for place in DIFFERENTIABLE]
    found = _gradients(ctx, wanted, incoming[0], incoming[1] if ctx.has_lse else None)
    by_place = dict(zip(DIFFERENTIABLE, found, strict=True))
    return tuple(by_place.get(place) for place in range(len(ctx.needs_input_grad)))


def _refuse_slopes() -> NoReturn:
    raise NotImplementedError("alibi_slopes requires grad, but has no gradient; detach it, or learn a bias instead")


def refuse_twice(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("rapt_attn has no double backward: its gradients cannot be differentiated again")


def refuse_tangents(ctx: Any, *tangents: Any) -> NoReturn:
    raise NotImplementedError("an input has a tangent, but rapt_attn differentiates only in reverse mode")


class _Eager(Function):
    """Torch's cost grows with the arguments and the results that it sees, so it sees few."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, call: tuple[Any, ...]
    ) -> Any:
        inputs, options, (return_lse, return_stats, out_dtype), axis = call
        outputs = direct.attention(inputs, options, (return_lse, True, out_dtype), axis)
        _keep(ctx, inputs, options, axis, outputs[0], outputs[-1])
        if return_stats:
            ctx.mark_non_differentiable(outputs[-1])
            return outputs
        return outputs[:2] if return_lse else outputs[0]

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None, _: None = None) -> Any:
        # The statistics get no gradient, so a second one that is not None is the LSE's.
        return *_gradients(ctx, ctx.needs_input_grad[:5], dout, dlse), None


# `Function.apply` first looks for transforms, which are known to be off.
_apply_eager = super(Function, _Eager).apply


class _Transformed(Function):
    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    jvp = staticmethod(refuse_tangents)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(operators.attention(*arguments))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, incoming)


class _Backward(Function):
    generate_vmap_rule = True
    backward = jvp = staticmethod(refuse_twice)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple((operators.backward if is_traced() else operators.run_backward)(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        """Nothing is needed to refuse."""


operators.attention.register_autograd(_differentiate, setup_context=_save)
operators.backward.register_autograd(refuse_twice)
