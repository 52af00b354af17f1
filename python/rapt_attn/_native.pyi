from types import ModuleType
from typing import Any

__version__: str

OPERANDS: tuple[str, ...]
"""The names of a call's tensors, in order."""

APPEND_OPERANDS: tuple[str, ...]
"""The same for an append."""

def attention(framework: ModuleType, tensors: list[Any], options: tuple[Any, ...], results: tuple[Any, ...]) -> Any:
    """Runs a forward call. `_arguments` describes the arguments."""

def backward(framework: ModuleType, tensors: list[Any], options: tuple[Any, ...]) -> None:
    """Fills the gradients that are among `tensors`."""

def append(framework: ModuleType, tensors: list[Any], layout: str, pairing: str) -> None: ...
def merge(framework: ModuleType, groups: list[list[Any]], layout: str) -> None:
    """Runs either pass. Each group is `[out, lse, dout, dlse]` or its start: the whole's, and then each part's."""

class Planned:
    """A forward call that is planned, and holds its tensors."""

    workspace_size: int
    results: list[tuple[str, list[int], str]]
    """The name, the shape and the dtype of each."""

    def __init__(
        self, framework: ModuleType, tensors: list[Any], options: tuple[Any, ...], results: tuple[Any, ...]
    ) -> None: ...
    def run(self, given: dict[str, Any]) -> Any:
        """`given` holds tensors by name, and None for those that stay as planned."""

    def explain(self) -> str: ...

def check_status(status: int) -> None:
    """Raises the fault that a kernel has noted, if any."""

def has_heads_first(options: tuple[Any, ...]) -> bool:
    """Whether the layout in `options` puts heads before tokens."""

def last_plan() -> str | None:
    """Describes the plan of the latest call in this process."""

def use_simulator(enabled: bool) -> None:
    """Sends CPU tensors through the simulated GPU. Only builds with the cargo feature `simulator` have it."""
