"""Test the newest runtimes, compare them with earlier nights, and build a site that says what changed.

  opconform nightly nights --model model.onnx

It exits 1 for as long as a regression is open. It exits 2 if a run did not finish or judged nothing, a results file
cannot be read, the history holds a link, or another night is still running. Without --backend it runs ort, openvino,
ort-default, openvino-default and ort-opt-in. The options of `run` apply to the runs of ops and of fusions,
except --seed. The runtimes side by side take only the ops, the known findings, the time limit and up to 30 examples.
"""

import argparse
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path

from conformance.commands import run
from generators.errors import InputError

_MOST_MINUTES = 7 * 24 * 60


def _minutes(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= _MOST_MINUTES:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of minutes from 0 to {_MOST_MINUTES}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", type=Path, metavar="FOLDER", help="the folder that keeps the history and the site")
    add(
        "--date",
        type=date.fromisoformat,
        default=datetime.now(UTC).date(),
        metavar="YYYY-MM-DD",
        help="the night's name and seed (default: today in UTC)",
    )
    add(
        "--no-upgrade",
        action="store_true",
        help="test the runtimes that are installed, such as your own build, and not the newest releases",
    )
    add("--model", type=Path, action="append", metavar="FILE", help="also compare this whole model; repeatable")
    add(
        "--runtime",
        action="append",
        metavar="SPEC",
        help="a backend for the page of all runtimes; repeatable (default: all built-in runtimes)",
    )
    add(
        "--minutes",
        type=_minutes,
        default=150.0,
        metavar="M",
        help="the runs for that page end this long after the night began; 0 leaves them out (default: 150)",
    )
    add(
        "--accept",
        nargs="*",
        metavar="OP",
        help="run nothing, but accept the open regressions of these ops or models, or of all",
    )
    add("--why", metavar="TEXT", help="the reason for --accept, which the history keeps")
    run.add_arguments(parser)


def main(options: argparse.Namespace) -> int:
    from conformance.model_file import open_model
    from conformance.nightly.job import Nightly

    if (options.accept is None) != (options.why is None) or (options.why is not None and not options.why.strip()):
        raise InputError("--accept and --why go together, and the reason must not be empty")
    if options.accept is not None and not options.folder.is_dir():
        raise InputError(f"{options.folder} is not the folder of a nightly job")
    for path in options.model or ():
        open_model(path).check_external_data()
    nightly = Nightly(options.folder)
    with nightly.locked():
        return nightly.night(options) if options.accept is None else nightly.accept(options.accept, options.why)
