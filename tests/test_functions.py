"""`score_mod` and `mask_mod`, against the same functions run on whole tensors."""

import math
from functools import partial

import numpy as np
import pytest
import rapt_attn as ra
import torch
import torch.nn.functional as F
from plain import assert_accurate, assert_accurate_gradients, leaves, normal, qkv
from rapt_attn import _native
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

BATCH, HEADS, QUERIES, KEYS = 2, 4, 37, 53
PLACES = torch.meshgrid(*map(torch.arange, (BATCH, HEADS, QUERIES, KEYS)), indexing="ij")


def plain(q, k, v, score_mod=None, mask_mod=None):
    q, k, v = (x.double().repeat_interleave(HEADS // x.shape[2], 2).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * q.shape[-1] ** -0.5
    scores = score_mod(scores, *PLACES) if score_mod else scores
    scores = scores.masked_fill(~mask_mod(*PLACES), -torch.inf) if mask_mod else scores
    return (scores.softmax(-1).nan_to_num() @ v).transpose(1, 2).float()


def trained(attend, inputs, captured=(), **functions):
    """The output, and the gradients of the inputs and the captured tensors."""
    inputs = leaves(*inputs)
    out = attend(*inputs, **functions)
    dout = torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape).sin()
    return [out, *torch.autograd.grad(out, [*inputs, *captured], dout.to(out.dtype))]


def assert_matches_plain(captured=(), **functions):
    inputs = qkv(dtype=torch.float32)
    found, expected = (trained(attend, inputs, captured, **functions) for attend in (ra.attention, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)


SCORE_MODS = {
    "alibi": lambda s, b, h, i, j: s + torch.exp2(-((h + 1) * 8.0 / HEADS)) * (j - i),
    "softcap": lambda s, b, h, i, j: 2 * torch.tanh(s / 2),
    "where": lambda s, b, h, i, j: torch.where(i >= j, s, -math.inf) + (s * 2).where(b == 1, 1),
    "floor division": lambda s, b, h, i, j: (
        s + ((i - j) // 5 + (i - j) // -7 + i // 3 + j // (h - 5) + (j - 9.5) // 4) / 4
    ),
    "remainder": lambda s, b, h, i, j: s + ((i - j) % 5 + (i - j) % -3 + j % (h + 2) + torch.fmod(i - j, 4)) / 4,
    "bits": lambda s, b, h, i, j: s + (((i - j) & 3) + ((i - j) >> 3) + (1 << h) + (j >> h) % 3) / 4,
    "inversion": lambda s, b, h, i, j: s + ~j % 3 + ~(i < j),
    "powers": lambda s, b, h, i, j: s**2 / 9 + (s.abs() + 1) ** 0.3 + 2.0 ** -h.float() * s + (j + 1.0) ** -2,
    "signed powers": lambda s, b, h, i, j: s + (j % 3 - 1) ** h + (j % 4 - 1.5) ** h.float() + (-1) ** (i + j),
    "logarithms": lambda s, b, h, i, j: (
        s * torch.log(j + 2) / 3 + torch.log2(j + 1) - (j * 0.1).log1p() + s.expm1() / 99
    ),
    "roots": lambda s, b, h, i, j: s * torch.rsqrt(j + 1) + torch.sqrt(s * s + 1) + (j + 1).reciprocal(),
    "waves": lambda s, b, h, i, j: torch.sin(s) + torch.cos(s + j) + torch.tan(j / 50),
    "rounding": lambda s, b, h, i, j: s + (x := (i - j) / 4).round() - x.ceil() + x.trunc() - x.floor() + x.sign(),
    "activations": lambda s, b, h, i, j: F.relu(s) + F.logsigmoid(s) + F.softplus(-2 * s) + F.silu(s) + s.sigmoid(),
    "bounds": lambda s, b, h, i, j: torch.clamp(s, min=-1, max=1) + torch.minimum(i, j).clamp_min(3) / 9 + i.max(j) / 9,
    "conversions": lambda s, b, h, i, j: s + (j / 7).long().to(s.dtype) / 4 + (j > i) * 0.5 + ((j > 3) + (i > 3)) * 1.0,
    "constants": lambda s, b, h, i, j: s.masked_fill(j == 3, torch.finfo(s.dtype).min) + torch.ones_like(s) * (j < 9),
    "numpy scalars": lambda s, b, h, i, j: (
        s * np.float32(0.5) + (j < np.int64(7)) + torch.div(j, 9, rounding_mode="trunc")
    ),
}


@pytest.mark.parametrize("score_mod", SCORE_MODS.values(), ids=SCORE_MODS)
def test_each_operation_means_what_it_does_in_torch(score_mod):
    assert_matches_plain(score_mod=score_mod)


def test_masks_combine_as_flex_attentions_helpers_combine_them():
    prefix, hidden = torch.tensor([5, 20], dtype=torch.uint8), torch.rand(KEYS) < 0.2
    causal = or_masks(lambda b, h, i, j: i >= j, lambda b, h, i, j: j < prefix[b])
    assert_matches_plain(mask_mod=and_masks(causal, noop_mask, lambda b, h, i, j: ~hidden[j] ^ (j == 0)))
    assert_matches_plain(mask_mod=lambda b, h, i, j: torch.logical_or(torch.logical_not(j % 3), i - j == h))


def test_captured_tensors_get_their_gradients():
    table, gain, unused, pair = leaves(
        torch.randn(HEADS, 2 * KEYS), torch.tensor(0.7), torch.ones(4), torch.randn(2, 1)
    )
    buckets = torch.randint(-9, 9, (KEYS,))

    def score_mod(s, b, h, i, j):
        _ = unused[h] + s
        # Negative indices count from the end, and what is computed from a tensor is differentiated by torch.
        return (
            gain * s + table[h, i - j] + table[1][buckets[j]] * pair[b, -1] + table.exp()[0, j] / 9 - s / pair[0].exp()
        )

    assert_matches_plain([table, gain, pair], score_mod=score_mod, mask_mod=lambda b, h, i, j: j % 3 != 1)
    inputs = qkv()
    chained = ra.attention(*inputs, score_mod=lambda s, b, h, i, j: s + table[h][j])
    assert torch.equal(chained, ra.attention(*inputs, score_mod=lambda s, b, h, i, j: s + table[h, j]))
    ra.attention(*inputs, score_mod=score_mod).sum().backward()
    assert table.grad is not None and unused.grad is None


def learnt(device):
    """A relative bias inside documents: its table, the functions, and the same as a dense bias and mask."""
    (table,) = leaves(torch.randn(HEADS, QUERIES + KEYS, device=device))
    documents, gain = (torch.arange(KEYS, device=device) // 20).int(), torch.tensor(0.5)
    functions = {
        "score_mod": lambda s, b, h, i, j: s + gain * table[h, i - j + KEYS],
        "mask_mod": lambda b, h, i, j: documents[i] == documents[j],
    }
    places = [place.to(device) for place in PLACES]
    return table, functions, {"bias": functions["score_mod"](0, *places), "mask": functions["mask_mod"](*places)}


def test_both_passes_are_accurate(device):
    (table, functions, dense), inputs = learnt(device), leaves(*qkv(device=device))
    out = ra.attention(*inputs, causal=True, **functions)
    dout = torch.randn_like(out)
    *gradients, dtable = torch.autograd.grad(out, [*inputs, table], dout)
    assert_accurate(out, *inputs, causal=True, **dense)
    assert_accurate_gradients([*gradients, None], dout, *inputs, causal=True, **dense)
    (expected,) = torch.autograd.grad(ra.attention(*inputs, causal=True, **dense), table, dout)
    torch.testing.assert_close(dtable, expected, rtol=0, atol=2**-7 * expected.abs().max().item())


def test_functions_read_each_sequences_lengths(device):
    inputs = qkv(device=device)
    used = {"seqused_q": torch.tensor([30, 7], device=device), "seqused_k": torch.tensor([53, 20], device=device)}
    out = ra.attention(*inputs, mask_mod=lambda b, h, i, j: j - j.length <= i - i.length, **used)
    assert_accurate(out, *inputs, causal=True, **used)


@pytest.mark.parametrize("device", ["simulator", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True)
def test_new_closures_and_new_values_compile_nothing(device):
    inputs, compiled = qkv(device=device), set()
    for gain, shift, period in [(0.5, 3, 4), (-2.0, -5, 7), (0.0, 0, 1)]:
        table = normal(KEYS + period, device=device)

        def bias(b, h, i, j, gain=gain, shift=shift, period=period, table=table):
            return gain * table[(j + shift) // period]

        out = ra.attention(*inputs, score_mod=lambda s, *at, bias=bias: s + bias(*at))
        compiled.add(_native.compiled_kernels())
        assert_accurate(out, *inputs, bias=bias(*(place.to(device) for place in PLACES)))
    assert len(compiled) == 1


def test_a_plan_reads_captured_tensors_afresh(device):
    (table, functions, _), inputs = learnt(device), qkv(device=device)
    plan = ra.plan(*inputs, **functions)
    with pytest.raises(NotImplementedError, match="a plan has no backward pass"):
        plan.run()
    with torch.no_grad():
        table.normal_()
        expected = ra.attention(*inputs, **functions)
        assert torch.equal(plan.run(), expected)
        assert torch.equal(torch.compile(plan.run, fullgraph=True, backend="aot_eager")(), expected)


@pytest.mark.cuda
def test_a_graph_replays_with_new_captured_values():
    (table, functions, _), inputs, graph = learnt("cuda"), qkv(device="cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        with torch.cuda.graph(graph):
            out = ra.attention(*inputs, **functions)
        table.normal_()
        graph.replay()
        assert torch.equal(out, ra.attention(*inputs, **functions))


def test_backward_without_autograd(device):
    (table, functions, _), inputs = learnt(device), qkv(device=device)
    out, dq, *_, dtable = trained(ra.attention, inputs, [table], **functions)
    with torch.no_grad():
        _, stats = ra.attention(*inputs, return_stats=True, **functions)
        dout = torch.linspace(-1, 1, out.numel(), device=device).view(out.shape).sin().to(out.dtype)
        gradients = ra.backward(dout, *inputs, out, stats, wrt=["q"], captured=[table], **functions)
        torch.testing.assert_close([gradients.dq, *gradients.dcaptured], [dq, dtable])
        with pytest.raises(ValueError, match=r"captured\[0\] is not itself a tensor that score_mod reads"):
            ra.backward(dout, *inputs, out, stats, captured=[table.clone()], **functions)


@pytest.mark.filterwarnings("error:Dynamo")
def test_one_compiled_graph_trains_closures_at_any_length():
    (table, gain), documents = leaves(torch.randn(HEADS, 300), torch.tensor(0.7)), torch.arange(99) // 20

    def layer(q, k, v):
        keys = k.shape[1]

        def score_mod(s, b, h, i, j):
            return torch.where(i < j, gain * s, 2.5 * torch.tanh(s)) + table[h, i - j + keys].to(s.dtype).abs()

        mask_mod = and_masks(lambda b, h, i, j: documents[i] == documents[j], lambda b, h, i, j: j % 3 != h)
        return ra.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for number, (queries, keys) in enumerate([(37, 53), (9, 70)]):
        inputs = qkv(queries=queries, keys=keys)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            found = trained(compiled, inputs, [table, gain])
        torch.testing.assert_close(found, trained(layer, inputs, [table, gain]), rtol=0, atol=0)


@pytest.mark.filterwarnings("error:Dynamo")
def test_every_operation_compiles():
    def layers(*inputs):
        return [
            ra.attention(*inputs, score_mod=f)
            for name, f in SCORE_MODS.items()
            if name not in ("numpy scalars", "inversion")
        ]

    torch.compiler.reset()
    inputs = qkv()
    torch.testing.assert_close(torch.compile(layers, fullgraph=True, backend="eager")(*inputs), layers(*inputs))


def test_a_graph_break_inside_a_function_is_harmless():
    inputs, table = qkv(), torch.randn(HEADS, KEYS)

    def score_mod(s, b, h, i, j):
        s = s + table[h, j]
        torch._dynamo.graph_break()
        return torch.tanh(s) * table[h, i]

    torch.compiler.reset()
    attend = partial(ra.attention, score_mod=score_mod)
    assert torch.equal(torch.compile(lambda *inputs: attend(*inputs), backend="eager")(*inputs), attend(*inputs))


def test_an_exported_program_keeps_its_functions(tmp_path):
    class Layer(torch.nn.Linear):
        def forward(self, *inputs):
            return ra.attention(*inputs, score_mod=lambda s, b, h, i, j: 0.5 * s + self.weight[h, j - 1])

    layer, inputs = Layer(KEYS, HEADS), qkv()
    torch.export.save(torch.export.export(layer, inputs), tmp_path / "layer.pt2")
    assert torch.equal(torch.export.load(tmp_path / "layer.pt2").module()(*inputs), layer(*inputs))


def test_function_transforms_keep_the_sequence_and_reach_captured_tensors():
    (q, k, v), table = qkv(dtype=torch.float32), torch.randn(BATCH, KEYS)

    def loss(table, q):
        return ra.attention(q, k, v, score_mod=lambda s, b, h, i, j: s * (b + 0.5) + table[b, j]).square().sum()

    each = [torch.autograd.grad(loss(leaf, x), leaf)[0] for x in (q, -q) for leaf in leaves(table)]
    torch.testing.assert_close(
        torch.vmap(torch.func.grad(loss), (None, 0))(table, torch.stack([q, -q])), torch.stack(each)
    )
    by_sequence = partial(ra.attention, k=k, v=v, score_mod=lambda s, b, h, i, j: s * (b + 0.5))
    assert torch.equal(torch.vmap(by_sequence)(torch.stack([q, q]))[1], by_sequence(q))


DOCUMENTS = np.arange(KEYS, dtype=np.int16) // 20


def in_one_document(b, h, i, j):
    return np.equal(DOCUMENTS[i], DOCUMENTS[j])


def test_numpy_arrays_are_captured_and_differentiated():
    inputs, (table,) = qkv(dtype=torch.float32), leaves(torch.randn(HEADS, KEYS))
    documents = torch.from_numpy(DOCUMENTS)
    out, dq, _, _, dtable = trained(
        plain,
        inputs,
        [table],
        score_mod=lambda s, b, h, i, j: torch.where(j < 9, s.tanh(), s.clip(-1, 1) * 2) + table[h, j],
        mask_mod=lambda b, h, i, j: documents[i] == documents[j],
    )

    def score_mod(s, b, h, i, j, table):
        return np.where(j < 9, np.tanh(s), np.float32(2) * np.clip(s, -1, 1)) + table[h][j]

    arrays, array = [x.numpy() for x in inputs], table.detach().numpy()
    functions = {"score_mod": partial(score_mod, table=array), "mask_mod": lambda *at: in_one_document(*at)}
    found, stats = ra.attention(*arrays, return_stats=True, **functions)
    dout = np.sin(np.linspace(-1, 1, found.size, dtype=np.float32)).reshape(found.shape)
    gradients = ra.backward(dout, *arrays, found, stats, captured=[array], **functions)
    pairs = [
        (found, out),
        (ra.plan(*arrays, **functions).run(), out),
        (gradients.dq, dq),
        (*gradients.dcaptured, dtable),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected.detach().numpy(), rtol=1e-4, atol=2e-5)


TABLE, MANY = torch.zeros(HEADS, KEYS), list(torch.zeros(9, KEYS))
UNTRACEABLE = {
    "`if`, `and`": lambda s, b, h, i, j: s if i > j else -s,
    "a chain of comparisons": lambda s, b, h, i, j: s + (0 < i < j),
    "a function of `math`": lambda s, b, h, i, j: math.tanh(s),
    "a list's index": lambda s, b, h, i, j: s + [1, 2, 3, 4][h],
    "torch.erf": lambda s, b, h, i, j: torch.erf(s),
    "torch.stack": lambda s, b, h, i, j: torch.stack([s, s]),
    "numpy.arctan": lambda s, b, h, i, j: np.arctan(s),
    r"`\.softmax`": lambda s, b, h, i, j: s.softmax(-1),
    r"`\|` on numbers": lambda s, b, h, i, j: s + (i | j),
    r"several elements of a tensor of shape \[4, 53\]": lambda s, b, h, i, j: s + TABLE[h],
    "with 3 indices": lambda s, b, h, i, j: s + TABLE[b, h, j],
    "slice the tensor first": lambda s, b, h, i, j: s + TABLE[:, j],
    "a traced float> as an index": lambda s, b, h, i, j: s + TABLE[h, j / 2],
    "as a NumPy array or its index": lambda s, b, h, i, j: s + DOCUMENTS[j],
    "more than 8 tensors": lambda s, b, h, i, j: s + sum(row[j] for row in MANY),
    "score_mod returned a NoneType": lambda s, b, h, i, j: None,
}


@pytest.mark.parametrize("message", UNTRACEABLE)
def test_what_cannot_be_traced_is_named(message):
    with pytest.raises(TypeError, match=message):
        ra.attention(*qkv(), score_mod=UNTRACEABLE[message])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"score_mod": 1}, TypeError, "score_mod must be a function or None, not int"),
        ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "returned <a traced integer>, but must return a boolean"),
        (
            {"mask_mod": lambda b, h, i, j: j < 2**40},
            ValueError,
            "uses 1099511627776, but integers must fit in 32 bits",
        ),
        ({"mask_mod": lambda b, h, i, j: TABLE[4, j] > 0}, IndexError, "reads index 4 of an axis of size 4"),
        ({"score_mod": lambda s, *_: sum([s] * 300)}, ValueError, r"score_mod takes \d+ steps"),
        (
            {"score_mod": lambda s, b, h, i, j: s + TABLE.to("meta")[h, j]},
            ValueError,
            "on meta, but the call is on cpu",
        ),
    ],
)
def test_bad_functions_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        ra.attention(*qkv(), **options)
