"""The peers' conventions, written out for one sequence."""

from functools import partial

import torch

close = partial(torch.testing.assert_close, rtol=1e-4, atol=2e-5)


def distances(queries, keys):
    """How far each key is past its query's bottom-right diagonal."""
    return torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries)


def band(queries, keys, left=-1, right=-1):
    distance = distances(queries, keys)
    return ((distance >= -left) | (left < 0)) & ((distance <= right) | (right < 0))


def weigh(q, k, mask=None, bias=0, scale=None, cap=None, sinks=None):
    """The `[H, Sq, Sk]` weights and `[H, Sq]` LSE of `[tokens, H, D]` tensors."""
    scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(q.shape[1] // k.shape[1], 1))
    scores = scores * (scale or q.shape[-1] ** -0.5)
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + bias
    terms = scores.exp() if mask is None else scores.exp() * mask
    total = terms.sum(-1) + (0 if sinks is None else sinks.exp()[:, None])
    return terms / total.where(total > 0, 1)[..., None], total.log()


def attend(q, k, v, *arguments, gains=1, **options):
    weights, lse = weigh(q, k, *arguments, **options)
    return torch.einsum("hqk,khd->qhd", weights * gains, v.repeat_interleave(q.shape[1] // v.shape[1], 1)), lse


def attend_each(q, k, v, *arguments, **options):
    """`attend`, on a batch."""
    results = [attend(*sequence, *arguments, **options) for sequence in zip(q, k, v, strict=True)]
    return tuple(torch.stack(parts) for parts in zip(*results, strict=True))


def rotate(x, angles, interleaved=False):
    """Turns the first columns of `[tokens, H, D]` by `[tokens, pairs]` angles."""
    x, pairs = x.clone(), angles.shape[-1]
    real, imaginary = (
        x[..., : 2 * pairs].unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(interleaved - 2)
    )
    turned = torch.complex(real, imaginary) * torch.exp(1j * angles[:, None])
    real[:], imaginary[:] = turned.real, turned.imag
    return x


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def same_gradients(found, expected, inputs):
    dout = torch.randn_like(expected)
    close(*(torch.autograd.grad(out, inputs, dout, retain_graph=True) for out in (found, expected)))
