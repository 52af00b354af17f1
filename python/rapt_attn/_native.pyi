from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

__version__: str

TABLES: tuple[str, ...]
"""The names that a call has for the tensors that its functions read."""

APPEND_OPERANDS: tuple[str, ...]
"""The names of an append's tensors, in order."""

def attention(framework: ModuleType, call: dict[str, Any]) -> Any:
    """Runs a forward call. `_arguments` describes the dictionary."""

def backward(framework: ModuleType, call: dict[str, Any]) -> None:
    """Fills the gradients that are in `call`."""

def block_mask(framework: ModuleType, like: Any, call: dict[str, Any]) -> Any:
    """Gives the map of a mask's blocks, on `like`'s device."""

def append(framework: ModuleType, tensors: list[Any], layout: str, pairing: str) -> None: ...
def merge(framework: ModuleType, groups: list[list[Any]], layout: str) -> None:
    """Runs either pass. Each group is `[out, lse, dout, dlse]` or its start: the whole's, and then each part's."""

class Planned:
    """A forward call that is planned, and holds its tensors."""

    workspace_size: int
    results: list[tuple[str, list[int], str]]
    """The name, the shape and the dtype of each."""

    def __init__(self, framework: ModuleType, call: dict[str, Any]) -> None: ...
    def run(self, given: dict[str, Any]) -> Any:
        """`given` holds tensors by name, and None for those that stay as planned."""

    def explain(self) -> str: ...

class Shortcut:
    """Runs the calls that its arguments show to be ordinary, and gives None for others. See `shortcut.rs`."""

    def __init__(
        self,
        framework: ModuleType,
        options: frozenset[str],
        state: list[tuple[Callable[[], Any], Any]],
        tensor: tuple[type, Callable[[Any], bool]],
        gradients: tuple[Callable[[], bool], Callable[..., bool]],
        written: Callable[[tuple[Any, ...]], None],
    ) -> None: ...
    def attention(self, q: Any, k: Any, v: Any, options: Mapping[str, Any]) -> Any: ...
    def run(self, plan: Planned, given: dict[str, Any]) -> Any: ...

def check_status(status: int) -> None:
    """Raises the fault that a kernel has noted, if any."""

def has_heads_first(layout: str) -> bool: ...
def last_plan() -> str | None:
    """Describes the plan of the latest call in this process."""

def compiled_kernels() -> int | None:
    """How many kernels have been compiled for the GPU of the latest call."""

def use_simulator(enabled: bool) -> None:
    """Sends CPU tensors through the simulated GPU. Only builds with the cargo feature `simulator` have it."""
