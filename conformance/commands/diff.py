"""Show what has changed between two runs.

  opconform diff old new

It exits 1 for a regression, and 2 if the later run was cut short. A backend is compared with the one of its name, or
else with another release of its runtime. A row of --json has op, backend, change, regression, detail, case and replay.
"""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=Path, metavar="OLD_DIR", help="the earlier run's folder")
    parser.add_argument("new", type=Path, metavar="NEW_DIR", help="the later run's folder")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--strict", action="store_true", help="also exit 2 if the earlier run was cut short")


def main(options: argparse.Namespace) -> int:
    from reports.diff import diff
    from reports.diff_text import describe_diff
    from reports.store import ResultsError, folder_of, read_run

    runs = {place: read_run(place) for place in (options.old, options.new)}
    found, folder = diff(runs[options.old], runs[options.new]), folder_of(options.new)
    if options.json:
        print(json.dumps([change.as_json(folder) for change in found.changes], indent=1))
    else:
        print(describe_diff(found, folder))
    needed = list(runs) if options.strict else [options.new]
    for place in (place for place in needed if not runs[place].complete):
        raise ResultsError(f"the run in {place} was cut short, so not all was compared")
    return int(bool(found.regressions))
