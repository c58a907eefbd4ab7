"""Look for rare faults for some minutes, with small cases that aim at untried options and at large errors.

  opconform fuzz --op MatMulNBits --backend my_runtime.py --minutes 10

Failures are kept in --out, and the next search into that folder tries them first. Minimising them takes extra time.
"""

import argparse
import random
import time

from conformance.commands.run import add_pytest_arguments, run_pytest
from conformance.options import add_options, minutes

_SHARED = "--op", "--backend", "--where", "--like", "--known", "--no-known", "--case-timeout", "--no-shrink"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--minutes",
        type=minutes,
        default=5.0,
        metavar="M",
        help="how long to search, for all ops together (default: 5)",
    )
    add_options(parser.add_argument, *_SHARED)
    add_options(
        parser.add_argument, "--out", help="the folder for the results and the kept failures (default: %(default)s)"
    )
    add_options(parser.add_argument, "--seed", default=None, help="where the search starts (default: a random one)")
    add_pytest_arguments(parser)


def main(options: argparse.Namespace) -> int:
    options.seed = random.randrange(10**9) if options.seed is None else options.seed
    return run_pytest(options, f"--fuzz-until={time.time() + 60 * options.minutes}")
