"""The files of a finding's folder: the case, a script that reproduces it, and a bug report."""

import io
import json
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import onnx
from onnx import numpy_helper

from backends.claims import is_claimed
from backends.cpu import processor
from backends.kinds import ADAPTERS, BackendSpec
from backends.oracle.core.expected import Expected
from backends.oracle.driver.evaluation import Evaluation
from backends.process import Backend
from backends.secrets import without_secrets
from backends.worker_process import TELEMETRY_OFF
from conformance.case_folders import saved_case
from conformance.check.execute import accepted_readings
from conformance.check.readings import Readings
from conformance.check.verdict import CheckResult
from conformance.check.whole import whole_of
from conformance.findings.recurrence import Recurrence
from generators.case import Case
from generators.dtypes import Array, adapter_dtype, is_float
from generators.folder import EARLIER, case_files
from generators.graphs.case import GraphCase
from generators.model import from_model
from reports.records import Finding
from reports.summary import inline_markdown
from reports.text import others_text, printable, triggers_text

_HERE = Path(__file__).parent


def _without_objects(array: Array) -> Array:
    """Strings as an array of text, since NumPy would need pickle to save an object array."""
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
    if whole := whole_of(output):
        arrays |= {name: np.asarray(value) for name, value in vars(whole).items()}
    return arrays | {"expected": output.value, "allowed": output.allowance}


def _with_helpers(name: str, path: Path) -> dict[str, bytes]:
    files = {name: path.read_bytes()}
    for helper in ADAPTERS.glob("*.py"):
        if f"from .{helper.stem} import".encode() in files[name]:
            files |= _with_helpers(helper.name, helper)
    return files


def adapter_files(spec: BackendSpec, rewrites: bool) -> dict[str, bytes]:
    """The adapter with its helpers. One that `rewrites` comes with that of ONNX Runtime, which runs its models."""
    runner = _with_helpers("_rewriting.py", ADAPTERS / "_rewriting.py") if rewrites else {}
    return _with_helpers("adapter.py", spec.adapter) | runner


def _rewrites(backend: Backend) -> bool:
    """Whether the backend is an offline optimiser. One that is imitated in this process never is."""
    return getattr(backend, "rewrites", False)


def written_environment(spec: BackendSpec) -> dict[str, str]:
    """The backend's variables as the user wrote them, since what one expands to may be a secret."""
    return without_secrets({key: value for key, value in spec.environment.items() if value} | spec.written_environment)


def _evidence(result: CheckResult, again: Recurrence) -> dict[str, bytes]:
    """The models to run first, and the wrong outputs, which may not come again."""
    files: dict[str, bytes] = {}
    for number, request in enumerate(again.earlier):
        model = onnx.load_model_from_string(request.model)
        cases = [from_model(model, feeds) for feeds in request.input_sets]
        content = case_files(request.model, cases, [[]] * len(cases))
        files |= {f"{EARLIER}/{number:04}/{name}": data for name, data in content.items()}
    for n, output in enumerate(result.readings.got if result.readings else ()):
        files[f"test_data_set_{len(result.cases) - 1}/got_{n}.pb"] = numpy_helper.from_array(output).SerializeToString()
    return files


def repro_files(
    spec: BackendSpec,
    cases: Sequence[Case],
    readings: Sequence[Mapping[str, Sequence[Expected]]],
    timeout: float,
    *,
    rewrites: bool,
    claimed: bool,
    again: Recurrence | None = None,
    judged_by_oracle: str = "",
    note: str = "",
) -> dict[str, bytes]:
    """`repro.py` and all that it reads.

    For each case, `readings` has the right outputs under each reading's name. The script fails on a refusal if the
    case is `claimed`, and it prints the `note` first.
    """
    arrays: dict[str, Any] = {}
    again = again or Recurrence("")
    for number, (case, of_the_case) in enumerate(zip(cases, readings)):
        arrays |= {f"{number}/input/{n}": _without_objects(value) for n, value in enumerate(case.feeds().values())}
        for r, outputs in enumerate(of_the_case.values()):
            for n, output in enumerate(outputs):
                arrays |= {f"{number}/{r}/{n}/{key}": array for key, array in _expected_arrays(output).items()}
    for number, request in enumerate(again.earlier):
        for run, feeds in enumerate(request.input_sets):
            arrays |= {f"{EARLIER}/{number}/{run}/{n}": _without_objects(one) for n, one in enumerate(feeds.values())}
    archive = io.BytesIO()
    np.savez_compressed(archive, **arrays)
    facts = {
        "inputs": list(cases[0].fed()),
        "outputs": [{"name": o.name, "dtype": str(adapter_dtype(o.dtype))} for o in next(iter(readings[0].values()))],
        "sets": [list(of_the_case) for of_the_case in readings],
        "earlier": [[list(feeds) for feeds in request.input_sets] for request in again.earlier],
        "tries": again.tries,
        "claimed": claimed,
        "refusals": spec.refusals,
        "settings": without_secrets(spec.settings),
        "environment": written_environment(spec) | TELEMETRY_OFF,
        "timeout": timeout,
        "judged_by_oracle": judged_by_oracle,
        "note": note,
    }
    return {
        "repro.py": (_HERE / "repro.py").read_bytes(),
        "repro.json": json.dumps(facts, indent=1).encode(),
        "repro.npz": archive.getvalue(),
        **adapter_files(spec, rewrites),
    }


def _right_outputs(case: Case, expected: Evaluation, backend: Backend) -> dict[str, Sequence[Expected]]:
    """By reading. They are made without the backend's outputs, since they must still hold once it is mended."""
    readings = Readings(case, [], expected, accepted_readings(backend, case), backend.spec.precision)
    found: dict[str, Sequence[Expected]] = {}
    for comparison in (*readings.tight(), *readings.wide()):
        name = readings.name(comparison)
        found[f"{name} ({len(found)})" if name in found else name] = comparison.evaluation.outputs
    return found


def _script_of(result: CheckResult, backend: Backend, again: Recurrence | None) -> dict[str, bytes]:
    # A clean refusal mends a wrong result. It does not mend a failure that is a refusal itself.
    is_a_refusal = result.outcome.status == "unsupported" or result.outcome.stated_refusal
    return repro_files(
        backend.spec,
        result.cases,
        [_right_outputs(case, expected, backend) for case, expected in zip(result.cases, result.expected)],
        backend.timeout,
        rewrites=_rewrites(backend),
        claimed=is_claimed(backend.spec, result.case) or is_a_refusal,
        again=again,
        judged_by_oracle=result.outcome.stand_in,
    )


_JINJA = jinja2.Environment(loader=jinja2.FileSystemLoader(_HERE), trim_blocks=True, keep_trailing_newline=True)
_JINJA.filters |= {
    "json": json.dumps,
    "inline": inline_markdown,
    "block": lambda text: "    " + " ".join(printable(text).split()),
}


def _bug_report(finding: Finding, result: CheckResult, backend: Backend) -> str:
    return _JINJA.get_template("report.md.jinja").render(
        finding=finding,
        rewrites=_rewrites(backend),
        has_rewritten=result.outcome.rewritten is not None,
        is_graph=isinstance(result.case, GraphCase),
        domain=result.case.schema.domain or "ai.onnx",
        runtime=f"{backend.spec.kind} {backend.version}",
        platform=backend.spec.emulation or f"{platform.system()} {platform.machine()}, {processor()[0]}",
        emulated=backend.spec.emulated and backend.spec.name,
        trigger=triggers_text(finding),
        others=others_text(finding),
        settings=without_secrets(backend.spec.settings),
        environment=written_environment(backend.spec),
        precision=backend.spec.precision,
    )


def finding_files(
    finding: Finding, result: CheckResult, backend: Backend, passing: CheckResult | None, again: Recurrence | None
) -> dict[str, bytes]:
    """All files of a finding, by their paths from the run's folder."""
    files = saved_case(result) | _script_of(result, backend, again)
    files |= _evidence(result, again) if again else {}
    if result.outcome.rewritten is not None:
        files["rewritten.onnx"] = result.outcome.rewritten
    files["report.md"] = _bug_report(finding, result, backend).encode()
    if passing:
        files |= {f"passing/{name}": content for name, content in saved_case(passing).items()}
    return {f"{finding.case}/{name}": content for name, content in files.items()}
