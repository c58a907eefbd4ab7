"""Write cases with the oracle's outputs and each element's allowance, for a runtime without a Python API."""

import argparse
from pathlib import Path

from conformance.options import add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", action="extend", nargs="+", required=True, metavar="NAME", help="ops' names or globs")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the case folders")
    add_options(parser.add_argument, "--examples", help="cases per op (default: %(default)s)")
    add_options(parser.add_argument, "--seed")


def main(options: argparse.Namespace) -> int:
    from conformance.case_folders import export_cases
    from conformance.ops import select_ops, status_of

    for op in select_ops(options.op):
        export_cases(op, options.seed, options.examples, options.out)
        caveat = "" if status_of(op).status == "confirmed" else " (its oracle is unconfirmed)"
        print(f"{op}: {options.examples} cases in {options.out}{caveat}")
    return 0
