"""Paged and latent caches, and batch invariance."""

import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, assert_accurate_gradients, leaves, normal, paginate, qkv

LENGTHS = [53, 0, 17]


def paged_problem(device, page=16, queries=3):
    """Gives q, k and v, the same as pages, and the options that go with each."""
    q, k, v = qkv(len(LENGTHS), queries, device=device)
    table, *caches = paginate(LENGTHS, page, k, v)
    options = {"seqused_k": torch.tensor(LENGTHS, device=device), "causal": True}
    return (q, k, v), options, (q, *caches), options | {"page_table": table}


@pytest.mark.parametrize("layout", ["bshd", "bhsd"])
@pytest.mark.parametrize("page", [1, 5, 64])
def test_a_page_table(device, page, layout):
    dense, options, paged, paged_options = paged_problem(device, page)
    if layout == "bhsd":
        dense, paged = ([x.transpose(1, 2).contiguous() for x in tensors] for tensors in (dense, paged))
    assert_accurate(ra.attention(*paged, layout=layout, **paged_options), *dense, layout=layout, **options)


def test_lists_of_pages(device):
    dense, options, paged, paged_options = paged_problem(device)
    table = paged_options["page_table"]
    indptr = torch.nn.functional.pad((table >= 0).sum(1).cumsum(0), (1, 0))
    assert_accurate(
        ra.attention(*paged, page_table=table[table >= 0], page_indptr=indptr, **options), *dense, **options
    )


@pytest.mark.parametrize("form", ["whole", "pieces"])
def test_a_latent_cache(device, form):
    q, latent, _ = qkv(len(LENGTHS), 2, heads=16, kv_heads=1, width=576, device=device)
    table, cache = paginate(LENGTHS, 16, latent)
    options = {"seqused_k": torch.tensor(LENGTHS, device=device), "causal": True}
    if form == "whole":
        out = ra.attention(q, cache, cache[..., :512], page_table=table, **options)
    else:
        out = ra.attention(
            q[..., 512:], cache[..., 512:], cache[..., :512], qv=q[..., :512], page_table=table, **options
        )
    assert_accurate(out, q, latent, latent[..., :512], **options)


@pytest.mark.parametrize("compiles", [False, True])
def test_qv_is_differentiable(device, compiles):
    q, k, v, qv = leaves(*qkv(v_width=64, device=device), normal(2, 37, 4, 64, device=device))
    attend = torch.compile(ra.attention, fullgraph=True, backend="aot_eager") if compiles else ra.attention
    out = attend(q, k, v, qv=qv)
    assert_accurate(out, q, k, v, qv=qv)
    dq, dk, dqv = torch.autograd.grad(out, (q, k, qv), out)
    joined = [torch.cat(pair, -1).detach() for pair in ((q, qv), (k, v))]
    assert_accurate_gradients([torch.cat([dq, dqv], -1), None, None], out.detach(), *joined, v.detach())
    assert dk.shape == k.shape


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_misfit_qv_is_refused(requires_grad):
    with pytest.raises(ValueError, match="qv has shape"):
        ra.attention(*qkv(), qv=normal(2, 37, 4, 8).requires_grad_(requires_grad))


def test_a_row_has_the_same_bits_however_it_is_served(device):
    q, k, v = qkv(2, 150, 150, device=device)
    options = {"causal": True, "batch_invariant": True}
    whole = ra.attention(q, k, v, **options)
    assert torch.equal(ra.attention(q[1:, 70:133], k[1:, :133], v[1:, :133], **options), whole[1:, 70:133])
    table, *caches = paginate([150, 150], 16, k, v)
    used = torch.tensor([140, 140], device=device)
    assert torch.equal(
        ra.attention(q[:, 139:140], *caches, page_table=table, seqused_k=used, **options), whole[:, 139:140]
    )


def test_pages_under_the_compiler(device):
    _, _, paged, options = paged_problem(device)
    compiled = torch.compile(ra.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    assert torch.equal(compiled(*paged, **options), ra.attention(*paged, **options))


def test_pages_refuse_autograd():
    _, _, (q, *caches), options = paged_problem("cpu")
    with pytest.raises(NotImplementedError, match="a paged cache has no backward pass"):
        ra.attention(q.requires_grad_(), *caches, **options)


FAULTS = pytest.mark.parametrize(
    ("name", "index", "value"), [("page_table", (2, 1), -1), ("page_table", (2, 0), 2**30), ("seqused_k", 2, 65)]
)


@FAULTS
def test_the_cpu_refuses_what_is_out_of_range(name, index, value):
    _, _, paged, options = paged_problem("cpu")
    plan = ra.plan(*paged, **options)
    options[name][index] = value
    for run in (plan.run, lambda: ra.attention(*paged, **options)):
        with pytest.raises(ValueError, match=f"{name}.* {value}"):
            run()


@FAULTS
@pytest.mark.cuda
def test_a_gpu_gives_nan_for_what_is_out_of_range_and_check_names_it(name, index, value):
    dense, dense_options, paged, options = paged_problem("cuda")
    plan, spoilt = ra.plan(*paged, **options), options[name].clone()
    spoilt[index] = value
    out, sound = plan.run(**{name: spoilt}), plan.run()
    assert out[2, -1].isnan().all() and torch.equal(out[:2], sound[:2])
    with pytest.raises(ValueError, match=f"{name} holds {value} for sequence 2"):
        plan.check()
    plan.check()
    assert_accurate(sound, *dense, **dense_options)


@pytest.mark.cuda
def test_a_graph_replays_with_new_lengths_and_tables():
    q, k, v = qkv(3, 1, 2000, device="cuda")
    table, *caches = paginate([1, 1, 1], 16, k, v)
    used, out = torch.ones(3, dtype=torch.int32, device="cuda"), torch.empty_like(q)
    plan = ra.plan(q, *caches, page_table=table, seqused_k=used, out=out)
    workspace = torch.full([plan.workspace_size], 255, dtype=torch.uint8, device="cuda")
    graph, allocations = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(2):
            allocations.append(torch.cuda.memory_stats()["allocation.all.allocated"])
            plan.run(workspace=workspace)
    assert allocations[0] == allocations[1]
    for lengths in ([2000, 17, 0], [1, 1999, 600], [33, 32, 31]):
        for held, new in zip(
            (used, table, *caches), (torch.tensor(lengths), *paginate(lengths, 16, k, v)), strict=True
        ):
            held.copy_(new)
        q.normal_()
        graph.replay()
        plan.check()
        assert_accurate(out, q, k, v, seqused_k=used)
