"""The readable table: a line a case, and a summary a suite."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from .case import Case
from .contenders import DETERMINISTIC, OURS, RAPT
from .measure import Result
from .suites import SUMMARISED_BY_WIDTH

Timing = Literal["us", "sustained_us"]
_NEAR_FLOOR = 1.1


@dataclass(frozen=True)
class Outcome:
    """Every contender's result on one case. A CPU has no floor."""

    suite: str
    case: Case
    results: Sequence[Result]
    floor_us: float | None

    @property
    def rapt(self) -> Result:
        return next(result for result in self.results if result.contender == RAPT)

    @property
    def is_faulty(self) -> bool:
        return any(result.is_faulty for result in self.results if result.contender in OURS)

    @property
    def deterministic(self) -> Result | None:
        return next((result for result in self.results if result.contender == DETERMINISTIC), None)

    @property
    def determinism_cost(self) -> float | None:
        """Rapt's time with `deterministic=True`, over its time without."""
        us = self.deterministic.us if self.deterministic else None
        return us / self.rapt.us if us and self.rapt.us else None

    @property
    def memory_ratio(self) -> float | None:
        """Rapt's peak memory over that of the peer that needs least."""
        peaks = [r.peak_mb for r in self.results if r.contender not in OURS and r.us and r.peak_mb]
        return self.rapt.peak_mb / min(peaks) if peaks and self.rapt.peak_mb else None

    @property
    def over_floor(self) -> float | None:
        return self.rapt.us / self.floor_us if self.rapt.us and self.floor_us else None

    def fastest_peer(self, timing: Timing = "us") -> Result | None:
        timed = [r for r in self.results if r.contender not in OURS and getattr(r, timing)]
        return min(timed, key=lambda result: getattr(result, timing), default=None)

    def ratio(self, timing: Timing = "us") -> float | None:
        """The fastest peer's time over Rapt's."""
        peer, own = self.fastest_peer(timing), getattr(self.rapt, timing)
        return getattr(peer, timing) / own if peer and own else None


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def table_lines(outcome: Outcome, suite: Sequence[Case], sustained: bool) -> Iterator[str]:
    """The outcome's line, after a heading if it is the first of its suite."""
    case, rapt, peer = outcome.case, outcome.rapt, outcome.fastest_peer()
    width = max(len(_label(other)) for other in suite)
    tflops = case.flops / rapt.us / 1e6 if rapt.us else None
    cells = [
        (outcome.suite, f"<{width}", _label(case)),
        ("us", ">8", _number(rapt.us, 1)),
        ("TFLOP/s", ">7", _number(tflops, 0 if outcome.floor_us else 3)),
        ("peer", "<10", peer.contender if peer else "-"),
        ("ratio", ">5", _number(outcome.ratio(), 2)),
    ]
    if sustained:
        cells.append(("sustained", ">9", _number(outcome.ratio("sustained_us"), 2)))
    if outcome.deterministic:
        cells.append(("determ", ">6", _number(outcome.determinism_cost, 2)))
    if outcome.floor_us:
        cells.append(("/floor", ">6", _number(outcome.over_floor, 2)))
        cells.append(("host", ">4", _number(rapt.host_us, 0)))
        cells.append(("MB", ">6", _number(rapt.peak_mb, 0)))
        cells.append(("memory", ">6", _number(outcome.memory_ratio, 2)))
    if case is suite[0]:
        yield "\n" + " ".join(format(title, spec) for title, spec, _ in cells)
    yield " ".join([*(format(text, spec) for _, spec, text in cells), rapt.note]).rstrip()


def _label(case: Case) -> str:
    return f"{case.name} {case.shape} {case.dtype}"


def summary_lines(outcomes: Sequence[Outcome]) -> Iterator[str]:
    """The peers' notes, then each suite's ratios."""
    notes = Counter(
        (result.contender, result.note)
        for outcome in outcomes
        for result in outcome.results
        if result.note and result.contender != RAPT
    )
    for (peer, note), count in notes.items():
        yield f"{peer}, on {count} of {len(outcomes)} cases: {note[:160]}"

    suites = defaultdict(list)
    for outcome in outcomes:
        suites[outcome.suite].append(outcome)
    for name, members in suites.items():
        yield f"{name}: {_summary(members)}"
        if name in SUMMARISED_BY_WIDTH:
            for d in sorted({outcome.case.d for outcome in members}):
                yield f"  d{d}: {_summary([o for o in members if o.case.d == d])}"


def _summary(outcomes: Sequence[Outcome]) -> str:
    parts = []
    timings: dict[str, Timing] = {"ratio": "us", "sustained": "sustained_us"}
    for title, timing in timings.items():
        if ratios := [ratio for outcome in outcomes if (ratio := outcome.ratio(timing))]:
            mean, worst = geometric_mean(ratios), min(ratios)
            parts.append(f"{title} {mean:.3f} over {len(ratios)} cases, worst {worst:.3f}")
    for title, name in {"deterministic": "determinism_cost", "memory": "memory_ratio"}.items():
        if costs := [cost for outcome in outcomes if (cost := getattr(outcome, name))]:
            parts.append(f"{title} {geometric_mean(costs):.3f}, worst {max(costs):.3f}")
    if over := [outcome.over_floor for outcome in outcomes if outcome.over_floor]:
        near = sum(factor <= _NEAR_FLOOR for factor in over)
        parts.append(f"{near} within {_NEAR_FLOOR}x of the floor")
    if refusals := sum(bool(outcome.rapt.note) and not outcome.rapt.is_faulty for outcome in outcomes):
        parts.append(f"Rapt refused {refusals} of {len(outcomes)} cases")
    if faults := sum(outcome.is_faulty for outcome in outcomes):
        parts.append(f"Rapt FAILED on {faults} of {len(outcomes)} cases")
    return "; ".join(parts) or "no peer to compare with"
