"""FlashAttention-3's package, by which diffusers tells that it is installed."""

from . import flash_attn_interface

__all__ = ["flash_attn_interface"]
