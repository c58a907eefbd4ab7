"""What must hold for every op."""

import inspect
from functools import lru_cache

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings

from backends.oracle.driver.catalog import FORMULAS
from backends.oracle.driver.evaluation import evaluate
from backends.oracle.driver.validation import validate
from conformance.check.compare import compare, identical
from conformance.check.execute import model_of
from conformance.rules import rule_of
from generators.coverage import parts_used, schema_parts
from generators.drawing import draw_cases
from generators.model import from_model
from generators.ops import GENERATORS
from generators.recipes import build, input_sets
from generators.schema import schemas
from generators.strategies import cases
from generators.traits import traits
from opconform import oracle

every_op = pytest.mark.parametrize("op", GENERATORS)


@lru_cache(maxsize=1)
def sample(op):
    return [(recipe, case, evaluate(case)) for recipe, case in draw_cases(op, 0, 30)]


@every_op
def test_the_generator_reaches_its_whole_schema(op):
    unreached = GENERATORS[op].unreached
    assert set(unreached) <= set(schema_parts(schemas()[op]))
    wanted = set(schema_parts(schemas()[op])) - set(unreached)
    for _, case in draw_cases(op, 0, 1500):
        used = parts_used(case, [output.dtype for output in evaluate(case).outputs])
        assert not used & set(unreached), "it is reached after all"
        wanted -= used
        if not wanted:
            break
    assert not wanted


@every_op
def test_the_formula_takes_every_attribute_with_the_schema_default(op):
    parameters = inspect.signature(FORMULAS[op]).parameters
    for name, attribute in schemas()[op].attributes.items():
        parameter = parameters.get(name)
        if parameter is None:
            assert any(one.kind is one.VAR_KEYWORD for one in parameters.values()), name
        elif attribute.default is not None and parameter.default is not None:
            ours = float(np.float32(parameter.default)) if attribute.type == "FLOAT" else parameter.default
            assert ours == attribute.default, name


@every_op
def test_a_case_survives_its_recipe_and_its_model(op):
    for recipe, case, spec in sample(op):
        model = model_of(case, spec)
        assert model_of(build(recipe)[1], spec) == model
        sets = input_sets(recipe, case)
        expected = [evaluate(other) for other in sets]
        assert len({model_of(other, one, *expected) for other, one in zip(sets, expected)}) == 1
        assert traits(from_model(onnx.load_model_from_string(model), case.feeds())) == traits(case)
        assert len(model) + sum(value.nbytes for value in case.fed().values()) < 2_000_000

        outputs = oracle.load(model)(case.feeds())
        assert identical(outputs, [output.rounded() for output in spec.outputs])
        judged = evaluate(case, backend_outputs=dict(zip(case.output_positions, outputs)))
        assert not any(output.mismatch for output in compare(judged.outputs, outputs))


@every_op
def test_any_choices_make_a_case_that_the_oracle_takes(op):
    @settings(max_examples=15, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(cases(op, power=0))  # every option alike, also those that have no weight
    def check(example):
        recipe, case = example
        assert build(recipe)[1].has_model_of(case)
        validate(case)
        assert len(evaluate(case).outputs) == len(case.output_positions)

    check()


@every_op
def test_most_cases_have_a_tight_bound_on_something(op):
    def proves_something(spec):
        comparisons = compare(spec.outputs, [output.rounded() for output in spec.outputs])
        judged = any(output.value.size and not np.all(output.open) for output in spec.outputs)
        return judged and not any(output.loose for output in comparisons)

    if not rule_of(op).random:
        assert sum(proves_something(spec) for _, _, spec in sample(op)) >= 22
    assert len({repr(recipe.picks) for recipe, _, _ in sample(op)}) >= 26


def test_every_generator_has_a_formula():
    assert list(GENERATORS) == list(FORMULAS)


@pytest.mark.parametrize("op", ["ReduceSumInteger", "SparseToDenseMatMul", "MatMulInteger16", "Range", "GatherND"])
def test_some_integer_results_need_more_bits_than_a_float_has(op):
    results = [evaluate(case).outputs[0].rounded() for _, case in draw_cases(op, 0, 100)]
    wide = [one for one in results if one.dtype.kind in "iu" and one.dtype.itemsize >= 4]
    assert any((one.astype(f"f{one.dtype.itemsize}").astype(object) != one.astype(object)).any() for one in wide)
