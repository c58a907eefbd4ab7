"""Which ops users have selected, and how far each one's oracle is confirmed. `tests.evidence` writes `status.json`."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from generators.errors import InputError, nearest
from generators.graphs.patterns import PATTERNS
from generators.ops import EXEMPT, GENERATORS
from generators.schema import is_named, schemas, without_domain

STATUS_FILE = Path(__file__).with_name("status.json")
KERNELS = {"ort": "ONNX Runtime's CPU kernel", "openvino": "OpenVINO's implementation"}
# The kinds of evidence, the strongest first: each one's name in `ops --json`, and its words in `status.json`.
EVIDENCE = KERNELS | {
    "webgpu": "ONNX Runtime's WebGPU kernel",
    "vector": "a published vector",
    "composition": "a composition of other ops",
}


@dataclass(frozen=True)
class OpStatus:
    status: str  # "confirmed", "unconfirmed", "exempt" or "missing"
    reason: str


@cache
def recorded_evidence() -> dict[str, list[str]]:
    evidence: dict[str, list[str]] = json.loads(STATUS_FILE.read_text(encoding="utf-8"))
    return evidence


def evidence_of(op: str) -> list[str]:
    return [name for name, words in EVIDENCE.items() if words in recorded_evidence().get(op, [])]


def status_of(op: str) -> OpStatus:
    if op in EXEMPT:
        return OpStatus("exempt", EXEMPT[op])
    if op not in GENERATORS and op in PATTERNS:
        return OpStatus("confirmed", "its graphs have only standard ops, whose formulas agree with ONNX's own tests")
    if op not in GENERATORS:
        return OpStatus("missing", "ONNX Runtime has its schema, but the suite has no generator and oracle for it")
    if evidence := recorded_evidence().get(op):
        return OpStatus("confirmed", f"agrees with {', '.join(evidence)}")
    return OpStatus("unconfirmed", "no kernel, published vector or composition has checked the oracle")


def _matching(pattern: str, names: Collection[str]) -> list[str]:
    name = without_domain(pattern)
    if ops := [op for op in names if is_named(op, pattern)]:
        return ops
    for op in PATTERNS:
        if op.lower() == name:
            raise InputError(f"{op} is a fusion pattern and not an op, so it needs --suite fusions")
    for op in schemas():
        if op.lower() == name:
            standing = status_of(op)
            raise InputError(f"{op} is {standing.status}: {standing.reason}")
    raise InputError(f"unknown op {pattern}{nearest(name, names)}")


def select_ops(patterns: Sequence[str] | None, with_graphs: bool = False) -> list[str]:
    """The ops that match these names or globs, or all ops.

    `with_graphs` adds the patterns of the fusion suite that are not named after an op.
    """
    names = [*GENERATORS, *(PATTERNS if with_graphs else ())]
    return sorted({op for pattern in patterns or ["*"] for op in _matching(pattern, names)})
