"""torch's compiler, tracers and function transforms give what eager calls give."""

import subprocess
import sys

import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, leaves, normal, qkv
from rapt_attn._torch.operators import BACKWARD, FORWARD, INTO, flat
from torch.fx.experimental.proxy_tensor import make_fx

pytestmark = pytest.mark.filterwarnings("error:Dynamo", "ignore:.*torch.jit")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def layer(q, k, v, bias):
    out, lse = ra.attention(q * 2, k, v, bias=bias, causal=True, return_lse=True)
    return out * 2, lse


def layer_inputs(device, queries=37, keys=53):
    return [*qkv(queries=queries, keys=keys, device=device), normal(queries, keys, device=device)]


def trained(function, inputs):
    """The results, and the gradients of their sum."""
    inputs = leaves(*inputs)
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    return [*results, *torch.autograd.grad(sum(x.float().sum() for x in results), inputs)]


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_one_compiled_graph_trains_at_any_length(device, backend):
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for number, lengths in enumerate([(37, 53), (9, 70), (100, 101)]):
        inputs = layer_inputs(device, *lengths)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_same(trained(compiled, inputs), trained(layer, inputs))


def test_compiled_inference_writes_to_out(device):
    def twice(q, k, v, out):
        ra.attention(q + 1, k, v, out=out)
        return ra.attention(out * 2, k, v, causal=True) + 1, out

    q, k, v = qkv(device=device)
    compiled = torch.compile(twice, fullgraph=True, backend="aot_eager")
    assert_same(compiled(q, k, v, torch.empty_like(q)), twice(q, k, v, torch.empty_like(q)))


def test_a_process_may_compile_its_first_call():
    script = """
import torch, rapt_attn as ra
x = torch.ones(1, 2, 3, 8)
assert torch.equal(torch.compile(ra.attention, fullgraph=True, backend="eager")(x, x, x), x)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_compiled_packed_qkv_and_explicit_backward(device):
    def packed(qkv):
        return ra.attention_qkv(qkv, causal=True, dropout=0.25, seed=3)

    def explicit(q, k, v):
        out, stats = ra.attention(q, k, v, return_stats=True)
        return ra.backward(out, q, k, v, out, stats)[:3]

    options = {"fullgraph": True, "backend": "aot_eager"}
    inputs = [normal(2, 37, 3, 4, 32, device=device)]
    assert_same(trained(torch.compile(packed, **options), inputs), trained(packed, inputs))
    inputs = qkv(device=device)
    assert_same(torch.compile(explicit, **options)(*inputs), explicit(*inputs))


def test_compiled_dropout_draws_a_mask_for_each_call_and_keeps_it_for_backward(device):
    compiled = torch.compile(lambda *inputs: ra.attention(*inputs, dropout=0.5), fullgraph=True)
    q, k, v = qkv(device=device)
    first, second = (trained(compiled, (q, k, torch.ones_like(v))) for _ in range(2))
    assert not torch.equal(first[0], second[0])
    for out, *_, dv in (first, second):
        # With values of 1, both add up the kept weights.
        per_head = out.float().sum(1).unflatten(1, (2, 2)).sum(2)
        torch.testing.assert_close(dv.float().sum(1), per_head, rtol=2**-8, atol=0)


def test_an_exported_program_can_be_saved_and_trained(device, tmp_path):
    class Layer(torch.nn.Module):
        forward = staticmethod(layer)

    queries, keys = torch.export.Dim("queries"), torch.export.Dim("keys")
    shapes = [{1: queries}, {1: keys}, {1: keys}, {0: queries, 1: keys}]
    program = torch.export.export(Layer(), tuple(layer_inputs(device)), dynamic_shapes=shapes)
    torch.export.save(program, tmp_path / "layer.pt2")
    inputs = layer_inputs(device, 20, 90)
    ra.register_torch_operators()
    assert_same(trained(torch.export.load(tmp_path / "layer.pt2").module(), inputs), trained(layer, inputs))


TRACERS = {
    "jit": pytest.param(
        lambda f, inputs: torch.jit.trace(f, tuple(inputs)),
        marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript"),
    ),
    "make_fx": lambda f, inputs: make_fx(f, tracing_mode="symbolic")(*inputs),
    "functionalize": lambda f, inputs: torch.func.functionalize(f),
}


@pytest.mark.parametrize("trace", TRACERS.values(), ids=TRACERS)
def test_tracers_see_the_call(device, trace):
    traced, inputs = trace(layer, layer_inputs(device)), layer_inputs(device)
    with torch.no_grad():
        assert_same(traced(*inputs), layer(*inputs))


@pytest.mark.parametrize("has_bias", [False, True])
def test_vmap_and_its_gradients(device, has_bias):
    q, k, v, bias = layer_inputs(device)
    many = torch.stack([q, -q, q * 2], 1)

    def attend(q):
        return ra.attention(q, k, v, bias=bias if has_bias else None)

    outs, gradients = (torch.stack(x, 1) for x in zip(*(trained(attend, [x]) for x in many.unbind(1)), strict=True))
    assert_same(trained(torch.vmap(attend, 1, 1), [many]), [outs, gradients])
    assert_same(torch.vmap(torch.func.grad(lambda q: attend(q).float().sum()), 1, 1)(many), gradients)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_vmap_decides_whether_masks_differ(device, randomness):
    q, k, v = qkv(device=device)
    outs = torch.vmap(lambda q: ra.attention(q, k, v, dropout=0.5), randomness=randomness)(torch.stack([q, q]))
    assert torch.equal(*outs) == (randomness == "same")


def test_function_transforms_never_lose_a_derivative(device):
    q, k, v = qkv(device=device)

    def loss(q):
        return ra.attention(q, k, v).float().sum()

    with pytest.raises(NotImplementedError, match="no double backward"):
        torch.func.grad(lambda q: torch.func.grad(loss)(q).float().sum())(q)
    with pytest.raises(NotImplementedError, match="only in reverse mode"):
        torch.func.jvp(loss, (q,), (q,))
    with pytest.raises(NotImplementedError, match="only in reverse mode"):
        torch.func.jvp(torch.vmap(loss), (q[None],), (q[None],))


@pytest.mark.parametrize("compiles", [False, True])
def test_autocast_lowers_the_inputs_and_returns_their_gradients_as_they_were(device, compiles):
    def attend(*inputs):
        with torch.autocast(device, torch.bfloat16):
            return ra.attention(*inputs)

    inputs = qkv(device=device)
    run = torch.compile(attend, fullgraph=True, backend="aot_eager") if compiles else attend
    out, *gradients = trained(run, [inputs[0].float(), inputs[1].float(), inputs[2]])
    assert_accurate(out, *inputs)
    assert out.dtype == torch.bfloat16
    assert [x.dtype for x in gradients] == [torch.float32, torch.float32, torch.bfloat16]


@pytest.mark.parametrize("form", ["dense", "heads first", "packed sequences", "packed qkv"])
def test_opcheck(device, form):
    q, k, v, bias = layer_inputs(device, 37, 37)
    boundaries, seed = torch.tensor([0, 9, 37], device=device), torch.tensor(1, device=device)
    tensors, cu, layout, axis = {
        "dense": ([q, k, v], None, "bshd", None),
        "heads first": ([x.transpose(1, 2) for x in (q, k, v)], None, "bhsd", None),
        "packed sequences": ([q[0], k[0], v[0]], boundaries, "bhsd", None),
        "packed qkv": ([torch.stack([q, q, q], 2)], None, "bshd", 2),
    }[form]

    def shared(*tensors):
        q, k, v = (*tensors[:-1], None, None)[:3]
        call = {"q": q, "k": k, "v": v, "bias": tensors[-1], "cu_seqlens_q": cu, "cu_seqlens_k": cu, "seed": seed}
        return call | {"layout": layout, "causal": True, "dropout": 0.25, "axis": axis}

    ra.register_torch_operators()
    forward, backward = torch.ops.rapt_attn.attention.default, torch.ops.rapt_attn.backward.default
    results = {"return_lse": True, "return_stats": True}
    out, lse, stats = forward(*flat(shared(*tensors, bias) | results, FORWARD))
    saved = {"out": out, "stats": stats, "dout": out, "dlse": lse, "wanted": "q bias" if axis else "q k v bias"}
    for operator, arguments in [
        (forward, flat(shared(*leaves(*tensors, bias)) | results, FORWARD)),
        (backward, flat(shared(*tensors, bias) | saved, BACKWARD)),
    ]:
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_opcheck_of_the_serving_operators():
    (q, k, v), (_, k_new, v_new), used = qkv(), qkv(keys=3), torch.tensor([53, 7])
    out, lse = ra.attention(q, k, v, return_lse=True)
    parts, status, ops = [out, -out, lse, lse + 1], torch.zeros(1, dtype=torch.int64), torch.ops.rapt_attn
    planned = {"q": q, "k": k, "v": v, "causal": True, "out": out, "lse": lse, "status": status}
    for operator, arguments in [
        (ops.merge, (leaves(*parts), "bshd", torch.float32)),
        (ops.merge_backward, (parts, "bshd", out, lse, [True, False, False, True])),
        (ops.append, (k, v, k_new, v_new, None, None, used, *[None] * 9, status, "bshd", "halves")),
        (ops.attention_into, flat(planned, INTO)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}
