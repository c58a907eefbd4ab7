"""The files of a finding's folder: the case, a script that reproduces it, and a bug report."""

import io
import json
import platform
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from backends.oracle.core.expected import Expected
from backends.process import TELEMETRY_OFF, Backend
from backends.processor import processor
from conformance.judge import Judgement, accepted_readings
from conformance.readings import Readings
from generators.dtypes import Array, adapter_dtype, is_float
from generators.folder import case_files
from reports.records import Finding
from reports.summary import inline_markdown
from reports.text import others_text, printable, trigger_text

_TEMPLATES = Path(__file__).with_name("templates")


def plain_case(judgement: Judgement) -> dict[str, bytes]:
    outputs = [[output.rounded() for output in spec.outputs] for spec in judgement.specs]
    return case_files(judgement.model, judgement.cases, outputs)


def _without_objects(array: Array) -> Array:
    """NumPy would need pickle for an object array."""
    return array.astype(str) if array.dtype.kind == "O" else array


def _expected_arrays(output: Expected) -> dict[str, Array]:
    carrier = adapter_dtype(output.dtype)
    arrays = {"open": np.asarray(False) if output.open is None else output.open}
    if output.spare_from:
        arrays["spare_from"] = np.array(output.spare_from)
    if output.allowance is None:
        return arrays | {"expected": _without_objects(output.value.astype(carrier))}
    if is_float(output.dtype) and carrier != output.dtype:
        with np.errstate(invalid="ignore"):
            arrays["bits"] = np.arange(256**carrier.itemsize).astype(carrier).view(output.dtype).astype(np.float32)
    return arrays | {"expected": output.value, "allowed": output.allowance}


def _repro_files(judgement: Judgement, backend: Backend) -> dict[str, bytes]:
    arrays: dict[str, Any] = {}
    reading_names = []
    for number, (case, spec) in enumerate(zip(judgement.cases, judgement.specs)):
        arrays |= {f"{number}/input/{n}": _without_objects(value) for n, value in enumerate(case.feeds().values())}
        # Without the backend's outputs, since these expectations must still hold once it is mended.
        readings = Readings(case, [], spec, accepted_readings(backend.spec, case.op), backend.spec.precision)
        attempts = [*readings.tight(), *readings.wide()]
        reading_names.append([readings.name(attempt) for attempt in attempts])
        for r, attempt in enumerate(attempts):
            for n, output in enumerate(attempt.evaluation.outputs):
                arrays |= {f"{number}/{r}/{n}/{key}": array for key, array in _expected_arrays(output).items()}
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    facts = {
        "inputs": list(judgement.case.fed()),
        "outputs": [{"name": o.name, "dtype": str(adapter_dtype(o.dtype))} for o in judgement.specs[0].outputs],
        "sets": reading_names,
        "settings": backend.spec.settings,
        "environment": TELEMETRY_OFF,
        "timeout": backend.timeout,
    }
    return {
        "repro.py": (_TEMPLATES / "repro.py.jinja").read_bytes(),
        "repro.json": json.dumps(facts, indent=1).encode(),
        "repro.npz": archive.getvalue(),
        "adapter.py": backend.spec.adapter.read_bytes(),
    }


_JINJA = jinja2.Environment(loader=jinja2.FileSystemLoader(_TEMPLATES), trim_blocks=True, keep_trailing_newline=True)
_JINJA.filters |= {"inline": inline_markdown, "block": lambda text: "    " + " ".join(printable(text).split())}


def _bug_report(finding: Finding, judgement: Judgement, backend: Backend) -> bytes:
    return (
        _JINJA.get_template("report.md.jinja")
        .render(
            finding=finding,
            domain=judgement.case.schema.domain or "ai.onnx",
            runtime=f"{backend.spec.kind} {backend.version}",
            platform=f"{platform.system()} {platform.machine()}, {processor()[0]}",
            trigger=trigger_text(finding.trigger, finding.exact_trigger),
            others=others_text(finding),
        )
        .encode()
    )


def dossier(finding: Finding, judgement: Judgement, backend: Backend, passing: Judgement | None) -> dict[str, bytes]:
    """By path relative to the run's folder."""
    files = plain_case(judgement) | _repro_files(judgement, backend)
    files["report.md"] = _bug_report(finding, judgement, backend)
    if passing:
        files |= {f"passing/{name}": content for name, content in plain_case(passing).items()}
    return {f"{finding.case}/{name}": content for name, content in files.items()}
