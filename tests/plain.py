"""Attention written the obvious way, and the accuracy rule built on it."""

import rapt_attn as ra
import torch

TABLES = ("mask", "bias", "gains")


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def qkv(batch=2, queries=37, keys=53, heads=4, kv_heads=2, width=32, v_width=None, **where):
    return (
        normal(batch, queries, heads, width, **where),
        normal(batch, keys, kv_heads, width, **where),
        normal(batch, keys, kv_heads, v_width or width, **where),
    )


def paginate(lengths, page, *tensors, entries=None):
    """Scatters `[B, S, H, D]` tensors over shuffled pages. Gives their table, and a cache for each.

    Unused slots hold NaN, and unused entries of the table are out of range.
    """
    entries, device = entries or -(-tensors[0].shape[1] // page), tensors[0].device
    order = torch.randperm(len(lengths) * entries + 1, device=device)[1:].view(len(lengths), entries)
    table = torch.full_like(order, -7, dtype=torch.int32)
    caches = [x.new_full((order.numel() + 1, page, *x.shape[2:]), torch.nan) for x in tensors]
    for b, length in enumerate(lengths):
        tokens = torch.arange(length, device=device)
        table[b, tokens // page] = order[b, tokens // page].int()
        for cache, x in zip(caches, tensors, strict=True):
            cache[order[b, tokens // page], tokens % page] = x[b, :length]
    return table, *caches


def rms(error):
    return error.square().mean().sqrt().item()


def locate(b, tensor, boundaries, skipped, used):
    """The index that selects sequence `b`'s tokens."""
    first, end = (0, tensor.shape[-3]) if boundaries is None else boundaries[b : b + 2].tolist()
    first += 0 if skipped is None else int(skipped[b])
    tokens = slice(first, end if used is None else first + int(used[b]))
    return (b, tokens) if tensor.dim() == 4 else (tokens,)


def one_sequence(q, k, v, scale, causal, align, mask, bias, gains):
    """Takes and gives `[tokens, H, ...]`. `gains` is what dropout multiplies the weights by."""
    queries, keys, group = len(q), len(k), q.shape[1] // k.shape[1]
    q, k, v = (x.transpose(0, 1) for x in (q, k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = (scores + bias[:, :queries, :keys]).to(q.dtype)
    if mask is not None:
        scores = scores.masked_fill(~mask[:, :queries, :keys], -torch.inf)
    if causal:
        future = torch.ones_like(scores, dtype=torch.bool).triu(1 if align == "top-left" else 1 + keys - queries)
        scores = scores.masked_fill(future, -torch.inf)
    # Rows that see no key go through as zeros, which keeps NaN out of the gradients.
    is_blind = scores.isneginf().all(-1, keepdim=True)
    scores = scores.masked_fill(is_blind, 0)
    weights = scores.softmax(-1).masked_fill(is_blind, 0)
    if gains is not None:
        weights = (weights * gains[:, :queries, :keys]).to(q.dtype)
    return (weights @ v).transpose(0, 1), scores.logsumexp(-1).masked_fill(is_blind[..., 0], -torch.inf).T


def plain_attention(q, k, v, dtype, *, layout="bshd", scale=None, causal=False, align="bottom-right", **tensors):
    """Gives `(out, lse)`, computed in `dtype`."""
    get = tensors.get
    q, k, v = (x.to(dtype) for x in (q, k, v))
    if get("qv") is not None:
        q, k = torch.cat([q, get("qv").to(dtype)], -1), torch.cat([k, v], -1)
    q, k, v = (x.transpose(1, 2) if layout == "bhsd" else x for x in (q, k, v))
    batch = len(q) if q.dim() == 4 else len(get("cu_seqlens_q")) - 1
    out, lse = q.new_zeros(*q.shape[:-1], v.shape[-1]), q.new_full(q.shape[:-1], -torch.inf)
    for b in range(batch):
        rows = locate(b, q, get("cu_seqlens_q"), None, get("seqused_q"))
        keys = locate(b, k, get("cu_seqlens_k"), get("k_start"), get("seqused_k"))
        tables = (x if x is None else x.expand(batch, q.shape[-2], -1, -1)[b] for x in map(get, TABLES))
        out[rows], lse[rows] = one_sequence(q[rows], k[keys], v[keys], scale, causal, align, *tables)
    return out.transpose(1, 2) if layout == "bhsd" else out, lse.mT


def assert_accurate(out, q, k, v, **options):
    """The error is at most twice that of plain attention in the inputs' dtype, plus one rounding of the result."""
    exact, _ = plain_attention(q, k, v, torch.float64, **options)
    plain, _ = plain_attention(q, k, v, q.dtype, **options)
    assert (out.shape, out.device) == (exact.shape, q.device)
    rounding = torch.finfo(out.dtype).eps / 2 * exact.abs().max()
    assert (out - exact).abs().max() <= 2 * (plain - exact).abs().max() + rounding


def check(q, k, v, **options):
    """Runs Rapt, and holds its output and its LSE to the reference."""
    out, lse = ra.attention(q, k, v, return_lse=True, **options)
    assert (out.dtype, lse.dtype) == (q.dtype, torch.float32)
    assert out.is_contiguous()
    assert_accurate(out, q, k, v, **options)
    torch.testing.assert_close(
        lse.double(), plain_attention(q, k, v, torch.float64, **options)[1], rtol=1e-5, atol=1e-4
    )
    return out


def leaves(*tensors):
    return [tensor.detach().requires_grad_() for tensor in tensors]


def assert_accurate_gradients(gradients, dout, q, k, v, dlse=None, **options):
    """Each error is at most three times that of plain attention in the inputs' dtype, plus one rounding.

    `gradients` are those of q, k, v and any bias, with None for those that are not to be checked.
    """
    inputs = [q, k, v] + ([options.pop("bias")] if "bias" in options else [])

    def differentiate(dtype, tensors):
        out, lse = plain_attention(*tensors[:3], dtype, bias=(*tensors, None)[3], **options)
        loss = (out.double() * dout).sum() + (0 if dlse is None else (lse.nan_to_num(neginf=0).double() * dlse).sum())
        return torch.autograd.grad(loss, tensors)

    exact = differentiate(torch.float64, leaves(*(x.double() for x in inputs)))
    plain = differentiate(q.dtype, leaves(*inputs))
    for found, right, rough in zip(gradients, exact, plain, strict=True):
        if found is not None:
            assert found.shape == right.shape
            rounding = torch.finfo(q.dtype).eps / 2 * right.abs().max()
            assert (found - right).abs().max() <= 3 * (rough - right).abs().max() + rounding
