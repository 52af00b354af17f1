"""cuDNN through its own graph API, which takes windows, packed and paged batches and costs the host less."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .call import Adapter, Call, Run
from .case import PAGE
from .inputs import Inputs
from .reference import Gradients, Output

# On longer dense calls `sdpa-cudnn` times the same kernels, and a second plan is slow to build.
_DENSE_BELOW_FLOOR_US = 20.0


def load_cudnn() -> Adapter:
    cudnn = import_module("cudnn")
    return partial(_attention, cudnn, cudnn.create_handle())


class _Graph:
    """A cuDNN graph and the tensors bound to it."""

    def __init__(self, cudnn: Any, handle: int, x: Inputs) -> None:
        cudnn.set_stream(handle, torch.cuda.current_stream().cuda_stream)
        self.cudnn, self.handle, self.x = cudnn, handle, x
        self.bound: dict[int, Tensor] = {}
        self.ops = cudnn.pygraph(
            io_data_type=cudnn.datatypes._library_type(x.q.dtype),
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=handle,
        )

    def bind(self, t: Tensor, output: Any = None) -> Any:
        """Makes `t` an input, or the storage of `output`."""
        t = t if t.dim() == 4 else t.view(-1, 1, 1, 1)
        shape, strides, uid = list(t.shape), list(t.stride()), len(self.bound) + 1
        self.bound[uid] = t
        node = self.ops.tensor(shape, strides, t.dtype) if output is None else output.set_output(True)
        node.set_dim(shape).set_stride(strides).set_data_type(t.dtype).set_uid(uid)
        return node

    def bind_rows(self, t: Tensor, output: Any = None) -> Any:
        """`bind` for a tensor that ends in (token, head, feature)."""
        c = self.x.case
        if c.layout != "packed":
            return self.bind(t.transpose(1, 2), output)
        node = self.bind(t[None].transpose(1, 2), output).set_dim([c.batch, t.size(1), c.sq, c.d])
        node.set_stride([c.sq * t.stride(0), c.d, t.stride(0), 1])
        node.set_ragged_offset(self.bind(self.x.starts.long() * t.stride(0)))
        return node

    def build(self) -> Run:
        self.ops.build([self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])
        size = self.ops.get_workspace_size() + 1
        workspace = torch.empty(size, dtype=torch.uint8, device=self.x.device)
        return partial(self.ops.execute, self.bound, workspace, self.handle)


def _attention(cudnn: Any, handle: int, x: Inputs) -> Call | None:
    c = x.case
    is_wanted = c.timed == "forward" and (c.lengths or (not c.training and c.floor_us <= _DENSE_BELOW_FLOOR_US))
    if not (c.is_plain or c.bias == "mask") or c.latent or not (is_wanted or c.window):
        return None
    graph = _Graph(cudnn, handle, x)
    operands = [graph.bind_rows(t) for t in (x.q, x.k, x.v)]
    causal = "use_causal_mask_bottom_right" if c.layout == "paged" else "use_causal_mask"
    options: dict[str, Any] = {"attn_scale": c.d**-0.5, causal: c.causal}
    if c.window:
        # Its left bound counts the diagonal.
        options.update({causal: False}, diagonal_band_left_bound=c.window[0] + 1, diagonal_band_right_bound=c.window[1])
    if x.bias is not None:
        options.update(bias=graph.bind(x.bias[:, :1]))
    if c.lengths:
        seq_len_q, seq_len_kv = (graph.bind(x.ints(list(side))) for side in zip(*c.sequences, strict=True))
        options.update(use_padding_mask=True, seq_len_q=seq_len_q, seq_len_kv=seq_len_kv)
    if c.layout == "paged":
        options.update({f"paged_attention_{name}_table": graph.bind(x.page_table[:, None, :, None]) for name in "kv"})
        options.update(paged_attention_max_seq_len_kv=x.page_table.size(1) * PAGE)
    nodes = graph.ops.sdpa(*operands, generate_stats=c.training, **options)
    out = torch.full_like(x.q, torch.nan)
    graph.bind_rows(out, nodes[0])
    stats = torch.zeros(c.batch, c.hq, c.sq, 1, device=x.device)
    if c.training:
        graph.bind(stats, nodes[1])
    forward = graph.build()
    if c.timed == "forward":
        return Call(forward, lambda _: Output(out))

    forward()
    graph = _Graph(cudnn, handle, x)
    operands = [graph.bind_rows(t) for t in (x.q, x.k, x.v, out, x.dout)]
    gradients = [torch.full_like(t, torch.nan) for t in (x.q, x.k, x.v)]
    for gradient, node in zip(gradients, graph.ops.sdpa_backward(*operands, graph.bind(stats), **options), strict=True):
        graph.bind_rows(gradient, node)
    backward = graph.build()
    return Call(backward if c.timed == "backward" else lambda: (forward(), backward()), lambda _: Gradients(*gradients))
