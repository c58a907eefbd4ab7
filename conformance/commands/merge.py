"""Join the shards of one run into its results and its report.

  opconform merge part1 part2 --out whole

It exits 1 for a new finding. It exits 2 if a shard was cut short, is missing or repeated, or has another seed, other
settings, other versions or another platform. Processors may differ, and so may the versions of Python and Hypothesis.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shards", nargs="+", type=Path, metavar="DIR", help="the folder of a run with --shard")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the whole run")


def main(options: argparse.Namespace) -> int:
    from conformance.output_folder import taken_over
    from reports.merge import merge
    from reports.site import write_run_report
    from reports.store import RESULTS, ResultsError, folder_of
    from reports.text import printable, totals

    if any(folder_of(place).resolve() == options.out.resolve() for place in options.shards):
        raise ResultsError(f"--out {options.out} is one of the shards, whose results would be lost; choose another")
    with taken_over(options.out):
        run = merge(options.shards, options.out)
        lines = [*totals(run), *write_run_report(run, options.out), f"results: {options.out / RESULTS}"]
    print(printable("\n".join(lines)))
    return run.status
