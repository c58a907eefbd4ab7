"""Write cases with the oracle's outputs and each element's allowance, for a runtime without a Python API."""

import argparse
from pathlib import Path

from conformance.options import add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--op", action="extend", nargs="+", required=True, metavar="NAME", help="ops' names or globs")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="for the case folders")
    add_options(parser.add_argument, "--examples", help="cases per op (default: %(default)s)")
    add_options(parser.add_argument, "--seed", "--where")
    parser.add_argument("--reading", metavar="NAME", help="of the outputs, as `replay` names it (default: the spec's)")


def main(options: argparse.Namespace) -> int:
    from conformance.case_folders import write_cases
    from conformance.check.named_readings import readings_named
    from conformance.ops import select_ops, status_of
    from conformance.subsets import Subsets
    from generators.drawing import draw_profile

    subsets = Subsets(select_ops(options.op), options.where or ())
    subsets.check()
    readings = readings_named(options.reading, subsets.ops)
    for op in subsets.ops:
        drawn = draw_profile("small", op, options.seed, options.examples, subsets.of(op)) if subsets.of(op) else ()
        count = write_cases(drawn, options.seed, readings, options.out)
        caveat = "" if status_of(op).status == "confirmed" else " (its oracle is unconfirmed)"
        print(f"{op}: {count} cases in {options.out}{caveat}")
    for note in subsets.notes():
        print(note)
    return 0
