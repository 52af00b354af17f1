"""Rapt and its peers: how each is found and called."""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import _native, attention
from .call import Adapter, Call
from .cudnn_graph import load_cudnn
from .inputs import Inputs
from .reference import Output

RAPT = "rapt"


def rapt(x: Inputs) -> Call:
    c = x.case
    options: dict[str, Any] = {"causal": c.causal, "return_lse": c.training}
    if c.layout == "packed":
        options.update(cu_seqlens_q=x.starts, cu_seqlens_k=x.starts)
    if c.layout == "bhsd":
        options.update(layout="bhsd")

    def view(t: Tensor) -> Tensor:
        return t.transpose(1, 2) if c.layout == "bhsd" else t

    def read(result: Any) -> Output:
        return Output(view(result[0]), result[1].mT) if c.training else Output(view(result))

    run = partial(attention, view(x.q), view(x.k), view(x.v), **options)
    return Call(run, read, plan=lambda: _native.last_plan() or "")


def _leaves(x: Inputs, tensors: Iterable[Tensor]) -> list[Tensor]:
    """Autograd functions keep the LSE only for inputs that need a gradient."""
    return [t.detach().requires_grad_(x.case.training) for t in tensors]


def _first(result: Any) -> Output:
    return Output(result[0])


def _packing(x: Inputs) -> dict[str, Any]:
    """FlashAttention's arguments for a packed batch."""
    if x.case.layout != "packed":
        return {}
    longest = {"max_seqlen_q": x.case.sq, "max_seqlen_k": x.case.sk}
    return {"cu_seqlens_q": x.starts, "cu_seqlens_k": x.starts, **longest}


def _sdpa(x: Inputs, shares_heads: bool = True) -> Call | None:
    c, k, v = x.case, x.k, x.v
    if c.layout == "packed":
        return None
    if c.hq != c.hkv and not shares_heads:
        k, v = (t.repeat_interleave(c.hq // c.hkv, 2) for t in (k, v))
    attend = partial(scaled_dot_product_attention, is_causal=c.causal, enable_gqa=k.size(2) < c.hq)
    leaves = _leaves(x, (t.transpose(1, 2) for t in (x.q, k, v)))
    return Call(partial(attend, *leaves), lambda out: Output(out.transpose(1, 2)))


def _sdpa_held_to(backend: SDPBackend, x: Inputs) -> Call | None:
    call = _sdpa(x, shares_heads=backend != SDPBackend.EFFICIENT_ATTENTION)
    return call and replace(call, scope=partial(sdpa_kernel, backend))


def _torch_varlen(x: Inputs) -> Call | None:
    c = x.case
    if c.layout != "packed":
        return None
    arguments = (x.q, x.k, x.v, x.starts, x.starts, c.sq, c.sk, 0.0, c.causal, False)
    return Call(partial(torch.ops.aten._flash_attention_forward, *arguments), _first)


def _fa3(operator: Any, x: Inputs) -> Call:
    # 0 lets it choose how to split the keys; its training entry points never split.
    options = {"is_causal": x.case.causal, "num_splits": int(x.case.training), **_packing(x)}
    return Call(partial(operator, x.q, x.k, x.v, **options), _first)


def _load_fa3() -> Adapter:
    """Both builds register the same operators, so a process can hold only one."""
    if find_spec("flash_attn_3") or not find_spec("fa3_xformers"):
        import_module("flash_attn_3._C")
    else:
        folder = Path(next(iter(import_module("fa3_xformers").__path__)))
        ctypes.CDLL(str(folder / "libcudart.so.12"))
        torch.ops.load_library(str(folder / "_C.so"))  # type: ignore[no-untyped-call]
    return partial(_fa3, torch.ops.flash_attn_3.fwd.default)


def _load_fa3_fwd() -> Adapter:
    import_module("fa3_fwd._C")
    operator = torch.ops.fa3_fwd.fwd.default
    return lambda x: _fa3(operator, x) if x.case.dtype == "bf16" else None


def _load_fa4() -> Adapter:
    cute = import_module("flash_attn.cute")

    def adapter(x: Inputs) -> Call:
        c = x.case
        attend = cute.flash_attn_varlen_func if c.layout == "packed" else cute.flash_attn_func
        options = {"causal": c.causal, "num_splits": int(c.training), **_packing(x)}
        return Call(partial(attend, *_leaves(x, (x.q, x.k, x.v)), **options), _first)

    return adapter


@dataclass(frozen=True)
class Peer:
    """`load` raises if the peer is not installed."""

    device: str
    load: Callable[[], Adapter]


PEERS = {
    "sdpa-cudnn": Peer("cuda", lambda: partial(_sdpa_held_to, SDPBackend.CUDNN_ATTENTION)),
    "sdpa-flash": Peer("cuda", lambda: partial(_sdpa_held_to, SDPBackend.FLASH_ATTENTION)),
    "sdpa-efficient": Peer("cuda", lambda: partial(_sdpa_held_to, SDPBackend.EFFICIENT_ATTENTION)),
    "torch-varlen": Peer("cuda", lambda: _torch_varlen),
    "cudnn": Peer("cuda", load_cudnn),
    "fa3": Peer("cuda", _load_fa3),
    "fa3-fwd": Peer("cuda", _load_fa3_fwd),
    "fa4": Peer("cuda", _load_fa4),
    "sdpa-cpu": Peer("cpu", lambda: _sdpa),
}


def find(names: Iterable[str], device: str) -> tuple[dict[str, Adapter], dict[str, str]]:
    """Rapt and those of the named peers that load, and why the others do not."""
    found: dict[str, Adapter] = {RAPT: rapt}
    absent = {}
    for name in names:
        if PEERS[name].device != device:
            absent[name] = f"it runs on {PEERS[name].device}"
            continue
        try:
            found[name] = PEERS[name].load()
        except Exception as error:  # A broken installation can raise anything.
            absent[name] = str(error)
    return found, absent
