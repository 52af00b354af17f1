"""FlashRT's interface."""

import pytest
import torch
from dropin_reference import attend, attend_each, band, close, ints
from plain import qkv
from rapt_attn.dropin import fa2_seqused_runtime as runtime


@pytest.mark.parametrize(("queries", "causal"), [(5, False), (5, True), (9, True)])
def test_static_buffers_are_written(queries, causal):
    q, k, v = qkv(queries=queries, keys=7, dtype=torch.float32)
    (out, lse), options = runtime.allocate_outputs(q), {"softmax_scale": 0.1, "causal": causal}
    workspace = runtime.allocate_workspace(q, k)
    assert runtime.forward_static(q, k, v, out=out, softmax_lse=lse, workspace=workspace, **options) is out
    expected, exact_lse = attend_each(q, k, v, band(queries, 7, right=0 if causal else -1), scale=0.1)
    close((out, lse), (expected, exact_lse.nan_to_num(neginf=torch.inf)))
    close(runtime.forward(q, k, v, **options), expected)
    with pytest.raises(ValueError, match="lse"):
        runtime.forward_static(q, k, v, out=out, softmax_lse=lse[1:])


@pytest.mark.parametrize("is_compiled", [False, True])
def test_lengths_are_read_on_each_call(is_compiled):
    q, k, v = qkv(dtype=torch.float32)
    (out, lse), run = runtime.allocate_outputs(q), runtime.forward_seqused_static
    run = torch.compile(run, fullgraph=True, backend="eager") if is_compiled else run
    for lengths in (ints(53, 1), ints(7, 20)):
        run(q, k, v, lengths, out=out, softmax_lse=lse)
        for b, length in enumerate(lengths):
            close((out[b], lse[b]), attend(q[b], k[b, :length], v[b, :length]))
