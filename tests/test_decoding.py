"""What the generated cases of the decoding ops cannot show."""

from dataclasses import replace

import numpy as np
import pytest

from backends.oracle.driver.evaluation import evaluate
from conformance.check.compare import compare
from generators.case import Case, Input
from generators.drawing import draw_cases
from tests.compositions.decoding import SpeculativePrefixCommit


def is_right(case, *outputs):
    judged = evaluate(case, backend_outputs=dict(enumerate(outputs)))
    return not any(output.mismatch for output in compare(judged.outputs, outputs))


def test_commits_agree_with_the_composition():
    """No kernel runs here, so the ring may have a made-up address."""
    accepted = set()
    for _, case in draw_cases("SpeculativePrefixCommit", 0, 25):
        case = replace(case, inputs=(*case.inputs[:6], Input("ptrs", np.array([4096, 4]))))
        head_c, ctl, context = SpeculativePrefixCommit(*(given.value for given in case.inputs), **case.attributes)
        assert is_right(case, head_c, ctl, context)
        accepted.update(ctl[ctl[:, 3] == 0, 6].tolist())
    assert len(accepted) >= 4


@pytest.mark.parametrize(
    ("path", "right"),
    [
        ([[0, 1], [0, 1]], True),
        ([[0, 1, 1], [0, 0, 1]], True),
        ([[0, 0, 1], [0, 1, 1]], False),  # dearer
        ([[1, 1], [0, 1]], False),  # as cheap, but from elsewhere
    ],
)
def test_any_cheapest_warping_path_is_right(path, right):
    case = Case("DynamicTimeWarping", {}, (Input("input", np.array([[0, 1], [0, 2]], np.float32)),), ("output",))
    assert is_right(case, np.array(path, np.int32)) == right


@pytest.mark.parametrize("op", ["GreedySearch", "Sampling", "BeamSearch", "WhisperBeamSearch"])
def test_another_last_token_is_mostly_wrong(op):
    caught = 0
    for _, case in draw_cases(op, 0, 20):
        sequences, *others = (output.rounded() for output in evaluate(case).outputs)
        sequences[..., -1] = np.where(sequences[..., -1] == 3, 4, 3)
        caught += not is_right(case, sequences, *others)
    assert caught >= (12 if op == "Sampling" else 19)
