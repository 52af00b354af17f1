"""Block masks on torch tensors."""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import Call
from . import direct
from .checks import all_plain, is_traced


class Stamp:
    """A copy of a tensor, and what it takes to notice a change without waiting for a GPU."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._version = tensor, None
        if is_traced():
            self.copy = tensor.detach().clone()
            return
        # A training step may save the copy.
        with torch.inference_mode(False):
            self.copy = tensor.detach().clone()
        if not tensor.is_inference():
            self._version = tensor._version

    def holds_for(self, tensor: Any) -> bool | None:
        """Whether `tensor` has the copy's values. It is None if that cannot be known, now or when this is replayed."""
        if is_traced() or (self.tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            return None
        if isinstance(tensor, Tensor) and tensor.is_cpu and self.copy.is_cpu and not tensor.is_floating_point():
            return torch.equal(tensor, self.copy)
        return tensor is self.tensor and (None if self._version is None else tensor._version == self._version)


def checked(lengths: Call) -> Call:
    return all_plain(lengths, (), is_traced())


def map_blocks(like: Tensor, call: Call) -> Any:
    """A tracer gets no map, so each call that it records makes its own."""
    if is_traced():
        return None
    with torch.inference_mode(False):
        return _native.block_mask(direct, like, checked(call))
