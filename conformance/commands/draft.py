"""Write a run's new findings to a file of known findings, so that they no longer fail later runs.

  opconform draft opconform-out --out known.toml

It also writes what a new runtime does not support and what it does, or the faults that an audited model meets. It
appends only what the file lacks, and copies each finding's case to the folder `witnesses` beside the file.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="DIR", help="the --out folder of a run or an audit")
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE", help="the file of known findings to write or add to"
    )


def main(options: argparse.Namespace) -> int:
    from conformance.known.draft import draft_known
    from reports.text import command_line

    added = draft_known(options.run, options.out)
    print(f"{len(added)} drafts added to {options.out}", *added, sep="\n  ")
    if added:
        print("Check each draft. For a finding, make sure that the runtime is at fault, and write the reason.")
        print(f"Then run again with {command_line(['--known', str(options.out)])}")
    return 0
