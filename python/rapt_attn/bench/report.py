"""The readable table: a line a case, and a summary a suite."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Literal

from .case import Case
from .contenders import OURS, PROMISES, RAPT
from .measure import Result
from .suites import GROUPS

Timing = Literal["us", "sustained_us", "cold_us", "host_us"]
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
    def costs(self) -> dict[str, float | None]:
        """Rapt's time with each promise that was asked for, over its time without."""
        times = {result.contender: result.us for result in self.results}
        return {option: _quotient(times[name], self.rapt.us) for option, name in PROMISES.items() if name in times}

    @property
    def planned_ratio(self) -> float | None:
        """The least host time of any peer, over that of Rapt's `plan.run`."""
        peer = self.fastest_peer("host_us")
        return _quotient(peer.host_us if peer else None, self.rapt.planned_host_us)

    @property
    def memory_ratio(self) -> float | None:
        """Rapt's peak memory over that of the peer that needs least."""
        peaks = [r.peak_mb for r in self.results if r.contender not in OURS and r.us and r.peak_mb]
        return _quotient(self.rapt.peak_mb, min(peaks, default=None))

    @property
    def over_floor(self) -> float | None:
        return _quotient(self.rapt.us, self.floor_us)

    def fastest_peer(self, timing: Timing = "us") -> Result | None:
        timed = [r for r in self.results if r.contender not in OURS and getattr(r, timing)]
        return min(timed, key=lambda result: getattr(result, timing), default=None)

    def ratio(self, timing: Timing = "us") -> float | None:
        """The fastest peer's time over Rapt's."""
        peer, own = self.fastest_peer(timing), getattr(self.rapt, timing)
        return getattr(peer, timing) / own if peer and own else None


def _quotient(dividend: float | None, divisor: float | None) -> float | None:
    return dividend / divisor if dividend and divisor else None


def _number(value: float | None, digits: int) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def table_lines(outcome: Outcome, suite: Sequence[Case], sustained: bool) -> Iterator[str]:
    """The outcome's line, after a heading if it is the first of its suite."""
    case, rapt, peer = outcome.case, outcome.rapt, outcome.fastest_peer()
    width = max(len(other.label) for other in suite)
    tflops = case.flops / rapt.us / 1e6 if rapt.us else None
    cells = [
        (outcome.suite, f"<{width}", case.label),
        ("us", ">8", _number(rapt.us, 1)),
        ("TFLOP/s", ">7", _number(tflops, 0 if outcome.floor_us else 3)),
        ("peer", "<10", peer.contender if peer else "-"),
        ("ratio", ">5", _number(outcome.ratio(), 2)),
    ]
    if sustained:
        cells.append(("sustained", ">9", _number(outcome.ratio("sustained_us"), 2)))
    cells += [(option[:6].rstrip("_"), ">6", _number(cost, 2)) for option, cost in outcome.costs.items()]
    if outcome.floor_us and case.cold:
        cells.append(("cold", ">5", _number(outcome.ratio("cold_us"), 2)))
        cells.append(("planned", ">7", _number(rapt.planned_host_us, 1)))
    if outcome.floor_us:
        cells.append(("/floor", ">6", _number(outcome.over_floor, 2)))
        cells.append(("host", ">4", _number(rapt.host_us, 0)))
        cells.append(("MB", ">6", _number(rapt.peak_mb, 0)))
        cells.append(("memory", ">6", _number(outcome.memory_ratio, 2)))
    if case is suite[0]:
        yield "\n" + " ".join(format(title, spec) for title, spec, _ in cells)
    yield " ".join([*(format(text, spec) for _, spec, text in cells), rapt.note]).rstrip()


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
        if group_of := GROUPS.get(name):
            for group in dict.fromkeys(group_of(outcome.case) for outcome in members):
                yield f"  {group}: {_summary([o for o in members if group_of(o.case) == group])}"


def _summary(outcomes: Sequence[Outcome]) -> str:
    parts = []
    small = [outcome for outcome in outcomes if outcome.case.cold]
    gains = {
        "ratio": [outcome.ratio() for outcome in outcomes],
        "sustained": [outcome.ratio("sustained_us") for outcome in outcomes],
        "cold": [outcome.ratio("cold_us") for outcome in small],
        "host": [outcome.ratio("host_us") for outcome in small],
        "planned host": [outcome.planned_ratio for outcome in small],
    }
    for title, values in gains.items():
        if ratios := [ratio for ratio in values if ratio and ratio > 0]:
            parts.append(f"{title} {geometric_mean(ratios):.3f} over {len(ratios)} cases, worst {min(ratios):.3f}")
    prices = {option: [outcome.costs.get(option) for outcome in outcomes] for option in PROMISES}
    for title, values in (prices | {"memory": [outcome.memory_ratio for outcome in outcomes]}).items():
        if costs := [cost for cost in values if cost]:
            parts.append(f"{title} {geometric_mean(costs):.3f}, worst {max(costs):.3f}")
    if over := [outcome.over_floor for outcome in outcomes if outcome.over_floor]:
        near = sum(factor <= _NEAR_FLOOR for factor in over)
        parts.append(f"{near} within {_NEAR_FLOOR}x of the floor")
    if refusals := sum(bool(outcome.rapt.note) and not outcome.rapt.is_faulty for outcome in outcomes):
        parts.append(f"Rapt refused {refusals} of {len(outcomes)} cases")
    if faults := sum(outcome.is_faulty for outcome in outcomes):
        parts.append(f"Rapt FAILED on {faults} of {len(outcomes)} cases")
    return "; ".join(parts) or "no peer to compare with"
