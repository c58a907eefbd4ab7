"""Make the HTML report of one run, of a history of runs, or of several backends side by side.

  opconform report old new --out site

Runs are ordered by their start. The newest is compared with the latest earlier one that has its seed. The cases are
copied, so the folder can be published as it is.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", type=Path, metavar="DIR", help="a run's folder")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the report")
    parser.add_argument(
        "--side-by-side",
        action="store_true",
        help="show runs of different backends, with one seed, as columns of one report",
    )


def main(options: argparse.Namespace) -> int:
    from conformance.output_folder import taken_over
    from reports.history import read_history
    from reports.pages import INDEX
    from reports.site import write_report, write_side_by_side
    from reports.text import printable

    with taken_over(options.out, writes_results=False):
        if options.side_by_side:
            write_side_by_side(options.runs, options.out)
        else:
            write_report(read_history(options.runs), options.out)
    print(printable(f"report: {options.out / INDEX}"))
    return 0
