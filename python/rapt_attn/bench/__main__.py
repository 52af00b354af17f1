"""Times Rapt against the other attention implementations installed."""

import math
import os
import re
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import torch
from tqdm import tqdm  # type: ignore[import-untyped, unused-ignore]

from .activations import recorded_case
from .case import PASSES, Case
from .clocks import CLOCKS
from .contenders import PEERS, PROMISES, find
from .first_calls import cold_lines, prewarm
from .measure import Bench
from .report import Outcome, summary_lines, table_lines
from .spreadsheet import Spreadsheet
from .suites import DEFAULT_SUITES, SUITES


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ArgumentTypeError(f"found {text}; expected a positive number of seconds")
    return float(text)


def _processes(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"found {text}; expected at least 1 process")
    return int(text)


def _pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m rapt_attn.bench", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=SUITES, help="default: all that suit the device")
    add("--pass", choices=PASSES, default="forward", dest="timed", help="both: through autograd, host included")
    add("--activations", nargs="+", type=Path, metavar="FILE", help="safetensors with q, k and v")
    add("--seed", type=int, help="draw fresh shapes from the suites' ranges")
    add("--match", type=_pattern, default="", metavar="REGEX", help="on 'suite case shape dtype'")
    add("--peers", nargs="*", choices=PEERS, help="default: all that are installed")
    for option in PROMISES:
        add(f"--{option.replace('_', '-')}", action="store_true", help=f"also time Rapt with {option}=True")
    add("--device", choices=CLOCKS, help="default: cuda if there is a GPU")
    add("--csv", default=os.devnull, metavar="FILE", help="write every contender's results here")
    add("--budget", type=_seconds, default=0.1, metavar="SECONDS", help="a case (default 0.1)")
    add(
        "--sustained",
        type=_seconds,
        nargs="?",
        const=2.0,
        metavar="SECONDS",
        help="also time each contender under its own load for this long a case (default 2)",
    )
    instead = parser.add_mutually_exclusive_group().add_argument
    instead("--prewarm", type=_processes, metavar="N", help="only compile, in N processes, for a later run")
    instead("--first-calls", type=_processes, metavar="N", help="only time first calls with empty caches, N at once")
    return parser


def _device(args: Namespace) -> str:
    has_gpu = torch.cuda.is_available()
    if args.device == "cuda" and not has_gpu:
        raise ValueError("--device is cuda, but torch finds no GPU")
    return str(args.device or ("cuda" if has_gpu and args.suites != ["cpu"] else "cpu"))


def _chosen_cases(args: Namespace, device: str) -> dict[str, list[Case]]:
    names = args.suites or ([] if args.activations else DEFAULT_SUITES[device])
    suites = {name: SUITES[name].cases(args.seed) for name in names}
    suites["activations"] = [recorded_case(path, device) for path in args.activations or []]
    chosen = {
        name: [
            c if args.timed == "forward" else replace(c, timed=args.timed, training=True)
            for c in cases
            if args.match.search(f"{name} {c.label}") and (args.timed == "forward" or c.layout != "paged")
        ]
        for name, cases in suites.items()
    }
    if not any(chosen.values()):
        raise ValueError(f"--match {args.match.pattern!r} selects no case")
    return chosen


def _run(bench: Bench, suites: Mapping[str, Sequence[Case]], sheet: Spreadsheet) -> list[Outcome]:
    work = [(name, case) for name, cases in suites.items() for case in cases]
    outcomes: list[Outcome] = []
    start = perf_counter()
    try:
        for name, case in tqdm(work, unit="case", leave=False, disable=None):
            floor_us = case.floor_us if bench.clock.device == "cuda" else None
            outcome = Outcome(name, case, bench.measure(case), floor_us)
            outcomes.append(outcome)
            sheet.write(outcome)
            tqdm.write("\n".join(table_lines(outcome, suites[name], bool(bench.sustained_s))))
            sys.stdout.flush()
    finally:
        done = f"{len(outcomes)} of {len(work)} cases in {perf_counter() - start:.0f} s"
        print("", *summary_lines(outcomes), done, sep="\n", flush=True)
    return outcomes


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if Rapt failed or was wrong on any case."""
    parser = _parser()
    args = parser.parse_args(argv)
    try:
        device = _device(args)
        suites = _chosen_cases(args, device)
        file = open(args.csv, "w", newline="", encoding="utf-8")  # noqa: SIM115
    except (ValueError, OSError) as error:
        parser.error(str(error))

    with file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns at length before a back end refuses a case.
        clock = CLOCKS[device]()
        usual = [name for name, peer in PEERS.items() if peer.device == device]
        promises = [option for option in PROMISES if getattr(args, option)]
        contenders, absent = find(usual if args.peers is None else args.peers, device, promises)
        print(f"{clock.description}, torch {torch.__version__}, {args.timed}: {', '.join(contenders)}")
        for name, reason in absent.items():
            print(f"skipping {name}: {reason}")
        cases = [case for cases in suites.values() for case in cases]
        if args.prewarm:
            print(prewarm(cases, list(contenders), device, args.prewarm))
            return 0
        if args.first_calls:
            for line in cold_lines(cases, list(contenders), device, args.first_calls):
                print(line, flush=True)
            return 0
        bench = Bench(contenders, clock, args.budget, args.sustained)
        outcomes = _run(bench, suites, Spreadsheet(file))
    return int(any(outcome.is_faulty for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main())
