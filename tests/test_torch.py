"""Living with autograd, tracers and torch's settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, qkv
from rapt_attn import _native
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "out"])
def test_a_gradient_is_never_lost(name):
    q, k, v = qkv()
    tensors = {"q": q, "k": k, "v": v, "bias": torch.zeros(1, 53), "out": torch.empty_like(q)}
    tensors[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"{name} needs a gradient"):
        ra.attention(**tensors)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert_accurate(ra.attention(**tensors), q, k, v)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_tangent_is_never_lost():
    q, k, v = qkv()
    with torch.no_grad(), forward_ad.dual_level():
        assert_accurate(ra.attention(q, k, v), q, k, v)
        with pytest.raises(NotImplementedError, match="v needs a gradient"):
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


@pytest.mark.filterwarnings("error::UserWarning")
def test_torch_compile_gives_the_eager_result():
    def layer(q, k, v, out):
        ra.attention(q + 1, k, v, out=out)
        return ra.attention(out * 2, k, v, causal=True) + 1

    compiled = torch.compile(layer, backend="aot_eager")
    for queries in (5, 9, 9):
        q, k, v = qkv(queries=queries)
        assert torch.equal(compiled(q, k, v, torch.empty_like(q)), layer(q, k, v, torch.empty_like(q)))


TRACERS = {
    "jit": pytest.param(
        lambda f, inputs: torch.jit.trace(f, inputs),
        marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
    ),
    "make_fx": lambda f, inputs: make_fx(f)(*inputs),
    "vmap": lambda f, inputs: torch.vmap(f)(*(x[None] for x in inputs)),
    "functionalize": lambda f, inputs: torch.func.functionalize(f)(*inputs),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_tracers_that_would_miss_the_call_are_refused(trace):
    with pytest.raises(NotImplementedError, match="cannot run under"):
        trace(lambda q, k, v: ra.attention(q, k, v), qkv())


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
