"""Living with autograd, tracers and torch's settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, qkv
from rapt_attn import _native
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "out"])
def test_nothing_is_recorded_without_grad_mode(device, name):
    q, k, v = qkv(device=device)
    tensors = {"q": q, "k": k, "v": v, "bias": torch.zeros(1, 53, device=device), "out": torch.empty_like(q)}
    tensors[name].requires_grad_()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_accurate(ra.attention(**tensors), q, k, v)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tangent_is_never_lost():
    q, k, v = qkv()
    with torch.no_grad(), forward_ad.dual_level():
        assert_accurate(ra.attention(q, k, v), q, k, v)
        with pytest.raises(NotImplementedError, match="v has a tangent"):
            ra.attention(q, k, forward_ad.make_dual(v, v))


def test_autograd_notices_that_out_was_overwritten():
    q, k, v = qkv()
    out = torch.ones_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * out).sum()
    ra.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_may_be_an_inference_tensor():
    with torch.inference_mode():
        q, k, v = qkv()
        assert_accurate(ra.attention(q, k, v, out=torch.empty_like(q)), q, k, v)


def test_fake_tensors_are_refused():
    with FakeTensorMode():
        inputs = qkv()
    with pytest.raises(TypeError, match="not a FakeTensor"):
        ra.attention(*inputs)


def test_torch_without_the_c_exchange_interface(device, monkeypatch):
    monkeypatch.delattr(torch.Tensor, "__dlpack_c_exchange_api__", raising=False)
    q, k, v = qkv(device=device)
    with torch.no_grad():
        assert_accurate(ra.attention(q.requires_grad_(), k, v), q, k, v)


@pytest.mark.parametrize("threads", [1, 3])
def test_cpu_threads_follow_torch(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        ra.attention(*qkv(queries=300, keys=300))
    finally:
        torch.set_num_threads(before)
    assert f"{threads} thread" in _native.last_plan()


def test_concurrent_calls(device):
    problems = [qkv(queries=queries, device=device) for queries in range(1, 9)]
    with ThreadPoolExecutor(4) as pool:
        for out, inputs in zip(pool.map(lambda inputs: ra.attention(*inputs), problems), problems, strict=True):
            assert_accurate(out, *inputs)
