"""What can be done to a traced value, by the names that Python, torch and NumPy have for it.

The first operand is always traced. The others may also be numbers, or tensors with one element.
"""

import math
from collections.abc import Callable
from typing import Any

TRUTH, INTEGER, FLOAT = range(3)
"""The kinds of value. An operation works in the highest kind among its operands."""

Operation = Callable[..., Any]


def untraceable(what: str, advice: str = "") -> TypeError:
    return TypeError(f"score_mod and mask_mod cannot use {what}{'; ' if advice else ''}{advice}")


def _unary(name: str, least: int) -> Operation:
    def apply(x: Any) -> Any:
        return x.trace.push(name, max(x.kind, least), x.step, x.reads)

    apply.__qualname__ = name
    return apply


def _binary(name: str, least: int, gives: int | None = None) -> Operation:
    def apply(x: Any, other: Any) -> Any:
        other = x.trace.lift(other)
        return x.trace.push(
            name, max(x.kind, other.kind, least), f"{x.step} {other.step}", x.reads | other.reads, gives
        )

    apply.__qualname__ = name
    return apply


add, mul, minimum, maximum = (_binary(name, TRUTH) for name in ("add", "mul", "min", "max"))
sub, floordiv, mod, _own_div, _int_pow = (_binary(name, INTEGER) for name in ("sub", "floordiv", "mod", "div", "pow"))
lt, le, eq = (_binary(name, INTEGER, TRUTH) for name in ("lt", "le", "eq"))
truediv, _and, _or = _binary("div", FLOAT), _binary("and", TRUTH), _binary("or", TRUTH)
exp, log, tanh, sigmoid = (_unary(name, FLOAT) for name in ("exp", "log", "tanh", "sigmoid"))
sqrt, sin, cos, _floor = (_unary(name, FLOAT) for name in ("sqrt", "sin", "cos", "floor"))
neg, absolute, _not = _unary("neg", INTEGER), _unary("abs", INTEGER), _unary("not", TRUTH)


def convert(x: Any, kind: int) -> Any:
    return x if x.kind == kind else x.trace.push("convert", kind, x.step, x.reads)


def where(condition: Any, input: Any, other: Any) -> Any:
    a, b = condition.trace.lift(input), condition.trace.lift(other)
    steps, reads = f"{condition.step} {a.step} {b.step}", condition.reads | a.reads | b.reads
    return condition.trace.push("where", max(a.kind, b.kind), steps, reads)


def to(x: Any, *targets: Any, dtype: Any = None, device: Any = None, copy: bool = False) -> Any:
    """Only the kind of a dtype counts, and a device not at all."""
    for target in (*targets, dtype):
        if (kind := x.trace.kind_of(target)) is not None:
            return convert(x, kind)
    return x


def full_like(x: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Any:
    return convert(x.trace.lift(fill_value), x.kind if dtype is None else x.trace.kind_of(dtype))


def _new_full(x: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    if tuple(size) not in ((), (1,)):
        raise untraceable(f"a new tensor of shape {list(size)}", "they work on one score at a time")
    return full_like(x, fill_value, **options)


def _truth(x: Any, other: Any) -> Any:
    return convert(x.trace.lift(other), TRUTH)


def _bitwise(symbol: str, operation: Operation) -> Operation:
    def apply(x: Any, other: Any) -> Any:
        if symbol == "&" and x.kind == INTEGER and isinstance(other, int) and other > 0 and not other & (other + 1):
            return x % (other + 1)
        if max(x.kind, (other := x.trace.lift(other)).kind) != TRUTH:
            raise untraceable(f"`{symbol}` on numbers", "put comparisons in parentheses, or use `%` and `//`")
        return operation(x, other)

    return apply


def invert(x: Any) -> Any:
    if x.kind == FLOAT:
        raise untraceable("`~` on a float")
    return _not(x)


def power(x: Any, exponent: Any) -> Any:
    if isinstance(exponent, float) and exponent.is_integer():
        x, exponent = convert(x, FLOAT), int(exponent)
    if isinstance(exponent, int):
        return _whole_power(x, exponent) if exponent >= 0 else 1.0 / _whole_power(convert(x, FLOAT), -exponent)
    exponent = x.trace.lift(exponent)
    if max(x.kind, exponent.kind) < FLOAT:
        return _int_pow(x, exponent)
    size, parity = exp(exponent * log(abs(x))), exponent % 2
    return where(exponent == 0, 1.0, where((x >= 0) | (parity == 0), size, where(parity == 1, -size, math.nan)))


def _whole_power(x: Any, exponent: int) -> Any:
    if exponent < 2:
        return x if exponent else full_like(x, 1)
    root = _whole_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def floor(x: Any) -> Any:
    return _floor(x) if x.kind == FLOAT else x


def trunc(x: Any) -> Any:
    return where(x < 0, -floor(-x), floor(x)) if x.kind == FLOAT else x


def round_to_even(x: Any) -> Any:
    if x.kind != FLOAT:
        return x
    below = floor(x)
    return below + ((x - below > 0.5) | ((x - below == 0.5) & (below % 2 == 1)))


def div(x: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in (None, "floor", "trunc"):
        raise untraceable(f"div with rounding_mode={rounding_mode!r}")
    return x / other if rounding_mode is None else x // other if rounding_mode == "floor" else trunc(_own_div(x, other))


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def softplus(x: Any) -> Any:
    return maximum(x, 0.0) + log(1.0 + exp(-abs(x)))


OPERATORS: dict[str, Operation] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "truediv": truediv,
    "floordiv": floordiv,
    "mod": mod,
    "pow": power,
    "and": _bitwise("&", _and),
    "or": _bitwise("|", _or),
    "xor": _bitwise("^", lambda x, other: x != other),
    "lshift": lambda x, other: x * 2**other,
    "rshift": lambda x, other: x // 2**other,
}
"""Python's operators that have a reflected form."""


def _reflected(operation: Operation) -> Operation:
    return lambda x, other: operation(x.trace.lift(other), x)


_BY_NAMES: dict[str, Operation] = {
    **{f"__{name}__": operation for name, operation in OPERATORS.items()},
    **{f"__r{name}__": _reflected(operation) for name, operation in OPERATORS.items()},
    "add": add,
    "sub subtract": sub,
    "mul multiply": mul,
    "div divide true_divide": div,
    "floor_divide": floordiv,
    "remainder": mod,
    "fmod": lambda x, other: x - div(x, other, "trunc") * other,
    "pow power": power,
    "bitwise_and": OPERATORS["and"],
    "bitwise_or": OPERATORS["or"],
    "bitwise_xor": OPERATORS["xor"],
    "bitwise_left_shift left_shift": OPERATORS["lshift"],
    "bitwise_right_shift right_shift": OPERATORS["rshift"],
    "__invert__ bitwise_not invert": invert,
    "logical_and": lambda x, other: convert(x, TRUTH) & _truth(x, other),
    "logical_or": lambda x, other: convert(x, TRUTH) | _truth(x, other),
    "logical_xor": lambda x, other: convert(x, TRUTH) ^ _truth(x, other),
    "logical_not": lambda x: _not(convert(x, TRUTH)),
    "__lt__ lt less": lt,
    "__le__ le less_equal": le,
    "__gt__ gt greater": _reflected(lt),
    "__ge__ ge greater_equal": _reflected(le),
    "__eq__ eq equal": eq,
    "__ne__ ne not_equal": lambda x, other: _not(eq(x, other)),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "__pos__ positive clone contiguous": lambda x: x,
    "__neg__ neg negative": neg,
    "__abs__ abs absolute fabs": absolute,
    "sign": lambda x: convert((x > 0) - (x < 0), x.kind),
    "min minimum": minimum,
    "max maximum": maximum,
    "clamp clip": clamp,
    "clamp_min": lambda x, min: maximum(x, min),
    "clamp_max": lambda x, max: minimum(x, max),
    "relu": lambda x, inplace=False: where(x <= 0, 0, x),
    "masked_fill": lambda x, mask, value: where(x.trace.lift(mask), full_like(x, value), x),
    "__floor__ floor": floor,
    "__ceil__ ceil": lambda x: -floor(-x),
    "__trunc__ trunc": trunc,
    "__round__ round rint": round_to_even,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x,
    "sqrt": sqrt,
    "rsqrt": lambda x: 1.0 / sqrt(x),
    "exp": exp,
    "exp2": lambda x: exp(x * math.log(2)),
    "expm1": lambda x: exp(x) - 1.0,
    "log": log,
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "log1p": lambda x: log(x + 1.0),
    "sin": sin,
    "cos": cos,
    "tan": lambda x: sin(x) / cos(x),
    "tanh": tanh,
    "sigmoid expit": sigmoid,
    "silu": lambda x, inplace=False: x * sigmoid(x),
    "softplus": softplus,
    "logsigmoid log_sigmoid": lambda x: -softplus(-x),
    "to type astype type_as": to,
    "bool": lambda x: convert(x, TRUTH),
    "int long": lambda x: convert(x, INTEGER),
    "float double half bfloat16": lambda x: convert(x, FLOAT),
    "full_like new_tensor": full_like,
    "zeros_like": lambda x, **options: full_like(x, 0, **options),
    "ones_like": lambda x, **options: full_like(x, 1, **options),
    "new_full": _new_full,
    "new_zeros": lambda x, size, **options: _new_full(x, size, 0, **options),
    "new_ones": lambda x, size, **options: _new_full(x, size, 1, **options),
}
FUNCTIONS = {name: operation for names, operation in _BY_NAMES.items() for name in names.split()} | {"where": where}
METHODS = FUNCTIONS | {"where": lambda x, condition, other: where(x.trace.lift(condition), x, other)}
