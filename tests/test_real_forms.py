from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import onnx
import pytest

from backends.oracle.driver.evaluation import evaluate
from backends.oracle.driver.validation import validate
from generators.choices import Recipe
from generators.drawing import draw_real
from generators.model import to_model
from generators.real import architectures, forms_of
from generators.recipes import build, input_sets
from generators.schema import schemas
from tools.check_architectures import DRAWN, OTHER_FORM, OTHER_SIZES, nodes_of, standings

ROOT = Path(__file__).parents[1]
OPS = [op for op in schemas() if forms_of(op)]


def _lowered(op, number, seed):
    """A recipe with any features, whose extents are among their lowest."""
    random, picks = Random(f"{op} {number} {seed}"), {"architecture": number}
    while True:
        recipe, case = build(Recipe(op, seed, picks, real=True))
        new = {name: count for name, count in recipe.offered.items() if name not in picks}
        if not new:
            return recipe, case
        for name, count in new.items():
            picks[name] = random.choice([0, 1, 2, 5]) if name in recipe.extents else random.randrange(count)


def _full(op):
    return [draw_real(op, 0, number) for number in range(len(forms_of(op)))]


@pytest.mark.parametrize("op", OPS)
def test_the_simplest_case_of_each_form_is_small_and_has_finite_outputs(op):
    for number in range(len(forms_of(op))):
        recipe, case = build(Recipe(op, 0, {"architecture": number}, real=True))
        assert max(sizes[-1] for sizes in recipe.extents.values()) <= 40960  # lowering one must not raise another
        validate(case)
        assert max(given.value.size for given in case.inputs if given) <= 2048
        assert all(np.isfinite(output.value).all() for output in evaluate(case).outputs)


@pytest.mark.parametrize("op", OPS)
def test_lowered_picks_keep_a_case_valid(op):
    for number in range(len(forms_of(op))):
        for seed in range(12):
            validate(_lowered(op, number, seed)[1])


@pytest.mark.parametrize("op", OPS)
def test_each_form_is_valid_at_its_full_size_and_with_one_extent_at_its_least(op):
    by_form = {forms_of(op)[recipe.picks.get("architecture", 0)][0]: (recipe, case) for recipe, case in _full(op)}
    assert by_form.keys() == {form for form, _ in forms_of(op)}
    for recipe, case in by_form.values():
        validate(case)
        assert all(recipe.picks.get(name, 0) == len(sizes) - 1 for name, sizes in recipe.extents.items())
        for name in recipe.extents:
            validate(build(replace(recipe, picks={**recipe.picks, name: 0}))[1])


@pytest.mark.parametrize("op", ["GroupQueryAttention", "MultiHeadAttention"])
def test_steps_share_a_model_and_each_takes_the_present_of_the_one_before(op):
    drawn = (_lowered(op, number, seed) for number in range(len(forms_of(op))) for seed in range(12))
    decodings = [input_sets(recipe, case) for recipe, case in drawn if recipe.steps > 1]
    assert len(decodings) >= {"GroupQueryAttention": 30, "MultiHeadAttention": 12}[op]
    for first, *later in decodings:
        assert len(later) == 2
        for before, step in zip([first, *later], later):
            validate(step)
            assert step.has_model_of(first)
            assert not np.array_equal(step["query"], before["query"])
            assert step.fed_back == {"past_key": 1, "past_value": 2}
            assert evaluate(before).outputs[1].value.shape == step["past_key"].shape


def test_every_grouped_attention_has_seen_over_1024_tokens():
    assert min(case["total_sequence_length"] for _, case in _full("GroupQueryAttention")) > 1024


def test_only_the_smallest_decoder_has_a_projection_within_1024_columns():
    for recipe, case in _full("MatMulNBits"):
        _, model = forms_of("MatMulNBits")[recipe.picks.get("architecture", 0)]
        assert min(case.attributes["K"], case.attributes["N"]) > 1024 or model.name == "SmolLM2 135M"


def test_every_architecture_is_used_and_documented():
    assert {model.name for op in OPS for _, model in forms_of(op)} == architectures().keys()
    page = (ROOT / "docs/reference/architectures.md").read_text(encoding="utf-8")
    for name, model in architectures().items():
        assert f"| {name} |" in page
        assert model.source
    assert [op for op in OPS if op not in page] == []


@pytest.mark.parametrize(
    ("shape", "dtype", "attributes", "standing"),
    [
        ((1, 3, 1536), np.float32, {"alpha": 1.0}, DRAWN),
        ((1, 3, 1537), np.float32, {"alpha": 1.0}, OTHER_SIZES),
        ((1, 3, 1536), np.float32, {"alpha": 2.0}, OTHER_SIZES),
        ((1, 3, 1536), np.float32, {}, OTHER_FORM),
        ((1, 3, 1536), np.float64, {"alpha": 1.0}, OTHER_FORM),
        ((3, 1536), np.float32, {"alpha": 1.0}, OTHER_FORM),
    ],
)
def test_the_check_of_a_model_tells_how_a_node_differs(shape, dtype, attributes, standing):
    _, case = build(Recipe("QuickGelu", 0, {}, real=True))
    case = replace(case.with_value("X", np.zeros(shape, dtype)), attributes=attributes)
    graph = onnx.load_model_from_string(to_model(case, [(np.dtype(dtype), [None] * len(shape))])).graph
    assert standings(list(nodes_of(graph)), architectures()["SmolLM2 135M"]) == [standing]
