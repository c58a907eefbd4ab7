"""An audit from start to end."""

import argparse
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from conformance.audit.auditor import Auditor
from conformance.audit.forms import forms_for
from conformance.audit.listing import ModelOps, listing, model_ops
from conformance.audit.missing_kernels import lines_to_add
from conformance.audit.whole import FUSIONS_UNJUDGED, WholeModel
from conformance.compare.run import begin, inputs_of
from conformance.model_file import open_model, optimized
from conformance.models.findings import NodeFindings
from conformance.models.progress import Progress
from conformance.models.segments import segment_backend
from conformance.ops_config import read_ops_config
from conformance.options import RunOptions
from conformance.run.job import Job
from conformance.scratch import scratch_folder
from generators.errors import InputError
from reports.comparisons import describe_comparisons
from reports.nodes import node_table
from reports.records import AuditedNode, Run
from reports.site import write_run_report
from reports.store import RESULTS, read_run, write_run
from reports.summary import audit_headline
from reports.text import counted, explain, matrix, nothing_judged, printable, remark, totals

_SECONDS_BETWEEN_SAVES = 2.0


def _console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=200)


def _list(options: argparse.Namespace, paths: list[Path], scratch: Path) -> None:
    results = read_run(options.results) if options.results else None
    names = options.backend or (list(results.backends) if results else None)
    models: dict[str, ModelOps] = {}
    problems = []
    for path in paths:
        try:
            name = str(path.relative_to(options.model) if options.model.is_dir() else path)
            models[name] = model_ops(optimized(path, scratch) if options.optimize else open_model(path))
        except InputError as error:
            problems.append(str(error))
    if any(one.counts for one in models.values()):
        with closing(Job(replace(RunOptions.of(options), backend=names))) as job:
            remark(*job.left_out)
            _console().print(listing(models, job, results))
    if plain := [name for name, one in models.items() if not one.counts]:
        print(printable(f"no contrib ops{'' if options.optimize else ' before --optimize'}: {', '.join(plain)}"))
    if problems:  # after the table, so that one bad file does not cost the rest
        raise InputError("; ".join(problems))


def _check_config(options: argparse.Namespace, paths: list[Path]) -> int:
    config = read_ops_config(Path(options.ops_config))
    lines = lines_to_add(config, paths, warn=lambda text: print(printable(text)))
    heading = f"add to {config.path}:" if lines else f"{config.path} has all that is needed"
    print(printable("\n".join([heading, *lines])))
    return int(bool(lines))


def audited(options: argparse.Namespace, scratch: Path, as_set: bool = False) -> tuple[Run, list[str]]:
    """Audits the model, and returns the run and notes for the user.

    With `as_set`, the fusions of the backends whose optimiser is on anyway are judged too, even without --optimize.
    """
    out, began, sets = Path(options.out), time.monotonic(), inputs_of(options.model, options)
    with closing(Job(RunOptions.of(options))) as job, Progress() as progress:
        run = begin(job, options.model, sets, optimize=options.optimize)
        forms = list(forms_for(options.model, job, scratch, options.optimize))
        if options.optimize:
            run.settings["fusions"] = {one.spec.name: form.whose for form in forms for one in form.backends}
            job.notes += [f"{name}: {whose}" for name, whose in run.settings["fusions"].items()]
        with closing(NodeFindings(run, out, job.others)) as findings, segment_backend(job.specs) as segments:

            def on_node(_: AuditedNode) -> None:
                progress.show("judging nodes", sum(bool(node.verdicts) for node in run.nodes), len(run.nodes))
                # A kill leaves no time to save, so results are saved as they come. Saving after every node would be
                # slow for thousands of them.
                if time.monotonic() - began - run.seconds > _SECONDS_BETWEEN_SAVES:
                    run.seconds = round(time.monotonic() - began, 1)
                    write_run(out, run)

            auditors = [Auditor(form.model, job, form.backends, run, findings, on_node) for form in forms]
            try:
                for auditor in auditors:
                    auditor.audit(sets, segments)
                whole = WholeModel(options.model, sets, job, run, findings, progress)
                if options.optimize or as_set:
                    whole.judge_fusions(as_set)
                whole.judge_if_small()
                run.complete = True
            except KeyboardInterrupt:
                print(printable(f"interrupted; the nodes so far are in {out / RESULTS}"), file=sys.stderr)
                raise
            finally:
                run.seconds = round(time.monotonic() - began, 1)
                run.sort()
                write_run(out, run)
                notes = write_run_report(run, out)
    return run, [*job.notes, *totals(run)[1:], *notes]


def status_of(run: Run) -> int:
    """The audit's exit status. Raises InputError if no fault was found but a part of the audit has no answer.

    A status of 0 would then read as if the model were right.
    """
    if (problem := run.settings.get(FUSIONS_UNJUDGED)) and not run.failing_findings:
        raise InputError(f"the fusions could not be compared with the nodes that they replace: {problem}")
    if run.status:
        return run.status
    if run.nodes and not run.findings and not any(cell.judged for cell in run.cells):
        first = run.nodes[0]
        verdicts = (f"{one.verdict} on {name}: {one.detail}" for name, one in first.verdicts.items())
        why = first.skipped or "; ".join(verdicts)
        raise InputError(f"no node could be judged. The first is {first.name!r}: {why}")
    for node in run.nodes:
        if any(one.verdict == "invalid" for one in node.verdicts.values()):
            raise InputError(f"the node {node.name!r} could not be judged, since {node.skipped}")
    return 0


def _judge(options: argparse.Namespace, scratch: Path) -> int:
    out, (run, notes) = Path(options.out), audited(options, scratch)
    if run.nodes and run.cells:
        _console().print(node_table(run), matrix(run))
    elif run.nodes:
        _console().print(node_table(run))
    for finding in run.findings:
        label = "accepted" if finding.accepted else "known"
        known = f"\n  {label:<8} {finding.known}: {finding.reason}" if finding.known else ""
        print(explain(finding, out) + printable(known))
    if run.comparisons:
        print("The whole model, with the optimiser on:" if options.optimize else "The whole model:")
        print(describe_comparisons(run, out))
    skipped = sum(bool(node.skipped) for node in run.nodes)
    hint = "" if run.nodes or options.optimize else "; --optimize shows the contrib nodes that ONNX Runtime fuses"
    contrib = sum(node.op in run.rules or bool(node.skipped) for node in run.nodes)  # the whole model may add others
    summary = f"{counted(contrib, 'contrib node')}, {skipped} not judged{hint}"
    print(printable(": ".join(filter(None, [audit_headline(run) or nothing_judged(run), summary]))))
    print(*map(printable, [*notes, f"results: {out / RESULTS}"]), sep="\n")
    return status_of(run) or int(options.strict and skipped > 0)


def audit(options: argparse.Namespace) -> int:
    paths = sorted(options.model.rglob("*.onnx")) if options.model.is_dir() else [options.model]
    if options.model.is_dir() and not (paths and (options.list or options.ops_config)):
        problem = "only --list and --ops-config take a folder" if paths else "it has no .onnx file"
        raise InputError(f"{options.model} is a folder, and {problem}")
    with scratch_folder() as scratch:
        if not (options.list or options.ops_config):
            return _judge(options, scratch)
        if options.list:
            _list(options, paths, scratch)
    return _check_config(options, paths) if options.ops_config else 0
