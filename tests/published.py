"""Holds the oracle against the outputs that other projects' tests expect. Those are read from OPCONFORM_SHARED."""

import json
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from backends.oracle.driver.validation import checked_evaluation
from conformance.check.readings import Readings
from conformance.rules import rule_of
from generators.folder import read_cases, read_outputs

SHARED = os.environ.get("OPCONFORM_SHARED")
# How the oracle agrees with a test, the closest first.
WAYS = "within its own tolerance", "within the derived bound", "within a loose bound", "not at all"
BY_TOLERANCE, BY_BOUND, LOOSELY, NOT_AT_ALL = WAYS


@dataclass(frozen=True)
class Published:
    folder: Path
    op: str
    atol: float
    rtol: float
    expect: str

    @property
    def name(self):
        return self.folder.name

    @property
    def is_wrong(self):
        return self.expect == "the published output is wrong"


def _in(folder):
    paths = sorted(Path(SHARED).glob(f"{folder}/*/about.json")) if SHARED else []
    abouts = {path.parent: json.loads(path.read_bytes()) for path in paths}
    return [
        Published(path, about["op"], about.get("atol", 0), about.get("rtol", 0), about.get("expect", ""))
        for path, about in abouts.items()
    ]


VECTORS, PEER_TESTS, REJECTED = _in("vectors"), _in("peer-tests/valid"), _in("peer-tests/rejected")


def _is_close(test, expected, theirs):
    """Elements that the spec leaves open are compared too, since the oracle gives them their customary value."""
    ours = expected.rounded()
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return False
    if ours.dtype.kind in "Oiub" and not (test.atol or test.rtol):
        return ours.tolist() == theirs.tolist()
    return np.allclose(ours.astype(float), theirs.astype(float), test.rtol, test.atol, equal_nan=True)


def _agreement(test, case, published):
    """Some tests have only their first outputs."""
    assert published, f"{test.name} has no outputs"
    ways = [NOT_AT_ALL]
    for comparison in Readings(case, published, checked_evaluation(case), rule_of(test.op).accepts).tight():
        outputs = comparison.outputs[: len(published)]
        if all(_is_close(test, one.expected, theirs) for one, theirs in zip(outputs, published, strict=True)):
            return BY_TOLERANCE
        if not any(one.mismatch or one.wrong_dtype for one in outputs):
            ways.append(LOOSELY if any(one.loose for one in outputs) else BY_BOUND)
    return min(ways, key=WAYS.index)


@cache
def agreement(test):
    """That of its worst data set, under the accepted reading that suits it best."""
    data_sets = zip(read_cases(test.folder), read_outputs(test.folder), strict=True)
    return max((_agreement(test, case, published) for case, published in data_sets), key=WAYS.index)


def confirms(op):
    """Every test of the op that is not marked as wrong agrees, and one does so tightly."""
    ways = {agreement(test) for test in (*VECTORS, *PEER_TESTS) if test.op == op and not test.is_wrong}
    return NOT_AT_ALL not in ways and bool(ways - {LOOSELY})
