"""Infinite and NaN inputs: where they are drawn, what they give, and what they leave open."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from backends.oracle.driver.validation import checked_evaluation
from conformance.check.compare import compare
from conformance.check.readings import Comparison
from conformance.check.verdict import Checker
from generators.case import Case, Input
from generators.drawing import draw_cases
from generators.dtypes import is_float
from generators.recipes import build
from tests.planted import Planted, right

INF, NAN = np.inf, np.nan
WITH_INFINITIES = """Affine BiasAdd BiasGelu BiasSoftmax BiasSplitGelu FastGelu GatedAdd Gelu GroupQueryAttention
ImageScaler NGramRepeatBlock ParametricSoftplus QuantizeLinear QuantizeWithOrder QuickGelu RemovePadding RestorePadding
Scale ScaledSiLU ScaledTanh SwiGLU"""


def case_of(op, attributes=None, **inputs):
    given = (Input(name, np.float32(value)) for name, value in inputs.items())
    return Case(op, attributes or {}, tuple(given), ("y",))


def judged(case, got):
    evaluation = checked_evaluation(case)
    return Comparison(evaluation, compare(evaluation.outputs, [got]))


def is_infinite(given):
    return bool(given and is_float(given.value.dtype) and np.isinf(given.value).any())


@pytest.mark.parametrize("op", WITH_INFINITIES.split())
def test_infinities_are_drawn_and_change_nothing_else(op):
    drawn = (one for one in draw_cases(op, 0, 1000) if "infinite input" in one[0].picks)
    recipe, case = next(one for one in drawn if all(given.value.size for given in one[1].inputs if given))
    _, plain = build(replace(recipe, picks={**recipe.picks, "infinite input": 0}))
    assert any(map(is_infinite, case.inputs))
    for ours, theirs in zip(case.inputs, plain.inputs, strict=True):
        assert ours is theirs is None or np.all((ours.value == theirs.value) | np.isinf(ours.value.astype(float)))
    for output in checked_evaluation(case).outputs:
        assert not np.any(np.isnan(output.value.astype(float)) & (True if output.open is None else ~output.open))


@pytest.mark.parametrize(
    ("case", "got", "is_right"),
    [
        (case_of("Gelu", X=[INF, -INF]), [INF, NAN], True),
        (case_of("Gelu", X=[INF, -INF]), [INF, 0], True),
        (case_of("Gelu", X=[INF, -INF]), [NAN, 0], False),
        (case_of("Gelu", X=[INF, -INF]), [3.4e38, 0], False),
        (case_of("Gelu", X=[NAN]), [0], False),
        (case_of("ScaledTanh", {"alpha": 2.0, "beta": 1.0}, input=[INF, -INF]), [2, -2], True),
        (case_of("ScaledTanh", {"alpha": 2.0, "beta": 1.0}, input=[INF, -INF]), [NAN, -2], False),
        (case_of("SwiGLU", gate=[-30, 1], up=[INF, INF]), [NAN, INF], True),  # the sigmoid of -30 may be 0
        (case_of("SwiGLU", gate=[-30, 1], up=[INF, INF]), [NAN, NAN], False),
    ],
)
def test_only_what_is_indeterminate_is_open(case, got, is_right):
    assert (not judged(case, np.float32(got)).mismatches) == is_right


@pytest.mark.parametrize(("x", "verdict"), [([-INF], "inconclusive"), ([-INF, 1], "mismatch"), ([], "pass")])
def test_a_case_without_a_defined_element_is_no_pass(x, verdict):
    backend = Planted(lambda case: [np.full_like(case["X"], -7)])
    assert Checker(backend).check([case_of("Gelu", X=x)]).verdict == verdict


@pytest.mark.parametrize("spoiler", [NAN, INF])
@pytest.mark.parametrize(
    ("op", "attributes", "x", "y"),
    [
        ("Inverse", {}, [[2, 0], [0, 4]], [[0.5, 0], [0, 0.25]]),
        ("Rfft", {}, [1, 3], [[4, 0], [-2, 0]]),
        ("Irfft", {"signal_ndim": 1}, [[4, 0], [-2, 0]], [1, 3]),
    ],
)
def test_a_spoilt_matrix_or_signal_is_open_and_the_others_are_judged(op, attributes, x, y, spoiler):
    x, y = np.float32([x, x]), np.float32([y, y])
    x.flat[0] = spoiler
    both, alone = (judged(case_of(op, attributes, X=x[:count]), y[:count]) for count in (2, 1))
    assert not both.mismatches and not both.loose
    assert judged(case_of(op, attributes, X=x), 2 * y).mismatches
    assert alone.inconclusive


@pytest.mark.parametrize("spoiler", [NAN, INF])
@pytest.mark.parametrize(
    ("op", "name"),
    [("CropAndResize", "X"), ("GridSample", "X"), ("LinearAttention", "key"), ("GatedDeltaNet", "key"), ("CDist", "A")],
)
def test_the_oracle_takes_a_non_number_in_its_data(op, name, spoiler):
    for case in islice((case for _, case in draw_cases(op, 0, 50) if case.value(name) is not None), 8):
        value = case[name].copy()
        value.flat[:1] = spoiler
        outputs = checked_evaluation(case.with_value(name, value)).outputs
        assert not any(one.mismatch for one in compare(outputs, [one.rounded() for one in outputs]))


def test_a_defect_that_leaves_every_element_open_is_still_named():
    data, indices, scales = np.ones((1, 16), np.uint8), np.int64([5]), np.ones((1, 1), np.float32)
    inputs = Input("data", data, constant=True), Input("indices", indices), Input("scales", scales, constant=True)
    case = Case("GatherBlockQuantized", {"block_size": 32}, inputs, ("output",))
    result = Checker(Planted(lambda case: [right(case)[0] + 7])).check([case])
    assert (result.verdict, result.why) == ("mismatch", "an index out of range does not give zeros")
