"""The status file that ships in the wheel must be what the evidence shows."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from backends.cpu import processor
from conformance.known.load import load_known
from conformance.ops import recorded_evidence, status_of
from conformance.rules import rule_of
from generators.ops import GENERATORS
from generators.schema import CONTRIB_DOMAIN, schemas
from tests.compositions import COMPOSITIONS
from tests.evidence import COMPOSITION, KERNELS, SHARED, VECTOR, kernel_agrees, vectors_of

ROOT = Path(__file__).parents[1]
KNOWN = load_known()


@pytest.mark.parametrize("op", GENERATORS)
def test_the_recorded_evidence_holds(op, runtimes):
    """Compositions and vectors are held against the oracle in tests of their own."""
    recorded = recorded_evidence()[op]
    assert (COMPOSITION in recorded) == (op in COMPOSITIONS)
    assert not SHARED or VECTOR not in recorded or vectors_of(op)
    if rule_of(op).mostly_refused and "avx512f" not in processor()[1]:
        pytest.skip(rule_of(op).mostly_refused)
    for name, evidence in KERNELS.items():
        assert evidence not in recorded or kernel_agrees(op, runtimes[name], KNOWN)


def test_nearly_every_contrib_op_is_confirmed():
    counts = Counter(status_of(op).status for op, schema in schemas().items() if schema.domain == CONTRIB_DOMAIN)
    assert counts["missing"] == 0
    assert counts["exempt"] <= 15
    assert counts["confirmed"] >= 115


def test_the_snapshot_is_that_of_the_pinned_onnxruntime(tmp_path, runtimes):
    if f"onnxruntime=={runtimes['ort'].version}\n" not in (ROOT / "constraints.txt").read_text(encoding="utf-8"):
        pytest.skip("another onnxruntime is installed")
    subprocess.run([sys.executable, ROOT / "tools/snapshot_schemas.py", tmp_path / "schemas.json"], check=True)
    assert (tmp_path / "schemas.json").read_text() == (ROOT / "generators/schemas.json").read_text()
