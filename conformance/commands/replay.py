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
    from conformance.numbered import case_folders
    from conformance.replay import replay
    from conformance.replay_text import describe_replay, triage_json
    from generators.folder import read_cases

    rows, failed = [], False
    with case_folders(options.folders) as folders:
        judged = replay(folders, options.backend or DEFAULT_BACKENDS, options.case_timeout)
        for replayed, name in zip(judged, map(str, options.folders)):
            failed |= any(one.judgement.causes for one in replayed)
            cases = read_cases(replayed[0].folder)
            if options.json:
                rows += [one.as_json() | {"case": name} | triage_json(one, cases) for one in replayed]
            else:
                print(describe_replay(name, replayed, cases))
    if options.json:
        print(json.dumps(rows, indent=1))
    return int(failed)
