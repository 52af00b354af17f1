"""Rapt as an attention implementation of Hugging Face transformers."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from ._attention import attention
from ._spans import attach_spans, spans_of

# Keywords that would change the result. Models also pass on many that have nothing to do with attention.
# `sinks` has one for each query, where `s_aux` has one for each head.
_NOT_BUILT = ("sinks", "indices", "block_indices", "head_mask")


def register() -> None:
    AttentionInterface.register("rapt", torch.compiler.disable(attention_forward))  # type: ignore[no-untyped-call]
    AttentionMaskInterface.register("rapt", torch.compiler.disable(make_mask))  # type: ignore[no-untyped-call]


def make_mask(*, config: object = None, **arguments: Any) -> Tensor | None:
    """Makes the boolean mask that sdpa would get, since some models go on to slice or combine it."""
    model_code = type(config).__module__.replace(".configuration_", ".modeling_")
    if _misreads_masks(model_code):
        raise NotImplementedError(
            f'{model_code} cannot run on "rapt", which needs a model that supports sdpa, or both FlashAttention and '
            "FlexAttention, through AttentionInterface"
        )
    # Only a tensor made outside inference mode records that it has been overwritten.
    with torch.inference_mode(False):
        mask = sdpa_mask(**arguments)
    if mask is not None:
        attach_spans(mask, arguments.get("local_size"))
    return mask


@functools.cache
def _misreads_masks(model_code: str) -> bool:
    """Whether a model would add a boolean mask to its scores, or forget to be causal without one.

    transformers makes this check only for its own implementations.
    """
    names = vars(sys.modules[model_code]) if ".modeling_" in model_code and model_code in sys.modules else {}
    if not any(name.endswith("Attention") for name in names):
        return False

    def supports(name: str) -> bool:
        return any(isinstance(item, type) and getattr(item, f"_supports_{name}", False) for item in names.values())

    # Models with sinks refuse sdpa, which has none. FlashAttention gets no mask, and FlexAttention an opaque one.
    return not (
        "ALL_ATTENTION_FUNCTIONS" in names and (supports("sdpa") or (supports("flash_attn") and supports("flex_attn")))
    )


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """Takes `[B, H, S, D]` and gives `[B, S, H, D]`, as transformers' own implementations do."""
    _refuse_unsupported(keywords)
    q, k, v = _operands(query, key, value)
    options: dict[str, Any] = {"scale": scaling, "dropout": dropout, "bias": position_bias}
    options.update(softcap=softcap, sinks=s_aux)

    if attention_mask is None:
        # With no mask, a lone query is the last token, and several queries start at the first key.
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        options.update(causal=bool(causal) and q.shape[1] > 1, align="top-left" if q.shape[1] > 1 else "bottom-right")
        options.update(window=_window(keywords.get("sliding_window"), k.shape[1]))
        if keywords.get("cu_seq_lens_q") is not None:
            options.update(cu_seqlens_q=keywords["cu_seq_lens_q"], cu_seqlens_k=keywords["cu_seq_lens_k"])
            options["align"] = "bottom-right"
            packed = attention(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), **options)
            return packed.unflatten(0, q.shape[:2]), None
    elif attention_mask.dtype != torch.bool:
        options["bias"] = attention_mask if position_bias is None else position_bias + attention_mask
    else:
        # A bias is indexed from each sequence's first key, which spans would move.
        spans = spans_of(attention_mask, (q.shape[0], 1, q.shape[1], k.shape[1])) if position_bias is None else None
        options.update(spans or {"mask": attention_mask})
    return attention(q, k, v, **options), None


def _refuse_unsupported(keywords: dict[str, Any]) -> None:
    for name in _NOT_BUILT:
        if keywords.get(name) is not None:
            raise NotImplementedError(f'"rapt" does not support {name} yet; use attn_implementation="eager"')
    if keywords.get("output_attentions"):
        raise NotImplementedError('"rapt" never stores attention weights; output_attentions needs "eager"')


def _window(size: int | tuple[int, int] | None, keys: int) -> tuple[int | None, int | None] | None:
    """As in transformers' FlashAttention: a number counts the diagonal, and a pair has -1 for no limit."""
    if isinstance(size, tuple):
        return size[0] if size[0] >= 0 else None, size[1] if size[1] >= 0 else None
    return (size - 1, size - 1) if size and keys > size else None


def _operands(*tensors: Tensor) -> list[Tensor]:
    """Follows sdpa, which broadcasts the batch, and puts tokens before heads."""
    q, k, _ = operands = [tensor.transpose(1, 2) for tensor in tensors]
    if q.shape[0] != k.shape[0]:
        operands = [tensor.expand(max(q.shape[0], k.shape[0]), -1, -1, -1) for tensor in operands]
    return operands
