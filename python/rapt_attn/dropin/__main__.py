"""Runs a script or a module with the drop-ins installed."""

import argparse
import runpy
import sys
from pathlib import Path

from ._imports import NAMES, install


def main() -> None:
    parser = argparse.ArgumentParser("python -m rapt_attn.dropin", description=__doc__)
    parser.add_argument(
        "--only", action="append", default=[], choices=NAMES, help="stand in for this alone; may be repeated"
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module's name")
    parser.add_argument("program", nargs=argparse.PARSER, help="the script, and its arguments")
    arguments = parser.parse_args()
    sys.argv = arguments.program
    if not (arguments.is_module or Path(sys.argv[0]).exists()):
        parser.error(f"there is no script {sys.argv[0]}")

    install(*arguments.only)
    if arguments.is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        # Python would have put the script's folder first, where `-m` has put the current one.
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
