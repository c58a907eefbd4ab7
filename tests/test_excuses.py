"""Known findings excuse only what they name."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest

from backends.oracle.core.context import Diagnosis
from backends.specs import resolve
from conformance.check.causes import UNSTABLE
from conformance.check.diagnose import Hints
from conformance.check.readings import Readings
from conformance.check.verdict import Checker
from conformance.known.load import load_known
from conformance.known.misspellings import of_grants, of_known
from conformance.triage.classify import Classifier
from conformance.triage.witnesses import Witnesses
from generators.case import Case, Input
from generators.traits import traits
from reports.store import read_run
from tests.command import adapter, opconform
from tests.planted import Crash, Planted, right, scaled
from tests.test_audit import audit, save
from tests.test_flaky import drafted
from tests.test_known_findings import SAMPLE, edited
from tests.test_triage import judge, new_causes

TANH = "uses the tanh approximation of Gelu"


def approximate(case):
    return right(case, TANH)


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    (entry,) = drafted(judge(approximate, "Gelu", examples=10), tmp_path_factory.mktemp("known"))
    return [replace(entry, op=("Gelu", "BiasGelu"), traits=[{}])]


def crash(case):
    raise Crash


@pytest.mark.parametrize(("second", "verdict"), [(crash, "crash"), (lambda case: [right(case)[0][None]], "mismatch")])
def test_a_known_mismatch_hides_nothing_on_the_next_input_set(known, second, verdict):
    def compute(case):
        sets = backend.history[-1].input_sets
        is_first = case["X"].tobytes() == sets[0]["X"].tobytes()
        is_close = np.allclose(approximate(case)[0], right(case)[0], rtol=0, atol=1e-4, equal_nan=True)
        is_wrong = case["X"].dtype == "float32" and not is_close
        seen.append(is_wrong if is_first else seen[-1])
        return second(case) if seen[-1] and not is_first else approximate(case)

    backend, seen = Planted(compute), []
    assert {one.verdict for one in judge(backend, "Gelu", 10, known).findings if not one.known} == {verdict}


def test_a_witness_that_is_refused_is_not_fixed(known):
    def refuses(case):
        raise NotImplementedError("not today")

    assert judge(refuses, "Gelu", 3, known).cell.fixed == []


def test_a_witness_that_passes_only_under_an_envelope_is_not_fixed(known):
    backend = Planted(approximate)
    backend.trades = {"*": ["bfloat16 storage"]}
    found = Witnesses(backend, known).of("Gelu")
    assert (found.shown, found.fixed, found.known) == ({}, [], known)


def test_a_witness_that_fails_in_another_way_is_a_finding(known):
    result = judge(lambda case: scaled(right(case), 2), "Gelu", 0, known)
    assert (new_causes(result), result.cell.fixed) == (["wrong values in `Y`"], [])


def test_a_fixed_entry_excuses_none_of_its_ops(known):
    assert new_causes(judge(approximate, "BiasGelu", 10, known)) == []
    result = judge(lambda case: right(case) if case.op == "Gelu" else approximate(case), "BiasGelu", 10, known)
    assert (new_causes(result), result.cell.fixed) == ([TANH], [known[0].id])


def test_an_audit_tries_the_witnesses(tmp_path):
    run = ["run", "--op=Gelu", "--examples=3", f"--backend={adapter(tmp_path, 'mine', 'y = y[None]')}", "--out=run"]
    assert opconform(*run, cwd=tmp_path).returncode == 1
    assert opconform("draft", "run", "--out=known.toml", cwd=tmp_path).returncode == 0
    model = save(tmp_path, "g (float[77] X) => (float[77] Y) { Y = com.microsoft.Gelu(X) }")
    assert audit(model, "--known", tmp_path / "known.toml", backend=tmp_path / "mine.py")[0] == 0
    mended_for_the_witness = adapter(tmp_path, "mine", "y = y[None] if x.size == 77 else y")
    status, run = audit(model, "--known", tmp_path / "known.toml", backend=mended_for_the_witness)
    assert (status, len(run.cells[0].fixed)) == (1, 1)


def test_an_entry_that_takes_any_crash_is_broad(known):
    assert [replace(known[0], **more).broad for more in ({}, {"crash": True}, {"timeout": True})] == [False, True, True]


def test_an_adapter_does_not_inherit_the_built_in_list_by_its_name(tmp_path):
    source = Path(adapter(tmp_path, "openvino", "y = y[None]"))
    source.write_text(source.read_text() + "version = lambda: '2026.5.1'")
    run = ["run", "--op=Gelu", "--examples=3", "--backend=openvino.py", "--out=."]
    done = opconform(*run, cwd=tmp_path)
    assert "the built-in known findings of openvino do not apply" in done.stdout
    assert [(finding.known, finding.count > 0) for finding in read_run(tmp_path).findings] == [(None, True)]
    opconform("draft", ".", "--out=known.toml", cwd=tmp_path)
    done = opconform(*run, "--known=known.toml", cwd=tmp_path)
    assert (done.returncode, "a draft that nobody has edited" in done.stdout) == (0, True)


def warnings_of(path):
    return of_known(entry for entry in load_known([path]) if not entry.built_in)


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ('"not absent"', '"not absnet"', "`scale` is never 'absnet'; did you mean absent?"),
        ("float16", "flaot16", "`dtype` is never 'flaot16'; did you mean float16?"),
        ("avx512_vnni", "avx512vnni", "did you mean avx512_vnni?"),
        ("`scale` is ignored", "scale is ignored", "did you mean `scale` is ignored?"),
        ('wrong_values = ["present"]', 'wrong_values = ["presnt"]', "did you mean present?"),
    ],
)
def test_a_misspelling_gets_a_warning(tmp_path, old, new, warning):
    (found,) = warnings_of(edited(tmp_path, old, new))
    assert warning in found


def test_right_spellings_get_none():
    assert warnings_of(SAMPLE) == of_known(entry for entry in load_known() if entry.op[0].startswith("MatMul")) == []


def test_a_misspelt_grant_gets_a_warning():
    spec = replace(resolve("ort"), grants={"Gleu": ("float activatons",), "Dynamic*": ("half a step per activation",)})
    assert [text.rpartition("; ")[2] for text in of_grants(spec)] == [
        "did you mean Gelu?",
        "did you mean float activations?",
    ]


@pytest.mark.parametrize(("likely", "cause"), [([], TANH), ([UNSTABLE], UNSTABLE.text)])
def test_known_garbage_is_not_named_after_a_defect_that_it_fits_once(likely, cause):
    case, factors = Case("Gelu", {}, (Input("X", np.float32([-2, 2])),), ("Y",)), iter([1, 5])
    backend = Planted(lambda case: scaled(approximate(case), next(factors)))
    assert Checker(backend, lambda _: Hints(likely)).check([case]).why == cause


def after_garbage(known, values):
    """The first input set gives garbage, which is known for ordinary values. The second has these, and a defect."""
    cases = [Case("Gelu", {}, (Input("X", np.float32(one)),), ("Y",)) for one in ([-2, 2], values)]
    factors = count(3)
    backend = Planted(lambda case: scaled(right(case), next(factors)) if case["X"][0] < 0 else approximate(case))
    entry = replace(known[0], diagnosis=(UNSTABLE.text,), traits=[{"X.values": ("ordinary",)}])
    return Classifier(backend, [entry]).classify(cases)


def test_no_defect_is_tried_on_known_garbage(known, monkeypatch):
    tried, comparison = set(), Readings.comparison
    monkeypatch.setattr(Readings, "comparison", lambda self, on: tried.update(on) or comparison(self, on))
    found = after_garbage(known, [2, 3])
    assert (found.result.why, found.new, len(found.known)) == (UNSTABLE.text, [], 1)
    assert not any(isinstance(switch, Diagnosis) for switch in tried)


def test_known_garbage_hides_no_defect_on_an_input_set_outside_its_trigger(known):
    assert [cause.text for cause in after_garbage(known, [2, 30]).new] == [TANH]


@pytest.mark.parametrize(
    ("epsilon", "value", "is_covered"), [(1e-3, 300, True), (1e-5, 300, False), (1e-3, 200, True), (1e-3, 100, False)]
)
def test_arms_overflow_of_squares_excuses_no_norm_with_a_usual_epsilon(epsilon, value, is_covered):
    entry = next(
        one for one in load_known() if one.id == "openvino-SimplifiedLayerNormalization-squares-overflow-on-arm"
    )
    inputs = Input("X", np.full((1, 4), value, np.float32)), Input("scale", np.ones(4, np.float32))
    assert (
        entry.covers(traits(Case("SimplifiedLayerNormalization", {"epsilon": epsilon}, inputs, ("Y",)))) == is_covered
    )
