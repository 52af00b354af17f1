"""Streams, threads, graphs, memory and size on a real GPU."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import rapt_attn as ra
import torch
from plain import assert_accurate, plain_attention, qkv, rms
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.cuda


def test_work_goes_on_the_current_stream_without_waiting_for_it():
    q, k, v = qkv(device="cuda")
    late, used = torch.zeros_like(q), torch.tensor([53, 20], device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        ra.attention(late, k, v, seqused_k=used)
        torch.cuda._sleep(1_000_000_000)
        late.copy_(q)
        out = ra.attention(late, k, v, seqused_k=used)
    assert not side.query()
    side.synchronize()
    assert_accurate(out, q, k, v, seqused_k=used)


@pytest.mark.parametrize("width", [32, 184], ids=["compiled", "new kernel"])
def test_a_thread_that_never_touched_cuda(width):
    q, k, v = qkv(width=width, device="cuda")
    if width == 32:
        ra.attention(q, k, v)
    out = torch.empty_like(q)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(ra.attention, q, k, v, out=out).result()
    assert_accurate(out, q, k, v)


def test_a_gpu_that_is_not_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    q, k, v = qkv(device="cuda:1")
    out = ra.attention(q, k, v)
    assert torch.cuda.current_device() == 0
    assert_accurate(out, q, k, v)


def replay_with_new_lengths(restride=lambda x: x):
    q, k, v = qkv(queries=200, keys=300, device="cuda")
    options = {"seqused_k": torch.tensor([300, 300], device="cuda"), "causal": True}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ra.attention(restride(q), restride(k), restride(v), **options)
    for lengths in ([300, 17], [0, 129]):
        options["seqused_k"].copy_(torch.tensor(lengths))
        q.normal_()
        graph.replay()
        assert_accurate(out, q, k, v, **options)


def test_the_first_call_of_a_process_may_be_captured():
    script = (
        f"import sys; sys.path += [{str(Path(__file__).parent)!r}]; import test_cuda as t; t.replay_with_new_lengths()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_call_that_copies_into_a_workspace_may_be_captured():
    replay_with_new_lengths(lambda x: x.mT.contiguous().mT)


def test_each_replay_of_a_training_step_draws_a_fresh_mask():
    q, k, v = qkv(queries=200, keys=300, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        v.requires_grad_()
        out = ra.attention(q, k, v, dropout=0.5, out_dtype=torch.float32)
        (dv,) = torch.autograd.grad(out, v, out)
    seen = []
    for _ in range(2):
        graph.replay()
        seen.append(out.clone())
        # The output is linear in v, so these agree only if both passes had one mask.
        assert (dv.double() * v).sum().item() == pytest.approx(out.square().sum().item(), rel=0.01)
    assert not torch.equal(*seen)


def test_no_memory_beyond_the_outputs_and_a_small_workspace():
    batch = 8
    q, k, v = (x.flatten(0, 1) for x in qkv(batch, 2048, 2048, heads=1, kv_heads=1, width=32, device="cuda"))
    boundaries = torch.arange(batch + 1, device="cuda") * 2048
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = ra.attention(q, k, v, cu_seqlens_q=boundaries, cu_seqlens_k=boundaries, causal=True, return_lse=True)
    workspace = torch.cuda.max_memory_allocated() - before - out.nbytes - lse.nbytes
    assert workspace <= 64 * (batch + torch.cuda.get_device_properties(q.device).multi_processor_count)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("peak", [1, 2, 2.5, 4, 16])
@pytest.mark.parametrize("causal", [False, True])
def test_rms_error_is_close_to_torchs_fused_kernel(dtype, peak, causal):
    q, k, v = qkv(1, 2048, 2048, heads=4, kv_heads=4, width=128, device="cuda", dtype=dtype)
    q *= peak
    exact, _ = plain_attention(q, k, v, torch.float64, causal=causal)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        fused = torch.nn.functional.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal
        )
    assert rms(ra.attention(q, k, v, causal=causal) - exact) <= 1.15 * rms(fused.transpose(1, 2) - exact)


def test_tensors_past_2_to_the_32_elements():
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB of free GPU memory")
    x = torch.randn(8200, 256, 16, 128, device="cuda", dtype=torch.bfloat16)
    assert x.numel() > 2**32
    out = ra.attention(x, x, x, scale=0.02)
    for entries in (slice(0, 2), slice(4095, 4097), slice(8191, None)):
        assert_accurate(out[entries], x[entries], x[entries], x[entries], scale=0.02)
