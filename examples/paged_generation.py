"""Greedy generation through a paged cache, as a server does it, compared with torch's attention.

All prompts are packed into one prefill step. On a GPU, every later step is a replay of one CUDA graph, between which
only the page table changes. This suits any transformers decoder whose layers all attend causally to every token.
"""

import argparse
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import rapt_attn as ra
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

PAGE = 16
PROMPTS = [
    "The capital of France is",
    "To invert a matrix by hand, write the identity beside it and",
    "def mean(values):\n",
]


class PagedCache:
    """Every layer's keys and values, in pages that are handed out in no particular order."""

    def __init__(self, sequences: int, longest: int, device: torch.device) -> None:
        entries = -(-longest // PAGE)
        self.table = torch.full((sequences, entries), -1, dtype=torch.int32, device=device)
        self.lengths = torch.zeros(sequences, dtype=torch.int32, device=device)
        self._free, self._held = torch.randperm(sequences * entries).tolist(), [0] * sequences
        self._layers: dict[torch.nn.Module, Tensor] = {}
        self.begin([])

    def reserve(self, lengths: list[int]) -> None:
        for sequence, length in enumerate(lengths):
            while self._held[sequence] * PAGE < length:
                self.table[sequence, self._held[sequence]] = self._free.pop()
                self._held[sequence] += 1

    def begin(self, new_tokens: list[int]) -> None:
        """Starts a kind of step, in which each sequence has this many new tokens."""
        self.starts = self.lengths.new_tensor([0, *accumulate(new_tokens)])
        self.plan: ra.Plan | None = None

    def attend(self, layer: torch.nn.Module, q: Tensor, k_new: Tensor, v_new: Tensor, scale: float) -> Any:
        """Takes and gives `[tokens, H, D]`. One plan serves all layers."""
        if layer not in self._layers:
            self._layers[layer] = k_new.new_empty(2, self.table.numel(), PAGE, *k_new.shape[1:])
        k, v = self._layers[layer]
        step = {"cu_seqlens_q": self.starts, "seqused_k": self.lengths, "page_table": self.table}
        self.plan = self.plan or ra.plan(q, k, v, causal=True, scale=scale, **step)
        ra.append(k, v, k_new, v_new, status=self.plan.status, **step)
        return self.plan.run(q, k, v)

    def check(self) -> None:
        if self.plan:
            self.plan.check()


def paged_attention(
    layer: torch.nn.Module, *qkv_and_mask: Tensor, scaling: float, paged_cache: PagedCache, **_: Any
) -> tuple[Tensor, None]:
    """Transformers passes `[1, H, tokens, D]`, and expects `[1, tokens, H, D]`."""
    q, k, v = (x[0].transpose(0, 1) for x in qkv_and_mask[:3])
    return paged_cache.attend(layer, q, k, v, scaling)[None], None


def captured(step: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@torch.inference_mode()
def generate(model: Any, prompts: list[list[int]], count: int) -> list[list[int]]:
    """The next `count` tokens of each prompt."""
    AttentionInterface.register("paged-rapt", paged_attention)
    model.set_attn_implementation("paged-rapt")
    device, sizes = model.device, [len(prompt) for prompt in prompts]
    cache = PagedCache(len(prompts), max(sizes) + count, device)

    def choose(tokens: Tensor, positions: Tensor) -> Any:
        options = {"use_cache": False, "logits_to_keep": cache.starts[1:] - 1, "paged_cache": cache}
        return model(tokens[None], position_ids=positions[None], **options).logits[0].argmax(-1)

    cache.reserve(sizes)
    cache.begin(sizes)
    cache.lengths += cache.starts.diff()
    packed = torch.tensor([(token, place) for prompt in prompts for place, token in enumerate(prompt)], device=device)
    latest = choose(*packed.T)
    cache.check()

    def decode() -> None:
        cache.lengths += 1
        latest.copy_(choose(latest, cache.lengths - 1))

    cache.begin([1] * len(prompts))
    chosen, step = [latest.clone()], decode
    for done in range(1, count):
        cache.reserve([size + done for size in sizes])
        # The first step runs eagerly, which warms torch's libraries up for the capture.
        step = captured(decode) if done == 2 and device.type == "cuda" else step
        step()
        chosen.append(latest.clone())
    cache.check()
    return torch.stack(chosen, 1).tolist()


def generate_with_torch(model: Any, prompt: list[int], count: int) -> Any:
    model.set_attn_implementation("sdpa")
    tokens = torch.tensor([prompt], device=model.device)
    options = {"do_sample": False, "max_new_tokens": count, "eos_token_id": None, "repetition_penalty": 1.0}
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0, len(prompt) :].tolist()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate for each prompt")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.tokens < 1 or not all(args.prompts):
        parser.error("--tokens must be at least 1, and no prompt may be empty")

    dtype = torch.float32 if args.device == "cpu" else torch.float16
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    prompts = tokenizer(args.prompts).input_ids
    for prompt, ours in zip(prompts, generate(model, prompts, args.tokens), strict=True):
        theirs = generate_with_torch(model, prompt, args.tokens)
        print(repr(tokenizer.decode(prompt + ours)))
        # In 16 bits two tokens can tie, or nearly, and then the texts part ways.
        print("  torch's attention:", "the same" if ours == theirs else repr(tokenizer.decode(prompt + theirs)))


if __name__ == "__main__":
    main()
