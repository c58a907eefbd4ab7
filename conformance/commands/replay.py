"""Judge case folders on each backend, without the known findings."""

import argparse
import json
from pathlib import Path

from conformance.options import DEFAULT_BACKENDS, add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a case folder, or OP:SEED:NUMBER")
    add_options(parser.add_argument, "--backend", "--case-timeout")
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    from conformance.replay.replay import replay
    from conformance.replay.text import describe_replay, json_rows

    rows, failed = list[object](), False
    for replayed in replay(options.folders, options.backend or DEFAULT_BACKENDS, options.case_timeout):
        failed |= any(result.causes for result in replayed.results.values())
        if options.json:
            rows += json_rows(replayed)
        else:
            print(describe_replay(replayed))
    if options.json:
        print(json.dumps(rows, indent=1))
    return int(failed)
