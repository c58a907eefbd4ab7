"""The status file that ships in the wheel must be what the evidence shows."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from backends.cpu import processor
from conformance.known.load import load_known
from conformance.ops import EVIDENCE, KERNELS, evidence_of, recorded_evidence, status_of
from conformance.rules import rule_of
from generators.ops import GENERATORS
from generators.schema import CONTRIB_DOMAIN, schemas
from tests import published
from tests.backends.support import installed, started
from tests.compositions import COMPOSITIONS
from tests.evidence import kernel_agrees
from tests.reports.support import command

ROOT = Path(__file__).parents[1]
KNOWN = load_known()
CONTRIB_OPS = [op for op, schema in schemas().items() if schema.domain == CONTRIB_DOMAIN]


@pytest.mark.parametrize("op", GENERATORS)
def test_the_recorded_evidence_holds(op, runtimes):
    """Compositions are held against the oracle in a test of their own."""
    recorded = evidence_of(op)
    assert [EVIDENCE[name] for name in recorded] == recorded_evidence()[op]
    assert ("composition" in recorded) == (op in COMPOSITIONS)
    assert not published.SHARED or ("vector" in recorded) == published.confirms(op)
    if rule_of(op).mostly_refused and "avx512f" not in processor()[1]:
        pytest.skip(rule_of(op).mostly_refused)
    for name in KERNELS:
        assert name not in recorded or kernel_agrees(op, runtimes[name], KNOWN)


@pytest.mark.parametrize("op", [op for op in GENERATORS if "webgpu" in evidence_of(op)])
def test_the_evidence_of_webgpu_holds(op):
    with started(installed("ort-webgpu")) as backend:
        assert kernel_agrees(op, backend, KNOWN)


def test_every_contrib_op_is_confirmed_but_those_without_a_defined_result():
    others = {op: status_of(op).status for op in CONTRIB_OPS if status_of(op).status != "confirmed"}
    assert others == dict.fromkeys(["DequantizeBFP", "EPContext", "QuantizeBFP", "Snpe"], "exempt")


def test_no_more_ops_come_to_rest_on_a_composition_alone():
    assert sum(evidence_of(op) == ["composition"] for op in CONTRIB_OPS) == 23


def test_the_listing_gives_each_ops_evidence(capsys):
    status, printed = command(capsys, "ops", "--json")
    rows = {row["op"]: row for row in json.loads(printed)}
    assert status == 0
    assert all(bool(row["evidence"]) == (row["status"] == "confirmed") for row in rows.values())
    assert rows["MatMulNBits"]["evidence"] == ["ort", "openvino", "vector"]
    assert rows["MatMulNBitsMlp"]["evidence"] == ["webgpu", "composition"]
    assert rows["QuantizeBFP"]["evidence"] == []


def test_the_snapshot_is_that_of_the_pinned_onnxruntime(tmp_path, runtimes):
    if f"onnxruntime=={runtimes['ort'].version}\n" not in (ROOT / "constraints.txt").read_text(encoding="utf-8"):
        pytest.skip("another onnxruntime is installed")
    subprocess.run([sys.executable, ROOT / "tools/snapshot_schemas.py", tmp_path / "schemas.json"], check=True)
    assert (tmp_path / "schemas.json").read_text() == (ROOT / "generators/schemas.json").read_text()
