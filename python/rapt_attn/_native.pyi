from types import ModuleType
from typing import Any

__version__: str

OPERANDS: tuple[str, ...]
"""The names of a call's tensors, in order."""

def attention(framework: ModuleType, tensors: list[Any], options: tuple[Any, ...], results: tuple[Any, ...]) -> Any:
    """Runs a forward call. `_arguments` describes the arguments."""

def backward(framework: ModuleType, tensors: list[Any], options: tuple[Any, ...]) -> None:
    """Fills the gradients that are among `tensors`."""

def has_heads_first(options: tuple[Any, ...]) -> bool:
    """Whether the layout in `options` puts heads before tokens."""

def last_plan() -> str | None:
    """Describes the plan of the latest call in this process."""

def use_simulator(enabled: bool) -> None:
    """Sends CPU tensors through the simulated GPU. Only builds with the cargo feature `simulator` have it."""
