"""Compare two runs. Exits 1 only for a regression."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD_DIR", help="the earlier run's folder")
    parser.add_argument("new", type=Path, metavar="NEW_DIR", help="the later run's folder")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    from reports.diff import diff
    from reports.diff_text import describe_diff
    from reports.store import folder_of, read_run

    found, folder = diff(read_run(options.old), read_run(options.new)), folder_of(options.new)
    if options.json:
        print(json.dumps([change.as_json(folder) for change in found.changes], indent=1))
    else:
        print(describe_diff(found, folder))
    return int(bool(found.regressions))
