"""What an adapter hands to the harness."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from .inputs import Inputs

Run = Callable[[], Any]


@dataclass(frozen=True)
class Call:
    """`run` is timed, inside `scope`. `plan` says how it last ran. `planned` makes the same call, planned ahead.

    `read` turns its result into an `Output` or, where a backward pass is timed, `Gradients`.
    """

    run: Run
    read: Callable[[Any], Any]
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext
    plan: Callable[[], str] = str
    planned: Callable[[], Run] | None = None


# An adapter gives None for a kind of case that its contender is not meant for.
Adapter = Callable[[Inputs], Call | None]
