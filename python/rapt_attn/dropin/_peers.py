"""The libraries that have a drop-in."""

from typing import NamedTuple


class Peer(NamedTuple):
    distribution: str
    version: str
    """The release whose interface the drop-in has."""


PEERS = {
    "flash_attn": Peer("flash-attn", "2.8.4"),
    "flash_attn_interface": Peer("flash-attn-3", "3.0.0"),
    "flash_attn_3": Peer("flash-attn-3", "3.0.0"),
    "vllm_flash_attn": Peer("vllm-flash-attn", "2.7.2.post1"),
    "xformers": Peer("xformers", "0.0.35"),
    "flashinfer": Peer("flashinfer-python", "0.6.18"),
    "fa2_seqused_runtime": Peer("fa2-seqused-runtime", "0"),
}
"""By import name, which is also that of the drop-in's module."""
