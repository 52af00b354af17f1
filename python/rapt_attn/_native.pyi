from types import ModuleType
from typing import Any

__version__: str

OPERANDS: tuple[str, ...]
"""The names of `attention`'s tensors, in order."""

def attention(framework: ModuleType, tensors: list[Any], options: tuple[Any, ...], out_dtype: object) -> Any:
    """Runs one call; `options` is `(layout, scale, causal, align, return_lse)`."""

def last_plan() -> str | None:
    """Describes the plan of the latest call in this process."""

def use_simulator(enabled: bool) -> None:
    """Sends CPU tensors through the simulated GPU. Only builds with the cargo feature `simulator` have it."""
