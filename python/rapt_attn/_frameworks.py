"""Finds the adapter for a tensor's framework, and imports no framework that the caller has not."""

import sys
from typing import Any


def adapter_for(kind: type, name: str = "q") -> Any:
    """The module whose `attention` and `backward` take tensors of this type."""
    # Whoever holds a framework's tensor has imported that framework. torch.compile can trace these imports, which
    # cost less than relative ones, and a cache here would make it warn or compile twice.
    if "torch" in sys.modules and issubclass(kind, sys.modules["torch"].Tensor):
        import rapt_attn._torch

        return rapt_attn._torch
    if "numpy" in sys.modules and issubclass(kind, sys.modules["numpy"].ndarray):
        import rapt_attn._numpy

        return rapt_attn._numpy
    raise TypeError(f"{name} must be a torch.Tensor or a numpy.ndarray, not {kind.__name__}")
