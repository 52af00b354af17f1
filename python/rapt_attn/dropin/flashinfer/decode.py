"""Attention of each sequence's newest tokens. `backend` and `use_tensor_cores` are hints."""

from typing import Any

import torch
from torch import Tensor

from ._call import Settings, attend, tokens_first
from ._wrapper import PagedWrapper, named

_ORDER = (
    "pos_encoding_mode window_left logits_soft_cap q_data_type kv_data_type o_data_type data_type "
    "sm_scale rope_scale rope_theta non_blocking block_tables seq_lens fixed_split_size disable_split_kv q_len_per_req"
)


def single_decode_with_kv_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    kv_layout: str = "NHD",
    pos_encoding_mode: str = "NONE",
    use_tensor_cores: bool = False,
    q_scale: float | None = None,
    k_scale: float | None = None,
    v_scale: float | None = None,
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of one `[H, D]` query."""
    k, v = tokens_first(kv_layout, k, v)
    settings = Settings(False, pos_encoding_mode, window_left, logits_soft_cap, sm_scale, rope_scale, rope_theta)
    result = attend(q[None, None], k[None], v[None], settings, {}, (q_scale, k_scale, v_scale), return_lse)
    return (result[0][0], result[1][0]) if return_lse else result[0]


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
    ) -> None:
        buffers = {"indptr": paged_kv_indptr_buffer, "indices": paged_kv_indices_buffer}
        buffers["last_page_len"] = paged_kv_last_page_len_buffer
        super().__init__(float_workspace_buffer, kv_layout, use_cuda_graph, buffers, jit_args=jit_args)
        self.use_tensor_cores = use_tensor_cores

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        *arguments: Any,
        **keywords: Any,
    ) -> None:
        """Takes the lengths and the settings of the runs that follow."""
        options = named(_ORDER, arguments, keywords)
        dtype, self._queries = options.pop("data_type", None), options.pop("q_len_per_req", 1)
        options.setdefault("q_data_type", "float16")
        options |= {name: options.get(name) or dtype for name in ("q_data_type", "kv_data_type")}
        keys = self._pages(indptr, indices, last_page_len, page_size, options)
        qo_indptr = self._queries * torch.arange(len(indptr), dtype=torch.int32, device=self.device)
        self._plan(qo_indptr, keys, ((num_qo_heads, head_dim), (page_size, num_kv_heads, head_dim)), options)

    begin_forward = plan

    def _run(self, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        if self._settings is not None:
            batch, given = len(self._options["seqused_k"]), options.pop("q_len_per_req", None)
            if given not in (None, self._queries) or len(q) != batch * self._queries:
                planned = f"{batch} sequences with q_len_per_req={self._queries}"
                raise ValueError(f"q has {len(q)} tokens and q_len_per_req is {given}, but plan was given {planned}")
            self._settings.causal = self._queries > 1
        return super()._run(q, k, v, options)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
    ) -> None:
        buffers = (indptr_buffer, indices_buffer, last_page_len_buffer)
        super().__init__(workspace_buffer, kv_layout, True, use_tensor_cores, *buffers)
