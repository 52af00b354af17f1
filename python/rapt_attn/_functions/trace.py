"""The record of what a call's functions do, and the values that they are run on.

A program is its steps, joined by semicolons. A step is an operation's name, the kind that it works in, and the steps
that it reads. Steps 0 to 6 are implied: the score, b, h, i, j, and the sequence's two lengths. Numbers and tensors stay
outside the program, so functions that differ only in those share a kernel.
"""

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

from .._native import TABLES
from .operations import FLOAT, FUNCTIONS, INTEGER, METHODS, TRUTH, Operation, untraceable

_IMPLIED_STEPS = 7
_QUERY, _KEY, _QUERIES, _KEYS = range(3, _IMPLIED_STEPS)

SEQUENCE, HEAD, LENGTHS = (1 << len(TABLES) + bit for bit in range(3))
"""What a value may depend on, beside the tables, each of which has one of the lower bits."""


class Value:
    """A boolean, an integer or a float that may differ from score to score. Its methods are those of `METHODS`."""

    __slots__ = ("kind", "reads", "step", "trace")
    shape, ndim = (), 0

    def __init__(self, trace: "Trace", step: int, kind: int, reads: int) -> None:
        self.trace, self.step, self.kind, self.reads = trace, step, kind, reads

    @property
    def length(self) -> "Value":
        """For `i`, how many queries the sequence has; for `j`, how many keys."""
        if self.step not in (_QUERY, _KEY):
            raise untraceable("`length` of anything but i and j")
        return type(self)(self.trace, _QUERIES if self.step == _QUERY else _KEYS, INTEGER, LENGTHS)

    @property
    def dtype(self) -> Any:
        return self.trace.dtypes[self.kind]

    @property
    def device(self) -> Any:
        return self.trace.device

    def __repr__(self) -> str:
        return f"<a traced {('boolean', 'integer', 'float')[self.kind]}>"

    def __bool__(self) -> NoReturn:
        what = "`if`, `and`, `or`, `not`, `min`, `max` or a chain of comparisons on a traced value"
        raise untraceable(what, "use `where`, `&`, `|`, `~`, `minimum` and `maximum`")

    def __float__(self) -> NoReturn:
        raise untraceable("`float` or a function of `math` on a traced value", "use torch's or NumPy's functions")

    def __int__(self) -> NoReturn:
        raise untraceable("`int` on a traced value", "use its method `int`")

    def __index__(self) -> NoReturn:
        raise untraceable("a traced value in `range`, in a slice or as a list's index", "index a tensor instead")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        advice = "only an array that the function holds in a variable of its own, in a call on arrays, can be indexed"
        raise untraceable("a traced value as a NumPy array or its index", advice)

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        return self.trace.apply(f"numpy.{name}", FUNCTIONS.get(name), operands, options)

    def __array_function__(self, function: Any, _: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = function.__name__
        # With one operand these reduce, and with two the second is an axis.
        operation = None if name in ("min", "max") else FUNCTIONS.get(name)
        return self.trace.apply(f"numpy.{name}", operation, operands, options)


for _name, _method in METHODS.items():
    setattr(Value, _name, _method)


class Row:
    """A tensor that has been indexed along only its first axes."""

    def __init__(self, trace: "Trace", tensor: Any, index: tuple[Any, ...]) -> None:
        self.trace, self.tensor, self.index = trace, tensor, index

    def __getitem__(self, index: Any) -> Any:
        return self.trace.read(self.tensor, self.index + (index if isinstance(index, tuple) else (index,)))


class Trace:
    """A subclass for each framework says what its tensors and dtypes are."""

    value_type = Value
    library: str
    tensor_type: type
    dtypes: tuple[Any, Any, Any]
    """One for each kind."""

    def __init__(self, device: Any) -> None:
        self.device, self.reads = device, 0
        self.steps: list[str] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.captured: list[Any] = []

    def copy(self) -> "Trace":
        trace = type(self)(self.device)
        trace.steps, trace.captured, trace.reads = list(self.steps), list(self.captured), self.reads
        trace.integers, trace.floats = list(self.integers), list(self.floats)
        return trace

    def run(self, function: Callable[..., Any], *values: Value) -> Any:
        """Calls `function` in such a way that it can index tensors with these values."""
        raise NotImplementedError

    def kind_of(self, dtype: Any) -> int | None:
        """The kind of a dtype, or of a value that has one. It is None for anything else."""
        raise NotImplementedError

    def table(self, tensor: Any) -> Any:
        """What the kernel reads for a captured tensor."""
        raise NotImplementedError

    def add_mask_mod(self, function: Callable[..., Any]) -> None:
        self._add("mask_mod", function, [])

    def add_score_mod(self, function: Callable[..., Any]) -> None:
        self._add("score_mod", function, [self.value_type(self, 0, FLOAT, 0)])

    def arguments(self) -> dict[str, Any]:
        """What stands for the functions in a call."""
        tables = {TABLES[n]: self.table(tensor) for n, tensor in enumerate(self.captured) if self.reads >> n & 1}
        numbers = {"integers": self.integers or None, "floats": self.floats or None}
        return {"program": ";".join(self.steps), **numbers, **tables}

    def name_of(self, tensor: Any) -> str | None:
        """The table that a captured tensor has become, if a result depends on it."""
        number = self._number_of(tensor)
        return TABLES[number] if self.reads >> number & 1 and number < len(self.captured) else None

    def push(self, name: str, kind: int, operands: object, reads: int, gives: int | None = None) -> Value:
        self.steps.append(f"{name} {kind} {operands}")
        return self.value_type(self, _IMPLIED_STEPS + len(self.steps) - 1, kind if gives is None else gives, reads)

    def apply(self, name: str, operation: Operation | None, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Records a call of one of a framework's functions."""
        if operation is None:
            raise untraceable(name)
        if not operands or options.get("out") is not None:
            raise untraceable(f"{name} with `out`, or with its first operand passed by name")
        return operation(self.lift(operands[0]), *operands[1:], **options)

    def lift(self, x: Any, context: str = "score_mod or mask_mod computes with") -> Value:
        """`x` as a value of this trace."""
        if isinstance(x, Value):
            if x.trace is not self:
                raise untraceable("a traced value that was kept from another call")
            return x
        if isinstance(x, float):
            self.floats.append(x)
            return self.push("number", FLOAT, len(self.floats) - 1, 0)
        if isinstance(x, int):
            self.integers.append(int(x) if isinstance(x, bool) else x)
            return self.push("number", TRUTH if isinstance(x, bool) else INTEGER, len(self.integers) - 1, 0)
        if isinstance(x, (self.tensor_type, Row)):
            return self._lift_tensor(x)
        if isinstance(x, Real):
            return self.lift(int(x) if isinstance(x, Integral) else float(x))
        # NumPy's own scalars, and the arrays that it makes of them.
        if type(x).__module__ == "numpy" and getattr(x, "ndim", None) == 0:
            return self.lift(x.item(), context)
        raise TypeError(f"{context} a {type(x).__name__}, but only numbers and tensors like q can be traced")

    def read(self, tensor: Any, index: tuple[Any, ...]) -> Any:
        """`tensor[index]`."""
        if len(index) < len(shape := tensor.shape):
            return Row(self, tensor, index)
        if len(index) > len(shape) or len(shape) > 4 or 0 in shape:
            what = f"a tensor of shape {list(shape)} with {len(index)} indices"
            raise untraceable(what, "it needs an element, at most four axes, and one index for each")
        kind, number = self.kind_of(tensor.dtype), self._number_of(tensor)
        if kind is None:
            raise untraceable(f"a tensor of dtype {tensor.dtype}")
        if number == len(TABLES):
            raise untraceable(f"more than {len(TABLES)} tensors between them", "stack some, or capture plain numbers")
        if number == len(self.captured):
            self.captured.append(tensor)
        steps, reads = str(number), 1 << number
        for axis, entry in enumerate(index):
            value = self.lift(entry) if isinstance(entry, Value) else self._plain_index(entry, shape[axis])
            if value.kind != INTEGER:
                raise untraceable(f"{value} as an index", "convert it with its method `long`")
            steps, reads = f"{steps} {value.step}", reads | value.reads
        return self.push("read", kind, steps, reads)

    def _lift_tensor(self, x: Any) -> Value:
        tensor = x.tensor if isinstance(x, Row) else x
        if isinstance(x, Row) or any(size != 1 for size in tensor.shape):
            raise untraceable(f"several elements of a tensor of shape {list(tensor.shape)}", "index each of its axes")
        value: Value = self.read(tensor, (0,) * tensor.ndim)
        return value

    def _plain_index(self, entry: Any, size: int) -> Value:
        if isinstance(entry, slice) or entry is None or entry is Ellipsis:
            raise untraceable("`:`, `...` or None beside a traced index", "slice the tensor first")
        if isinstance(entry, int) and not -size <= entry < size:
            raise IndexError(f"score_mod or mask_mod reads index {entry} of an axis of size {size}")
        return self.lift(entry)

    def _number_of(self, tensor: Any) -> int:
        for number, known in enumerate(self.captured):
            if known is tensor:
                return number
        return len(self.captured)

    def _add(self, name: str, function: Callable[..., Any], score: list[Value]) -> None:
        value = self.value_type
        b, h = value(self, 1, INTEGER, SEQUENCE), value(self, 2, INTEGER, HEAD)
        try:
            result = self.run(function, *score, b, h, value(self, _QUERY, INTEGER, 0), value(self, _KEY, INTEGER, 0))
        except AttributeError as error:
            if isinstance(error.obj, Value):
                raise untraceable(f"`.{error.name}` on a traced value") from error
            raise
        result = self.lift(result, f"{name} returned")
        if not score and result.kind != TRUTH:
            raise TypeError(f"mask_mod returned {result}, but must return a boolean")
        self.reads |= self.push(name, result.kind, result.step, result.reads).reads
