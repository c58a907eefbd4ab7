"""Test each op on each backend with generated models.

  opconform run --op MatMulNBits --backend openvino

It exits 1 for a new finding, which is a fault that no known finding explains. In a clone, `pytest conformance -n auto`
takes the same options.
"""

import argparse
import os
from pathlib import Path

from conformance.options import add_options, as_arguments
from generators.errors import InputError


def _workers(text: str) -> str:
    if text != "auto" and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is neither a whole number nor auto")
    return text


def add_pytest_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        type=_workers,
        default="auto",
        metavar="N",
        help="how many processes to use; 0 starts no other (default: auto)",
    )
    parser.add_argument("-x", action="store_true", help="stop after the first op and backend with a new finding")
    parser.add_argument(
        "-k", metavar="EXPRESSION", help="run only the tests that match, as in pytest; their names are such as Gelu-ort"
    )
    parser.add_argument("--junitxml", metavar="FILE", help="write a JUnit report, with a test for each op and backend")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_pytest_arguments(parser)
    add_options(parser.add_argument)


def run_pytest(options: argparse.Namespace, *more: str) -> int:
    # The user's folder may have modules, a conftest.py or pytest settings of its own. None of them may count.
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    os.environ["PYTHONSAFEPATH"] = "1"
    import pytest

    from conformance import plugin

    if options.junitxml:  # pytest would fail on it only after the run
        try:
            Path(options.junitxml).parent.mkdir(parents=True, exist_ok=True)
            Path(options.junitxml).open("ab").close()
        except OSError as error:
            raise InputError(f"cannot write --junitxml {options.junitxml}: {error.strerror}") from None
    package = plugin.SUITE.parent
    arguments = [str(plugin.SUITE), "-c", str(package / "installed.ini"), f"--rootdir={package}"]
    arguments += ["-p", plugin.__name__, "-p", "xdist.plugin", "-p", "no:cacheprovider", "--noconftest"]
    arguments += ["--import-mode=append"]  # or site-packages would get in front of the runtimes of a night
    arguments += ["--assert=plain", "-q", "-rN", "-n", options.n, *as_arguments(options), *more]
    arguments += ["-x"] if options.x else []
    arguments += [f"-k={options.k}"] if options.k else []
    arguments += [f"--junitxml={options.junitxml}"] if options.junitxml else []
    status = pytest.main(arguments)
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise InputError(f"-k {options.k!r} matches no op and backend; their names are such as Gelu-ort")
    return min(int(status), 2)


def main(options: argparse.Namespace) -> int:
    return run_pytest(options)
