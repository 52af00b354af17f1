"""A real model learns through Rapt as it does through torch's attention."""

import pytest
import rapt_attn as ra
import torch
from plain import rms
from test_models import CUDA_MODEL, TEXTS
from transformers import AutoModelForCausalLM, AutoTokenizer


@pytest.fixture(autouse=True)
def one_thread():
    """A model this small gains nothing from more, and crawls when they share their cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def loss_curve(implementation, device, dtype, steps, autocast=False):
    ra.register_transformers()
    tokenizer = AutoTokenizer.from_pretrained(CUDA_MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)
    # A token's label is predicted from the one before, which must not be padding.
    is_predicted = batch.attention_mask.cumsum(1) > 1
    model = AutoModelForCausalLM.from_pretrained(CUDA_MODEL, dtype=dtype, attn_implementation=implementation)
    optimiser, losses = torch.optim.Adam(model.to(device).train().parameters(), lr=2e-5), []
    for _ in range(steps):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(**batch, labels=batch.input_ids.where(is_predicted, -100)).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return losses


def test_fine_tuning_follows_torchs_loss_curve():
    # This model's scores are so large that torch's float32 backward, which has only the LSE, is no yardstick.
    expected = loss_curve("sdpa", "cpu", torch.float64, 12)
    assert expected[-1] < expected[0] / 2
    assert loss_curve("rapt", "cpu", torch.float32, 12) == pytest.approx(expected, rel=2e-3)


@pytest.mark.cuda
def test_mixed_precision_strays_no_further_from_float64_than_with_torchs_attention():
    exact = torch.tensor(loss_curve("sdpa", "cuda", torch.float64, 200))
    ours, theirs = (torch.tensor(loss_curve(name, "cuda", torch.float32, 200, True)) for name in ("rapt", "sdpa"))
    assert ours[-1] < ours[0] / 10
    assert rms(ours - exact) <= 1.5 * rms(theirs - exact)
