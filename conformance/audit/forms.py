"""For `--optimize`: the form that each backend's optimiser gives a model."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from backends.kinds import BackendSpec, built_in
from backends.process import Backend, version_of
from conformance.model_file import ModelFile, open_model, optimized
from conformance.run.job import Job
from generators.errors import InputError


@dataclass
class Form:
    model: ModelFile
    backends: list[Backend]
    whose: str = ""  # for the user: whose fusions this form has


def is_ort_on_cpu(spec: BackendSpec) -> bool:
    return spec.is_built_in and spec.adapter.stem == "ort" and spec.settings.get("provider", "CPU").startswith("CPU")


def _is_plain_ort(spec: BackendSpec) -> bool:
    ort = built_in("ort")
    return (spec.command, spec.environment) == (ort.command, ort.environment) and not spec.settings.get("custom_ops")


def forms_for(path: Path, job: Job, scratch: Path, optimize: bool) -> Iterator[Form]:
    """The forms of the model to audit, each with the backends that get it.

    Only ONNX Runtime fuses to contrib nodes. With `optimize`, ONNX Runtime on the CPU gets the nodes that its own
    release fuses. OpenVINO would never see those, and gets the model as it is. Any other backend gets the fusions of
    `ort`.
    """
    groups: dict[tuple[str, ...], list[Backend]] = {}
    for backend in job.backends.values():
        if not optimize or backend.spec.runtime == "openvino":
            groups.setdefault((), []).append(backend)
        else:
            own = is_ort_on_cpu(backend.spec) and not _is_plain_ort(backend.spec)
            groups.setdefault((backend.version, backend.spec.name) if own else ("",), []).append(backend)
    for number, (key, backends) in enumerate(groups.items()):
        if not key:
            yield Form(
                open_model(path), backends, "its own fusions make no contrib node, so it gets the model as it is"
            )
            continue
        (folder := scratch / str(number)).mkdir()
        release = f"ONNX Runtime {key[0] or version_of(built_in('ort'))}"
        try:
            model = optimized(path, folder, backends[0].spec if key[0] else None)
            yield Form(model, backends, f"the fusions are those of {release}")
        except InputError as error:
            yield Form(open_model(path), backends, f"it gets the model as it is, since {error}")
