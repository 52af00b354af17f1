"""Conversions between padded and packed batches. As in the peer, unpadding waits for the device."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def index_first_axis(values: Tensor, indices: Tensor, /) -> Tensor:
    return values.index_select(0, indices)


def index_first_axis_residual(values: Tensor, indices: Tensor, /) -> tuple[Tensor, Tensor]:
    return index_first_axis(values, indices), values


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int, /) -> Tensor:
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Gives the tokens that either mask marks, their indices, boundaries and longest length, and the lengths in use."""
    is_kept = attention_mask if unused_mask is None else attention_mask.logical_or(unused_mask)
    return *_packed(hidden_states, is_kept, is_kept.count_nonzero(-1)), attention_mask.count_nonzero(-1).int()


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Each row of `attention_mask_in_length` lists the lengths of that row's sequences, and then zeros."""
    lengths = attention_mask_in_length
    is_kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, is_kept, lengths[lengths != 0])


def _packed(padded: Tensor, is_kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = is_kept.flatten().nonzero()[:, 0]
    boundaries = pad(lengths, (1, 0)).cumsum(0, dtype=torch.int32)
    return index_first_axis(padded.flatten(0, 1), indices), indices, boundaries, int(lengths.max())
