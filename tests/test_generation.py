"""A real model generates through a paged cache what it generates with torch's attention."""

import pytest
import torch
from paged_generation import PROMPTS, generate, main
from test_models import CPU_MODEL, CUDA_MODEL
from transformers import AutoModelForCausalLM, AutoTokenizer


def test_the_example_gives_torchs_tokens(capsys):
    # The second prompt outgrows its first page.
    main(["--model", CPU_MODEL, "--device", "cpu", "--tokens", "6"])
    assert capsys.readouterr().out.count("torch's attention: the same") == len(PROMPTS)


@pytest.mark.cuda
@torch.inference_mode()
def test_under_a_graph_each_token_is_the_best_or_within_rounding_of_it():
    prompts = AutoTokenizer.from_pretrained(CUDA_MODEL)(PROMPTS).input_ids
    paged, rough, exact = (
        AutoModelForCausalLM.from_pretrained(CUDA_MODEL, dtype=dtype, attn_implementation="sdpa").cuda()
        for dtype in (torch.float16, torch.float16, torch.float64)
    )
    for prompt, chosen in zip(prompts, generate(paged, prompts, 64), strict=True):
        tokens = torch.tensor([prompt + chosen], device="cuda")
        logits, rounded = (
            model(tokens).logits[0, len(prompt) - 1 : -1].double().log_softmax(-1) for model in (exact, rough)
        )
        best = logits.topk(4)
        rounding = (rounded.gather(1, best.indices) - best.values).abs().max()
        assert (best.values[:, 0] - logits[range(64), chosen]).max() <= 2 * rounding
