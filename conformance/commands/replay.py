"""Run saved cases again and explain each result. Known findings excuse nothing here.

  opconform replay Gelu:0:17 --backend openvino

It exits 1 if a case fails. It exits 2 if a case is invalid or unreadable, or if all that ran was inconclusive.
A row of --json has case, op, backend, verdict, use, loose, reading, cause, noise (of activation quantization), error
(the largest finite one), readings (the use under each), atol and rtol. A use is an error divided by its tolerance.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

from conformance.options import DEFAULT_BACKENDS, above_zero, add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", type=Path, metavar="CASE", help="a case's folder, archive or name (such as Gelu:0:17)"
    )
    add_options(parser.add_argument, "--backend", "--case-timeout")
    add_options(parser.add_argument, "--strict", help="also exit 1 for a case that is refused or inconclusive")
    parser.add_argument(
        "--precision",
        choices=("float32", "float16", "bfloat16", "float16-storage", "bfloat16-storage"),
        help="the type that the backend computes in; with -storage, it takes its sums in float32",
    )
    parser.add_argument(
        "--max-use",
        type=above_zero,
        metavar="SHARE",
        help="also exit 1 if a case passes with an error of over this share of its tolerance, such as 0.06. "
        "The saved case of a tolerance regression states its own share",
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
    for found in replay(options.folders, specs, options.case_timeout):
        replayed = replace(found, max_use=options.max_use or found.max_use)
        results = replayed.results.values()
        verdicts |= {result.verdict for result in results}
        was_cut_down |= bool(replayed.remark)
        if replayed.problem:
            status = 2
        elif any(result.causes or replayed.has_regressed(result) for result in results):
            status = max(status, 1)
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
