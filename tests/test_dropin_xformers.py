"""xFormers' interface."""

import pytest
import torch
from dropin_reference import attend_each, band, close, ints, same_gradients
from plain import leaves
from rapt_attn.dropin.xformers import ops
from rapt_attn.dropin.xformers.ops import fmha
from rapt_attn.dropin.xformers.ops.fmha import attn_bias as biases

PACKED = biases.BlockDiagonalMask.from_seqlens([2, 1], [3, 5], device="cpu")
PADDED, GAPPY, TABLE = ([2, 1], 4, [3, 2]), ([2, 1], [1, 5, 8], [3, 2]), ints([3, 1], [0, 2])
PAGED, PAGED_GAPPY = ([2, 1], [3, 2], TABLE, 2), ([2, 1], [1, 1, 0], [3, 2], TABLE, 2)
padded = biases.BlockDiagonalPaddedKeysMask.from_seqlens(*PADDED, device="cpu")
gappy = biases.BlockDiagonalGappyKeysMask.from_seqlens(*GAPPY, device="cpu")
# The keys, of eight, that each of three queries sees.
CASES = [
    (biases.LowerTriangularMask(), "0 01 012"),
    (biases.LowerTriangularMask().add_bias(torch.zeros(3, 8)), "0 01 012"),
    (biases.LowerTriangularFromBottomRightMask(), "012345 0123456 01234567"),
    (biases.LowerTriangularFromBottomRightMask().make_local_attention(2), "45 56 67"),
    (biases.LocalAttentionFromBottomRightMask(2, 1), "3456 4567 567"),
    (PACKED, "012 012 34567"),
    (PACKED.make_causal(), "0 01 3"),
    (PACKED.make_causal_from_bottomright(), "01 012 34567"),
    (PACKED.make_local_attention(1), "0 1 3"),
    (PACKED.make_local_attention_from_bottomright(2), "01 12 67"),
    (padded, "012 012 45"),
    (biases.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*PADDED), "01 012 45"),
    (padded.make_local_attention(0, 1), "12 2 5"),
    (biases.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*PADDED, 2), "01 12 45"),
    (gappy, "123 123 56"),
    (biases.BlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens(*GAPPY), "12 123 56"),
    (padded.make_paged(TABLE, 2, biases.PagedBlockDiagonalPaddedKeysMask), "267 267 01"),
    (biases.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*PAGED), "67 267 01"),
    (gappy.make_paged(TABLE, 2, 4, biases.PagedBlockDiagonalGappyKeysMask), "237 237 14"),
    (biases.PagedBlockDiagonalCausalWithOffsetGappyKeysMask.from_seqlens(*PAGED_GAPPY), "27 237 14"),
]


def test_every_bias_has_a_case():
    assert {type(bias) for bias, _ in CASES} == biases.BIASES


@pytest.mark.parametrize(("bias", "visible"), CASES, ids=[type(bias).__name__ for bias, _ in CASES])
def test_biases(bias, visible):
    mask = torch.tensor([[str(key) in row for key in range(8)] for row in visible.split()])
    bias, inputs = bias.to("cpu"), leaves(torch.randn(1, 3, 2, 8), *torch.randn(2, 1, 8, 2, 8))
    assert torch.equal(bias.materialize((1, 2, 3, 8)), mask.float().log().expand(1, 2, 3, 8))
    expected, exact_lse = attend_each(*inputs, mask, scale=0.2)
    assert fmha.flash.FwOp.supports(fmha.Inputs(*inputs, bias))
    out, lse = ops.memory_efficient_attention_forward_requires_grad(*inputs, bias, scale=0.2)
    close((out, lse), (expected, exact_lse))

    if not fmha.flash.BwOp.supports(fmha.Inputs(*inputs, bias)):
        with pytest.raises(NotImplementedError, match="page"):
            ops.memory_efficient_attention(*inputs, bias).sum().backward()
        return
    same_gradients(ops.memory_efficient_attention(*inputs, bias, scale=0.2), expected, inputs)
    found = ops.memory_efficient_attention_backward(out, out, lse, *inputs, bias, scale=0.2)
    close(found, torch.autograd.grad(expected, inputs, out))


@pytest.mark.parametrize("heads", [(), (3,), (2, 3)])
def test_layouts_with_tensor_biases_and_repeated_keys(heads):
    repeated = [torch.randn(2, 7, *heads[:-1], *(1,) * bool(heads), 8).expand(2, 7, *heads, 8) for _ in "kv"]
    q, k, v, bias = inputs = leaves(torch.randn(2, 5, *heads, 8), *repeated, torch.randn(2, *heads, 5, 7))
    joined = [x.reshape(2, x.shape[1], -1, 8) for x in (q, k, v)]
    results = [attend_each(*(x[b, None] for x in joined), None, bias[b].view(-1, 5, 7)) for b in range(2)]
    expected, exact_lse = (torch.cat(parts) for parts in zip(*results, strict=True))
    expected, exact_lse = expected.reshape(q.shape), exact_lse.view(2, *(heads or (1,)), 5)

    same_gradients(ops.memory_efficient_attention(*inputs), expected, inputs)
    close(ops.memory_efficient_attention_forward(*inputs), expected)
    halves = [
        fmha.memory_efficient_attention_partial(q, k[:, s], v[:, s], bias[..., s]) for s in (slice(3), slice(3, 7))
    ]
    outs, lses = zip(*halves, strict=True)
    out, lse = fmha.merge_attentions(outs, torch.stack(lses))
    close((out, lse), (expected, exact_lse))
    found = ops.memory_efficient_attention_backward(out, out, lse, *inputs)
    close(found, torch.autograd.grad(expected, (q, k, v), out))


def test_packing_and_splitting_lists():
    tensors = [torch.randn(2, 3, 2, 8), torch.randn(1, 5, 2, 8)]
    bias, x = fmha.BlockDiagonalMask.from_tensor_list(tensors)
    found = bias.split(ops.memory_efficient_attention(x, x, x, bias.make_causal()))
    close(found, [attend_each(x, x, x, band(x.shape[1], x.shape[1], right=0))[0] for x in tensors])
    keys = [x[:, :2] for x in tensors]
    bias, _, k, _ = fmha.BlockDiagonalMask.from_tensor_lists_qkv(tensors, keys)
    close(bias.split_kv(k), keys)


def test_what_is_not_supported_is_refused():
    class Own(biases.LowerTriangularMask):
        pass

    x = torch.randn(2, 3, 2, 8)
    for arguments, options in [
        ((x.double(),) * 3, {}),
        ((x, x, x, Own()), {}),
        ((x,) * 3, {"output_dtype": torch.half}),
    ]:
        assert not fmha.cutlass.FwOp.supports(fmha.Inputs(*arguments, **options))
        with pytest.raises((TypeError, ValueError), match=r"dtype|attn_bias"):
            ops.memory_efficient_attention(*arguments, **options)
    with pytest.raises(ValueError, match="batch of 1"):
        ops.memory_efficient_attention(x, x, x, PACKED)
    with pytest.raises(NotImplementedError, match="p must"):
        ops.memory_efficient_attention_forward_requires_grad(x, x, x, p=0.5)
    assert not ops.memory_efficient_attention(x, x, x, p=1.0).any()
