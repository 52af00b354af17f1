"""Calls that are planned ahead."""

import pytest
import rapt_attn as ra
import torch
from plain import qkv


def test_a_run_takes_the_plans_tensors_unless_it_is_given_others(device):
    (q, k, v), used = qkv(device=device), torch.tensor([53, 20], device=device)
    plan = ra.plan(q, k, v, seqused_k=used, causal=True)
    first, second = plan.run(-q, seqused_k=used - 1), plan.run()
    plan.check()
    assert torch.equal(first, ra.attention(-q, k, v, seqused_k=used - 1, causal=True))
    assert torch.equal(second, ra.attention(q, k, v, seqused_k=used, causal=True))
    assert plan.explain()


def test_a_run_writes_to_the_callers_memory(device):
    # A GPU has to copy these keys into its workspace.
    q, k, v = qkv(device=device)
    k = k.mT.contiguous().mT
    expected = ra.attention(q, k, v, return_lse=True, out_dtype=torch.float32)
    out, lse = map(torch.empty_like, expected)
    plan = ra.plan(q, k, v, lse=lse, out_dtype=torch.float32)
    workspace = torch.empty(plan.workspace_size + 1, dtype=torch.uint8, device=device)[1:]
    results = plan.run(out=out, workspace=workspace)
    assert results[0] is out and results[1] is lse
    assert torch.equal(out, expected[0]) and torch.equal(lse, expected[1])
    if plan.workspace_size:
        with pytest.raises(ValueError, match=f"workspace has 8 bytes, but the plan needs {plan.workspace_size}"):
            plan.run(workspace=workspace[:8])
        memory = torch.empty(plan.workspace_size + out.numel(), device=device)
        with pytest.raises(ValueError, match="workspace overlaps out"):
            plan.run(out=memory[: out.numel()].view_as(out), workspace=memory)


Q, K, V = qkv()
BAD = [
    ({"q": Q[:, :5]}, ValueError, r"q is bfloat16 \[2, 5, 4, 32\] .* but in the plan it is bfloat16 \[2, 37, 4, 32\]"),
    ({"k": K.mT.contiguous().mT}, ValueError, "k is bfloat16 .* with strides"),
    ({"out": Q.float()}, ValueError, "out is float32"),
    ({"out": Q}, ValueError, "out overlaps q"),
    ({"v": V.float().numpy()}, TypeError, "v must be a torch.Tensor"),
    ({"lse": torch.empty(2, 4, 37)}, TypeError, "lse is not a tensor of this plan, which takes q, k, v, out and work"),
    ({"workspace": torch.empty(8)[::2]}, ValueError, "workspace has shape .* must have one axis and no gaps"),
    ({"q": Q.clone().requires_grad_()}, NotImplementedError, "a plan has no backward pass"),
]


@pytest.mark.parametrize(("tensors", "error", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_run_refuses_what_was_not_planned(tensors, error, message):
    with pytest.raises(error, match=message):
        ra.plan(Q, K, V).run(**tensors)


def test_a_plans_own_tensors_are_read_afresh():
    q, k, v = qkv()
    plan = ra.plan(q, k, v)
    q.requires_grad_()
    with pytest.raises(NotImplementedError, match="a plan has no backward pass"):
        plan.run()
    k.untyped_storage().resize_(0)
    with torch.no_grad(), pytest.raises(ValueError, match="k cannot be read: it has no memory"):
        plan.run()


def test_autograd_notices_that_a_run_overwrote_out():
    out = torch.ones_like(Q)
    loss = (torch.ones_like(Q, requires_grad=True) * out).sum()
    ra.plan(Q, K, V, out=out).run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_check_reports_a_fault_once():
    with torch.inference_mode():
        plan = ra.plan(*qkv())
    plan.status.fill_(-1)
    with pytest.raises(ValueError, match="status is"):
        plan.check()
    plan.check()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_run_under_the_compiler(device, backend):
    q, k, v = qkv(device=device)
    plan = ra.plan(q, k, v, causal=True, return_lse=True)

    def step(q, out):
        _, lse = plan.run(q, out=out)
        return plan.run(out)[0], lse, out

    torch.compiler.reset()
    found = torch.compile(step, fullgraph=True, backend=backend)(q, torch.empty_like(q))
    torch.testing.assert_close(found, step(q, torch.empty_like(q)), rtol=0, atol=0)
