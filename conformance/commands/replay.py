"""Judge case folders on each backend, without the known findings."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from conformance.options import DEFAULT_BACKENDS, add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", nargs="+", type=Path, metavar="DIR", help="a case folder, or OP:SEED:NUMBER")
    add_options(parser.add_argument, "--backend", "--case-timeout")
    add_options(parser.add_argument, "--strict", help="exit 1 also for a case that is refused or inconclusive")
    parser.add_argument(
        "--precision",
        choices=("float32", "float16", "bfloat16", "float16-storage", "bfloat16-storage"),
        help="what the outputs were computed in; with -storage, sums were taken in float32",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def main(options: argparse.Namespace) -> int:
    from backends.config import precision_named
    from backends.specs import chosen_or_default, resolve
    from conformance.known.misspellings import of_grants
    from conformance.replay.replay import RECORDED, RECORDED_SPEC, replay
    from conformance.replay.text import describe_replay, json_rows
    from generators.errors import Invalid
    from reports.text import remark

    names, left_out = chosen_or_default(options.backend, DEFAULT_BACKENDS)
    remark(*left_out)
    specs = {name: RECORDED_SPEC if name == RECORDED else resolve(name) for name in names}
    if options.precision:
        specs = {name: replace(spec, precision=precision_named(options.precision)) for name, spec in specs.items()}
    for warning in (text for spec in specs.values() for text in of_grants(spec)):
        remark(f"warning: {warning}")
    rows, status, verdicts = list[object](), 0, set[str]()
    was_cut_down = False
    for replayed in replay(options.folders, specs, options.case_timeout):
        results = replayed.results.values()
        verdicts |= {result.verdict for result in results}
        was_cut_down |= bool(replayed.remark)
        status = max(status, 2 if replayed.problem else any(result.causes for result in results))
        if replayed.remark:
            remark(replayed.remark)
        if replayed.problem and not isinstance(replayed.problem, Invalid):
            remark(str(replayed.problem))
        elif options.json:
            rows += json_rows(replayed, specs)
        else:
            print(describe_replay(replayed))
    if options.json:
        print(json.dumps(rows, indent=1))
    unjudged = verdicts & {"unsupported", "inconclusive"}
    if verdicts and verdicts == unjudged:
        remark(f"nothing was judged: every case was {' or '.join(sorted(verdicts))}")
        status = 2 if "inconclusive" in verdicts else status
    return max(status, int(options.strict and (bool(unjudged) or was_cut_down)))
