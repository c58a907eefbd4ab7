"""For `--optimize`: what each backend's optimiser makes of a model, and whether that is what the model said."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from backends.kinds import BackendSpec
from backends.process import Backend
from conformance.compare.comparer import Comparer
from conformance.compare.faults import PieceFindings
from conformance.compare.pieces import Judged, PieceJudge
from conformance.compare.run import baseline_of, with_room
from conformance.model_file import ModelFile, open_model, optimized
from conformance.models.findings import NodeFindings
from conformance.models.progress import Progress
from conformance.run.job import Job
from generators.dtypes import Array
from generators.errors import InputError
from reports.records import AuditedNode, NodeVerdict, Run, installed_version

FUSIONS_UNJUDGED = "fusions_unjudged"  # the setting that says why


@dataclass
class Form:
    model: ModelFile
    backends: list[Backend]
    whose: str = ""  # its fusions are


def _is_ort_on_cpu(spec: BackendSpec) -> bool:
    return spec.is_built_in and spec.adapter.stem == "ort" and spec.settings.get("provider", "CPU").startswith("CPU")


def _fusing(spec: BackendSpec) -> BackendSpec | None:
    """The backend with its own optimiser on, if it has one that can be judged."""
    if _is_ort_on_cpu(spec) and spec.settings.get("optimization", "none") == "none":
        name = spec.name.replace("ort", "ort-default", 1) if spec.name.partition("@")[0] == "ort" else spec.name
        return replace(spec, name=name, settings=spec.settings | {"optimization": "all"})
    return spec if _is_ort_on_cpu(spec) or spec.runtime == "openvino" else None


def forms_for(path: Path, job: Job, scratch: Path, optimize: bool) -> Iterator[Form]:
    """Only ONNX Runtime fuses to contrib nodes. A backend of which we cannot tell gets those of the installed one."""
    groups: dict[tuple[str, ...], list[Backend]] = {}
    for backend in job.backends.values():
        if not optimize or backend.spec.runtime == "openvino":
            groups.setdefault((), []).append(backend)
        else:
            own = _is_ort_on_cpu(backend.spec) and backend.spec.command != BackendSpec.command
            groups.setdefault((backend.version, backend.spec.name) if own else ("",), []).append(backend)
    for number, (key, backends) in enumerate(groups.items()):
        if not key:
            yield Form(
                open_model(path), backends, "its own fusions make no contrib node, so it gets the model as it is"
            )
            continue
        (folder := scratch / str(number)).mkdir()
        release = f"ONNX Runtime {key[0] or installed_version('onnxruntime')}"
        try:
            model = optimized(path, folder, backends[0].spec if key[0] else None)
            yield Form(model, backends, f"the fusions are those of {release}")
        except InputError as error:
            yield Form(open_model(path), backends, f"it gets the model as it is, since {error}")


def _record(run: Run, given: str, name: str, findings: PieceFindings, judged: Judged, judge: PieceJudge) -> None:
    """`given` is the backend as the user named it, and `name` the one with its optimiser on, which replays the case."""
    assert judged.fault
    node = judged.fault.node
    audited = (one.verdicts.get(given) for one in run.nodes if (one.name, one.op) == (node.name, node.op))
    alone = next((verdict for verdict in audited if verdict and verdict.case), None)
    if alone and not node.by and not node.fused_with:  # the audit has found this contrib node's fault already
        node.case = alone.case
        return
    run.backends.setdefault(name, run.backends[given])
    findings.write_up(judged, judge)
    if node.verdict != "unsupported":
        verdict = NodeVerdict(node.verdict, detail=node.cause, known=bool(node.known), case=node.case)
        run.nodes.append(AuditedNode(node.name, node.op, {name: verdict}))


def judge_fusions(
    path: Path,
    inputs: Mapping[str, Array],
    job: Job,
    run: Run,
    findings: NodeFindings,
    progress: Progress,
    as_set: bool,
) -> None:
    """Holds each fusion against the nodes that it replaces, and adds the verdicts on the whole model to the run."""
    timeout = run.settings["case_timeout"]
    fusing = {name: spec for name, one in job.backends.items() if (spec := _fusing(one.spec))}
    # If `ort` and `ort-default` are both given, the second stands for both.
    fusing = {name: spec for name, spec in fusing.items() if spec.name == name or spec.name not in job.backends}
    if as_set:
        fusing = {name: spec for name, spec in fusing.items() if spec is job.backends[name].spec}
    if not fusing:
        return
    try:
        with baseline_of(path, inputs, timeout, progress) as baseline:
            for name, spec in fusing.items():
                with Backend(with_room(spec, baseline), timeout) as backend:
                    comparer = Comparer(path, baseline, backend, job.known_for(backend, any_suite=True), progress)
                    record = partial(_record, run, name, spec.name, PieceFindings(findings, backend))
                    whole = comparer.compare(record)
                # A backend that the user did not name gets a column only if there is something to show in it.
                whole.backend = name if whole.verdict == "agrees" else spec.name
                run.backends.setdefault(whole.backend, run.backends[name])
                run.comparisons.append(whole)
    except InputError as error:
        run.settings[FUSIONS_UNJUDGED] = str(error)
        job.notes.append(f"the fusions were not held against what they replace: {error}")
