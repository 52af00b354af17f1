"""Functions that use torch's operations and capture its tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .operations import FLOAT, FUNCTIONS, INTEGER, METHODS, TRUTH, untraceable
from .trace import Trace, Value

_READABLE = (torch.float32, torch.int32, torch.int64, torch.bfloat16, torch.float16, torch.bool, torch.float64)


class _TorchValue(Value):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, operands: tuple[Any, ...] = (), options: Any = None) -> Any:
        name, options = function.__name__.removeprefix("special_"), options or {}
        if name == "__getitem__":
            return _indexed(*operands)
        # `Tensor.where` takes its condition second. `torch.equal` compares whole tensors.
        operation = None if name == "equal" else (FUNCTIONS if function is torch.where else METHODS).get(name)
        return _trace_of(name, (*operands, *options.values())).apply(f"torch.{name}", operation, operands, options)


class _Indexing(TorchFunctionMode):
    """`torch.compile` does not look for `__torch_function__` inside a tuple of indices."""

    def __torch_function__(self, function: Any, _: Any, operands: tuple[Any, ...] = (), options: Any = None) -> Any:
        return _indexed(*operands) if function.__name__ == "__getitem__" else function(*operands, **(options or {}))


def _indexed(tensor: Tensor, index: Any) -> Any:
    entries = index if isinstance(index, tuple) else (index,)
    for entry in entries:
        if isinstance(entry, Value):
            return entry.trace.read(tensor, entries)
    return tensor[index]


def _trace_of(name: str, operands: tuple[Any, ...]) -> Trace:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.trace
    raise untraceable(f"torch.{name} on a list of traced values")


class TorchTrace(Trace):
    library = "torch"
    value_type, tensor_type, dtypes = _TorchValue, Tensor, (torch.bool, torch.int32, torch.float32)

    def run(self, function: Callable[..., Any], *values: Value) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return function(*values)
        with _Indexing():
            return function(*values)

    def kind_of(self, dtype: Any) -> int | None:
        if not isinstance(dtype, torch.dtype):
            return self.kind_of(dtype.dtype) if isinstance(dtype, (Value, Tensor)) else None
        if dtype.is_complex:
            return None
        return FLOAT if dtype.is_floating_point else TRUTH if dtype == torch.bool else INTEGER

    def table(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.device:
            if not self._is_host_scalar(tensor):
                found = f"a tensor of shape {list(tensor.shape)} on {tensor.device}"
                raise ValueError(f"score_mod or mask_mod reads {found}, but the call is on {self.device}")
            tensor = tensor.to(self.device)
        return tensor if tensor.dtype in _READABLE else tensor.float() if tensor.is_floating_point() else tensor.long()

    def _lift_tensor(self, x: Any) -> Value:
        # Copying it to a GPU would wait, and could not be captured in a graph.
        if isinstance(x, Tensor) and self._is_host_scalar(x) and not (x.requires_grad or torch.compiler.is_compiling()):
            return self.lift(x.item())
        return super()._lift_tensor(x)

    def _is_host_scalar(self, tensor: Tensor) -> bool:
        """Torch lets these mix with tensors on any device."""
        return tensor.ndim == 0 and tensor.device.type == "cpu" and self.device.type != "cpu"
