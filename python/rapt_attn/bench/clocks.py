"""How calls are batched and timed on each kind of device."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import torch

from .call import Call, Run
from .case import Case

_MOST_CALLS = 20


class Sample(NamedTuple):
    """What is timed at once: `run` makes `calls` calls and returns the last one's result. `prelude` is not timed."""

    run: Run
    calls: int
    prelude: Run = lambda: None


class Clock(Protocol):
    device: str
    description: str

    def sample(self, call: Call, case: Case) -> Sample:
        """Batches short calls. The count depends on the case alone, so all are timed alike."""

    def time(self, sample: Sample) -> Callable[[], float]:
        """Starts the sample. The result waits for it and gives microseconds."""

    def host_us(self, call: Call) -> float | None:
        """The host's time to queue one call, on a device that has a queue."""

    def cold_us(self, call: Call) -> float | None:
        """The time of one call that finds nothing in the device's L2 cache."""

    def watch_memory(self) -> Callable[[], float | None]:
        """The result gives the most megabytes allocated since, on a device that counts them."""

    def settle(self) -> None:
        """Waits for the device. Raises if a contender has left it unusable."""


def _repeated(call: Call, calls: int) -> Run:
    def run() -> Any:
        with call.scope():
            for _ in range(calls - 1):
                call.run()
            return call.run()

    return run


def _wall_us(run: Run) -> float:
    start = perf_counter()
    run()
    return (perf_counter() - start) * 1e6


class CpuClock:
    device = "cpu"
    _SAMPLE_FLOPS = 5e8

    def __init__(self) -> None:
        capability = torch.backends.cpu.get_cpu_capability()
        self.description = f"CPU ({capability}, {torch.get_num_threads()} threads)"

    def sample(self, call: Call, case: Case) -> Sample:
        calls = max(1, min(_MOST_CALLS, int(self._SAMPLE_FLOPS / case.flops)))
        return Sample(_repeated(call, calls), calls)

    def time(self, sample: Sample) -> Callable[[], float]:
        elapsed = _wall_us(sample.run)
        return lambda: elapsed

    def host_us(self, call: Call) -> None:
        return None

    def cold_us(self, call: Call) -> None:
        return None

    def watch_memory(self) -> Callable[[], None]:
        return lambda: None

    def settle(self) -> None:
        pass


class CudaClock:
    """Short calls are replayed from a CUDA graph, which leaves the host out of their time."""

    device = "cuda"
    _GRAPH_BELOW_FLOOR_US = 1000.0
    _QUEUED_CALLS, _CYCLES_TO_QUEUE_A_CALL = 3, 1_200_000
    _COLD_CALLS = 8

    def __init__(self) -> None:
        self._cuda: Any = torch.cuda  # Its streams, events and graphs are not annotated.
        self._cuda.set_stream(self._cuda.Stream())  # The default stream cannot be captured.
        self.description = torch.cuda.get_device_name()
        self._memory = self._cuda.get_device_properties(self._cuda.current_device()).total_memory
        self._open_pool()

    def _open_pool(self) -> None:
        """Graphs share one memory pool, to spare each its allocations. This one keeps it alive."""
        self._pool_owner = self._cuda.CUDAGraph()
        self._pool_owner.capture_begin(capture_error_mode="relaxed")
        torch.zeros(1, device=self.device)
        self._pool_owner.capture_end()

    def sample(self, call: Call, case: Case) -> Sample:
        if case.floor_us >= self._GRAPH_BELOW_FLOOR_US:
            return Sample(_repeated(call, 1), 1)
        calls = max(2, min(_MOST_CALLS, int(self._GRAPH_BELOW_FLOOR_US / case.floor_us)))
        if case.timed == "both":
            # This stands for an eager training step, so the host counts, and must get no head start.
            return Sample(_repeated(call, calls), calls, self._cuda.synchronize)
        if case.timed == "backward" and case.dropout:
            # Captured without its forward pass, a peer's backward makes an illegal memory access.
            # Instead, the GPU idles while the host queues the calls.
            calls = min(calls, self._QUEUED_CALLS)
            return Sample(
                _repeated(call, calls), calls, partial(self._cuda._sleep, calls * self._CYCLES_TO_QUEUE_A_CALL)
            )
        try:
            return Sample(self._captured(_repeated(call, calls)), calls)
        except Exception:
            self._open_pool()  # A capture that fails can leave its pool unusable.
            raise

    def _captured(self, run: Run) -> Run:
        graph = self._cuda.CUDAGraph()
        graph.capture_begin(pool=self._pool_owner.pool(), capture_error_mode="relaxed")
        try:
            result = run()
        finally:
            graph.capture_end()

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    def time(self, sample: Sample) -> Callable[[], float]:
        start, end = (self._cuda.Event(enable_timing=True) for _ in range(2))
        sample.prelude()
        start.record()
        sample.run()
        end.record()

        def elapsed() -> float:
            end.synchronize()
            return float(start.elapsed_time(end)) * 1e3

        return elapsed

    def host_us(self, call: Call) -> float:
        times = []
        with call.scope():
            for _ in range(15):
                torch.cuda.synchronize()
                times.append(_wall_us(call.run))
        return median(times)

    def cold_us(self, call: Call) -> float:
        """A graph of evictions and calls, less a graph of evictions."""

        def both() -> Any:
            self._evict()
            return call.run()

        runs = (_repeated(replace(call, run=run), self._COLD_CALLS) for run in (both, self._evict))
        samples = [Sample(self._captured(run), self._COLD_CALLS) for run in runs]
        queued = [[self.time(sample) for sample in samples] for _ in range(7)]
        return median(together() - alone() for together, alone in queued) / self._COLD_CALLS

    @cached_property
    def _evict(self) -> Run:
        """Reads several times what any L2 holds."""
        return torch.zeros(32 << 20, device=self.device).sum

    def watch_memory(self) -> Callable[[], float]:
        # What is requested, unlike what is allocated, does not depend on which cached blocks happen to be free.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        return lambda: float(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before) / 1e6

    def settle(self) -> None:
        torch.cuda.synchronize()
        # Graphs and newly loaded kernels cannot reclaim what torch has cached.
        if torch.cuda.memory_reserved() > self._memory / 2:
            torch.cuda.empty_cache()


CLOCKS: dict[str, Callable[[], Clock]] = {"cuda": CudaClock, "cpu": CpuClock}
