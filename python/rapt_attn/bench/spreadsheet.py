"""The CSV file: a row for each case and contender."""

import csv
from typing import TextIO

from .report import Outcome

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class Spreadsheet:
    """Flushes after each case, so that an interrupted run keeps its results."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._writer, self._has_header = file, csv.writer(file), False

    def write(self, outcome: Outcome) -> None:
        case = outcome.case
        for result in outcome.results:
            row = {
                "suite": outcome.suite,
                "case": case.name,
                "shape": case.shape,
                "layout": case.layout,
                "dtype": case.dtype,
                "pass": case.timed,
                "contender": result.contender,
                "us": result.us,
                "tflops": result.us and case.flops / result.us / 1e6,
                "gbps": result.us and case.bytes / result.us / 1e3,
                "ratio": outcome.ratio() if result is outcome.rapt else None,
                "floor_us": outcome.floor_us,
                "rounds": len(result.times),
                "spread": result.spread,
                "sustained_us": result.sustained_us,
                "host_us": result.host_us,
                "planned_host_us": result.planned_host_us,
                "cold_us": result.cold_us,
                "first_ms": result.first_ms,
                "peak_mb": result.peak_mb,
                "error": result.error,
                "plan": result.plan,
                "note": result.note,
            }
            if not self._has_header:
                self._writer.writerow(row.keys())
                self._has_header = True
            self._writer.writerow(map(_cell, row.values()))
        self._file.flush()


def _cell(value: object) -> object:
    if isinstance(value, str) and value.startswith(_FORMULA_STARTS):
        return f"'{value}"
    return f"{value:.5g}" if isinstance(value, float) else value
