"""Describing a call, and asking whether an operator takes it."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from ...._shared import DTYPES, WIDEST, is_supported
from ._layout import Bias, arguments
from .attn_bias import BIASES, PAGED_BIASES


@dataclass
class Inputs:
    query: Tensor
    key: Tensor
    value: Tensor
    attn_bias: Bias = None
    p: float = 0.0
    scale: float | None = None
    output_dtype: torch.dtype | None = None
    is_partial: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def scale_float(self) -> float:
        return float(self.query.shape[-1] ** -0.5 if self.scale is None else self.scale)

    def get_output_dtype(self) -> torch.dtype:
        return self.output_dtype or (torch.float32 if self.is_partial else self.query.dtype)

    def validate_inputs(self) -> None:
        """Checks the layout and the kind of bias. The call itself checks the rest."""
        arguments(self.query, self.key, self.value, self.attn_bias, self.scale)


class AttentionOpBase:
    NAME: ClassVar[str]
    SUPPORTED_DEVICES: ClassVar[set[str]] = {"cuda", "cpu"}
    SUPPORTED_DTYPES: ClassVar[set[torch.dtype]] = set(DTYPES)
    SUPPORTED_ATTN_BIAS_TYPES: ClassVar[tuple[Any, ...]] = (type(None), Tensor, *sorted(BIASES, key=str))
    SUPPORTED_MIN_K, SUPPORTED_MAX_K = 1, WIDEST
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (8, 0)
    SUPPORTS_DROPOUT = SUPPORTS_CUSTOM_SCALE = SUPPORTS_DIFFERENT_VALUE_EMBED = SUPPORTS_BMGHK = True
    SUPPORTS_OUTPUT_DTYPE = SUPPORTS_PARTIAL = VARLEN_LSE_PACKED = True

    @classmethod
    def is_available(cls) -> bool:
        return True

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def shape_not_supported_reasons(cls, Mq: int, Mkv: int, K: int, Kv: int) -> list[str]:
        return [] if 0 < min(K, Kv) <= max(K, Kv) <= WIDEST else [f"heads must be from 1 to {WIDEST} wide"]

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        query, bias = d.query, Tensor if isinstance(d.attn_bias, Tensor) else type(d.attn_bias)
        is_old = query.is_cuda and torch.cuda.get_device_capability(d.device) < cls.CUDA_MINIMUM_COMPUTE_CAPABILITY
        faults = {
            f"{query.dtype} on {d.device} has no kernel": not is_supported(query) or is_old,
            "query, key and value must share a dtype": not query.dtype == d.key.dtype == d.value.dtype,
            "output_dtype must be the query's or float32": d.get_output_dtype() not in (query.dtype, torch.float32),
            f"attn_bias may not be a {bias.__name__}": bias not in cls.SUPPORTED_ATTN_BIAS_TYPES,
        }
        sizes = (query.shape[1], d.key.shape[1], query.shape[-1], d.value.shape[-1])
        return cls.shape_not_supported_reasons(*sizes) + [reason for reason, applies in faults.items() if applies]


class AttentionFwOpBase(AttentionOpBase):
    NAME = "raptF"
    IS_DETERMINISTIC = True


class AttentionBwOpBase(AttentionOpBase):
    NAME = "raptB"
    SUPPORTED_ATTN_BIAS_TYPES = tuple(
        kind for kind in AttentionOpBase.SUPPORTED_ATTN_BIAS_TYPES if kind not in PAGED_BIASES
    )
    SUPPORTS_ATTN_BIAS_GRAD = True
    IS_DETERMINISTIC = False


AttentionOp = tuple[type[AttentionFwOpBase] | None, type[AttentionBwOpBase] | None]
