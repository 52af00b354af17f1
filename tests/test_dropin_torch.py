"""torch's attention functions, against torch's own results."""

from functools import partial

import pytest
import rapt_attn as ra
import torch
import torch.nn.functional as F
from plain import leaves, paginate
from rapt_attn import _sdpa
from rapt_attn.dropin.torch import flex_attention, varlen_attn, varlen_attn_out
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)


@pytest.fixture
def calls(monkeypatch):
    """The calls that reach Rapt."""
    seen = []
    monkeypatch.setattr(_sdpa, "attention", lambda *qkv, **options: seen.append(1) or ra.attention(*qkv, **options))
    return seen


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "options"),
    [
        ((), (), (), None, {"is_causal": True}),
        ((3,), (3,), (3,), (3, 5, 7), {"scale": 0.3}),
        ((3,), (), (), (1, 7), {}),
        ((2, 4), (2, 4), (2, 4), (5, 7), {}),
        ((2, 4), (2, 2), (2, 2), (2, 1, 1, 7), {"enable_gqa": True}),
        ((2, 6), (2, 2), (2, 3), None, {"enable_gqa": True, "is_causal": True}),
        ((2, 4), (1, 1), (1, 1), None, {}),
        ((1, 1), (2, 4), (2, 4), None, {}),
        ((2, 3, 4), (2, 1, 4), (3, 4), (3, 1, 5, 7), {}),
        ((2, 3, 4), (2, 3, 2), (2, 3, 2), (5, 7), {"enable_gqa": True}),
        ((0, 4), (0, 4), (0, 4), None, {}),
    ],
)
@pytest.mark.parametrize("is_boolean", [False, True])
def test_sdpa_matches_torch(q, k, v, mask, options, is_boolean):
    inputs = leaves(torch.randn(*q, 5, 8), torch.randn(*k, 7, 8), torch.randn(*v, 7, 4))
    if mask is not None:
        inputs.append(torch.randn(mask) > -0.5 if is_boolean else torch.randn(mask, requires_grad=True))
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*inputs, **options)
    found, dout = ra.scaled_dot_product_attention(*inputs, **options), torch.randn_like(expected)
    close(found, expected)
    if expected.numel():
        learnt = [tensor for tensor in inputs if tensor.requires_grad]
        close(torch.autograd.grad(found, learnt, dout), torch.autograd.grad(expected, learnt, dout))


@pytest.mark.parametrize(("bias", "diagonal"), [(causal_lower_right, 2), (causal_upper_left, 0)])
def test_causal_biases(bias, diagonal):
    q, (k, v) = torch.randn(2, 3, 5, 8), torch.randn(2, 2, 3, 7, 8)
    expected = F.scaled_dot_product_attention(q, k, v, torch.ones(5, 7, dtype=torch.bool).tril(diagonal))
    close(ra.scaled_dot_product_attention(q, k, v, bias(5, 7)), expected)


def test_sdpa_drops_weights_and_follows_the_layout_of_its_queries():
    q = torch.zeros(2, 64, 3, 64).transpose(1, 2)
    out = ra.scaled_dot_product_attention(q, q, torch.eye(64).expand_as(q), dropout_p=0.25)
    assert out.stride() == q.stride()
    assert (out == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)


def test_sdpa_names_what_is_wrong():
    q, k = torch.randn(2, 4, 5, 8), torch.randn(2, 2, 5, 8)
    for arguments, error, message in [
        ((q, k, k), ValueError, "enable_gqa"),
        ((q, q[0, 0, 0], q), ValueError, r"\[..., S, D\]"),
        ((q, q.repeat(2, 1, 1, 1), q), ValueError, "leading axes"),
        ((q[0], q[0], q[0], torch.zeros(2, 4, 5, 5)), ValueError, "attn_mask"),
        ((q, q, q, causal_lower_right(4, 5)), ValueError, "4 queries"),
        ((q, None, q), TypeError, "NoneType"),
        ((q.to(torch.float8_e4m3fn),) * 3, ValueError, "(?i)float8|fp8"),
    ]:
        with pytest.raises(error, match=message):
            ra.scaled_dot_product_attention(*arguments)


def test_the_switch_routes_functions_and_modules_until_it_is_restored(calls):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    x, padding = torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[6], [4]])
    original = F.scaled_dot_product_attention

    @torch.no_grad()
    def run():
        with sdpa_kernel(SDPBackend.MATH):
            out = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return out, layer.self_attn(x, x, x, need_weights=False)[0], layer(x, src_key_padding_mask=padding)

    expected = run()
    with ra.replace_sdpa():
        close(run(), expected)
        imported = F.scaled_dot_product_attention
        assert imported(*[x.double()] * 3).dtype == torch.float64
    imported(x, x, x)
    assert len(calls) == 3
    assert F.scaled_dot_product_attention is original and torch.backends.mha.get_fastpath_enabled()


def test_the_switch_holds_in_compiled_code():
    x, graphs = torch.randn(2, 3, 6, 8), []

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, x[..., :6] > 0) + F.scaled_dot_product_attention(x, x[0], x[0])

    expected = attend(x)
    with ra.replace_sdpa():
        close(
            torch.compile(attend, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)(x), expected
        )
    assert "rapt_attn" in graphs[0].code and "_nn.scaled_dot_product" not in graphs[0].code


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 0), (2, 1), (-1, 1)])
def test_varlen(window):
    q, (k, v) = torch.randn(2, 4, 4, 8), torch.randn(2, 2, 6, 2, 8)
    distance = torch.arange(6) - torch.arange(4)[:, None] - 2
    mask = ((distance >= -window[0]) | (window[0] < 0)) & ((distance <= window[1]) | (window[1] < 0))
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=0.2, enable_gqa=True)
    expected, ends = expected.transpose(1, 2).flatten(0, 1), (torch.tensor([0, 4, 8]), torch.tensor([0, 6, 12]))
    options = {"window_size": window, "scale": 0.2, "enable_gqa": True}
    close(varlen_attn(*(x.flatten(0, 1) for x in (q, k, v)), *ends, 4, 6, **options), expected)

    (table, *cache), out = paginate([6, 6], 4, k, v), torch.empty_like(expected)
    request = flex.AuxRequest(lse=True)
    _, lse = varlen_attn_out(
        out, q.flatten(0, 1), *cache, *ends, 4, 6, block_table=table, return_aux=request, **options
    )
    close(out, expected)
    assert lse.shape == (4, 8)


def test_flex_attention_with_functions():
    q, k, v, slopes = leaves(torch.randn(2, 4, 40, 8), *torch.randn(2, 1, 2, 50, 8), torch.rand(4))
    i, j, limits = torch.arange(40)[:, None], torch.arange(50), torch.tensor([3, 20])
    blocks = flex.create_block_mask(lambda b, h, i, j: j <= i + limits[b], 2, None, 40, 50, "cpu", BLOCK_SIZE=16)
    bias = (slopes[:, None, None] * (j - i) / 50).where(j <= i + limits[:, None, None, None], -torch.inf)
    scores = q @ k.repeat_interleave(2, 1).mT * 0.2 + bias
    expected = scores.softmax(-1) @ v.repeat_interleave(2, 1)

    def score_mod(score, b, h, i, j):
        return score + slopes[h] * (j - i) / 50

    out, aux = flex_attention(q, k, v, score_mod, blocks, 0.2, True, return_aux=flex.AuxRequest(lse=True))
    close((out, aux.lse), (expected, scores.logsumexp(-1)))
    close(*(torch.autograd.grad(x.square().sum(), (q, k, v, slopes)) for x in (out, expected)))
    with pytest.raises(NotImplementedError, match="max_scores"):
        flex_attention(q, q, q, return_aux=flex.AuxRequest(max_scores=True))
    with pytest.raises(ValueError, match="40 queries and 50 keys"):
        flex_attention(q, q, q, block_mask=blocks)


def test_flex_attention_hides_the_blocks_that_a_mask_does_not_list():
    q = torch.randn(1, 2, 32, 8)
    counts, indices = torch.tensor([[[1, 2]]], dtype=torch.int32), torch.tensor([[[[1, 0], [1, 0]]]], dtype=torch.int32)
    blocks = flex.BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16)
    mask = (torch.arange(32)[:, None] >= 16) | (torch.arange(32) >= 16)
    close(flex_attention(q, q, q, block_mask=blocks), F.scaled_dot_product_attention(q, q, q, mask))
