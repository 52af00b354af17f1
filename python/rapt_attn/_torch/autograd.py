"""The derivative of attention, written once and given to each of torch's ways of recording it."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import Function
from torch.compiler import is_dynamo_compiling

from .._arguments import DIFFERENTIABLE, SETTINGS, Call, tensors_of, thirds
from . import direct, operators
from .checks import is_traced, needs_gradient, refuse_gradient


def attention(call: Call, axis: int | None, traced: bool) -> Any:
    """The forward pass, where autograd or a tracer records it."""
    tensors = tensors_of(call)
    # A mapped tensor does not show that it needs a gradient.
    is_transformed = torch.is_grad_enabled() and _are_functorch_transforms_active()
    saves = not traced or needs_gradient(tensors.values()) or is_transformed
    if "alibi_slopes" in tensors and needs_gradient([tensors["alibi_slopes"]]):
        _refuse_slopes()
    if "page_table" in tensors:
        refuse_gradient("a paged cache", tensors.values())
    elif saves and "qv" in tensors:
        call, axis = _with_qv_joined(call if axis is None else {**call, **thirds(call["q"], axis)}), None
    if not traced:
        names = [name for name in DIFFERENTIABLE if call.get(name) is not None]
        return _apply_eager((call, names, axis), *[call[name] for name in names])
    return_stats = call.get("return_stats", False)
    arguments = operators.flat({**call, "axis": axis, "return_stats": return_stats or saves}, operators.FORWARD)
    outputs = route(_Transformed, operators.attention)(*arguments)
    outputs = outputs[:-1] if saves and not return_stats else outputs
    return tuple(outputs) if len(outputs) > 1 else outputs[0]


def _with_qv_joined(call: Call) -> Call:
    """The same function without `qv`, which has no backward pass of its own. Misfits are left to be refused."""
    q, k, v, qv = call["q"], call["k"], call["v"], call["qv"]
    if k is None or v is None or len({(x.dtype, x.device) for x in (q, k, v, qv)}) > 1:
        return call
    if min(q.ndim, v.ndim) < 3 or qv.shape != (*q.shape[:-1], v.shape[-1]) or k.shape[:-1] != v.shape[:-1]:
        return call
    return {**call, "q": torch.cat([q, qv], -1), "k": torch.cat([k, v], -1), "qv": None}


def backward(call: Call, wanted: Sequence[str], axis: int | None) -> Call:
    """The backward pass. Its results remember where they came from, so that differentiating them is an error."""
    traced = is_traced()
    if not traced and not needs_gradient(call.values()):
        return direct.backward(call, wanted, axis)
    run = route(_Backward, operators.backward) if traced else _Backward.apply
    gradients = run(*operators.flat({**call, "axis": axis, "wanted": " ".join(wanted)}, operators.BACKWARD))
    return dict(zip(wanted, gradients, strict=True))


def route(transformed: Any, operator: Any) -> Any:
    """Chooses for a traced call. `torch.func` cannot differentiate an operator, nor functionalize a `Function`."""
    if is_dynamo_compiling():
        return operator
    transforms = {level.key() for level in get_interpreter_stack() or ()}
    return transformed.apply if transforms & {TransformType.Grad, TransformType.Jvp} else operator


def _keep(ctx: Any, call: Call, axis: int | None, out: Tensor, stats: Tensor | None) -> None:
    tensors = tensors_of(call)
    ctx.settings = {name: value for name, value in call.items() if name in SETTINGS}
    ctx.names, ctx.axis = list(tensors), axis
    ctx.save_for_backward(*tensors.values(), out, stats)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, wanted: Sequence[str], dout: Tensor | None, dlse: Tensor | None) -> Call:
    *inputs, out, stats = ctx.saved_tensors
    call = dict(zip(ctx.names, inputs, strict=True)) | ctx.settings
    if stats is None:
        # The call was recorded while nothing needed a gradient, as in an exported program.
        with torch.no_grad():
            arguments = operators.flat(call | {"axis": ctx.axis, "return_stats": True}, operators.FORWARD)
            stats = operators.attention(*arguments)[-1]
    dout = out.new_zeros(()).expand_as(out) if dout is None else dout.resolve_neg()
    call.update(out=out, stats=stats, dout=dout, dlse=None if dlse is None else dlse.resolve_neg())
    return backward(call, wanted, ctx.axis)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    call, axis = operators.split(inputs, operators.FORWARD)
    _keep(ctx, call, axis, output[0], output[-1] if call["return_stats"] else None)
    if call["return_stats"]:
        ctx.mark_non_differentiable(output[-1])


def _differentiate(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    needs = dict(zip(operators.FORWARD, ctx.needs_input_grad, strict=True))
    if needs["alibi_slopes"]:
        _refuse_slopes()
    wanted = [name for name in DIFFERENTIABLE if needs[name]]
    found = _gradients(ctx, wanted, incoming[0], incoming[1] if ctx.settings["return_lse"] else None)
    return tuple(found.get(name) for name in needs)


def _refuse_slopes() -> NoReturn:
    raise NotImplementedError("alibi_slopes requires grad, but has no gradient; detach it, or learn a bias instead")


def refuse_twice(ctx: Any, *gradients: Any) -> NoReturn:
    raise NotImplementedError("rapt_attn has no double backward: its gradients cannot be differentiated again")


def refuse_tangents(ctx: Any, *tangents: Any) -> NoReturn:
    raise NotImplementedError("an input has a tangent, but rapt_attn differentiates only in reverse mode")


class _Eager(Function):
    """Torch's cost grows with the arguments and the results that it sees, so it sees few."""

    @staticmethod
    def forward(ctx: Any, request: tuple[Call, list[str], int | None], *differentiable: Tensor) -> Any:
        call, ctx.differentiable, axis = request
        outputs = direct.attention(call | {"return_stats": True}, axis)
        _keep(ctx, call, axis, outputs[0], outputs[-1])
        if call.get("return_stats"):
            ctx.mark_non_differentiable(outputs[-1])
            return outputs
        return outputs[:2] if len(outputs) > 2 else outputs[0]

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None = None, _: None = None) -> Any:
        wanted = list(compress(ctx.differentiable, ctx.needs_input_grad[1:]))
        # The statistics get no gradient, so a second one that is not None is the LSE's.
        return None, *map(_gradients(ctx, wanted, dout, dlse).get, ctx.differentiable)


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
