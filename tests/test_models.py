"""Real models give logits as close to float64 as torch's own attention does."""

import functools
import os

import pytest
import rapt_attn as ra
import torch
from plain import rms
from transformers import AutoModelForCausalLM, AutoTokenizer

CPU_MODEL = os.environ.get("RAPT_CPU_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
CUDA_MODEL = os.environ.get("RAPT_CUDA_MODEL", "EleutherAI/pythia-14m")

TEXTS = [
    "The lighthouse keeper climbed the stairs each evening, trimmed the wick, and wrote the weather in a book that "
    "nobody else would ever read. In winter the boat came only once a month, and sometimes it did not come at all.",
    "To invert a matrix by hand, write the identity beside it and reduce the rows until the two have changed places.",
    "def mean(values):\n    return sum(values) / len(values)\n",
]


@functools.lru_cache(1)
def exact_model(name, device):
    ra.register_transformers()
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64, attn_implementation="sdpa").to(device)


@functools.cache
def inputs_and_exact_logits(name, device, padding):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side=padding or "right")
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(TEXTS if padding else " ".join(TEXTS), padding=True, return_tensors="pt").to(device)
    return inputs, real_logits(exact_model(name, device), inputs)


@torch.inference_mode()
def real_logits(model, inputs):
    return model(inputs.input_ids, attention_mask=inputs.attention_mask).logits[inputs.attention_mask.bool()]


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize(
    ("name", "device", "dtype"),
    [
        pytest.param(CPU_MODEL, "cpu", torch.float32, id="cpu-float32"),
        pytest.param(CPU_MODEL, "cpu", torch.bfloat16, id="cpu-bfloat16"),
        pytest.param(CUDA_MODEL, "cuda", torch.bfloat16, id="cuda-bfloat16", marks=pytest.mark.cuda),
        pytest.param(CUDA_MODEL, "cuda", torch.float16, id="cuda-float16", marks=pytest.mark.cuda),
    ],
)
def test_logits(name, device, dtype, padding):
    inputs, exact = inputs_and_exact_logits(name, device, padding)
    errors = {}
    for implementation in ("sdpa", "rapt"):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=implementation).to(device)
        errors[implementation] = rms(real_logits(model, inputs) - exact)
    assert errors["rapt"] <= 1.15 * errors["sdpa"]
