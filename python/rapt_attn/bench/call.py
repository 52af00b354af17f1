"""What an adapter hands to the harness."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from .inputs import Inputs
from .reference import Output

Run = Callable[[], Any]


@dataclass(frozen=True)
class Call:
    """`run` is timed, inside `scope`. `read` interprets its result; `plan` says how it last ran."""

    run: Run
    read: Callable[[Any], Output]
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    plan: Callable[[], str] = str


# An adapter gives None for a kind of case that its contender is not meant for.
Adapter = Callable[[Inputs], Call | None]
