"""Gradients, through autograd and through `ra.backward`."""

import numpy as np
import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, assert_accurate_gradients, leaves, normal, qkv
from rapt_attn import _native


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "top-left": {"causal": True, "align": "top-left", "scale": 0.3},
    "padded": {"causal": True, "seqused_q": ints(20, 37), "k_start": ints(3, 0), "seqused_k": ints(10, 0)},
    "mask": {"mask": torch.arange(37 * 53).view(37, 53) % 7 > 2},
}


def moved(options, device):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in options.items()}


@pytest.fixture
def backward_calls(monkeypatch):
    """The arguments of each backward call of the extension."""
    seen, run = [], _native.backward

    def spy(framework, call):
        seen.append(call)
        run(framework, call)

    monkeypatch.setattr(_native, "backward", spy)
    return seen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_gradients_flow_through_out_and_lse(device, options, dtype):
    inputs, options = leaves(*qkv(v_width=24, device=device, dtype=dtype)), moved(options, device)
    out, lse = ra.attention(*inputs, return_lse=True, **options)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    gradients = torch.autograd.grad((out, lse), inputs, (dout, dlse))
    assert_accurate_gradients(gradients, dout, *inputs, dlse, **options)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_float32_gradients_on_the_cpu(options):
    test_gradients_flow_through_out_and_lse("cpu", options, torch.float32)


def test_packed_sequences(device):
    inputs = leaves(*(x[0] for x in qkv(device=device)))
    options = moved({"cu_seqlens_q": ints(0, 9, 9, 30), "cu_seqlens_k": ints(0, 20, 25, 50), "causal": True}, device)
    out = ra.attention(*inputs, **options)
    dout = torch.randn_like(out)
    assert_accurate_gradients(torch.autograd.grad(out, inputs, dout), dout, *inputs, **options)


@pytest.mark.parametrize("shape", [(2, 4, 37, 53), (4, 37, 53), (2, 1, 1, 53), (37, 53)], ids=str)
def test_the_gradient_of_a_bias_is_summed_where_it_is_broadcast(device, shape):
    *inputs, bias = leaves(*qkv(device=device), normal(*shape, device=device))
    out = ra.attention(*inputs, bias=bias, causal=True)
    dout = torch.randn_like(out)
    assert_accurate_gradients(torch.autograd.grad(out, [*inputs, bias], dout), dout, *inputs, bias=bias, causal=True)


def test_the_sum_of_the_output_is_not_copied(device, backward_calls):
    inputs = leaves(*qkv(device=device))
    ra.attention(*inputs).sum().backward()
    assert_accurate_gradients([x.grad for x in inputs], 1.0, *inputs)
    assert backward_calls[0]["dout"].stride() == (0, 0, 0, 0)


def test_a_loss_on_the_lse_alone(device):
    inputs = leaves(*qkv(device=device))
    ra.attention(*inputs, return_lse=True)[1].sum().backward()
    assert_accurate_gradients([x.grad for x in inputs], 0.0, *inputs, 1.0)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_only_the_gradient_asked_for_is_computed(device, backward_calls, name):
    q, k, v = qkv(device=device)
    tensors = {"q": q, "k": k, "v": v, "bias": normal(37, 53, device=device)}
    tensors[name].requires_grad_()
    ra.attention(**tensors).sum().backward()
    assert_accurate_gradients([x.grad for x in tensors.values()], 1.0, **tensors)
    assert [x for x in tensors if f"d{x}" in backward_calls[0]] == [name]


def test_gradients_reach_through_out_and_a_wider_dtype(device):
    inputs = leaves(*qkv(device=device))
    out = torch.empty_like(inputs[0], dtype=torch.float32)
    assert ra.attention(*inputs, out=out) is out
    dout = torch.randn_like(out)
    assert_accurate_gradients(torch.autograd.grad(out, inputs, dout), dout, *inputs)


@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.float32, 32), (torch.bfloat16, 512), (torch.float32, 512)], ids=str
)
def test_float32_and_wide_heads(device, dtype, width):
    inputs = leaves(*qkv(batch=1, heads=2, kv_heads=1, width=width, dtype=dtype, device=device))
    out = ra.attention(*inputs, causal=True)
    dout = torch.randn_like(out)
    assert_accurate(out, *inputs, causal=True)
    assert_accurate_gradients(torch.autograd.grad(out, inputs, dout), dout, *inputs, causal=True)


def test_a_lazily_negated_gradient(device):
    inputs = leaves(*qkv(device=device))
    out = ra.attention(*inputs)
    dout = torch.randn_like(out)
    assert_accurate_gradients(torch.autograd.grad(out, inputs, torch._neg_view(dout)), -dout, *inputs)


def test_double_backward_is_refused(device):
    q, k, v = leaves(*qkv(device=device))
    (dq,) = torch.autograd.grad(ra.attention(q, k, v).sum(), q, create_graph=True)
    assert_accurate_gradients([dq, None, None], 1.0, q, k, v)
    with pytest.raises(NotImplementedError, match="no double backward"):
        (dq.sum() + q.sum()).backward()


def test_determinism_follows_the_option_and_torch(device, backward_calls):
    inputs = leaves(*qkv(device=device))
    for option, setting in [(False, False), (True, False), (False, True)]:
        torch.use_deterministic_algorithms(setting)
        try:
            ra.attention(*inputs, deterministic=option).sum().backward()
        finally:
            torch.use_deterministic_algorithms(False)
    assert [call["deterministic"] for call in backward_calls] == [False, True, True]


@pytest.mark.parametrize(
    ("shape", "axis", "options"),
    [
        ((2, 37, 3, 4, 32), -3, {"causal": True}),
        ((2, 37, 4, 3, 32), -2, {}),
        ((3, 2, 4, 37, 32), 0, {"layout": "bhsd"}),
        ((37, 3, 4, 32), 1, {"cu_seqlens_q": ints(0, 9, 30), "cu_seqlens_k": ints(0, 9, 30)}),
    ],
)
def test_a_packed_gradient_is_written_in_place(device, backward_calls, shape, axis, options):
    (packed,), options = leaves(normal(*shape, device=device)), moved(options, device)
    out = ra.attention_qkv(packed, axis=axis, **options)
    dout = torch.randn_like(out)
    (gradient,) = torch.autograd.grad(out, packed, dout)
    assert_accurate_gradients(gradient.unbind(axis), dout, *packed.unbind(axis), **options)
    assert backward_calls[0]["dq"].data_ptr() == gradient.data_ptr()


def test_a_packed_tensor_without_a_gradient(device):
    packed = normal(2, 37, 3, 4, 32, device=device)
    assert torch.equal(ra.attention_qkv(packed, causal=True), ra.attention(*packed.unbind(2), causal=True))


@pytest.mark.parametrize("saved", ["stats", "lse"])
def test_backward_without_autograd(device, saved):
    inputs, bias = qkv(device=device), normal(4, 37, 53, device=device)
    out, row_data = ra.attention(*inputs, bias=bias, **{f"return_{saved}": True})
    dout, dk = torch.randn_like(out), torch.empty_like(inputs[1], dtype=torch.float32)
    gradients = ra.backward(dout, *inputs, out, bias=bias, wrt=("q", "bias"), dk=dk, **{saved: row_data})
    assert gradients.dk is dk and gradients.dv is None
    assert_accurate_gradients(gradients, dout, *inputs, bias=bias)


def test_backward_takes_the_keys_in_parts():
    q, k, v = qkv(dtype=torch.float32)
    out, stats = ra.attention(q, k, v, return_stats=True)
    dout = torch.randn_like(out)
    parts = [ra.backward(dout, q, k[:, keys], v[:, keys], out, stats) for keys in (slice(20), slice(20, None))]
    dq, dk, dv, _ = zip(*parts, strict=True)
    assert_accurate_gradients([sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)], dout, q, k, v)


def test_backward_on_numpy_arrays():
    tensors = qkv(dtype=torch.float32)
    arrays, options = [x.numpy() for x in tensors], {"causal": True, "dropout": 0.25, "seed": 5}
    out, stats = ra.attention(*arrays, return_stats=True, **options)
    gradients = ra.backward(np.broadcast_to(np.float32(1), out.shape), *arrays, out, stats, **options)
    tensors = leaves(*tensors)
    expected = torch.autograd.grad(ra.attention(*tensors, **options).sum(), tensors)
    assert all(np.array_equal(found, x.numpy()) for found, x in zip(gradients[:3], expected, strict=True))
