"""An audit from start to end."""

import argparse
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from backends.specs import resolve
from conformance.audit.auditor import Auditor
from conformance.audit.inputs import model_inputs
from conformance.audit.listing import contrib_ops, listing
from conformance.audit.missing_kernels import lines_to_add
from conformance.audit.segments import segment_backend
from conformance.audit.walk import Value, Walk
from conformance.known.load import load_known
from conformance.model_file import open_model, optimized
from conformance.ops_config import read_ops_config
from conformance.options import DEFAULT_BACKENDS, RunOptions
from conformance.run.job import Job
from generators.errors import InputError
from reports.nodes import node_table
from reports.records import AuditedNode
from reports.site import write_run_report
from reports.store import RESULTS, check_replaceable, read_run, write_run, writing_to
from reports.text import counted, explain, matrix, nothing_judged, printable, totals

_PLAIN_PROGRESS_SECONDS = 15


def _console() -> Console:
    console = Console()
    return console if console.is_terminal else Console(width=200)


def _list(options: argparse.Namespace, paths: list[Path]) -> None:
    results = read_run(options.results) if options.results else None
    names = options.backend or (list(results.backends) if results else DEFAULT_BACKENDS)
    specs = [resolve(name) for name in dict.fromkeys(names)]
    models: dict[str, Counter[str]] = {}
    problems = []
    for path in paths:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                name = str(path.relative_to(options.model) if options.model.is_dir() else path)
                models[name] = contrib_ops(optimized(path, Path(scratch)) if options.optimize else open_model(path))
        except InputError as error:
            problems.append(str(error))
    if any(models.values()):
        _console().print(listing(models, specs, load_known(), results))
    if plain := [name for name, ops in models.items() if not ops]:
        print(printable(f"no contrib ops{'' if options.optimize else ' before --optimize'}: {', '.join(plain)}"))
    if problems:  # after the table, so that one bad file does not cost the rest
        raise InputError("; ".join(problems))


def _check_config(options: argparse.Namespace, paths: list[Path]) -> int:
    config = read_ops_config(Path(options.ops_config))
    lines = lines_to_add(config, paths, warn=lambda text: print(printable(text)))
    heading = f"add to {config.path}:" if lines else f"{config.path} has all that is needed"
    print(printable("\n".join([heading, *lines])))
    return int(bool(lines))


def _judge(options: argparse.Namespace, scratch: Path) -> int:
    out, began = Path(options.out), time.monotonic()
    model = open_model(options.model)
    model.check_external_data()
    inputs = model_inputs(model.proto.graph, options.inputs, dict(options.dim or ()), options.seed)
    check_replaceable(out)
    with writing_to(out), closing(Job(RunOptions.of(options))) as job:
        run = job.begin()
        if options.optimize:
            del model
            model = optimized(options.model, scratch)
        run.settings = {
            **{
                key: run.settings[key] for key in ("case_timeout", "strict", "no_known", "known") if key in run.settings
            },
            "model": str(options.model),
            "optimize": options.optimize,
            "inputs": {name: list(value.shape) for name, value in inputs.items()},
        }
        errors, shown = Console(stderr=True), began
        columns = *Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn()
        progress = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)

        def on_node(_: AuditedNode) -> None:
            nonlocal shown
            progress.advance(task)
            if not errors.is_terminal and time.monotonic() - shown > _PLAIN_PROGRESS_SECONDS:
                shown = time.monotonic()
                errors.print(f"{progress.tasks[0].completed:.0f} of {len(run.nodes)} nodes")

        with progress, closing(Auditor(model, job, run, out, on_node)) as auditor, segment_backend() as segments:
            task = progress.add_task("judging nodes", total=len(run.nodes))
            try:
                given = {name: Value(value) for name, value in inputs.items()}
                Walk(model, model.proto.graph, given, auditor.visit, segments).run()
                auditor.finish()
            except KeyboardInterrupt:
                errors.print(printable(f"interrupted; the nodes so far are in {out / RESULTS}"), markup=False)
                raise
            finally:
                run.seconds = round(time.monotonic() - began, 1)
                run.sort()
                write_run(out, run)
                notes = write_run_report(run, out)
    if run.nodes:
        _console().print(node_table(run), *[matrix(run)] * bool(run.cells))
    for finding in run.findings:
        known = f"\n  known    {finding.known}: {finding.reason}" if finding.known else ""
        print(explain(finding, out) + printable(known))
    skipped = sum(bool(node.skipped) for node in run.nodes)
    hint = "" if run.nodes or options.optimize else "; --optimize shows those that ONNX Runtime's fusions make"
    summary = f"{counted(len(run.nodes), 'contrib node')}, {skipped} not judged{hint}"
    print(printable(": ".join(filter(None, [nothing_judged(run), summary]))))
    print(*map(printable, [*job.notes, *totals(run)[1:], *notes, f"results: {out / RESULTS}"]), sep="\n")
    if run.nodes and not any(cell.judged for cell in run.cells):  # status 0 would read as a clean bill
        first = run.nodes[0]
        why = first.skipped or "; ".join(
            f"{one.verdict} on {name}: {one.detail}" for name, one in first.verdicts.items()
        )
        raise InputError(f"no node could be judged. The first is {first.name!r}: {why}")
    return run.status or int(options.strict and skipped > 0)


def audit(options: argparse.Namespace) -> int:
    paths = sorted(options.model.rglob("*.onnx")) if options.model.is_dir() else [options.model]
    if options.model.is_dir() and not (paths and (options.list or options.ops_config)):
        problem = "only --list and --ops-config take one" if paths else "it has no .onnx file"
        raise InputError(f"{options.model} is a folder, and {problem}")
    if options.list or options.ops_config:
        if options.list:
            _list(options, paths)
        return _check_config(options, paths) if options.ops_config else 0
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        return _judge(options, Path(scratch))
