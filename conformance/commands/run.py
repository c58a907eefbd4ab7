"""Judge generated models of each op on each backend."""

import argparse
import os
from pathlib import Path

from conformance.options import add_options, as_arguments


def _workers(text: str) -> str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor auto")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-n", type=_workers, default="auto", metavar="N", help="judging processes; 0 is just this one")
    add_options(parser.add_argument)


def main(options: argparse.Namespace) -> int:
    # The user's folder may have a backends/, a conftest.py or pytest settings of its own. None of them may count.
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    os.environ["PYTHONSAFEPATH"] = "1"
    import pytest

    package = Path(__file__).resolve().parents[1]
    arguments = [str(package / "test_ops.py"), "-c", str(package / "installed.ini"), f"--rootdir={package}"]
    arguments += ["-p", "conformance.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider", "--noconftest"]
    arguments += ["--assert=plain", "-q", "-rN", "-n", options.n, *as_arguments(options)]
    return int(pytest.main(arguments))
