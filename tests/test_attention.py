"""The same results on the CPU, the simulated GPU and a real one."""

import random
from itertools import accumulate

import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, check, normal, qkv


def random_lengths(rng, batch, most):
    return [rng.choice([0, most, rng.randint(1, most), rng.randint(1, most)]) for _ in range(batch)]


@pytest.mark.parametrize("seed", range(12))
def test_random_problems_obey_the_accuracy_rule(device, seed):
    rng = random.Random(seed)
    batch, queries, keys, kv_heads = rng.randint(1, 3), rng.randint(1, 150), rng.randint(1, 200), rng.randint(1, 2)
    heads, width = kv_heads * rng.randint(1, 3), 8 * rng.randint(1, 32)
    where = {"device": device, "dtype": rng.choice([torch.bfloat16, torch.float16])}
    q, k, v = qkv(batch, queries, keys, heads, kv_heads, width, rng.choice([width, 8 * rng.randint(1, 32)]), **where)
    options = {
        "causal": rng.random() < 0.5,
        "align": rng.choice(["bottom-right", "top-left"]),
        "scale": rng.choice([None, None, 4 * width**-0.5, -0.1]),
        "layout": rng.choice(["bshd", "bhsd"]),
    }
    if options["layout"] == "bhsd":
        q, k, v = (x.transpose(1, 2).contiguous() for x in (q, k, v))
    if rng.random() < 0.3:
        options["mask"] = torch.rand(rng.choice([1, batch]), 1, queries, keys).to(device) < 0.7
    if rng.random() < 0.3:
        options["bias"] = normal(heads, queries, keys, **where)
    for name, most in [("seqused_q", queries), ("seqused_k", keys)]:
        if rng.random() < 0.3:
            dtype = rng.choice([torch.int32, torch.int64])
            options[name] = torch.tensor(random_lengths(rng, batch, most), device=device, dtype=dtype)
    check(q, k, v, **options)


def test_float32_on_the_cpu():
    check(*qkv(dtype=torch.float32), causal=True)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(device, causal):
    cu_q, cu_k = (torch.tensor([0, *accumulate(n)], device=device) for n in ([0, 70, 1, 20], [9, 130, 40, 0]))
    q, k, v = (x[0] for x in qkv(1, queries=100, keys=190, device=device))
    out = check(q, k, v, cu_seqlens_q=cu_q.int(), cu_seqlens_k=cu_k, causal=causal)
    assert not out[71:].any()


def test_padding_is_never_read(device):
    q, k, v = qkv(device=device)
    k[0, :11] = v[0, :11] = k[1, 30:] = v[1, 30:] = torch.nan
    start, used = torch.tensor([[11, 0], [42, 30]], device=device)
    check(q, k, v, k_start=start, seqused_k=used, causal=True)


def test_a_row_that_sees_no_key_is_zero(device):
    mask = torch.ones(37, 53, dtype=torch.bool, device=device)
    mask[5] = False
    assert not check(*qkv(device=device), mask=mask)[:, 5].any()


def test_a_float32_bias_with_half_precision_inputs(device):
    bias = torch.zeros(37, 53, device=device).masked_fill(torch.rand(37, 53).to(device) < 0.5, -torch.inf)
    check(*qkv(device=device, dtype=torch.float16), bias=bias)


def test_huge_scores(device):
    q, k, v = qkv(device=device)
    assert_accurate(ra.attention(q * 1e4, k * 1e4, v), q * 1e4, k * 1e4, v)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_empty_tensors(device, empty):
    q, k, v = qkv(**{empty: 0}, device=device)
    assert torch.equal(ra.attention(q, k, v), torch.zeros_like(q))


def offset_by_one(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


RESTRIDE = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "packed with others": lambda x: torch.stack([x, x, x], 2)[:, :, 1],
    "features apart": lambda x: torch.stack([x, x], -1)[..., 0],
    "odd rows": lambda x: torch.cat([x, x[..., :3]], -1)[..., :-3],
    "unaligned": offset_by_one,
    "lazily negated": lambda x: torch._neg_view(-x),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
}


@pytest.mark.parametrize("restride", RESTRIDE.values(), ids=RESTRIDE)
def test_any_strides(device, restride):
    q, k, v = qkv(device=device)
    assert_accurate(ra.attention(*map(restride, (q, k, v)), causal=True), q, k, v, causal=True)


def test_expanded_keys_and_values(device):
    q, k, v = qkv(kv_heads=1, device=device)
    check(q, k[:1].expand(2, -1, 4, -1), v[:1].expand(2, -1, 4, -1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_out_is_filled_and_its_surroundings_are_kept(device, dtype):
    q, k, v = qkv(device=device)
    whole = torch.full((2, 37, 3, 4, 32), 7, device=device, dtype=dtype)
    out = whole[:, :, 1]
    assert ra.attention(q, k, v, out=out) is out
    assert_accurate(out, q, k, v)
    assert (whole[:, :, ::2] == 7).all()


def test_out_dtype(device):
    q, k, v = qkv(device=device)
    out = ra.attention(q, k, v, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert not torch.equal(out, out.bfloat16().float())
    assert_accurate(out, q, k, v)


def test_calls_that_differ_in_one_option_do_not_share_a_plan(device):
    q, k, v = qkv(1, queries=4, keys=8, heads=8, kv_heads=8, device=device)
    for options in [{}, {"scale": 0.0}, {"scale": 0.5}, {"causal": True}, {"causal": True, "align": "top-left"}]:
        check(q, k, v, **options)
    check(k, k, v)
    check(k, k, v, layout="bhsd")


def test_repeated_calls_give_the_same_bits(device):
    q, k, v = qkv(device=device)
    assert torch.equal(ra.attention(q, k, v, deterministic=True), ra.attention(q, k, v))


@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_cpu_averages_values_whose_sum_overflows(dtype, queries):
    (q, k, v), options = qkv(queries=queries, keys=300, dtype=dtype), {"dropout": 0.25, "seed": 1}
    v = v.sigmoid()
    torch.testing.assert_close(ra.attention(q, k, v * 2.0**126, **options), ra.attention(q, k, v, **options) * 2.0**126)
