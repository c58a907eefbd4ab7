"""List a backend's known faults, the most serious first, or those that your model meets.

  opconform faults --backend openvino

Only the faults of the backend's processor are listed. With --model it has the exit status of `audit`. A row of --json
has id (null for a fault of your model that is not listed), backend, op, severity, models and reason.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from conformance.options import RunOptions, add_model_options, add_options

if TYPE_CHECKING:
    from reports.records import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_options(add, "--backend", "--known")
    add("--model", type=Path, metavar="FILE", help="list only the faults that this model's nodes and fusions show")
    add_model_options(add)
    add("--json", action="store_true", help="print JSON")


def _listed(options: argparse.Namespace) -> "list[Finding]":
    from contextlib import closing

    from conformance.known.impact import facts_of, recorded_for
    from conformance.models.progress import Progress
    from conformance.run.impact import measure_impact
    from conformance.run.job import Job
    from reports.records import Finding
    from reports.text import remark

    findings = []
    with closing(Job(RunOptions.of(options))) as job, Progress() as progress:
        remark(*job.left_out)
        for name, backend in job.backends.items():
            known = [entry for entry in job.known_for(backend, any_suite=True) if not entry.borrowed]
            recorded = recorded_for(backend.spec)
            unmeasured = [entry for entry in known if entry.id not in recorded]
            touched = measure_impact(backend, unmeasured, lambda op: progress.show(f"running real nodes of {op}"))
            touched |= recorded
            for one in known:
                other_ops = ["other ops" if op == "*" else op for op in one.op[1:]]
                findings.append(Finding(one.op[0], name, "", "", one.id, "", also=other_ops, **facts_of(one, touched)))
    return findings


def _report_on_model(options: argparse.Namespace) -> int:
    """Prints the faults that the model meets, and returns an audit's exit status."""
    from dataclasses import replace

    from conformance.audit.run import audited, status_of
    from conformance.scratch import scratch_folder
    from reports.impact import SEVERITY_OF
    from reports.text import remark

    with scratch_folder() as scratch:
        run, _ = audited(argparse.Namespace(**vars(options), out=scratch / "out", optimize=False), scratch, True)
    remark(*run.settings.get("left_out", ()))
    if unjudged := sum(bool(node.skipped) for node in run.nodes):
        print(f"{unjudged} nodes were not judged; `opconform audit` says why", file=sys.stderr)
    for whole in (one for one in run.comparisons if one.verdict != "agrees"):
        print(f"the whole model {whole.verdict} on {whole.backend}; `opconform compare` says why", file=sys.stderr)
    name = options.model.name
    findings = [replace(one, architectures=[name], severity=SEVERITY_OF[one.verdict]) for one in run.findings]
    _print(findings, options.json)
    return status_of(run)


def main(options: argparse.Namespace) -> int:
    if options.model:
        return _report_on_model(options)
    _print(_listed(options), options.json)
    return 0


def _print(findings: "list[Finding]", as_json: bool) -> None:
    from reports.impact import ranked
    from reports.text import one_line

    faults = ranked(findings)
    rows = [
        {
            "id": fault.id,
            "backend": fault.findings[0].backend,
            "op": fault.ops[0],
            "severity": fault.severity,
            "models": fault.architectures,
            "reason": fault.findings[0].reason or fault.findings[0].cause,
        }
        for fault in faults
    ]
    if as_json:
        print(json.dumps(rows, indent=1))
        return
    for fault, row in zip(faults, rows):
        where = ", on empty tensors" if fault.needs_empty else ""
        if fault.architectures:
            where = f" in {', '.join(fault.architectures)}"
        print(one_line(f"{fault.id or 'not listed'}: {row['op']} on {row['backend']}, {fault.severity}{where}"))
        print(f"    {one_line(str(row['reason']))}")
        listed = (op for one in fault.findings if not one.verdict for op in one.also)
        if others := [op for op in dict.fromkeys([*fault.ops, *listed]) if op != row["op"]]:
            print(f"    It also shows in {one_line(', '.join(others))}.")
    print(f"{len(faults)} {'fault' if len(faults) == 1 else 'faults'}")
