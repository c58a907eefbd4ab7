"""How far each op's oracle can be trusted. `python -m tests.evidence` works it out and writes `status.json`."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from generators.ops import EXEMPT, GENERATORS

STATUS_FILE = Path(__file__).with_name("status.json")
KERNELS = {"ort": "ONNX Runtime's CPU kernel", "openvino": "OpenVINO's implementation"}


@dataclass(frozen=True)
class OpStatus:
    status: str  # "confirmed", "unconfirmed", "exempt" or "missing"
    reason: str


@cache
def recorded_evidence() -> dict[str, list[str]]:
    evidence: dict[str, list[str]] = json.loads(STATUS_FILE.read_text(encoding="utf-8"))
    return evidence


def status_of(op: str) -> OpStatus:
    if op in EXEMPT:
        return OpStatus("exempt", EXEMPT[op])
    if op not in GENERATORS:
        return OpStatus("missing", "ONNX Runtime has its schema, but the suite has no generator and oracle for it")
    if evidence := recorded_evidence().get(op):
        return OpStatus("confirmed", f"agrees with {', '.join(evidence)}")
    return OpStatus("unconfirmed", "no kernel, published vector or composition has checked the oracle")
