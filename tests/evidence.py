"""Works out what confirms each op's oracle. `python -m tests.evidence [OP...]` writes it to conformance/status.json."""

import json
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from backends.process import Backend
from backends.specs import resolve
from conformance.known.entries import borrowed_by
from conformance.known.load import load_known
from conformance.ops import EVIDENCE, KERNELS, STATUS_FILE, evidence_of, select_ops
from conformance.triage.classify import Classifier
from generators.drawing import draw_cases
from generators.ops import GENERATORS
from tests import published
from tests.backends.support import installed, started
from tests.compositions import COMPOSITIONS, judge_composition

ENOUGH = 10  # tight passes with something in them
MOST_CASES = 200


def is_telling(result):
    if result.verdict != "pass" or result.loose:
        return False
    return any(one.expected.value.size and not np.all(one.expected.open) for one in result.comparison.outputs)


def kernel_agrees(op, backend, known):
    kind = backend.spec.kind
    known = [k for k in known if k.backend == kind] + borrowed_by(kind, known)
    known = [k for k in known if k.applies_to(backend.version, backend.features) and k.is_about(op)]
    classifier, telling = Classifier(backend, known), 0
    for _, _, classified in classifier.classify_drawn(draw_cases(op, 0, MOST_CASES)):
        telling += is_telling(classified.result)
        if classified.new or classified.result.outcome.lacks_op or telling == ENOUGH:
            return telling == ENOUGH
    return False


def composition_agrees(op):
    results = judge_composition(op, 40)
    return not any(one.causes for one in results) and sum(map(is_telling, results)) >= ENOUGH


def evidence_for(op, backends, known):
    """Without WebGPU or the published tests, what is on record about them stands."""
    found = {name: kernel_agrees(op, backends[name], known) for name in KERNELS}
    recorded = evidence_of(op)
    if not any(found.values()):  # WebGPU is slow
        found["webgpu"] = kernel_agrees(op, backends["webgpu"], known) if "webgpu" in backends else "webgpu" in recorded
    found["vector"] = published.confirms(op) if published.SHARED else "vector" in recorded
    found["composition"] = op in COMPOSITIONS and composition_agrees(op)
    return [name for name in EVIDENCE if found.get(name)]


def main(patterns):
    known, evidence = load_known(), {op: evidence_of(op) for op in GENERATORS}
    with ExitStack() as stack:
        backends = {name: stack.enter_context(Backend(resolve(name), 30)) for name in KERNELS}
        try:
            backends["webgpu"] = stack.enter_context(started(installed("ort-webgpu")))
        except pytest.skip.Exception as reason:
            print(f"WebGPU's evidence stays as recorded: {reason}")
        evidence |= {op: evidence_for(op, backends, known) for op in select_ops(patterns)}
    lines = [f"{json.dumps(op)}: {json.dumps([EVIDENCE[name] for name in names])}" for op, names in evidence.items()]
    STATUS_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
