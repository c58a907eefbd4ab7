import os
import subprocess
import sys
import zlib
from itertools import combinations, count
from pathlib import Path

import pytest

from conformance.cli import main
from generators import engine
from generators.builder import NodeBuilder
from generators.drawing import draw_cases
from generators.engine import Choosing, seeded_example
from generators.errors import InputError
from generators.ops import GENERATORS
from generators.recipes import build, input_sets
from generators.schema import schemas
from generators.shrinking import shrink
from reports.records import installed_version
from reports.store import read_run
from tests.command import OPCONFORM

TRANS = "transA", "transB", "transBatchA", "transBatchB"


def recipes(seed, count, start=0):
    return [recipe for recipe, _ in draw_cases("MatMulNBits", seed, count, start)]


def test_a_case_depends_on_its_seed_and_number_alone():
    cases = recipes(3, 120)
    assert len(cases) == len({(recipe.seed, *recipe.picks.items()) for recipe in cases}) == 120
    assert cases[:7] == recipes(3, 7)
    assert cases[95:105] == recipes(3, 10, start=95)
    assert not any(recipe in cases for recipe in recipes(4, 20))


def test_neither_ci_nor_other_modules_change_the_cases(tmp_path):
    (tmp_path / "constants.py").write_text(f"NUMBERS = {list(range(1000, 900_000_000, 999_983))}")
    script = "from generators.drawing import draw_cases; print([r for r, _ in draw_cases('MatMulNBits', 3, 40)])"
    script = f"import sys; sys.path.append({str(tmp_path)!r}); import constants; {script}"
    environment = os.environ | {"CI": "true", "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == repr(recipes(3, 40))


def test_a_narrow_float_is_the_same_with_every_release_of_ml_dtypes():
    node = NodeBuilder(schemas()["Gelu"], lambda name, edges: 0, seed=0)
    just_over_a_tie = 1 + 2**-8 + 2**-40  # releases that round once go up, and those that go by float32 go down
    assert node.input("X", [just_over_a_tie], dtype="bfloat16").tolist() == [1]


def test_many_cases_keep_to_an_older_schema():
    def newest_wave(case):
        inputs = (case.schema.input_name(position) for position in range(len(case.inputs)))
        return max(case.schema.waves.get(name, 0) for name in (*case.attributes, *inputs))

    waves = [newest_wave(case) for _, case in draw_cases("GroupQueryAttention", 0, 200)]
    assert set(waves) == set(range(max(schemas()["GroupQueryAttention"].waves.values()) + 1))
    assert waves.count(0) > 50


def test_shrinking_keeps_only_the_choices_that_matter():
    def fails(_, case):
        return case.value("bias") is not None and case.attributes["N"] >= 3

    recipe = next(recipe for recipe, case in draw_cases("MatMulNBits", 0, 50) if fails(recipe, case))
    smallest = shrink(recipe, fails)
    assert set(smallest.picks) == {"has bias", "N"}
    assert build(smallest)[1].attributes["N"] == 3


def test_a_model_with_symbolic_shapes_gets_inputs_of_another_size():
    pairs = [sets for recipe, case in draw_cases("BiasGelu", 0, 60) if len(sets := input_sets(recipe, case)) == 2]
    assert len(pairs) >= 58
    assert any(first["A"].shape != second["A"].shape for first, second in pairs)


def test_an_empty_batch_of_long_sequences_can_be_drawn():
    ((_, case),) = draw_cases("RMSNormRotary", 0, 1, start=1056)
    assert case["X"].shape[0] == 0


def test_later_cases_stretch_each_size_past_a_tile_and_combine_rare_options():
    later = [case for _, case in draw_cases("FusedMatMul", 0, 150, start=50)]
    plain = [case for case in later if case["A"].ndim > 1 < case["B"].ndim and not any(map(case.attributes.get, TRANS))]
    for name, axis in ("A", -2), ("A", -1), ("B", -1):
        assert any(case[name].shape[axis] > 128 and case[name].shape[axis] % 8 for case in plain)
    for pair in combinations(TRANS, 2):
        assert any(all(map(case.attributes.get, pair)) for case in later)


def test_exact_values_sum_exactly_in_16_bits():
    node = NodeBuilder(schemas()["FusedMatMul"], lambda name, edges: int(name == "exact values"), seed=0)
    assert node.exact_values()
    a, b = (node.floats(name, [64, 300], 0.3, dtype="bfloat16") for name in "AB")
    exact = (a.astype(float) * b.astype(float)).sum(1)
    assert exact.any()
    assert (a * b).cumsum(1)[:, -1].tolist() == exact.tolist()


def test_a_version_keeps_its_cases():
    """Their names are stored. If this fails, raise the version in pyproject.toml, and then put the new digest here."""
    drawn = [(recipe.seed, recipe.picks) for op in sorted(GENERATORS) for recipe, _ in draw_cases(op, 0, 6, start=48)]
    assert (installed_version("opconform"), zlib.crc32(repr(drawn).encode())) == ("0.5.0", 4271731300)


def test_a_name_from_another_release_says_so(capsys):
    run = read_run(Path(__file__).with_name("samples") / "2bab5dc/run")
    assert run.case_name(run.cells[0], 1) == "Gelu:0:1@0.1.0"
    assert main(["replay", "Gelu:0:1@0.1.0", "--backend=recorded"]) == 2
    assert "opconform 0.1.0 draws" in capsys.readouterr().err


def test_choices_with_the_same_options_keep_their_own_weights():
    strategy = Choosing(lambda choose: (choose((1.0, 1.001)), choose((0.001, 1.001))))
    assert {seeded_example(strategy, str(seed)) for seed in range(20)} == {(0, 1)}


def test_an_engine_that_changes_one_choice_in_many_stops_the_drawing(monkeypatch):
    engine.check_engine()
    draw, calls = engine.ConjectureData.draw_integer, count()

    def now_and_then_another(data, low, high, **more):
        return (draw(data, low, high, **more) + (next(calls) == 200)) % (high + 1)

    monkeypatch.setattr(engine.ConjectureData, "draw_integer", now_and_then_another)
    with pytest.raises(InputError, match=r"Hypothesis 6\.\d+.*other cases.*pip install hypothesis=="):
        list(draw_cases("MatMulNBits", 0, 50))


@pytest.mark.parametrize(
    "changed",
    [
        lambda draw, data, high, weights: draw(data, 0, high),
        lambda draw, data, high, weights: min(draw(data, 0, high, weights=weights) for _ in range(2)),
        lambda draw, data, high, weights: 0,
    ],
    ids=["drops the weights", "draws twice", "does not ask the provider"],
)
def test_an_engine_that_asks_the_provider_something_else_stops_the_drawing(monkeypatch, changed):
    engine.check_engine()
    draw = engine.ConjectureData.draw_integer
    monkeypatch.setattr(
        engine.ConjectureData, "draw_integer", lambda data, _, high, weights, **__: changed(draw, data, high, weights)
    )
    with pytest.raises(InputError, match="other cases"):
        seeded_example(Choosing(lambda choose: choose((1.0, 1.001))), "0")


def test_shrinking_that_never_gets_the_failing_case_stops(monkeypatch):
    monkeypatch.setattr(engine._UpperEnds, "draw_integer", lambda *_, **__: 0)
    with pytest.raises(InputError, match="does not start from the failing case"):
        shrink(next(draw_cases("MatMulNBits", 0, 1))[0], lambda recipe, case: False)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("del data.ConjectureData", "cannot import name 'ConjectureData'"),
        ("data.ConjectureData.__init__ = lambda self: None", "its engine has changed (TypeError"),
    ],
)
def test_a_run_stops_at_once_if_the_engine_has_changed(tmp_path, change, cause):
    script = f"from hypothesis.internal.conjecture import data; {change}; {OPCONFORM[-1]}"
    command = [*OPCONFORM[:-1], script, "run", "--op=Gelu", "--backend=ort"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "does not work with Hypothesis" in done.stderr and cause in done.stderr
