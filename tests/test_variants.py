"""Windows, chunks, softcap, ALiBi and sinks, against the same steps in plain torch."""

from functools import partial

import numpy as np
import pytest
import rapt_attn as ra
import torch
from plain import leaves, normal, qkv

SLOPES = torch.tensor([0.5, 0.25, 0.125, 0.0625])
EACH = {
    "window": (9, 2),
    "chunk": 16,
    "softcap": 1.5,
    "alibi_slopes": SLOPES,
    "sinks": torch.tensor([-1.0, 0.0, 2.0, 5.0]),
}
CALLS = [
    *({name: value} for name, value in EACH.items()),
    {"window": [None, 0], "align": "top-left"},
    {"window": (np.int64(5), 10**30), "causal": True},
    {"alibi_slopes": torch.stack([SLOPES, -SLOPES]).double(), "align": "top-left"},
    EACH,
]


def plain(q, k, v, sinks=None, *, window=(None, None), chunk=None, softcap=None, alibi_slopes=None, **options):
    dtype = options.get("dtype", torch.float64)
    q, k, v = (x.to(dtype).repeat_interleave(q.shape[2] // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    diagonal, key = torch.arange(queries)[:, None] + (0 if "align" in options else keys - queries), torch.arange(keys)
    scores = q @ k.mT * q.shape[-1] ** -0.5
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if alibi_slopes is not None:
        scores = (scores - alibi_slopes[..., None, None] * (diagonal - key).abs()).to(dtype)
    left, right = (keys if side is None else min(side, keys) for side in window)
    is_hidden = (key < diagonal - left) | (key > diagonal + (0 if "causal" in options else right))
    scores = scores.masked_fill(is_hidden | (key // (chunk or keys) != diagonal // (chunk or keys)), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(dtype)[:, None, None].expand(*scores.shape[:-1], 1)], -1)
    return (scores.softmax(-1)[..., :keys] @ v).transpose(1, 2), scores.logsumexp(-1)


def fused(q, k, v, sinks=None, **options):
    return ra.attention(q, k, v, sinks=sinks, return_lse=True, **options)


def trained(function, options, dtype=torch.float32, device="cpu"):
    """Both results, and the gradients of q, k, v and any sinks."""
    torch.manual_seed(0)
    options = {name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()}
    inputs = leaves(*qkv(dtype=dtype, device=device), *([options.pop("sinks")] if "sinks" in options else []))
    results = function(*inputs, **options)
    loss = sum((x * normal(*x.shape, device=device)).sum() for x in results)
    return [x.double().cpu() for x in (*results, *torch.autograd.grad(loss, inputs))]


@pytest.mark.parametrize("options", CALLS, ids="+".join)
def test_both_passes_match_plain_torch(options):
    torch.testing.assert_close(trained(fused, options), trained(plain, options), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("device", ["simulator", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
@pytest.mark.parametrize(
    ("dtype", "options"),
    [*((torch.bfloat16, options) for options in CALLS), (torch.float32, EACH)],
    ids=lambda x: "+".join(x) if isinstance(x, dict) else str(x),
)
def test_a_gpu_is_accurate_in_both_passes(device, dtype, options):
    exact, found = trained(plain, options, dtype), trained(fused, options, dtype, device)
    rough = trained(partial(plain, dtype=dtype), options, dtype)
    for place, (own, right, plainly) in enumerate(zip(found, exact, rough, strict=True)):
        rounding = torch.finfo(dtype).eps / 2 * right.abs().max()
        assert (own - right).abs().max() <= (2 if place < 2 else 3) * (plainly - right).abs().max() + rounding


def test_compiled_training_matches_eager():
    torch.compiler.reset()
    compiled = torch.compile(fused, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(trained(compiled, EACH), trained(fused, EACH), rtol=0, atol=0)


def test_sinks_alone_may_need_a_gradient():
    inputs, (sinks,) = qkv(dtype=torch.float32), leaves(EACH["sinks"])
    (expected,) = torch.autograd.grad(plain(*inputs, sinks)[0].sum(), sinks)
    torch.testing.assert_close(torch.autograd.grad(fused(*inputs, sinks)[0].sum(), sinks)[0], expected)
    torch.testing.assert_close(torch.func.grad(lambda sinks: fused(*inputs, sinks)[0].sum())(sinks), expected)


def test_numpy_and_plans_match_torch():
    *tensors, sinks = leaves(*qkv(dtype=torch.float32), EACH["sinks"])
    expected = ra.attention(*tensors, **EACH | {"sinks": sinks})
    expected.sum().backward()
    arrays = [x.detach().numpy() for x in tensors]
    options = {name: x.numpy() if torch.is_tensor(x) else x for name, x in EACH.items()}

    out, stats = ra.attention(*arrays, return_stats=True, **options)
    gradients = ra.backward(np.ones_like(out), *arrays, out, stats, wrt=("k", "sinks"), **options)
    assert gradients.dq is None
    pairs = [(out, expected), (gradients.dk, tensors[1].grad), (gradients.dsinks, sinks.grad)]
    for found, right in [*pairs, (ra.plan(*arrays, **options).run(), expected)]:
        np.testing.assert_array_equal(found, right.detach().numpy())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": 4}, TypeError, r"window must be a pair \(left, right\) or None, not int"),
        ({"window": (1, 2, 3)}, ValueError, "window has 3 entries"),
        ({"window": (4, -1)}, ValueError, r"window\[1\] is -1, but must be at least 0, or None for no limit"),
        ({"window": (4.0, 0)}, TypeError, r"window\[0\] must be an int or None, not float"),
        ({"chunk": 0}, ValueError, "chunk is 0, but must be at least 1"),
        ({"chunk": True}, TypeError, "chunk must be an int or None, not bool"),
        ({"softcap": 0.0}, ValueError, "softcap is 0, but must be from"),
        ({"sinks": torch.zeros(2)}, ValueError, r"sinks has shape \[2\], but must be \[Hq\] = \[4\]"),
        ({"alibi_slopes": [0.5] * 4}, TypeError, "alibi_slopes must be a torch.Tensor"),
        ({"alibi_slopes": leaves(SLOPES)[0]}, NotImplementedError, "alibi_slopes requires grad, but has no gradient"),
    ],
)
def test_bad_values_are_named(options, error, message):
    with pytest.raises(error, match=message):
        ra.attention(*qkv(), **options)
