"""Writes examples/smollm2.safetensors: one attention layer's q, k and v, as SmolLM2 reads a short text.

The model is HuggingFaceTB/SmolLM2-135M-Instruct, by Hugging Face, under the Apache License 2.0.
Needs torch, transformers and safetensors.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.sdpa_attention import sdpa_attention_forward

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYER = 12
TOKENS = 384
OUTPUT = Path(__file__).parent.parent / "examples" / "smollm2.safetensors"
TEXT = """\
The ferry to the island leaves twice a day, and the timetable is set by the tide. At low water the channel is too
shallow for the boat, so the crew spend the morning mending ropes and arguing about the weather. The pilot keeps a
notebook in which she writes the depth at each of the seven buoys. She has kept it for nineteen years, and it shows that
the sandbank by the fourth buoy moves about three metres east every winter.

One spring the harbour office bought a sonar and told her that the notebook was no longer needed. She thanked them and
went on writing in it. In October a storm tore the fourth buoy from its chain, and the sonar, which had been left out in
the rain, showed nothing but a green smear. Forty passengers were waiting on the quay, among them a doctor who was
expected on the island by nightfall. The pilot opened her notebook, turned back to the last great storm, and read how
far the sandbank had moved that time. Then she lined up the church tower with the chimney of the old bakery and steered
a course that nobody on board had seen her take before.

The crossing took fifty minutes instead of thirty. Twice the keel touched sand, softly, and twice the next wave lifted
it clear. The doctor stood at the rail with his bag between his feet and asked no questions. When they had tied up, he
wanted to know how she could be so sure of a channel she could not see. She said that she had not been sure at all, but
that most of what the sea does it has done before, and that the trick is to know which page to look at.

The harbour office has since repaired the sonar and built a small roof over it. They have also asked whether they might
borrow the notebook, in order to make a copy. The pilot has agreed, on the condition that it is back on board before the
afternoon tide, and that whoever copies it does not correct her spelling.
"""


def main() -> None:
    tensors: dict[str, torch.Tensor] = {}

    def record(module: Any, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if module.layer_idx == LAYER:
            # Transformers passes [B, H, S, D], after the rotary embedding.
            tensors.update({name: x.transpose(1, 2).contiguous() for name, x in zip("qkv", (q, k, v), strict=True)})
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    AttentionInterface.register("record", record)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, attn_implementation="record")
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids[:, :TOKENS]
    with torch.no_grad():
        model(tokens)
    save_file(tensors, OUTPUT, {"source": f"layer {LAYER} of {MODEL} (Hugging Face, Apache License 2.0)"})


if __name__ == "__main__":
    main()
