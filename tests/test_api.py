"""`import opconform`, as a user's own tests would use it."""

import subprocess
import sys
from dataclasses import replace
from unittest import SkipTest

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, Phase, find, given, settings
from hypothesis import strategies as st
from hypothesis.errors import Unsatisfiable

from generators.model import from_model
from opconform import assert_conforms, cases, expected, judge, oracle
from tests.command import adapter
from tests.planted import right

QUICK = settings(
    max_examples=25, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def example(op, **where):
    def is_telling(case):
        return np.abs(expected(case.model, case.inputs)[0][0].astype(float)).max(initial=0) > 0.5

    return find(cases(op, where), is_telling, settings=settings(QUICK, max_examples=200, phases=[Phase.generate]))


def without_alpha(model):
    proto = onnx.load_model_from_string(model)
    return lambda inputs: right(replace(from_model(proto, inputs), model=None), "`alpha` is ignored")


@pytest.mark.parametrize("where", [None, {"dtype": "float16", "transA": 1, "B.source": "fed"}])
def test_hypothesis_shrinks_an_ignored_alpha_to_a_few_elements(where):
    tried = []

    @settings(QUICK, max_examples=200)
    @given(cases("FusedMatMul", where))
    def conforms(case):
        tried.append(case)
        assert_conforms(case, without_alpha)

    with pytest.raises(AssertionError, match="mismatch: `alpha` is ignored") as failure:
        conforms()
    node = from_model(onnx.load_model_from_string(tried[-1].model), tried[-1].inputs)
    assert max(node["A"].size, node["B"].size) <= 4
    assert "case=<FusedMatMul(A: float" in "".join(failure.value.__notes__)


@QUICK
@given(
    cases("MatMulNBits", {"bits": [2, 8], "bias": "not absent", "short last block": True}) | cases("Gelu"),
    st.booleans(),
)
def test_cases_compose_and_keep_to_their_subset(case, _):
    (node,) = onnx.load_model_from_string(case.model).graph.node
    assert node.op_type == "Gelu" or (case.traits["bits"], case.traits["bias"]) in (("2", "present"), ("8", "present"))
    assert judge(case.model, case.inputs, oracle.load(case.model)(case.inputs)).verdict in ("pass", "inconclusive")


def test_expected_and_judge_know_the_readings():
    case = example("DynamicQuantizeMatMul", **{"A.last axis": "8n", "A.values": "ordinary"})
    ((quantized, _),), ((floats, allowance),) = (
        expected(case.model, case.inputs, r) for r in (None, "float activations")
    )
    assert (floats.dtype, allowance.shape) == (np.float32, floats.shape)
    results = quantized, floats, (quantized + floats) / 2, floats * np.float32(1.1)
    verdicts = [judge(case.model, case.inputs, [one]) for one in results]
    assert [(one.verdict, one.reading, one.use > 1) for one in verdicts] == [
        ("pass", "quantized activations", False),
        ("pass", "float activations", False),
        ("pass", "half a step per activation", False),
        ("mismatch", None, True),
    ]
    assert [bool(one.cause) for one in verdicts] == [False, False, False, True]


def test_a_precision_widens_the_bound():
    case = example("Gelu", dtype="float32")
    ((value, tight),), ((_, wide),) = (expected(case.model, case.inputs, precision=one) for one in (None, "float16"))
    rounded = [value.astype(np.float16).astype(np.float32)]
    assert 100 * tight.max() < wide.max()
    assert [judge(case.model, case.inputs, rounded, precision=one).verdict for one in (None, "float16")] == [
        "mismatch",
        "pass",
    ]


def test_narrow_floats_travel_as_bits_and_are_expected_in_their_dtype():
    case = example("Gelu", dtype="bfloat16")
    ((value, _),) = expected(case.model, case.inputs)
    assert (case.inputs["X"].dtype, value.dtype.name) == (np.uint16, "bfloat16")
    assert [judge(case.model, case.inputs, [one]).verdict for one in (value, value.view(np.uint16))] == ["pass"] * 2


def test_an_invalid_model_is_nobodys_fault():
    case = example("BiasGelu", shapes="all symbolic", dtype="float32", **{"A.source": "fed"})
    inputs = case.inputs | {"A": np.concatenate([case.inputs["A"]] * 2, -1)}
    assert judge(case.model, inputs, [inputs["A"]]).verdict == "invalid"


def test_a_backend_can_be_named(tmp_path):
    case = example("Gelu", dtype="float32")
    assert_conforms(case, "ort")
    assert_conforms(case, adapter(tmp_path, "gelu"))
    with pytest.raises(AssertionError, match="crash at run"):
        assert_conforms(case, adapter(tmp_path, "gelu", "os.abort()"))


def test_a_refusal_is_never_a_pass():
    def refuses(model):
        raise NotImplementedError("not yet")

    with pytest.raises(SkipTest, match="not yet"):
        assert_conforms(example("Gelu"), refuses)

    @settings(QUICK, max_examples=2)
    @given(cases("Gelu"))
    def conforms(case):
        assert_conforms(case, refuses)

    with pytest.raises(Unsatisfiable):
        conforms()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda case: cases("Gleu"), "did you mean Gelu"),
        (lambda case: cases("Gelu", {"dtype": "float"}), "bfloat16, float16, float32, float64"),
        (lambda case: cases("Gelu", {"X.rank": 9}), "no case of Gelu"),
        (lambda case: cases("Gelu", {"dtype": []}), "at least one value"),
        (lambda case: cases("Gelu", "dtype=float32"), "at least one value"),
        (lambda case: expected(case.model, [case.inputs["X"]]), "dict of arrays"),
        (lambda case: cases("Pad", profile="real"), "no published architecture"),
        (lambda case: expected(case.model, case.inputs, "fast"), "no reading 'fast'"),
        (lambda case: expected(case.model, {}), "no value for input `X`"),
        (lambda case: expected(b"\xff", {}), "serialized ONNX model"),
        (lambda case: judge(case.model, case.inputs, case.inputs["X"]), "list of arrays"),
        (lambda case: judge(case.model, case.inputs, [], precision="half"), "float16-storage"),
        (lambda case: assert_conforms(case, "onnxruntime"), "did you mean ort"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(example("Gelu"))


@pytest.mark.parametrize(
    "script",
    [
        "import opconform.oracle; opconform.oracle.load",
        "import opconform; opconform.oracle.load",
        "from opconform.oracle import load",
        "from opconform import oracle; oracle.load",
    ],
)
def test_the_oracle_can_be_the_first_import(script):
    subprocess.run([sys.executable, "-c", script], check=True)
