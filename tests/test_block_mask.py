"""A block mask changes no result, and is refused by a call that it does not fit."""

import numpy as np
import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, leaves, qkv

QUERIES, KEYS = 130, 260


def inputs_on(device="cpu"):
    return qkv(queries=QUERIES, keys=KEYS, heads=2, kv_heads=1, width=16, device=device)


def in_documents(documents):
    return lambda b, h, i, j: documents[b, i] == documents[b, j + 3 * h]


def documents_on(device="cpu"):
    return torch.arange(KEYS + 3, device=device) // torch.tensor([[70], [200]], device=device)


def trained(inputs, **options):
    inputs = leaves(*inputs)
    out = ra.attention(*inputs, deterministic=True, **options)
    return [out, *torch.autograd.grad(out, inputs, out.detach())]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_both_passes_keep_their_bits(device):
    inputs, mask_mod, gain = inputs_on(device), in_documents(documents_on(device)), torch.full((2,), 0.5, device=device)
    with torch.inference_mode():
        blocks = ra.block_mask(mask_mod, 2, 2, QUERIES, KEYS, device=device)
    options = {"causal": True, "score_mod": lambda s, b, h, i, j: s * gain[h]}
    expected = trained(inputs, mask_mod=mask_mod, **options)
    assert_same(trained(inputs, mask_mod=blocks, **options), expected)
    assert_same(ra.plan(*inputs, mask_mod=blocks, **options).run(), expected[0])


def test_the_map_decides_what_is_skipped(device):
    inputs, blocks = (
        inputs_on(device),
        ra.block_mask(lambda b, h, i, j: j <= i, None, None, QUERIES, KEYS, device=device),
    )
    assert blocks._map[:, 0, 0].tolist() == [[0b1, 0b0], [0b11, 0b1], [0b111, 0b11]]
    assert_accurate(ra.attention(*inputs, mask_mod=blocks), *inputs, causal=True, align="top-left")
    blocks._map.zero_()
    assert not ra.attention(*inputs, mask_mod=blocks).any()


def test_packed_sequences_and_their_lengths(device):
    q, k, v = (x[0] for x in inputs_on(device))
    lengths = {"cu_seqlens_q": [0, 3, 3, 130], "cu_seqlens_k": [0, 70, 71, 260]}
    lengths = {name: torch.tensor(values, device=device) for name, values in lengths.items()}
    blocks = ra.block_mask(lambda b, h, i, j: j - j.length <= i - i.length, 3, None, 130, 260, device=device, **lengths)
    assert_accurate(ra.attention(q, k, v, mask_mod=blocks, **lengths), q, k, v, causal=True, **lengths)

    plan = ra.plan(q, k, v, mask_mod=blocks, **lengths)
    lengths["cu_seqlens_q"][1:3] = 65
    assert_accurate(plan.run(), q, k, v, causal=True, **lengths)
    with pytest.raises(
        ValueError, match="cu_seqlens_q must be the tensor that the block mask was made with, unchanged"
    ):
        ra.attention(q, k, v, mask_mod=blocks, **lengths)


@pytest.mark.filterwarnings("error:Dynamo")
def test_one_compiled_graph_takes_any_block_mask_or_makes_it():
    def layer(inputs, blocks):
        return ra.attention(*inputs, mask_mod=blocks)

    def model(inputs, documents):
        return layer(inputs, ra.block_mask(in_documents(documents), 2, 2, QUERIES, KEYS, device=documents.device))

    torch.compiler.reset()
    inputs, compiled = inputs_on(), [torch.compile(f, fullgraph=True, backend="aot_eager") for f in (layer, model)]
    for number, documents in enumerate([documents_on(), documents_on().flip(0)]):
        blocks = ra.block_mask(in_documents(documents), 2, 2, QUERIES, KEYS, device="cpu")
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = [compiled[0](inputs, blocks), compiled[1](inputs, documents)]
        assert_same(found, [ra.attention(*inputs, mask_mod=in_documents(documents))] * 2)


def test_numpy():
    arrays, documents = [x.float().numpy() for x in inputs_on()], documents_on().numpy()
    blocks = ra.block_mask(in_documents(documents), 2, 2, QUERIES, KEYS, device="numpy")
    expected = ra.attention(*arrays, mask_mod=in_documents(documents))
    np.testing.assert_array_equal(ra.attention(*arrays, mask_mod=blocks), expected)
    with pytest.raises(ValueError, match="for NumPy on cpu, but the call is for torch on cpu"):
        ra.attention(*inputs_on(), mask_mod=blocks)
    documents[0, 0] = 9
    with pytest.raises(ValueError, match="a tensor that it reads has changed"):
        ra.attention(*arrays, mask_mod=blocks)


def test_a_call_that_does_not_fit_is_refused(device):
    inputs, documents, used = inputs_on(device), documents_on(device), torch.tensor([260, 9], device=device)

    def attend(*sizes, made=None, **options):
        blocks = ra.block_mask(in_documents(documents), *sizes, device=device, **made or {})
        return ra.attention(*inputs, mask_mod=blocks, **options)

    for place, name in enumerate(["sequences", "heads", "queries", "keys"]):
        sizes = [size + (n == place) for n, size in enumerate([2, 2, QUERIES, KEYS])]
        with pytest.raises(ValueError, match=f"for {sizes[place]} {name}, but the call has {sizes[place] - 1}"):
            attend(*sizes)
    with pytest.raises(ValueError, match="made without seqused_k, but the call has one"):
        attend(2, 2, QUERIES, KEYS, seqused_k=used)
    with pytest.raises(ValueError, match="made with seqused_k, but the call has none"):
        attend(2, 2, QUERIES, KEYS, made={"seqused_k": used})
    with pytest.raises(ValueError, match="seqused_k must be the tensor"):
        attend(2, 2, QUERIES, KEYS, made={"seqused_k": used}, seqused_k=used.flip(0))
    with pytest.raises(TypeError, match="heads must be an int, as the mask depends on it, not NoneType"):
        attend(2, None, QUERIES, KEYS)
    with pytest.raises(ValueError, match="keys is -1, but must be from 0"):
        attend(2, 2, QUERIES, -1)

    blocks = ra.block_mask(in_documents(documents), 2, 2, QUERIES, KEYS, device=device)
    documents += 1
    with pytest.raises(ValueError, match="a tensor that it reads has changed"):
        ra.attention(*inputs, mask_mod=blocks)
