"""Checks and times every contender on one case."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from time import perf_counter

from .call import Adapter, Call
from .case import Case
from .clocks import Clock, Sample
from .contenders import OURS
from .dropout import DropoutReference
from .inputs import Inputs
from .reference import TOLERANCE, GradientReference, Reference

_OPENING_ROUNDS = 2
_FEWEST_FURTHER_ROUNDS, _MOST_FURTHER_ROUNDS = 4, 24
_FAR_BEHIND = 1.3
_HOST_MATTERS_BELOW_US = 200.0
_HOST_ROUNDS = 7

_Reference = Reference | GradientReference | DropoutReference


@dataclass
class Result:
    """One contender on one case. If it refused, failed or was wrong, it has a note and no times."""

    contender: str
    times: list[float] = field(default_factory=list)
    sustained_us: float | None = None
    host_us: float | None = None
    planned_host_us: float | None = None
    cold_us: float | None = None
    first_ms: float | None = None
    peak_mb: float | None = None
    error: float | None = None
    plan: str = ""
    note: str = ""

    @property
    def us(self) -> float | None:
        return median(self.times) if self.times else None

    @property
    def is_faulty(self) -> bool:
        return bool(self.note) and not self.note.startswith("refused")

    @property
    def spread(self) -> float | None:
        """The median distance of the times from their median, as a fraction of it."""
        us = self.us
        return median(abs(time / us - 1) for time in self.times) if us else None


@dataclass
class _Runner:
    """A contender whose result is right."""

    result: Result
    call: Call
    sample: Sample

    @property
    def sample_us(self) -> float:
        return min(self.result.times) * self.sample.calls


def turns(count: int, rounds: int) -> Iterator[int]:
    """Everyone once a round, each following each about equally often.

    A kernel that draws much power slows the next one, and plain rotation never changes who that is.
    """
    followed: Counter[tuple[int, int]] = Counter()
    last = 0
    for round_ in range(rounds):
        waiting = [(round_ + i) % count for i in range(count)]
        while waiting:
            seen = [followed[last, i] for i in waiting]
            chosen = waiting.pop(seen.index(min(seen)))
            followed[last, chosen] += 1
            last = chosen
            yield chosen


@dataclass(frozen=True)
class Bench:
    """`budget_s` is shared by a case's contenders; `sustained_s` is for each of them."""

    contenders: Mapping[str, Adapter]
    clock: Clock
    budget_s: float
    sustained_s: float | None = None

    def measure(self, case: Case) -> list[Result]:
        inputs = Inputs(case, self.clock.device)
        kind = DropoutReference if case.dropout else Reference if case.timed == "forward" else GradientReference
        reference = kind(inputs)
        self.clock.settle()
        results, runners = [], []
        for name, adapter in self.contenders.items():
            result = Result(name)
            try:
                if runner := self._admit(result, adapter, inputs, reference):
                    runners.append(runner)
            except Exception as error:  # Peers refuse a case with exceptions of every type.
                verdict = "refused" if isinstance(error, NotImplementedError) else f"failed: {type(error).__name__}"
                result.note = f"{verdict}: {error}".splitlines()[0]
                self._require_working_device(result, case)
            if result.note or result.error is not None:
                results.append(result)
        if runners:
            self._race(runners, case)
        return results

    def _admit(self, result: Result, adapter: Adapter, inputs: Inputs, reference: _Reference) -> _Runner | None:
        """Checks a contender's first call, then the form in which it will be timed."""
        peak_mb, start = self.clock.watch_memory(), perf_counter()
        if not (call := adapter(inputs)):
            return None
        with call.scope():
            first = call.run()
        result.first_ms = (perf_counter() - start) * 1e3
        result.peak_mb, result.plan = peak_mb(), call.plan()
        result.error = reference.error(call.read(first))
        tolerance = TOLERANCE[inputs.case.dtype]
        if result.error <= tolerance:
            sample = self.clock.sample(call, inputs.case)
            result.error = max(result.error, reference.error(call.read(sample.run())))
            if result.error <= tolerance:
                return _Runner(result, call, sample)
        result.note = f"wrong: error {result.error:.1e} is over {tolerance:.0e}"
        return None

    def _require_working_device(self, result: Result, case: Case) -> None:
        try:
            self.clock.settle()
        except RuntimeError as error:
            what = f"{result.contender} on {case.label}"
            raise RuntimeError(f"{what} left the device unusable ({result.note})") from error

    def _race(self, runners: Sequence[_Runner], case: Case) -> None:
        self._interleave(runners, _OPENING_ROUNDS)
        leaders = _leaders(runners)
        affordable = int(self.budget_s * 1e6 / sum(r.sample_us for r in leaders)) - _OPENING_ROUNDS
        rounds = max(_FEWEST_FURTHER_ROUNDS, min(_MOST_FURTHER_ROUNDS, affordable))
        self._interleave(leaders, rounds)
        self._time_short_calls([r for r in runners if min(r.result.times) < _HOST_MATTERS_BELOW_US], case)
        if self.sustained_s:
            self._sustain(leaders, self.sustained_s)

    def _time_short_calls(self, runners: Sequence[_Runner], case: Case) -> None:
        timed = [(r.result, "host_us", r.call) for r in runners]
        timed += [
            (r.result, "planned_host_us", replace(r.call, run=r.call.planned())) for r in runners if r.call.planned
        ]
        # A host's speed drifts, so contenders take turns here too.
        rounds = [[self.clock.host_us(call) for *_, call in timed] for _ in range(_HOST_ROUNDS)]
        for (result, figure, _), times in zip(timed, zip(*rounds, strict=True), strict=True):
            setattr(result, figure, None if None in times else median(times))
        if case.cold:
            for runner in runners:
                runner.result.cold_us = self.clock.cold_us(runner.call)

    def _interleave(self, runners: Sequence[_Runner], rounds: int) -> None:
        """Queues every sample before reading any, so that a GPU never waits for the host."""
        order = [runners[i] for i in turns(len(runners), rounds)]
        order[-1].sample.run()  # Lets the host get ahead.
        queued = [(runner, self.clock.time(runner.sample)) for runner in order]
        for runner, elapsed in queued:
            runner.result.times.append(elapsed() / runner.sample.calls)

    def _sustain(self, runners: Sequence[_Runner], seconds: float) -> None:
        """Each holds the device alone, twice. The first half of a turn lets the clocks settle."""
        times: list[list[float]] = [[] for _ in runners]
        for i in [*range(len(runners)), *reversed(range(len(runners)))]:
            sample = runners[i].sample
            half = max(1, int(seconds * 1e6 / 4 / runners[i].sample_us))
            for _ in range(half):
                sample.run()
            queued = [self.clock.time(sample) for _ in range(half)]
            times[i] += [elapsed() / sample.calls for elapsed in queued]
        for runner, own in zip(runners, times, strict=True):
            runner.result.sustained_us = median(own)


def _leaders(runners: Sequence[_Runner]) -> list[_Runner]:
    """Rapt, and the peers that could still prove to be the fastest peer."""
    best = min((r.sample_us for r in runners if r.result.contender not in OURS), default=0.0)
    return [r for r in runners if r.result.contender in OURS or r.sample_us <= _FAR_BEHIND * best]
