"""A forward call that is validated and compiled ahead, to be run many times."""

from typing import TYPE_CHECKING, Any

from . import _native
from ._arguments import INFERENCE, Call, InferenceOptions, refuse_others, taking, translate
from ._frameworks import adapter_for

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Plan:
    """What `plan` returns. It keeps the tensors that it was made with alive.

    Attributes:
        workspace_size: The bytes of scratch that `run` needs; usually 0.
        status: One int64 on the plan's device, where a GPU notes a fault for `check`. `append` can share it.
    """

    def __init__(self, call: Call, adapter: Any) -> None:
        self.status = adapter.new_status(call["q"])
        self._call, self._run = call | {"status": self.status}, adapter.run_plan
        self._native: _native.Planned = adapter.plan(self._call)
        self._results = self._native.results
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
        return self._run(self, tensors)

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


@taking(InferenceOptions)
def plan(q: Any, k: Any, v: Any, *, lse: Any = None, **options: "Unpack[InferenceOptions]") -> Plan:
    """Validates and compiles an inference call of `attention`, which describes the arguments and the errors.

    No tensor's values are read, so lengths and tables may change freely between runs. Functions are traced once, now.

    Args:
        lse: Where to write the LSE. It implies `return_lse`.
    """
    refuse_others("plan", options, INFERENCE)
    call, adapter = {"q": q, "k": k, "v": v, **options, "lse": lse}, adapter_for(type(q))
    translate(call, adapter, is_planned=True)
    return Plan(call if lse is None else call | {"return_lse": True}, adapter)
