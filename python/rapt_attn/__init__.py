"""Exact fused attention for NVIDIA GPUs and CPUs."""

from ._attention import attention, attention_qkv
from ._backward import Gradients, backward
from ._block_mask import BlockMask, block_mask
from ._native import __version__
from ._plan import Plan, plan
from ._sdpa import replace_sdpa, scaled_dot_product_attention
from ._serving import append, merge

__all__ = [
    "BlockMask",
    "Gradients",
    "Plan",
    "__version__",
    "append",
    "attention",
    "attention_qkv",
    "backward",
    "block_mask",
    "merge",
    "plan",
    "register_torch_operators",
    "register_transformers",
    "replace_sdpa",
    "scaled_dot_product_attention",
]


def register_torch_operators() -> None:
    """Defines `torch.ops.rapt_attn`, for loading an exported program. The first call on torch tensors does so too."""
    from ._torch import operators  # noqa: F401


def register_transformers() -> None:
    """Makes `attn_implementation="rapt"` available to Hugging Face transformers."""
    from ._transformers import register

    register()
