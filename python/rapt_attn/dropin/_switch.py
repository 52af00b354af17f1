"""Reversible changes to the process, and the one that routes torch's attention."""

from contextlib import ExitStack
from typing import Any

from .._sdpa import scaled_dot_product_attention


class Switch(ExitStack):
    """A change that has been made. As a context manager, it undoes that on exit."""

    def restore(self) -> None:
        """Undoes the change. Switches that overlap are to be restored last first."""
        self.close()


def route_sdpa() -> Switch:
    import torch
    from torch._subclasses.fake_tensor import FakeTensor
    from torch._subclasses.functional_tensor import FunctionalTensor

    from ._shared import WIDEST, is_supported

    functional: Any = torch.nn.functional
    original, is_on = functional.scaled_dot_product_attention, [True]
    # Any other subclass, such as DTensor, has its own attention.
    ordinary = (torch.Tensor, torch.nn.Parameter, FakeTensor, FunctionalTensor)

    def routed(
        query: Any,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        is_ours = (
            is_on
            and type(query) in ordinary
            and type(key) in ordinary
            and is_supported(query)
            and 0 < query.shape[-1] <= WIDEST
            and 0 < value.shape[-1] <= WIDEST
        )
        run = scaled_dot_product_attention if is_ours else original
        return run(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

    switch = Switch()
    # Modules that import the function meanwhile keep it.
    switch.callback(is_on.clear)
    switch.callback(setattr, functional, "scaled_dot_product_attention", original)
    switch.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    functional.scaled_dot_product_attention = routed
    # The modules' fast path for inference attends in C++.
    torch.backends.mha.set_fastpath_enabled(False)
    return switch
