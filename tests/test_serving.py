"""Appending, merging, and the steps that servers build from them."""

from itertools import accumulate

import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, assert_accurate_gradients, leaves, normal, paginate, plain_attention, qkv

PAGE = 16


def ints(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def rotary_tables(device, pairs=8):
    angles = torch.arange(200.0)[:, None] * 0.7 ** torch.arange(pairs)
    return {"cos": angles.cos().to(device), "sin": angles.sin().to(device)}


def rotated(x, positions, pairing, cos, sin):
    """Takes `[..., H, D]`, and treats each pair of columns as a complex number."""
    pairs = cos.shape[1]
    columns = torch.arange(2 * pairs, device=x.device)
    real, imaginary = columns.view(2, pairs) if pairing == "halves" else columns.view(pairs, 2).T
    turned = torch.complex(x[..., real].float(), x[..., imaginary].float()) * torch.complex(cos, sin)[positions, None]
    result = x.clone()
    result[..., real], result[..., imaginary] = turned.real.to(x.dtype), turned.imag.to(x.dtype)
    return result


@pytest.mark.parametrize("pairing", ["halves", "interleaved"])
def test_append_by_lengths_rotates_the_new_keys_and_the_queries(device, pairing):
    (q, k_new, v_new), (_, k, v) = qkv(queries=3, keys=3, device=device), qkv(device=device)
    used, tables = ints([53, 7], device), rotary_tables(device)
    batch, positions = torch.arange(2)[:, None], used[:, None].long() + torch.arange(-3, 0, device=device)
    expected = [k.clone(), v.clone(), rotated(q, positions, pairing, **tables)]
    expected[0][batch, positions], expected[1][batch, positions] = rotated(k_new, positions, pairing, **tables), v_new
    out = ra.append(k, v, k_new, v_new, q=q, seqused_k=used, pairing=pairing, **tables)
    torch.testing.assert_close([k, v, out], expected, rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_append_by_slots_into_one_buffer(device, backend):
    def step(cache, k_new, v_new, q, slots):
        return ra.append(cache[:, 0], cache[:, 1], k_new, v_new, slots=slots, q=q, out=q, **rotary)

    cache, (k_new, v_new, q) = normal(3, 2, PAGE, 2, 32, device=device), normal(3, 4, 2, 32, device=device)
    slots, tables, expected = torch.tensor([40, -1, 0, 17], device=device), rotary_tables(device), cache.clone()
    rotary = tables | {"positions": slots.abs()}
    keys, queries = (rotated(x, pairing="halves", **rotary) for x in (k_new, q))
    queries[1] = 0
    expected[[2, 0, 1], :, [8, 0, 1]] = torch.stack([keys, v_new], 1)[[0, 2, 3]]
    torch.compiler.reset()
    run = torch.compile(step, fullgraph=True, backend=backend) if backend else step
    q = q.clone()
    out = run(cache, k_new.clone(), v_new.clone(), q, slots)
    torch.testing.assert_close([cache, q, out], [expected, queries, queries], rtol=2**-7, atol=1e-6)


def test_append_keeps_autograd_honest():
    (_, k_new, v_new), (_, k, v), used = qkv(keys=3), qkv(), torch.tensor([53, 7])
    loss = (torch.ones_like(v, requires_grad=True) * v).sum()
    assert ra.append(k, v, k_new, v_new, seqused_k=used) is None
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(NotImplementedError, match="append has no backward pass"):
        ra.append(k, v, k_new.requires_grad_(), v_new, seqused_k=used)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_bad_slot_is_refused_or_reported_and_never_written(device):
    q, k, v = qkv(device=device)
    plan, before = ra.plan(q, k, v), k.clone()
    with pytest.raises(ValueError, match=r"slots.* 106"):
        ra.append(k, None, normal(1, 2, 32, device=device), None, slots=ints([106], device), status=plan.status)
        plan.check()
    assert torch.equal(k, before)


def in_parts(q, k, v):
    """The last part has no keys."""
    parts = [ra.attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in [(0, 20), (20, 53), (53, 53)]]
    return ra.merge([out for out, _ in parts], [lse for _, lse in parts])


def gradients_by_autograd(function, inputs, incoming):
    inputs = leaves(*inputs)
    return torch.autograd.grad(function(*inputs), inputs, incoming)


DIFFERENTIATE = {
    "eager": gradients_by_autograd,
    "compiled": lambda f, *rest: gradients_by_autograd(torch.compile(f, fullgraph=True, backend="aot_eager"), *rest),
    "vjp": lambda f, inputs, incoming: torch.func.vjp(f, *inputs)[1](incoming),
    "vmap": lambda f, *rest: gradients_by_autograd(
        lambda *inputs: [x[0] for x in torch.vmap(f)(*(x[None] for x in inputs))], *rest
    ),
}


@pytest.mark.parametrize("differentiate", DIFFERENTIATE.values(), ids=DIFFERENTIATE)
def test_merged_parts_give_the_whole_and_its_gradients(device, differentiate):
    inputs = qkv(device=device)
    out, lse = in_parts(*inputs)
    assert_accurate(out, *inputs)
    torch.testing.assert_close(lse.double(), plain_attention(*inputs, torch.float64)[1], rtol=1e-5, atol=1e-4)
    dout, dlse = torch.randn_like(out), torch.randn_like(lse)
    assert_accurate_gradients(differentiate(in_parts, inputs, (dout, dlse)), dout, *inputs, dlse=dlse)


def test_merge_takes_stacked_parts_and_gives_only_the_gradients_wanted(device):
    outs, lses = normal(3, 2, 4, 5, 8, device=device), normal(3, 2, 4, 5, device=device, dtype=torch.float32)
    outs[1], lses[1] = torch.nan, -torch.inf
    out, _ = ra.merge(outs, lses.requires_grad_(), layout="bhsd", out_dtype=torch.float32)
    expected = (outs.nan_to_num() * lses.softmax(0)[..., None]).sum(0)
    torch.testing.assert_close(out, expected)
    (gradient,) = torch.autograd.grad(out.sum(), lses, create_graph=True)
    torch.testing.assert_close(gradient, torch.autograd.grad(expected.sum(), lses)[0])
    with pytest.raises(NotImplementedError, match="no double backward"):
        gradient.sum().backward()


OUT, LSE = ra.attention(*qkv(), return_lse=True)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([OUT], None, TypeError, "lses must be a sequence of tensors"),
        ([], [], ValueError, "outs has 0 parts"),
        ([OUT, OUT], [LSE], ValueError, "outs has 2 parts and lses 1"),
        ([OUT, None], [LSE, LSE], TypeError, "must hold tensors, not None"),
        ([OUT], [LSE.numpy()], TypeError, r"lses\[0\] must be a torch.Tensor"),
        ([OUT, OUT[:1]], [LSE, LSE], ValueError, "out of part 1 has shape"),
        ([OUT, OUT], [LSE, LSE.mT], ValueError, "lse of part 1 has shape"),
    ],
)
def test_bad_parts(outs, lses, error, message):
    with pytest.raises(error, match=message):
        ra.merge(outs, lses)


def test_a_step_that_mixes_prefill_and_decode(device):
    """As vLLM builds it: packed tokens, padded to a graph's size, with a slot for each and a block table."""
    new, lengths, padding = [1, 37, 1, 20, 0], [90, 37, 16, 70, 0], 5
    _, k, v = qkv(len(new), keys=90, device=device)
    table, k_cache, v_cache = paginate(lengths, PAGE, k, v)
    places = [(b, token) for b, end in enumerate(lengths) for token in range(end - new[b], end)]
    batch, tokens = torch.tensor(places + [(0, 0)] * padding, device=device).T
    slots = table[batch, tokens // PAGE].long() * PAGE + tokens % PAGE
    for cache in (k_cache, v_cache):
        cache.flatten(0, 1)[slots[:-padding]] = torch.nan
    slots[-padding:] = -1
    q = normal(len(slots), 4, 32, device=device)
    options = {"cu_seqlens_q": ints([0, *accumulate(new)], device), "seqused_k": ints(lengths, device), "causal": True}

    ra.append(k_cache, v_cache, k[batch, tokens], v[batch, tokens], slots=slots)
    out = ra.attention(q, k_cache, v_cache, page_table=table, **options)
    assert_accurate(out, q, k, v, **options)


def test_a_shared_prefix_merged_with_each_requests_suffix(device):
    """Every request's queries read the prefix's pages in one sequence."""
    shared, lengths = 2 * PAGE, [40, 33, 70]
    q, k, v = qkv(3, 1, 70, device=device)
    k[:, :shared], v[:, :shared] = k[0, :shared].clone(), v[0, :shared].clone()
    table, *caches = paginate(lengths, PAGE, k, v)
    q, used, each = q[:, 0], ints(lengths, device), ints([0, 1, 2, 3], device)

    options = {"return_lse": True, "out_dtype": torch.float32}
    prefix = ra.attention(q, *caches, cu_seqlens_q=ints([0, 3], device), page_table=table[:1, :2], **options)
    suffixes = ra.attention(q, *caches, cu_seqlens_q=each, page_table=table[:, 2:], seqused_k=used - shared, **options)
    out, _ = ra.merge(*zip(prefix, suffixes, strict=True), out_dtype=q.dtype)
    assert_accurate(out, q, k, v, cu_seqlens_q=each, seqused_k=used)


def test_a_draft_tree_verified_under_a_mask(device):
    """As SGLang builds it: lists of one-slot pages, and a mask that shows each draft token its ancestors."""
    parents, contexts = [None, 0, 0, 1, 1, 2], [30, 9]
    lengths = [context + len(parents) for context in contexts]
    q, k, v = qkv(2, len(parents), max(lengths), device=device)
    table, *caches = paginate(lengths, 1, k, v)
    mask = torch.zeros(2, 1, len(parents), max(lengths), dtype=torch.bool, device=device)
    for b, context in enumerate(contexts):
        mask[b, ..., :context] = True
        for node, parent in enumerate(parents):
            mask[b, 0, node] |= mask[b, 0, parent or 0]
            mask[b, 0, node, context + node] = True

    lists = {"page_table": table[table >= 0], "page_indptr": ints([0, *accumulate(lengths)], device)}
    out = ra.attention(q, *caches, mask=mask, **lists)
    # A leaf sees what it would if its own path had been decoded.
    for b, context in enumerate(contexts):
        path = [*range(context), context, context + 1, context + 4]
        assert_accurate(out[b, None, 4:5], q[b, None, 4:5], k[b, None][:, path], v[b, None][:, path])
    assert_accurate(out, q, k, v, mask=mask)
