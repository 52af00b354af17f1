"""What the batch wrappers share: a plan's settings and lengths, and running with them."""

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._shared import Options, refuse
from ._call import Settings, attend, tokens_first, unpacked

_SETTINGS = frozenset(field.name for field in fields(Settings))
_HINTS = frozenset({"use_fp16_qk_reduction", "non_blocking", "max_token_per_sequence", "max_sequence_kv", "enable_pdl"})
_OFF = (None, False, 0)


def named(order: str, arguments: Sequence[Any], keywords: Options) -> Options:
    """`order` lists the names of the arguments that may come by position."""
    names = order.split()
    if len(arguments) > len(names) or not keywords.keys().isdisjoint(names[: len(arguments)]):
        raise TypeError(f"each optional argument may be given once, and those by position are {', '.join(names)}")
    return dict(zip(names, arguments, strict=False)) | keywords


def refuse_rest(options: Options) -> None:
    """Of what has not been translated, only hints may be set."""
    for name, value in options.items():
        if name not in _HINTS and (isinstance(value, Tensor) or value not in _OFF):
            refuse("it", **{name: value})


class Wrapper:
    def __init__(self, workspace: Tensor, kv_layout: str, use_cuda_graph: bool, buffers: Options, **jit: Any) -> None:
        refuse("FlashInfer's own kernels", **jit)
        self.device, self.is_cuda_graph_enabled, self._kv_layout = workspace.device, use_cuda_graph, kv_layout
        self._buffers = {name: buffer for name, buffer in buffers.items() if buffer is not None}
        self._settings: Settings | None = None

    def reset_workspace_buffer(self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor) -> None:
        """Does nothing, since Rapt takes any workspace from torch."""

    def end_forward(self) -> None:
        """Does nothing, as in the peer."""

    def _hold(self, name: str, tensor: Tensor) -> Tensor:
        """The tensor on the device. For CUDA graphs, every plan puts it at the same address."""
        # Pinned memory would be read later, when the caller may have changed it.
        is_queued = self.device.type != "cpu" and not tensor.is_pinned()
        if not self.is_cuda_graph_enabled:
            return tensor.to(self.device, non_blocking=is_queued, copy=True)
        if name not in self._buffers:
            self._buffers[name] = torch.empty_like(tensor, device=self.device)
        buffer: Tensor = self._buffers[name]
        may_be_shorter = name in ("indices", "custom_mask")
        if len(tensor) > len(buffer) or (len(tensor) < len(buffer) and not may_be_shorter):
            raise ValueError(f"{name} has {len(tensor)} entries, but its buffer for CUDA graphs has {len(buffer)}")
        buffer[: len(tensor)].copy_(tensor, non_blocking=is_queued)
        return buffer

    def _pages(
        self, indptr: Tensor, indices: Tensor, last_page_len: Tensor, page_size: int, options: Options
    ) -> Options:
        indptr, last_page_len = self._hold("indptr", indptr), self._hold("last_page_len", last_page_len)
        lengths = options.pop("seq_lens", None)
        if lengths is None:
            lengths = ((indptr.diff() - 1) * page_size + last_page_len).where(indptr.diff() > 0, 0)
        # It lists the same pages again, for other back ends.
        options.pop("block_tables", None)
        lengths = self._hold("seq_lens", lengths.flatten().int())
        return {"page_table": self._hold("indices", indices), "page_indptr": indptr, "seqused_k": lengths}

    def _plan(self, qo_indptr: Tensor, keys: Options, shapes: tuple[Any, Any], options: Options) -> None:
        """`shapes` are the trailing axes of q and of k."""
        self._settings = None
        settings = Settings(**{name: options.pop(name) for name in _SETTINGS & options.keys()})
        q_dtype = _dtype("q_data_type", options.pop("q_data_type", None) or "float16")
        self._expected = shapes, (q_dtype, _dtype("kv_data_type", options.pop("kv_data_type", None) or q_dtype))
        self._options = keys | {"cu_seqlens_q": self._hold("qo_indptr", qo_indptr)}
        self._options["out_dtype"] = _dtype("o_data_type", options.pop("o_data_type", None) or q_dtype)
        self._value_width = options.pop("head_dim_vo", None) or shapes[0][-1]
        # Callers set these so that a row does not depend on its batch.
        if any([options.pop("fixed_split_size", None) not in (None, -1), options.pop("disable_split_kv", False)]):
            self._options["batch_invariant"] = True
        self._plan_mask(options.pop("custom_mask", None), options.pop("packed_custom_mask", None))
        refuse_rest(options)
        self._settings = settings

    def _plan_mask(self, mask: Tensor | None, bits: Tensor | None) -> None:
        """The sequences' `[queries, keys]` masks lie end to end. When packed, each starts at a whole byte."""
        if bits is not None:
            mask = unpacked(bits)
        if mask is None:
            return
        keys = self._options["seqused_k"] if "page_table" in self._options else self._options["cu_seqlens_k"].diff()
        sizes = self._options["cu_seqlens_q"].diff() * keys
        starts = self._hold("mask_starts", pad(sizes if bits is None else (sizes + 7) // 8 * 8, (1, 0)).cumsum(0))
        if "custom_mask_buf" in self._buffers and "custom_mask" not in self._buffers:
            self._buffers["custom_mask"] = unpacked(self._buffers["custom_mask_buf"])
        flat = self._hold("custom_mask", mask.flatten().bool())
        self._options["mask_mod"] = lambda b, h, i, j: flat[starts[b] + i * j.length + j]

    def _run(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
        settings, take = self._settings, options.pop
        if settings is None:
            raise RuntimeError("plan must be called before run")
        k, v = tokens_first(self._kv_layout, k, v)
        found = (q.shape[1:], k.shape[1:]), (q.dtype, k.dtype)
        if found != self._expected or v.shape[-1] != self._value_width:
            raise ValueError(
                f"q and k have the trailing shapes and dtypes {found}, and v is {v.shape[-1]} wide, "
                f"but plan was given {self._expected} and {self._value_width}"
            )
        if changes := {name: value for name in _SETTINGS & options.keys() if (value := take(name)) is not None}:
            settings = replace(settings, **changes)
        call = self._options | {"out": take("out", None), "sinks": take("sinks", None)}
        scales = take("q_scale", None), take("k_scale", None), take("v_scale", None)
        lse, return_lse = take("lse", None), take("return_lse", False)
        refuse_rest(options)
        result = attend(q, k, v, settings, call, scales, return_lse or lse is not None, lse)
        return result if return_lse or lse is None else result[0]

    def run(self, *tensors: Any, **options: Any) -> Any:
        raise NotImplementedError

    def run_return_lse(self, *tensors: Any, **options: Any) -> Any:
        return self.run(*tensors, **options, return_lse=True)

    def forward(self, *tensors: Any, **options: Any) -> Any:
        """The old name of `run`, whose own settings replace all those of the plan."""
        if self._settings is not None:
            self._settings = Settings(**{name: options.pop(name) for name in _SETTINGS & options.keys()})
        return self.run(*tensors, **options)

    def forward_return_lse(self, *tensors: Any, **options: Any) -> Any:
        return self.forward(*tensors, **options, return_lse=True)


class PagedWrapper(Wrapper):
    def run(self, q: Tensor, paged_kv_cache: Tensor | tuple[Tensor, Tensor], **options: Any) -> Any:
        """The cache is a pair, or k and v stacked on a second axis. Pages of one slot need no axis for it."""
        k, v = paged_kv_cache.unbind(1) if isinstance(paged_kv_cache, Tensor) else paged_kv_cache
        if k.ndim == 3:
            k, v = (tensor.unsqueeze(1 if self._kv_layout == "NHD" else 2) for tensor in (k, v))
        return self._run(q, k, v, options)


def _dtype(name: str, dtype: Any) -> torch.dtype:
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype):
        raise ValueError(f"{name} is {dtype!r}, but must be a torch dtype or its name")
    if found.itemsize == 1:
        raise NotImplementedError(f"{name} is {found}, but Rapt does not support FP8 or other quantised types")
    return found
