"""Dropout's mask, and where its seed comes from."""

import numpy as np
import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, assert_accurate_gradients, leaves, qkv
from torch.utils.checkpoint import checkpoint


def gains(device, **options):
    """What dropout multiplies each weight of `qkv()` by, read off equal weights and one-hot values."""
    q, k, _ = qkv(device=device)
    v = torch.eye(53, device=device, dtype=q.dtype)[None, :, None].expand(2, -1, 2, -1)
    return ra.attention(q * 0, k, v, out_dtype=torch.float32, **options).transpose(1, 2) * 53


def test_both_passes_drop_the_same_weights(device):
    inputs, options = leaves(*qkv(device=device)), {"dropout": 0.25, "seed": 7}
    kept = gains(device, **options) > 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.015)

    out = ra.attention(*inputs, causal=True, **options)
    dout, plain = torch.randn_like(out), {"causal": True, "gains": kept.double() / 0.75}
    assert_accurate(out, *inputs, **plain)
    assert_accurate_gradients(torch.autograd.grad(out, inputs, dout), dout, *inputs, **plain)


def test_kept_weights_are_scaled_by_the_exact_probability(device):
    assert gains(device, dropout=0.99, seed=0).max().item() == pytest.approx(65536 / 655, rel=1e-5)


def test_the_lse_is_of_all_the_weights(device):
    inputs = qkv(device=device)
    (_, dropped), (_, whole) = (ra.attention(*inputs, dropout=p, return_lse=True) for p in (0.5, 0.0))
    assert torch.equal(dropped, whole)


def test_dropping_everything_gives_zeros(device):
    inputs = leaves(*qkv(device=device))
    out = ra.attention(*inputs, dropout=1.0)
    assert not any(x.any() for x in (out, *torch.autograd.grad(out.sum(), inputs)))


def test_a_seed_is_64_bits_however_it_is_given(device):
    seeds = [-1, 2**64 - 1, np.int64(-1), torch.tensor([-1], device=device), 2**32 - 1]
    first, *rest = (gains(device, dropout=0.5, seed=seed) for seed in seeds)
    assert [torch.equal(first, other) for other in rest] == [True, True, True, False]


def test_masks_follow_torchs_generator(device):
    inputs, outs = qkv(device=device), []
    for _ in range(2):
        torch.manual_seed(1)
        outs += [ra.attention(*inputs, dropout=0.5) for _ in range(2)]
    assert [torch.equal(outs[0], out) for out in outs] == [True, False, True, False]


def test_masks_follow_numpys_generator():
    arrays, outs = [x.numpy() for x in qkv(dtype=torch.float32)], []
    for _ in range(2):
        np.random.seed(1)
        outs += [ra.attention(*arrays, dropout=0.5) for _ in range(2)]
    assert [np.array_equal(outs[0], out) for out in outs] == [True, False, True, False]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_the_mask_repeats_under_checkpointing(device, use_reentrant):
    inputs = qkv(device=device)

    def gradients(run):
        torch.manual_seed(1)
        tensors = leaves(*inputs)
        run(lambda *tensors: ra.attention(*tensors, dropout=0.5).square(), *tensors).sum().backward()
        return [x.grad for x in tensors]

    recomputed = gradients(lambda *call: checkpoint(*call, use_reentrant=use_reentrant))
    assert all(map(torch.equal, recomputed, gradients(lambda layer, *tensors: layer(*tensors))))
