"""Works out what confirms each op's oracle. `python -m tests.evidence` writes it to conformance/status.json."""

import json
import os
from pathlib import Path

import numpy as np

from backends import oracle
from backends.process import Backend
from backends.specs import resolve
from conformance.known.load import load_known
from conformance.ops import KERNELS, STATUS_FILE, recorded_evidence
from conformance.triage.classify import Classifier
from generators.drawing import draw_cases
from generators.folder import read_cases, read_outputs
from generators.ops import GENERATORS
from tests.compositions import COMPOSITIONS, judge_composition

VECTOR = "a published vector"
COMPOSITION = "a composition of other ops"
ENOUGH = 10  # tight passes with something in them
MOST_CASES = 200

SHARED = os.environ.get("OPCONFORM_SHARED")
VECTORS = sorted(path.parent for path in Path(SHARED).glob("vectors/*/about.json")) if SHARED else []


def is_telling(result):
    if result.verdict != "pass" or result.loose:
        return False
    return any(one.expected.value.size and not np.all(one.expected.open) for one in result.comparison.outputs)


def kernel_agrees(op, backend, known):
    known = [k for k in known if k.backend == backend.spec.kind and k.applies_to(backend.version, backend.features)]
    known = [k for k in known if k.is_about(op)]
    classifier, telling = Classifier(backend, known), 0
    for _, _, classified in classifier.classify_drawn(draw_cases(op, 0, MOST_CASES)):
        telling += is_telling(classified.result)
        if classified.new or classified.result.outcome.lacks_op or telling == ENOUGH:
            return telling == ENOUGH
    return False


def composition_agrees(op):
    results = judge_composition(op, 40)
    return not any(one.causes for one in results) and sum(map(is_telling, results)) >= ENOUGH


def vector_agrees(folder):
    """Elements that the spec leaves open are compared too, since the oracle gives them their customary value."""
    about = json.loads((folder / "about.json").read_text(encoding="utf-8"))
    return all(
        (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        and np.allclose(ours.astype(float), theirs.astype(float), about["rtol"], about["atol"])
        for case, published in zip(read_cases(folder), read_outputs(folder), strict=True)
        for ours, theirs in zip(oracle.load(case.model)(case.feeds()), published, strict=True)
    )


def vectors_of(op):
    return [folder for folder in VECTORS if json.loads((folder / "about.json").read_bytes())["op"] == op]


def evidence_for(op, backends, known):
    """The strongest first. Without the folder of vectors, what is on record about them stands."""
    evidence = [KERNELS[backend.spec.name] for backend in backends if kernel_agrees(op, backend, known)]
    vectors = vectors_of(op)
    if (vectors and all(map(vector_agrees, vectors))) if SHARED else VECTOR in recorded_evidence().get(op, []):
        evidence.append(VECTOR)
    return evidence + [COMPOSITION] * (op in COMPOSITIONS and composition_agrees(op))


def main():
    known = load_known()
    with Backend(resolve("ort"), 30) as ort, Backend(resolve("openvino"), 30) as openvino:
        lines = [f"{json.dumps(op)}: {json.dumps(evidence_for(op, [ort, openvino], known))}" for op in GENERATORS]
    STATUS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main()
