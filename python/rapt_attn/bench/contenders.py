"""Rapt and its peers: how each is found and called."""

import ctypes
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .. import _native, attention, block_mask, plan
from .call import Adapter, Call, Run
from .case import PAGE
from .cudnn_graph import load_cudnn
from .flex import load_flex
from .inputs import Inputs
from .passes import swapped, through_autograd, unchanged
from .reference import Gradients, Output

RAPT = "rapt"
# Options that make a promise at some cost in time, and the contenders that set them.
PROMISES = {"deterministic": "rapt-deterministic", "batch_invariant": "rapt-batch-invariant"}
OURS = (RAPT, *PROMISES.values())

_MOST_REPEATED_BYTES = 4e9


def rapt(x: Inputs, **options: Any) -> Call:
    c = x.case
    options.update(causal=c.causal)
    if c.dropout:
        options.update(dropout=c.dropout)
    if c.window:
        options.update(window=c.window)
    if c.function:
        score_mod, mask_mod, _ = x.functions
        blocks = mask_mod and block_mask(mask_mod, c.batch, c.hq, c.sq, c.sk, device=x.device)
        options.update(score_mod=score_mod, mask_mod=blocks)
    if c.bias == "shared":
        options.update(mask=x.mask)
    if c.layout == "packed":
        options.update(cu_seqlens_q=x.starts, cu_seqlens_k=x.starts)
    if c.layout == "paged":
        options.update(page_table=x.page_table, seqused_k=x.lengths)
    if c.layout == "bhsd":
        options.update(layout="bhsd")
    view = swapped if c.layout == "bhsd" else unchanged

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Any:
        return attention(q, k, v, bias=bias, **options)

    def read(result: Any) -> Output:
        return Output(view(result[0]), result[1].mT) if c.training else Output(view(result))

    if c.timed == "forward":
        qkv = [view(t) for t in (x.q, x.k, x.v)]
        options.update({"mask": x.mask} if c.bias == "mask" else {"bias": x.bias} if c.bias else {})
        if c.training:
            options.update(return_lse=True)
        is_plannable = not c.training and not {"dropout", "deterministic"} & set(options)
        planned = partial(_planned, qkv, options) if is_plannable else None
        call = Call(partial(attention, *qkv, **options), read, planned=planned)
    else:
        call = through_autograd(x, attend, (x.q, x.k, x.v), view)
    return replace(call, plan=lambda: _native.last_plan() or "")


def _planned(qkv: list[Tensor], options: dict[str, Any]) -> Run:
    """As with cuDNN's graphs, the tensors are bound once."""
    planned = plan(*qkv, out=attention(*qkv, **options), **options)
    if not planned.workspace_size:
        return planned.run
    return partial(planned.run, workspace=qkv[0].new_empty(planned.workspace_size, dtype=torch.uint8))


def _packing(x: Inputs) -> dict[str, Any]:
    """FlashAttention's arguments for a packed or a paged batch."""
    if x.case.layout == "paged":
        return {"page_table": x.page_table, "seqused_k": x.lengths}
    if x.case.layout != "packed":
        return {}
    longest = {"max_seqlen_q": x.case.sq, "max_seqlen_k": x.case.sk}
    return {"cu_seqlens_q": x.starts, "cu_seqlens_k": x.starts, **longest}


class _Ready(torch.autograd.Function):
    """Stands for adding a mask to a shared bias, which was done beforehand. Only the gradient's sum takes time."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor, ready: Tensor) -> Tensor:
        return ready.view_as(ready)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.sum(0, keepdim=True), None


def _sdpa(x: Inputs, shares_heads: bool = True) -> Call | None:
    c, k, v = x.case, x.k, x.v
    if c.layout in ("packed", "paged") or c.window or c.function:
        return None
    if c.hq != c.hkv and not shares_heads:
        if k.nbytes * c.hq / c.hkv > _MOST_REPEATED_BYTES:
            return None
        k, v = (t.repeat_interleave(c.hq // c.hkv, 2) for t in (k, v))
    attend = partial(scaled_dot_product_attention, dropout_p=c.dropout, is_causal=c.causal, enable_gqa=k.size(2) < c.hq)
    if c.bias != "shared":
        return through_autograd(x, attend, (x.q, k, v), swapped)
    ready, join = x.masked_bias, _Ready.apply
    return through_autograd(x, lambda q, k, v, bias: attend(q, k, v, join(bias, ready)), (x.q, k, v), swapped)


def _sdpa_held_to(backend: SDPBackend, x: Inputs) -> Call | None:
    with sdpa_kernel(backend):
        call = _sdpa(x, shares_heads=backend != SDPBackend.EFFICIENT_ATTENTION)
    return call and replace(call, scope=partial(sdpa_kernel, backend))


def _window_sizes(x: Inputs) -> dict[str, int]:
    return dict(zip(("window_size_left", "window_size_right"), x.case.window or (), strict=False))


def _torch_varlen(x: Inputs) -> Call | None:
    c = x.case
    if c.layout != "packed" and not c.window:
        return None
    starts = x.starts if c.layout == "packed" else None
    options = (starts, starts, c.sq, c.sk, c.dropout, c.causal, False)
    operator = partial(torch.ops.aten._flash_attention_forward, **_window_sizes(x))
    return through_autograd(x, lambda *qkv: operator(*qkv, *options)[0], (x.q, x.k, x.v))


def _fa3(operators: Any, x: Inputs) -> Call | None:
    """Its operators have no autograd, which spares it that time on the host."""
    c, q, k = x.case, x.q, x.k
    if not c.is_plain:
        return None
    options = {"is_causal": c.causal, **_packing(x), **_window_sizes(x)}
    if c.latent:
        options.update(q_v=q[..., : c.dv], softmax_scale=c.d**-0.5)
        q, k = q[..., c.dv :], k[..., c.dv :]
    if c.layout == "paged":
        # A server works this out once for all layers.
        sizes = (c.batch, c.sq, c.sk, c.hq, c.hkv, q.size(-1), c.dv, q.dtype, x.lengths)
        options.update(scheduler_metadata=operators.get_scheduler_metadata(*sizes, page_size=PAGE, is_causal=c.causal))
    # 0 lets it choose how to split the keys; its training entry points never split.
    forward = partial(operators.fwd.default, q, k, x.v, num_splits=int(c.training), **options)
    if x.case.timed == "forward":
        return Call(forward, lambda result: Output(result[0]))

    def backward(saved: Any) -> list[Tensor]:
        gradients = [torch.empty_like(t) for t in (x.q, x.k, x.v)]
        operators.bwd.default(x.dout, x.q, x.k, x.v, *saved[:2], *gradients, **options)
        return gradients

    run = partial(backward, forward()) if x.case.timed == "backward" else lambda: backward(forward())
    return Call(run, lambda gradients: Gradients(*gradients))


def _load_fa3() -> Adapter:
    """Both builds register the same operators, so a process can hold only one."""
    if find_spec("flash_attn_3") or not find_spec("fa3_xformers"):
        import_module("flash_attn_3._C")
    else:
        folder = Path(next(iter(import_module("fa3_xformers").__path__)))
        ctypes.CDLL(str(folder / "libcudart.so.12"))
        torch.ops.load_library(str(folder / "_C.so"))  # type: ignore[no-untyped-call]
    return partial(_fa3, torch.ops.flash_attn_3)


def _load_fa3_fwd() -> Adapter:
    import_module("fa3_fwd._C")
    return lambda x: _fa3(torch.ops.fa3_fwd, x) if (x.case.dtype, x.case.timed) == ("bf16", "forward") else None


def _load_fa4() -> Adapter:
    cute = import_module("flash_attn.cute")

    def adapter(x: Inputs) -> Call | None:
        c = x.case
        if not c.is_plain or c.latent:
            return None
        attend = cute.flash_attn_varlen_func if c.lengths else cute.flash_attn_func
        options = {
            "causal": c.causal,
            "window_size": c.window or (None, None),
            "num_splits": int(c.training),
            **_packing(x),
        }
        return through_autograd(x, lambda *qkv: attend(*qkv, **options)[0], (x.q, x.k, x.v))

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
    "flex": Peer("cuda", load_flex),
    "sdpa-cpu": Peer("cpu", lambda: _sdpa),
}


@cache
def adapter_of(name: str) -> Adapter:
    """Raises if it is a peer that is not installed."""
    if name in PEERS:
        return PEERS[name].load()
    options: dict[str, Any] = {option: True for option, promised in PROMISES.items() if promised == name}
    return partial(rapt, **options)


def find(names: Iterable[str], device: str, promises: Iterable[str]) -> tuple[dict[str, Adapter], dict[str, str]]:
    """Rapt and those of the named peers that load, and why the others do not."""
    found = {name: adapter_of(name) for name in (RAPT, *(PROMISES[option] for option in promises))}
    absent = {}
    for name in names:
        if PEERS[name].device != device:
            absent[name] = f"it runs on {PEERS[name].device}"
            continue
        try:
            found[name] = adapter_of(name)
        except Exception as error:  # A broken installation can raise anything.
            absent[name] = str(error)
    return found, absent
