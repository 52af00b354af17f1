"""FlashInfer's interface."""

import math

import numpy as np
import pytest
import torch
from dropin_reference import attend, band, close, ints, rotate
from plain import paginate
from rapt_attn.dropin import flashinfer

KEYS, WORKSPACE = (7, 10), torch.empty(0)
SLOPES = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3])
SETTINGS = [
    {},
    {"window_left": 3, "logits_soft_cap": 1.5, "sm_scale": 0.4},
    {"pos_encoding_mode": "ALIBI"},
    {"pos_encoding_mode": "ROPE_LLAMA", "rope_scale": 2.0, "rope_theta": 100.0},
]


def reference(q, k, v, causal=False, mask=None, sinks=None, **settings):
    i, j, mode, bias = torch.arange(len(q)), torch.arange(len(k)), settings.get("pos_encoding_mode"), 0
    if mode == "ALIBI":
        bias = SLOPES[:, None, None] * (j - i[:, None])
    if mode == "ROPE_LLAMA":
        frequencies = 100.0 ** (-torch.arange(4) / 4) / 2
        q, k = rotate(q, (i + len(k) - len(q)).outer(frequencies)), rotate(k, j.outer(frequencies))
    visible = band(len(q), len(k), settings.get("window_left", -1), 0 if causal and mask is None else -1)
    visible = visible if mask is None else visible & mask
    out, lse = attend(q, k, v, visible, bias, settings.get("sm_scale"), settings.get("logits_soft_cap"), sinks)
    return out, lse.T / math.log(2)


def bits(mask):
    return torch.from_numpy(np.packbits(mask.flatten().numpy(), bitorder="little"))


class Batch:
    def __init__(self, queries):
        self.q, (self.k, self.v) = torch.randn(sum(queries), 6, 8), torch.randn(2, 2, 10, 2, 8)
        self.queries, self.ends = queries, ints(0, queries[0], sum(queries))
        table, *self.cache = paginate(KEYS, 4, self.k, self.v)
        self.pages = ints(0, 2, 5), table[table >= 0], ints(3, 2)
        self.ragged = [torch.cat([x[0, :7], x[1]]) for x in (self.k, self.v)]

    def expected(self, masks=(None, None), **settings):
        parts = [
            reference(q, self.k[b, : KEYS[b]], self.v[b, : KEYS[b]], mask=masks[b], **settings)
            for b, q in enumerate(self.q.split(self.queries))
        ]
        return tuple(torch.cat(results) for results in zip(*parts, strict=True))


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_every_entry_point(settings, layout):
    def stored(*tensors):
        return [x.transpose(-3, -2).contiguous() if layout == "HND" else x for x in tensors]

    batch, planned = Batch((3, 4)), settings | {"q_data_type": "float32"}
    q, k, v = batch.q, batch.k[1], batch.v[1]
    found = flashinfer.single_prefill_with_kv_cache_return_lse(
        q, *stored(k, v), causal=True, kv_layout=layout, **settings
    )
    close(found, reference(q, k, v, True, **settings))
    found = flashinfer.single_decode_with_kv_cache(q[0], *stored(k, v), layout, return_lse=True, **settings)
    close(found, [x[0] for x in reference(q[:1], k, v, **settings)])

    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE, layout)
    paged.plan(batch.ends, *batch.pages, 6, 2, 8, 4, causal=True, **planned)
    close(paged.run(q, torch.stack(stored(*batch.cache), 1), return_lse=True), batch.expected(causal=True, **settings))
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(WORKSPACE, layout)
    ragged.plan(batch.ends, ints(0, 7, 17), 6, 2, 8, **planned)
    close(ragged.run_return_lse(q, *stored(*batch.ragged)), batch.expected(**settings))
    close(ragged.forward(q, *stored(*batch.ragged), causal=True), batch.expected(causal=True)[0])

    for queries in (1, 2):
        batch, decode = Batch((queries, queries)), flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE, layout)
        decode.plan(*batch.pages, 6, 2, 8, 4, q_len_per_req=queries, **planned)
        close(decode.run(batch.q, stored(*batch.cache), return_lse=True), batch.expected(causal=True, **settings))


@pytest.mark.parametrize("is_packed", [False, True])
def test_custom_masks_replace_the_causal_one(is_packed):
    def option(*masks):
        parts = [bits(mask) if is_packed else mask.flatten() for mask in masks]
        return {"packed_custom_mask" if is_packed else "custom_mask": torch.cat(parts), "causal": True}

    batch, masks = Batch((3, 4)), (torch.rand(3, 7) < 0.6, torch.rand(4, 10) < 0.6)
    expected = batch.expected(masks)[0]
    close(
        flashinfer.single_prefill_with_kv_cache(batch.q[3:], batch.k[1], batch.v[1], **option(masks[1])), expected[3:]
    )
    paged = flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
    paged.plan(batch.ends, *batch.pages, 6, 2, 8, 4, q_data_type=torch.float32, **option(*masks))
    close(paged.run(batch.q, tuple(batch.cache)), expected)
    ragged = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(
        WORKSPACE, "NHD", True, custom_mask_buf=torch.zeros(9).byte()
    )
    ragged.plan(batch.ends, ints(0, 7, 17), 6, 2, 8, q_data_type=torch.float32, **option(*masks))
    close(ragged.run(batch.q, *batch.ragged), expected)


def test_scales_sinks_and_places_for_the_results():
    batch, sinks, wrapper = Batch((1, 1)), torch.randn(6), flashinfer.BatchDecodeWithPagedKVCacheWrapper(WORKSPACE)
    wrapper.plan(*batch.pages, 6, 2, 8, 4, "NONE", -1, None, "float32", sm_scale=0.5, disable_split_kv=True)
    out, lse = torch.empty_like(batch.q), torch.empty(2, 6)
    assert wrapper.run(batch.q, batch.cache, q_scale=0.5, k_scale=3, v_scale=2, out=out, lse=lse, sinks=sinks) is out
    close((out / 2, lse), batch.expected(sm_scale=0.75, sinks=sinks))


def test_plans_for_graphs_keep_their_addresses():
    batch, buffers = Batch((1, 1)), [torch.zeros(size, dtype=torch.int32) for size in (3, 9, 2)]
    wrapper = flashinfer.CUDAGraphBatchDecodeWithPagedKVCacheWrapper(WORKSPACE, *buffers)
    wrapper.plan(ints(0, 0, 1), ints(0), ints(0, 1), 6, 2, 8, 4, q_data_type="float32")
    # A replay reads what the captured run was given.
    captured = wrapper._options
    wrapper.plan(*batch.pages, 6, 2, 8, 4, q_data_type="float32")
    wrapper._options = captured
    close(wrapper.run(batch.q, batch.cache), batch.expected()[0])
    with pytest.raises(ValueError, match="indptr has 2 entries"):
        wrapper.plan(ints(0, 1), ints(0), ints(1), 6, 2, 8, 4)


def test_merging():
    q, (k, v) = torch.randn(3, 6, 8), torch.randn(2, 9, 2, 8)
    first, second, whole = (reference(q, k[keys], v[keys]) for keys in (slice(4), slice(4, 9), slice(9)))
    close(flashinfer.merge_state(*first, *second), whole)
    close(flashinfer.merge_states(*(torch.stack(pair, 1) for pair in zip(first, second, strict=True))), whole)
    expected = [torch.cat([a[:1], b[1:]]) for a, b in zip(first, whole, strict=True)]
    flashinfer.merge_state_in_place(*first, *second, torch.tensor([False, True, True]))
    close(first, expected)


def test_refusals_name_their_argument():
    batch, wrapper = Batch((3, 4)), flashinfer.BatchPrefillWithPagedKVCacheWrapper(WORKSPACE)
    plan, single = (batch.ends, *batch.pages, 6, 2, 8, 4), (batch.q, batch.k[0], batch.v[0])
    for call, error, name in [
        (lambda: wrapper.run(batch.q, batch.cache), RuntimeError, "plan"),
        (lambda: wrapper.plan(*plan, kv_data_type=torch.float8_e4m3fn), NotImplementedError, "kv_data_type.*FP8"),
        (lambda: wrapper.plan(*plan, prefix_len_ptr=batch.ends), NotImplementedError, "prefix_len_ptr"),
        (lambda: wrapper.plan(*plan, pos_encoding_mode="ROPE"), ValueError, "pos_encoding_mode"),
        (lambda: wrapper.plan(*plan) or wrapper.run(batch.q, batch.cache), ValueError, "float16"),
        (lambda: flashinfer.single_prefill_with_kv_cache(*single, torch.ones(6)), NotImplementedError, "scale_q.*FP8"),
        (lambda: flashinfer.single_prefill_with_kv_cache(*single, kv_layout="x"), ValueError, "kv_layout"),
    ]:
        with pytest.raises(error, match=name):
            call()
