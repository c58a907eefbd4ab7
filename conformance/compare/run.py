"""A comparison from start to end."""

import argparse
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from backends.kinds import BackendSpec
from conformance.compare.accuracy import try_remedies
from conformance.compare.baseline import Baseline, CannotRun
from conformance.compare.comparer import compared
from conformance.compare.conversion.baselines import yardstick_of
from conformance.compare.conversion.interface import Interface
from conformance.compare.conversion.judge import Conversion
from conformance.compare.copies import stored_copy
from conformance.compare.examination import Examination
from conformance.model_file import open_model
from conformance.models.findings import NodeFindings
from conformance.models.inputs import InputSet, input_sets, with_the_first_sizes_again
from conformance.models.nodes import name_of_node
from conformance.models.progress import Progress
from conformance.models.segments import segment_backend
from conformance.options import AS_DEPLOYED, RunOptions
from conformance.run.job import Job
from conformance.scratch import scratch_folder
from conformance.triage.classify import Classified, Classifier
from reports.records import BlamedNode, ModelComparison, Run
from reports.site import write_run_report
from reports.store import write_run

_TIMES_WEIGHTS = 12  # memory that a runtime may need per byte of weights, since it can unpack 4-bit ones to floats


def inputs_of(path: Path, options: argparse.Namespace, conversion: Path | None = None) -> list[InputSet]:
    """The input sets for the model at `path`. If a `conversion` of that model is given, their sizes fit it too."""
    (model := open_model(path)).check_external_data()
    graph, dims = model.proto.graph, dict(options.dim or ())
    if conversion:
        (converted := open_model(conversion)).check_external_data()
        dims = Interface.of(converted, model).fixed_sizes() | dims
    sets = input_sets(graph, options.inputs or (), dims, options.seed)
    return sets if options.inputs else with_the_first_sizes_again(graph, sets, dims, options.seed)


@contextmanager
def baseline_of(
    path: Path, sets: Sequence[InputSet], specs: Iterable[BackendSpec], progress: Progress
) -> Iterator[Baseline]:
    with scratch_folder() as scratch, segment_backend(specs) as ort:
        yield Baseline(stored_copy(open_model(path), scratch), sets, ort, progress)


@contextmanager
def _baselines(
    options: argparse.Namespace, sets: Sequence[InputSet], specs: Iterable[BackendSpec], progress: Progress
) -> Iterator[tuple[Baseline, Conversion | None]]:
    """The model's baseline and, if the model has an original, what its conversion has lost."""
    if not options.original:
        with baseline_of(options.model, sets, specs, progress) as baseline:
            yield baseline, None
        return
    with scratch_folder() as scratch, segment_backend(specs) as ort:
        model = stored_copy(open_model(options.model), scratch / "model")
        original = stored_copy(open_model(options.original), scratch / "original")
        yardstick = yardstick_of(model, original, sets, ort, progress)
        yield yardstick.model, Conversion(yardstick, progress, options.max_error)


def _broken_by_its_conversion(backend: str, problem: CannotRun) -> ModelComparison:
    note = f"The original runs on {problem.inputs}, but this model is invalid on those inputs, so no backend was run."
    result = ModelComparison(backend, "fails", notes=[note], worst_input=problem.inputs)
    if node := problem.log.invalid_node:
        result.nodes.append(BlamedNode(name_of_node(node), node.op_type, problem.log.invalid, verdict="error"))
    return result


def with_room(spec: BackendSpec, baseline: Baseline) -> BackendSpec:
    """The backend with enough memory for the model's weights.

    The usual memory limit is meant for single nodes. A limit that the user has set stays.
    """
    if spec.memory_limit_mb != BackendSpec.memory_limit_mb:
        return spec
    weights = sum(path.stat().st_size for path in baseline.model.path.parent.glob("*.data")) >> 20
    return replace(spec, memory_limit_mb=spec.memory_limit_mb + _TIMES_WEIGHTS * weights)


def begin(job: Job, path: Path, sets: Sequence[InputSet], **more: object) -> Run:
    run = job.begin(of_a_model=True)
    wanted = "case_timeout", "strict", "no_known", "known", "left_out"
    kept = {key: one for key, one in run.settings.items() if key in wanted}
    shapes = {name: list(value.shape) for name, value in sets[0].values.items()}
    run.settings = {**kept, "model": str(path), **more, "inputs": shapes, "input_sets": len(sets)}
    return run


def compare(options: argparse.Namespace) -> tuple[Run, list[str]]:
    """Compares the model on each backend, and returns the run and notes for the user.

    The results are written as each fault is found.
    """
    out, began, original = Path(options.out), time.monotonic(), options.original
    sets = inputs_of(original, options, options.model) if original else inputs_of(options.model, options)
    stated = {"max_error": options.max_error, "original": original and str(original)}
    run_options = replace(RunOptions.of(options), default_backend=list(AS_DEPLOYED))
    with closing(Job(run_options)) as job, Progress() as progress:
        run = begin(job, options.model, sets, **{key: value for key, value in stated.items() if value})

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

        with ExitStack() as stack:
            try:
                baseline, conversion = stack.enter_context(_baselines(options, sets, job.specs, progress))
            except CannotRun as problem:
                if not original:
                    raise
                run.complete = True
                for name in job.backends:
                    save(_broken_by_its_conversion(name, problem))
                return run, [*job.notes, *write_run_report(run, out)]
            findings = stack.enter_context(closing(NodeFindings(run, out, job.others)))
            try:
                for backend in job.backends.values():
                    backend.close()
                    backend.spec = with_room(backend.spec, baseline)
                    known = job.known_for(backend, any_suite=True)
                    exam = Examination(options.model, baseline, backend, known, progress, options.max_error, conversion)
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
