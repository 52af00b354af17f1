"""Attention of several queries a sequence. `backend` and `use_fp16_qk_reduction` are hints."""

from typing import Any

import torch
from torch import Tensor

from .._shared import Options, refuse
from ._call import Settings, attend, tokens_first, unpacked
from ._wrapper import PagedWrapper, Wrapper, named

_MASKS = "head_dim_vo custom_mask packed_custom_mask causal pos_encoding_mode use_fp16_qk_reduction"
_TYPES = "rope_scale rope_theta q_data_type kv_data_type o_data_type non_blocking"


def single_prefill_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale_q: Tensor | None = None,
    scale_k: Tensor | None = None,
    scale_v: Tensor | None = None,
    o_dtype: torch.dtype | None = None,
    custom_mask: Tensor | None = None,
    packed_custom_mask: Tensor | None = None,
    causal: bool = False,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_fp16_qk_reduction: bool = False,
    sm_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    backend: str = "auto",
    return_lse: bool = False,
    kv_cache_sf: Any = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
) -> Any:
    """Attention on one sequence's `[tokens, H, D]` tensors."""
    refuse("FP8 or FP4", scale_q=scale_q, scale_k=scale_k, scale_v=scale_v, kv_cache_sf=kv_cache_sf)
    k, v = tokens_first(kv_layout, k, v)
    options: Options = {"out_dtype": o_dtype}
    if packed_custom_mask is not None:
        custom_mask = unpacked(packed_custom_mask)[: len(q) * len(k)]
    if custom_mask is not None:
        if custom_mask.numel() != len(q) * len(k):
            raise ValueError(f"custom_mask has {custom_mask.numel()} entries, but must be [{len(q)}, {len(k)}]")
        options["mask"] = custom_mask.reshape(len(q), len(k)).bool()
    settings = Settings(causal, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
    return attend(q[None], k[None], v[None], settings, options, (None, k_scale, v_scale), return_lse)


def single_prefill_with_kv_cache_return_lse(*arguments: Any, **options: Any) -> Any:
    options.setdefault("return_lse", True)
    return single_prefill_with_kv_cache(*arguments, **options)


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
    ) -> None:
        buffers = {"qo_indptr": qo_indptr_buf, "indptr": paged_kv_indptr_buf, "indices": paged_kv_indices_buf}
        buffers |= {"last_page_len": paged_kv_last_page_len_buf, "custom_mask_buf": custom_mask_buf}
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, buffers, jit_args=jit_args, jit_kwargs=jit_kwargs
        )

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        """Takes the lengths and the settings of the runs that follow."""
        options = named(f"{_MASKS} sm_scale window_left logits_soft_cap {_TYPES}", arguments, keywords)
        keys = self._pages(paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len, page_size, options)
        self._plan(qo_indptr, keys, ((num_qo_heads, head_dim_qk), (page_size, num_kv_heads, head_dim_qk)), options)

    begin_forward = plan


class BatchPrefillWithRaggedKVCacheWrapper(Wrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        kv_indptr_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
    ) -> None:
        buffers = {"qo_indptr": qo_indptr_buf, "kv_indptr": kv_indptr_buf, "custom_mask_buf": custom_mask_buf}
        super().__init__(
            float_workspace_buffer, kv_layout, use_cuda_graph, buffers, jit_args=jit_args, jit_kwargs=jit_kwargs
        )

    def plan(
        self,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        """Takes the lengths and the settings of the runs that follow."""
        options = named(f"{_MASKS} window_left logits_soft_cap sm_scale {_TYPES}", arguments, keywords)
        keys = {"cu_seqlens_k": self._hold("kv_indptr", kv_indptr)}
        self._plan(qo_indptr, keys, ((num_qo_heads, head_dim_qk), (num_kv_heads, head_dim_qk)), options)

    begin_forward = plan

    def run(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return self._run(q, k, v, options)
