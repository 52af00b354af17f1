"""First calls, made in other processes: to fill the compilers' caches, or to be timed while those are empty."""

import os
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context
from statistics import geometric_mean
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from .case import Case
from .clocks import CLOCKS
from .contenders import OURS, RAPT, adapter_of
from .inputs import Inputs

_CACHES = ("CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")

# Milliseconds; why the call failed; or None, where the contender is not meant for the case.
First = float | str | None


def _first_calls(device: str, work: Sequence[tuple[Case, str]], caches: str | None = None) -> list[First]:
    """Runs in a process that has not yet used the device."""
    warnings.simplefilter("ignore")
    if caches:
        os.environ.update({variable: os.path.join(caches, variable) for variable in _CACHES})
    clock = CLOCKS[device]()

    def first_call(case: Case, name: str) -> First:
        try:
            adapter, inputs = adapter_of(name), Inputs(case, device)
            inputs.make_all()
            clock.settle()
            start = perf_counter()
            if not (call := adapter(inputs)):
                return None
            with call.scope():
                call.run()
            clock.settle()
            return (perf_counter() - start) * 1e3
        except Exception as error:  # Peers refuse a case with exceptions of every type.
            return f"{type(error).__name__}: {error}".splitlines()[0]

    return [first_call(*item) for item in work]


def _in_new_process(*arguments: Any) -> list[First]:
    context = get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_first_calls, *arguments).result()


def prewarm(cases: Sequence[Case], names: Sequence[str], device: str, processes: int) -> str:
    """Leaves what every contender compiles in its cache on disk."""
    work, start = [(case, name) for name in names for case in cases], perf_counter()
    shares = [work[first::processes] for first in range(min(processes, len(work)))]
    with ThreadPoolExecutor(processes) as threads:
        firsts = [first for share in threads.map(partial(_in_new_process, device), shares) for first in share]
    made, failed = (sum(isinstance(first, kind) for first in firsts) for kind in (float, str))
    return f"{made} first calls in {perf_counter() - start:.0f} s; {failed} more were refused or failed"


def cold_lines(cases: Sequence[Case], names: Sequence[str], device: str, processes: int) -> Iterator[str]:
    """A line a case, and a summary. Each call has a process and empty caches to itself."""

    def cold(case: Case, name: str) -> First:
        with TemporaryDirectory(ignore_cleanup_errors=True) as caches:
            return _in_new_process(device, [(case, name)], caches)[0]

    ratios = []
    with ThreadPoolExecutor(processes) as threads:
        started = [{name: threads.submit(cold, case, name) for name in names} for case in cases]
        for case, futures in zip(cases, started, strict=True):
            firsts = {name: future.result() for name, future in futures.items()}
            times = {name: first for name, first in firsts.items() if isinstance(first, float)}
            cells = [f"{name} {ms:.0f} ms" for name, ms in times.items()]
            if RAPT in times and (peers := [ms for name, ms in times.items() if name not in OURS]):
                ratios.append(min(peers) / times[RAPT])
                cells.append(f"ratio {ratios[-1]:.2f}")
            cells += [f"{name}: {first[:160]}" for name, first in firsts.items() if isinstance(first, str)]
            yield f"{case.label}: {', '.join(cells)}"
    if ratios:
        yield f"first calls: ratio {geometric_mean(ratios):.3f} over {len(ratios)} cases, worst {min(ratios):.3f}"
