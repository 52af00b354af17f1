"""Exact fused attention for NVIDIA GPUs and CPUs."""

from ._attention import attention
from ._native import __version__

__all__ = ["__version__", "attention", "register_transformers"]


def register_transformers() -> None:
    """Makes `attn_implementation="rapt"` available to Hugging Face transformers."""
    from ._transformers import register

    register()
