"""A comparison from start to end."""

import argparse
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from backends.kinds import BackendSpec
from conformance.compare.accuracy import try_remedies
from conformance.compare.baseline import Baseline
from conformance.compare.comparer import compared
from conformance.compare.copies import stored_copy
from conformance.compare.examination import Examination
from conformance.model_file import open_model
from conformance.models.findings import NodeFindings
from conformance.models.inputs import InputSet, input_sets, with_the_first_sizes_again
from conformance.models.progress import Progress
from conformance.models.segments import segment_backend
from conformance.options import AS_DEPLOYED, RunOptions
from conformance.run.job import Job
from conformance.scratch import scratch_folder
from conformance.triage.classify import Classified, Classifier
from reports.records import BlamedNode, ModelComparison, Run
from reports.site import write_run_report
from reports.store import write_run

_TIMES_WEIGHTS = 12  # that a runtime may need, since it can unpack 4-bit weights to floats


def inputs_of(path: Path, options: argparse.Namespace) -> list[InputSet]:
    (model := open_model(path)).check_external_data()
    graph, dims = model.proto.graph, dict(options.dim or ())
    sets = input_sets(graph, options.inputs or (), dims, options.seed)
    return sets if options.inputs else with_the_first_sizes_again(graph, sets, dims, options.seed)


@contextmanager
def baseline_of(
    path: Path, sets: Sequence[InputSet], specs: Iterable[BackendSpec], progress: Progress
) -> Iterator[Baseline]:
    with scratch_folder() as scratch, segment_backend(specs) as ort:
        yield Baseline(stored_copy(open_model(path), scratch), sets, ort, progress)


def with_room(spec: BackendSpec, baseline: Baseline) -> BackendSpec:
    """The usual memory limit is for single nodes. One that the user has set stays."""
    weights = sum(path.stat().st_size for path in baseline.model.path.parent.glob("*.data")) >> 20
    is_usual = spec.memory_limit_mb == BackendSpec.memory_limit_mb
    return replace(spec, memory_limit_mb=spec.memory_limit_mb + is_usual * _TIMES_WEIGHTS * weights)


def begin(job: Job, path: Path, sets: Sequence[InputSet], **more: object) -> Run:
    run = job.begin(of_a_model=True)
    kept = {key: one for key, one in run.settings.items() if key in ("case_timeout", "strict", "no_known", "known")}
    shapes = {name: list(value.shape) for name, value in sets[0].values.items()}
    run.settings = {**kept, "model": str(path), **more, "inputs": shapes, "input_sets": len(sets)}
    return run


def compare(options: argparse.Namespace) -> tuple[Run, list[str]]:
    """The run, and notes for the user. Results are written as each fault is found."""
    out, began, sets = Path(options.out), time.monotonic(), inputs_of(options.model, options)
    run_options = replace(RunOptions.of(options), backend=options.backend or list(AS_DEPLOYED))
    with closing(Job(run_options)) as job, Progress() as progress:
        run = begin(job, options.model, sets, **({"max_error": options.max_error} if options.max_error else {}))

        def save(result: ModelComparison) -> None:
            if all(one is not result for one in run.comparisons):
                run.comparisons.append(result)
            run.seconds = round(time.monotonic() - began, 1)
            write_run(out, run)

        def write_up(
            result: ModelComparison, node: BlamedNode, classifier: Classifier, found: Classified | None
        ) -> None:
            if found:
                node.case = findings.of_a_piece(classifier, found, node).case
            save(result)

        with (
            baseline_of(options.model, sets, job.specs, progress) as baseline,
            closing(NodeFindings(run, out, job.others)) as findings,
        ):
            try:
                for backend in job.backends.values():
                    backend.close()
                    backend.spec = with_room(backend.spec, baseline)
                    known = job.known_for(backend, any_suite=True)
                    exam = Examination(options.model, baseline, backend, known, progress, options.max_error)
                    save(compared(exam, partial(write_up, exam.result)))
                    backend.close()
                    try_remedies(exam)
                    backend.close()
                run.complete = True
            finally:
                run.seconds = round(time.monotonic() - began, 1)
                write_run(out, run)
                notes = write_run_report(run, out)
    return run, [*job.notes, *notes]
