"""Draft known findings from a run's new findings and limits, or from the faults that an audited model meets."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="DIR", help="a run's folder")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="the known findings to add to")


def main(options: argparse.Namespace) -> int:
    from conformance.known.draft import draft_known
    from reports.text import command_line

    added = draft_known(options.run, options.out)
    print(f"{len(added)} drafts added to {options.out}", *added, sep="\n  ")
    if added:
        print("For each finding, make sure that the runtime is at fault, check the traits, and write the reason.")
        print(f"Then run again with {command_line(['--known', str(options.out)])}")
    return 0
