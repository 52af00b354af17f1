"""FlashAttention's interfaces."""

import pytest
import torch
from dropin_reference import attend, attend_each, band, close, distances, ints, rotate, same_gradients, weigh
from plain import leaves, paginate, qkv
from rapt_attn.dropin import flash_attn as fa2
from rapt_attn.dropin import flash_attn_interface as fa3
from rapt_attn.dropin import vllm_flash_attn as vllm
from rapt_attn.dropin.flash_attn import bert_padding
from rapt_attn.dropin.flash_attn import flash_attn_interface as operators


def inputs(queries=5, keys=7, **sizes):
    return leaves(*qkv(2, queries, keys, width=16, dtype=torch.float32, **sizes))


def packed(q, k, v):
    ends = [torch.arange(3, dtype=torch.int32) * x.shape[1] for x in (q, k)]
    return *(x.flatten(0, 1) for x in (q, k, v)), *ends, q.shape[1], k.shape[1]


@pytest.mark.parametrize(
    ("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (True, (2, 3)), (False, ints(1, 2))]
)
def test_every_form_agrees_with_the_formula(causal, window):
    (q, k, v), slopes = inputs(7, 7, kv_heads=4), torch.rand(4)
    mask, stack, kv = (
        band(7, 7, window[0], 0 if causal else window[1]),
        torch.stack([q, k, v], 2),
        torch.stack([k, v], 2),
    )
    *flat, ends, _, _, _ = packed(q, k, v)

    expected, _ = attend_each(q, k, v, mask, -slopes[:, None, None] * distances(7, 7).abs(), 0.3, 2.0)
    tail = (0.0, 0.3, causal, window, 2.0, slopes, True)
    for function, arguments in [
        (fa2.flash_attn_func, (q, k, v)),
        (fa2.flash_attn_kvpacked_func, (q, kv)),
        (fa2.flash_attn_qkvpacked_func, (stack,)),
        (fa2.flash_attn_varlen_func, packed(q, k, v)),
        (fa2.flash_attn_varlen_kvpacked_func, (flat[0], kv.flatten(0, 1), ends, ends, 7, 7)),
        (fa2.flash_attn_varlen_qkvpacked_func, (stack.flatten(0, 1), ends, 7)),
    ]:
        for out in (function(*arguments, *tail), function(*arguments, *tail, True)[0]):
            close(out.view_as(q), expected)
            same_gradients(out.view_as(q), expected, (q, k, v))

    is_in_chunk = torch.arange(7)[:, None] // 4 == torch.arange(7) // 4
    expected, _ = attend_each(q, k, v, mask & is_in_chunk, scale=0.3, cap=2.0)
    options = {"softmax_scale": 0.3, "causal": causal, "window_size": window, "softcap": 2.0, "attention_chunk": 4}
    for out in [
        fa3.flash_attn_func(q, k, v, **options),
        fa3.flash_attn_varlen_func(*packed(q, k, v), **options).view_as(q),
        fa3.flash_attn_qkvpacked_func(stack, **options),
        fa3.flash_attn_qkvpacked_func(stack.flatten(2, 3), num_heads_q=4, **options),
    ]:
        close(out, expected)
        same_gradients(out, expected, (q, k, v))


def test_rows_with_no_key_and_the_operators_of_each_pass():
    q, k, v = inputs(7, 5)
    expected, exact_lse = attend_each(q, k, v, band(7, 5, right=0))
    dout = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, (q, k, v), dout)

    out, lse, _, state = operators._wrapped_flash_attn_forward(q, k, v, 0.0, 0.25, True, -1, -1, 0.0, None, False)
    close((out, lse), (expected, exact_lse.nan_to_num(neginf=torch.inf)))
    found = [torch.empty_like(x) for x in (q, k, v)]
    operators._wrapped_flash_attn_backward(
        dout, q, k, v, out, lse, *found, 0.0, 0.25, True, -1, -1, 0.0, None, False, state
    )
    close(found, gradients)

    out, lse, _, _ = fa3.flash_attn_interface._flash_attn_forward(q, k, v, causal=True)
    close((out, lse), (expected, exact_lse))
    dq, dk, dv = (torch.empty_like(x) for x in (q, k, v))
    fa3._flash_attn_backward(dout, q, k, v, out, lse, dq=dq, dk=dk, dv=dv, is_causal=True)
    close((dq, dk, dv), gradients)


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_returned_weights_hold_the_dropout_mask(is_packed):
    q, k, v = inputs(20, 37)
    function, arguments = (
        (fa2.flash_attn_varlen_func, packed(q, k, v)) if is_packed else (fa2.flash_attn_func, (q, k, v))
    )
    out, _, signed = function(*arguments, 0.25, causal=True, return_attn_probs=True)
    assert signed.shape == (2, 4, 128, 128)
    signed, mask = signed[..., :20, :37], band(20, 37, right=0)
    assert (signed < 0).sum() / (8 * mask.sum()) == pytest.approx(0.25, abs=0.03)
    weights = torch.stack([weigh(q[b], k[b], mask)[0] for b in range(2)])
    close(signed.abs(), weights / weights.amax(-1, keepdim=True))
    expected = torch.stack([attend(q[b], k[b], v[b], mask, gains=(signed[b] >= 0) / 0.75)[0] for b in range(2)])
    close(out.view_as(q), expected)
    same_gradients(out.view_as(q), expected, (q, k, v))


def test_the_backward_operator_repeats_the_forward_ones_dropout():
    *tensors, cu_q, cu_k, max_q, max_k = packed(*inputs())
    settings = (cu_q, cu_k, max_q, max_k, 0.5, 0.25, False)
    out, lse, _, state = operators._flash_attn_varlen_forward(*tensors, *settings)
    dout, found = torch.randn_like(out), [torch.empty_like(x) for x in tensors]
    operators._flash_attn_varlen_backward(dout, *tensors, out, lse, *found, *settings, rng_state=state)
    close(found, torch.autograd.grad(out, tensors, dout))
    with pytest.raises(ValueError, match="rng_state"):
        operators._flash_attn_varlen_backward(dout, *tensors, out, lse, *found, *settings)


@pytest.mark.parametrize("storage", ["batched", "rows", "leftpad", "pages"])
@pytest.mark.parametrize(("causal", "queries", "added"), [(True, 3, 3), (False, 3, 3), (False, 1, 1), (True, 2, 3)])
@pytest.mark.parametrize("version", ["2", "3", "3 packed"])
def test_appending_to_a_cache(storage, causal, queries, added, version):
    (q, k, v), (old_k, old_v) = inputs(queries, added), torch.randn(2, 2, 12, 2, 16)
    cached, leftpad, angles = ints(4, 8), ints(1, 2) * (storage == "leftpad"), torch.randn(16, 4)
    first, interleaved = ints(9, 2) if version == "3 packed" else cached, version == "2"
    expected = []
    for b in range(2):
        turned = rotate(q[b].detach(), angles[first[b] + causal * torch.arange(queries)], interleaved)
        new_k, old = (
            rotate(k[b].detach(), angles[first[b] : first[b] + added], interleaved),
            slice(leftpad[b], cached[b]),
        )
        keys, values = torch.cat([old_k[b, old], new_k]), torch.cat([old_v[b, old], v[b]])
        expected.append(attend(turned, keys, values, band(queries, len(keys), right=0 if causal else -1))[0])

    options = {"causal": causal, "cache_leftpad": leftpad if storage == "leftpad" else None}
    caches = [old_k, old_v]
    if storage == "rows":
        caches, options["cache_batch_idx"] = [x[[1, 1, 0]] for x in caches], ints(2, 0)
    if storage == "pages":
        options["block_table" if version == "2" else "page_table"], *caches = paginate([12, 12], 4, *caches)
    if version == "3 packed":
        q, k, v, options["cu_seqlens_q"], options["cu_seqlens_k_new"], _, _ = packed(q, k, v)
        options["rotary_seqlens"] = first
    function = (fa2 if version == "2" else fa3).flash_attn_with_kvcache
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    out, lse, *_ = function(q, *caches, k, v, cache_seqlens=cached, return_softmax_lse=True, **rotary, **options)
    close(out.view(2, queries, 4, 16), torch.stack(expected))
    assert lse.shape == ((4, 2 * queries) if version == "3 packed" else (2, 4, queries))


def test_pages_sinks_and_latent_queries():
    (q, k, v), sinks, qv = inputs(), torch.randn(4), torch.randn(2, 5, 4, 16)
    close(fa3.flash_attn_func(q, k, v, qv=qv), attend_each(torch.cat([q, qv], -1), torch.cat([k, v], -1), v)[0])
    close(fa3.flash_attn_with_kvcache(q, k, v, cache_seqlens=3), attend_each(q, k[:, :3], v[:, :3])[0])
    expected, lse = attend_each(q, k, v, band(5, 7, 2, 0), sinks=sinks)
    close(fa3.flash_attn_func(q, k, v, window_size=(2, 0), s_aux=sinks, return_attn_probs=True), (expected, lse))

    (table, *cache), (flat, _, _, *lengths) = paginate([7, 7], 4, k, v), packed(q, k, v)
    out = fa2.flash_attn_varlen_func(flat, *cache, *lengths, block_table=table)
    close(out.view_as(q), attend_each(q, k, v)[0])
    with pytest.raises(NotImplementedError, match="block_table"):
        out.sum().backward()
    with torch.no_grad():
        options = {"seqused_k": ints(7, 7), "block_table": table, "window_size": [2, 0], "s_aux": sinks}
        assert vllm.flash_attn_varlen_func(flat, *cache, 5, lengths[0], 7, out=out, **options) is out
    close(out.view_as(q), expected)


def test_combining_splits():
    q, k, v = inputs()
    outs, lses = zip(*(attend_each(q, k[:, keys], v[:, keys]) for keys in (slice(3), slice(3, 7))), strict=True)
    out, lse = fa3.flash_attn_combine(torch.stack(outs), torch.stack(lses).mT)
    close((out, lse.mT), attend_each(q, k, v))


def test_padding_helpers():
    x, mask = torch.randn(2, 4, 3, requires_grad=True), torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]])
    tokens, indices, ends, longest, used = bert_padding.unpad_input(x, mask, torch.tensor([[0, 0, 0, 0], [0, 0, 0, 1]]))
    assert (indices.tolist(), ends.tolist(), longest, used.tolist()) == ([1, 2, 4, 5, 6, 7], [0, 2, 6], 4, [2, 3])
    assert ends.dtype == used.dtype == torch.int32
    tokens, indices, *_ = bert_padding.unpad_input(x, mask.bool())
    same_gradients(bert_padding.pad_input(tokens, indices, 2, 4), x * mask[..., None], x)
    lengths = torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]])
    _, indices, ends, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), ends.tolist(), longest) == ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)


def test_refusals_name_their_argument():
    q, k, v = inputs()
    for call, error, name in [
        (lambda: fa3.flash_attn_func(q, k, v, k_descale=torch.ones(2, 2)), NotImplementedError, "k_descale.*FP8"),
        (lambda: fa2.flash_attn_with_kvcache(q, k, v, k, v), ValueError, "cache_seqlens"),
        (lambda: fa2.flash_attn_with_kvcache(q, k, v, rotary_cos=q), ValueError, "rotary_cos"),
        (lambda: fa2.flash_attn_kvpacked_func(q, k), ValueError, "kv has shape"),
        (lambda: fa3.flash_attn_qkvpacked_func(q), ValueError, "num_heads_q"),
        (lambda: vllm.flash_attn_varlen_func(q, k, v, 5, None, 7, cp_world_size=2), NotImplementedError, "cp_world"),
    ]:
        with pytest.raises(error, match=name):
            call()
