"""The backward pass, for callers without autograd."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ._arguments import TRAINING, TrainingOptions, refuse_others, taking, translate
from ._frameworks import adapter_for

if TYPE_CHECKING:
    from typing_extensions import Unpack

_NAMES = ("q", "k", "v", "bias", "sinks")


class Gradients(NamedTuple):
    """Each is None unless it was asked for."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any


class GradientsWithSinks(NamedTuple):
    """`Gradients`, of a call that has sinks."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any
    dsinks: Any


class GradientsWithCaptured(NamedTuple):
    """`Gradients`, of a call that asks for those of captured tensors."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any
    dsinks: Any
    dcaptured: tuple[Any, ...]


@taking(TrainingOptions)
def backward(
    dout: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    stats: Any = None,
    *,
    lse: Any = None,
    dlse: Any = None,
    wrt: Collection[str] = ("q", "k", "v"),
    captured: Sequence[Any] = (),
    dq: Any = None,
    dk: Any = None,
    dv: Any = None,
    dbias: Any = None,
    dsinks: Any = None,
    **options: "Unpack[TrainingOptions]",
) -> Any:
    """Computes the gradients of a call of `attention`, whose inputs and options must be passed again unchanged.

    Args:
        dout: The gradient with respect to `out`, with any strides.
        out: What `attention` returned.
        stats: What it returned for `return_stats=True`.
        lse: What it returned for `return_lse=True`. It can stand in for `stats`, but is inaccurate on huge scores.
        dlse: The gradient with respect to the LSE.
        wrt: Which of `"q"`, `"k"`, `"v"`, `"bias"` and `"sinks"` to compute gradients for.
        captured: Tensors that `score_mod` reads, whose gradients are wanted too.
        dq: Where to write q's gradient, which is then computed whatever `wrt` says; q's dtype or float32.
        dk: Likewise, for k.
        dv: Likewise, for v.
        dbias: Likewise, for the bias, summed over the axes along which that is broadcast.
        dsinks: Likewise, for the sinks.
        seed: With dropout, the seed that `attention` was given.

    Returns:
        The named tuple `(dq, dk, dv, dbias)`, which has `dsinks` at its end if the call has sinks.
        With `captured`, it ends with `dsinks` and the tuple `dcaptured`.

    Raises:
        The same errors as `attention`.
    """
    if isinstance(wrt, str) or not isinstance(wrt, Collection):
        raise TypeError(f'wrt must be a collection of names, such as ("q", "k"), not {type(wrt).__name__}')
    for name in wrt:
        if name not in _NAMES:
            raise ValueError(f"wrt holds {name!r}, but may hold only 'q', 'k', 'v', 'bias' and 'sinks'")
    refuse_others("backward", options, TRAINING)
    for name in ("bias", "sinks"):
        if name in wrt and options.get(name) is None:
            raise ValueError(f"wrt holds {name!r}, but the call has no {name}")

    call, adapter = {"q": q, "k": k, "v": v, **options}, adapter_for(type(q))
    call.update(out=out, lse=lse, stats=stats, dout=dout, dlse=dlse, dq=dq, dk=dk, dv=dv, dbias=dbias, dsinks=dsinks)
    tables = _tables_of(captured, translate(call, adapter))
    found = adapter.backward(call, [name for name in _NAMES if name in wrt] + list(dict.fromkeys(tables)))
    gradients = [found.get(name) for name in _NAMES]
    if tables:
        return GradientsWithCaptured(*gradients, tuple(found[name] for name in tables))  # type: ignore[call-arg]
    return Gradients(*gradients[:-1]) if call.get("sinks") is None else GradientsWithSinks(*gradients)


def _tables_of(captured: Any, trace: Any) -> list[str]:
    if not isinstance(captured, (tuple, list)):
        raise TypeError(f"captured must be a tuple or a list of tensors, not {type(captured).__name__}")
    tables = [trace and trace.name_of(tensor) for tensor in captured]
    if None in tables:
        raise ValueError(f"captured[{tables.index(None)}] is not itself a tensor that score_mod reads")
    return tables
