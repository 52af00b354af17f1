"""Finds the adapter for a tensor's framework, and imports no framework that the caller has not."""

import sys
from collections.abc import Callable
from typing import Any

_known: dict[type, Any] = {}

SHORTCUTS: dict[type, Callable[..., Any]] = {}
"""For a type of q, what runs an ordinary call from q, k, v and the options, and gives None for any other."""


def adapter_for(kind: type, name: str = "q") -> Any:
    """The module whose functions take tensors of this type."""
    # torch.compile would compile again once the cache had changed.
    torch = sys.modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():
        return _imported(kind, name)
    return _known.get(kind) or _known.setdefault(kind, _imported(kind, name))


def adapter_on(device: Any) -> tuple[Any, Any]:
    """The adapter for a torch device or for `"numpy"`, and an empty tensor there."""
    if isinstance(device, str) and device == "numpy":
        import numpy

        return adapter_for(numpy.ndarray), numpy.empty(0)
    import torch

    if not isinstance(device, (str, int, torch.device)):
        raise TypeError(f'device must be a torch device, its name or "numpy", not {type(device).__name__}')
    return adapter_for(torch.Tensor), torch.empty(0, device=device)


def _imported(kind: type, name: str) -> Any:
    # Whoever holds a framework's tensor has imported that framework. torch.compile can trace these imports.
    if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
        import rapt_attn._torch

        return rapt_attn._torch
    if "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].ndarray):
        import rapt_attn._numpy

        return rapt_attn._numpy
    raise TypeError(f"{name} must be a torch.Tensor or a numpy.ndarray, not {kind.__name__}")
