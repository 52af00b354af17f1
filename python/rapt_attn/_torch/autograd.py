"""The derivative of attention, written once and given to each of torch's ways of recording it."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from .._arguments import DIFFERENTIABLE, OUT, Options, Results, Tensors
from . import operators

# Recent torch is removing TorchScript.
_is_jit_tracing = getattr(torch._C, "_get_tracing_state", lambda: None)


def is_traced() -> bool:
    """Whether something that sees only operators is watching, and the tensors may hold no data."""
    return bool(
        is_dynamo_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_jit_tracing()
    )


def needs_gradient(tensors: Iterable[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def attention(inputs: Tensors, options: Options, results: Results, axis: int | None) -> list[Tensor]:
    """The forward pass, where autograd or a tracer records it."""
    return_lse, return_stats, out_dtype = results
    # A mapped tensor does not show that it needs a gradient.
    saves = needs_gradient(inputs) or (torch.is_grad_enabled() and _are_functorch_transforms_active())
    arguments = (*inputs, *options, axis, return_lse, return_stats or saves, out_dtype)
    outputs = _route(_Eager, _Transformed, operators.attention)(*arguments)
    return list(outputs[:-1] if saves and not return_stats else outputs)


def backward(tensors: Tensors, options: Options, wanted: Sequence[bool], axis: int | None) -> list[Tensor | None]:
    """The backward pass. Its results remember where they came from, so that differentiating them is an error."""
    inputs, saved = tensors[:OUT], tensors[OUT:]
    is_recorded = is_traced() or needs_gradient(tensors)
    run = _route(_Backward, _Backward, operators.backward) if is_recorded else operators.run_backward
    gradients = iter(run(*inputs, *options, axis, *saved, *wanted))
    return [next(gradients) if is_wanted else None for is_wanted in wanted]


def _route(eager: Any, transformed: Any, operator: Any) -> Any:
    if not is_traced():
        return eager.apply
    if is_dynamo_compiling():
        return operator
    # `torch.func` cannot differentiate an operator, nor functionalize a `Function`.
    transforms = {level.key() for level in get_interpreter_stack() or ()}
    return transformed.apply if transforms & {TransformType.Grad, TransformType.Jvp} else operator


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, ctx.options, ctx.axis, (ctx.has_lse, has_stats, _) = operators.split(inputs)
    ctx.save_for_backward(*tensors, output[0], output[-1] if has_stats else None)
    ctx.set_materialize_grads(False)
    if has_stats:
        ctx.mark_non_differentiable(output[-1])


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    *inputs, out, stats = ctx.saved_tensors
    if stats is None:
        # The call was recorded while nothing needed a gradient, as in an exported program.
        with torch.no_grad():
            stats = operators.attention(*inputs, *ctx.options, ctx.axis, False, True, None)[-1]
    dout = out.new_zeros(()).expand_as(out) if incoming[0] is None else incoming[0].resolve_neg()
    dlse = incoming[1] if ctx.has_lse else None
    tensors = [*inputs, out, None, stats, dout, None if dlse is None else dlse.resolve_neg()]

    wanted = [ctx.needs_input_grad[place] for place in DIFFERENTIABLE]
    gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    for place, gradient in zip(DIFFERENTIABLE, backward(tensors, ctx.options, wanted, ctx.axis), strict=True):
        gradients[place] = gradient
    return tuple(gradients)


def _refuse_twice(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("rapt_attn has no double backward: its gradients cannot be differentiated again")


def _refuse_tangents(ctx: Any, *tangents: Any) -> NoReturn:
    raise NotImplementedError("an input has a tangent, but rapt_attn differentiates only in reverse mode")


class _Eager(Function):
    """Saving inside `forward` spares torch a costly look at its signature, but does not work under `torch.func`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        outputs = operators.run_attention(*arguments)
        _save(ctx, arguments, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, incoming)


class _Transformed(_Eager):
    generate_vmap_rule = True
    setup_context = staticmethod(_save)
    jvp = staticmethod(_refuse_tangents)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(operators.attention(*arguments))


class _Backward(Function):
    generate_vmap_rule = True
    backward = jvp = staticmethod(_refuse_twice)

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple((operators.backward if is_traced() else operators.run_backward)(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        """Nothing is needed to refuse."""


operators.attention.register_autograd(_differentiate, setup_context=_save)
operators.backward.register_autograd(_refuse_twice)
