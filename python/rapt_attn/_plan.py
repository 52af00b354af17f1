"""A forward call that is validated and compiled ahead, to be run many times."""

from typing import Any, Literal

from . import _native
from ._arguments import DIFFERENTIABLE, FORWARD_OPERANDS, OUT, QV, SLOPES, Options, Results, Tensors, sides
from ._frameworks import adapter_for


class Plan:
    """What `plan` returns. It keeps the tensors that it was made with alive.

    Attributes:
        workspace_size: The bytes of scratch that `run` needs; usually 0.
        status: One int64 on the plan's device, where a GPU notes a fault for `check`. `append` can share it.
    """

    def __init__(self, tensors: Tensors, options: Options, results: Results) -> None:
        self._adapter = adapter_for(type(tensors[0]))
        self.status = self._adapter.new_status(tensors[0])
        self._tensors = dict(zip(FORWARD_OPERANDS, [*tensors, self.status], strict=True))
        self._trainable = [tensors[place] for place in (*DIFFERENTIABLE, QV, SLOPES, OUT) if tensors[place] is not None]
        self._native: _native.Planned = self._adapter.plan(self._tensors, options, results)
        self._options, self._results = options, self._native.results
        self.workspace_size = self._native.workspace_size

    def run(self, q: Any = None, k: Any = None, v: Any = None, **tensors: Any) -> Any:
        """Gives `out`, or `(out, lse)` if the plan has an LSE. On a GPU, their work has only been queued.

        Each tensor that is passed stands in, for this run, for the one that the plan was made with, and must have its
        shape, strides, dtype and device. Only those of `out`, `lse` and `workspace` that are needed and that neither
        call passed are allocated.

        Args:
            tensors: Any of the plan's tensors by name, and `workspace`: at least `workspace_size` bytes on one axis.

        Raises:
            TypeError: A name is not one of the plan's tensors.
            ValueError: A tensor differs from the plan's or, on the CPU, a length or a page is out of range.
            NotImplementedError: Autograd is recording, and a tensor needs a gradient.
        """
        if q is not None or k is not None or v is not None:
            tensors["q"], tensors["k"], tensors["v"] = q, k, v
        return self._adapter.run_plan(self, tensors)

    def check(self) -> None:
        """Waits for the current stream, and raises if a run since the last check met a length or a page out of range.

        Raises:
            ValueError: It names the tensor, the sequence and the value. The plan stays usable.
        """
        if status := int(self.status.item()):
            self.status[...] = 0
            _native.check_status(status)

    def explain(self) -> str:
        """Says which kernel was chosen, and why."""
        return self._native.explain()


def plan(
    q: Any,
    k: Any,
    v: Any,
    *,
    layout: Literal["bshd", "bhsd"] = "bshd",
    scale: float | None = None,
    causal: bool = False,
    align: Literal["bottom-right", "top-left"] = "bottom-right",
    window: tuple[int | None, int | None] | None = None,
    chunk: int | None = None,
    mask: Any = None,
    bias: Any = None,
    softcap: float | None = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    seqused_q: Any = None,
    seqused_k: Any = None,
    k_start: Any = None,
    qv: Any = None,
    page_table: Any = None,
    page_indptr: Any = None,
    batch_invariant: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    lse: Any = None,
    return_lse: bool = False,
) -> Plan:
    """Validates and compiles an inference call of `attention`, which describes the arguments and the errors.

    No tensor's values are read, so lengths and tables may change freely between runs.

    Args:
        lse: Where to write the LSE. It implies `return_lse`.
    """
    lengths = [cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, k_start]
    tensors = [q, k, v, mask, bias, *lengths, None, qv, page_table, page_indptr, alibi_slopes, sinks, out, lse]
    options = (layout, scale, causal, align, 0.0, *sides(window), chunk, softcap, batch_invariant, False)
    return Plan(tensors, options, (lse is not None or return_lse, False, out_dtype))
