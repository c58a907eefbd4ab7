"""A known finding speaks for the build on which it was seen, and a later build claims what that one computes."""

import itertools
import json
import os
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from packaging.specifiers import SpecifierSet

from backends import listed
from backends.kinds import KINDS, built_in
from backends.process import Backend
from backends.specs import resolve
from conformance.check.causes import FLAKY
from conformance.known.entries import KnownFinding
from conformance.known.load import load_known
from conformance.triage.classify import Classifier
from generators.case import Case, Input
from generators.drawing import draw_cases
from generators.errors import InputError
from reports.store import read_run, write_files
from tests.backends.support import ROOT
from tests.command import adapter, opconform
from tests.later_release import configure, patched
from tests.planted import Crash, Planted, right, scaled
from tests.reports import support
from tests.test_flaky import drafted, repro
from tests.test_triage import judge, new_causes

LATER = {"ort": "1.99.0", "openvino": "2099.1.0"}
TANH = "uses the tanh approximation of Gelu"


def run(folder, *arguments, out="out"):
    done = opconform("run", "-n0", f"--out={out}", *arguments, cwd=folder)
    assert done.returncode < 2, done.stdout + done.stderr
    return done.returncode, read_run(folder / out)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("ort", ["--op=QLinearSoftmax", "--op=MatMulNBits", "--op=MoE", "--op=GroupNorm"]),
        ("openvino", ["--op=QLinearAdd", "--op=FusedMatMul", "--op=Inverse"]),
        ("ort-default", ["--suite=fusions", "--op=MatMulIntegerToFloat", "--op=SkipLayerNormalization"]),
    ],
)
def test_a_later_release_that_changes_nothing_stays_green(kind, arguments, tmp_path):
    configure(tmp_path, kind, version := LATER[kind.partition("-")[0]])
    status, results = run(tmp_path, "--backend=later", f"--backend={kind}", "--examples=20", *arguments)
    assert (status, results.backends["later"].version) == (0, version)
    later, today = ([cell.verdicts for cell in results.cells if cell.backend == name] for name in ("later", kind))
    assert later == today and "k" in "".join(later)


def test_garbage_within_a_broad_trigger_is_a_new_finding(tmp_path):
    """Entries take any wrong values that this pass gives in graphs with these mutations, though most are right."""
    garbage = """
        is_mutated = b"opconform trait: broadcast" in model or b"opconform trait: rank" in model
        is_fused = options["fuses"] and "MatMulIntegerToFloatFusion" not in options["disabled_optimizers"]
        if is_mutated and is_fused:
            outputs[0][...] = 12345
    """
    configure(tmp_path, "ort-default", LATER["ort"], garbage)
    arguments = "--suite=fusions", "--op=MatMulIntegerToFloat", "--no-shrink", "--backend=ort-default"
    status, results = run(tmp_path, *arguments, "--backend=later")
    today, later = results.cells
    lost = [now for before, now in zip(today.verdicts, later.verdicts) if before == "p" and now != "p"]
    assert (status, set(lost)) == (1, {"m"})
    said = [finding.regression for finding in results.findings if not finding.known]
    assert any(one.startswith("ort-default@1.32.0 passes this case, so the known finding ort-fusion-") for one in said)


@pytest.mark.parametrize("version", [LATER["openvino"], ""], ids=["a later release", "an own build"])
def test_elements_that_a_known_fault_leaves_right_are_a_new_finding(version, tmp_path):
    """Only with AVX-512 is there a fault, a NaN for the infinity itself. Elsewhere the case passes today."""
    body = "if np.isinf(inputs[0]).any() and outputs[0].dtype == np.float32: outputs[0][...] = 7"
    arguments = "--op=Gelu", "--examples=6", "--where=X.values=not finite", "--where=dtype=float32", "--no-shrink"
    configure(tmp_path, "openvino", version)
    assert run(tmp_path, *arguments, "--backend=later", out="before")[0] == 0
    configure(tmp_path, "openvino", version, body)
    assert run(tmp_path, *arguments, "--backend=later", out="after")[0] == 1
    done = opconform("diff", "before", "after", cwd=tmp_path)
    assert (done.returncode, "new finding: wrong values in `Y`" in done.stdout) == (1, True)


def held_to(listed_compute, compute, trades=None, **symptom):
    """How a case of Gelu is classified on a build whose listed release has one known fault."""
    entry = KnownFinding("fault", "planted", ("Gelu",), "", Path(), SpecifierSet(), [{}], of_listed_release=True)
    backend = Planted(compute)
    backend.listed = Planted(listed_compute, "listed")
    backend.trades = backend.listed.trades = trades or {}
    sets = [Case("Gelu", {}, (Input("X", np.float32([first, 1.7, -2.3])),), ("Y",)) for first in (np.inf, 3)]
    return Classifier(backend, [replace(entry, **symptom)]).classify(sets, confirm=True)


def nan_for_infinity(case, factor=1.0):
    return [np.where(np.isinf(case["X"]), np.float32(np.nan), scaled(right(case), factor)[0])]


def on_second_set(compute):
    return lambda case: nan_for_infinity(case) if np.isinf(case["X"]).any() else compute(case)


def stops(error):
    def compute(case):
        raise error

    return compute


@pytest.mark.parametrize(
    ("on_listed", "on_later", "why"),
    [
        (nan_for_infinity, nan_for_infinity, ""),
        (nan_for_infinity, lambda case: nan_for_infinity(case, 1 + 1e-7), ""),
        (right, nan_for_infinity, "listed passes this case"),
        (nan_for_infinity, lambda case: nan_for_infinity(case, 2), "listed gets 2 of the wrong elements of `Y` right"),
        (nan_for_infinity, on_second_set(lambda case: scaled(right(case), 2)), "listed passes this case"),
        (nan_for_infinity, lambda case: [right(case)[0][None]], "listed gets the shape of `Y` right"),
        (nan_for_infinity, stops(RuntimeError("it broke")), "listed runs this case to its end"),
        (stops(RuntimeError("it broke at 1")), stops(RuntimeError("it broke at 2")), ""),
        (stops(RuntimeError("it broke")), nan_for_infinity, "listed ends this case otherwise"),
        (stops(NotImplementedError("no")), nan_for_infinity, "listed refuses this case cleanly"),
    ],
)
def test_an_entry_excuses_only_what_the_listed_release_gets_wrong(on_listed, on_later, why):
    found = held_to(on_listed, on_later, wrong_values=("Y",), wrong_shape=("Y",), error=("it broke",))
    assert (bool(found.new), bool(found.known), found.result.regression[: len(why)]) == (bool(why), not why, why)


def test_an_element_is_right_under_any_reading_that_the_backend_may_take():
    """In bfloat16 every element is wrong by the tight bound, which must not make them all the known fault's."""
    arguments = {"trades": {"*": ["bfloat16 storage"]}, "wrong_values": ("Y",)}

    def rounded(case):
        return nan_for_infinity(case, 1.002)

    assert not held_to(rounded, lambda case: nan_for_infinity(case, 0.998), **arguments).new
    assert held_to(rounded, lambda case: nan_for_infinity(case, 2), **arguments).new


def test_a_known_defect_that_spreads_to_a_case_that_passed_is_new():
    def approximate(case):
        return right(case, TANH)

    assert not held_to(approximate, approximate, diagnosis=(TANH,)).new
    assert held_to(right, approximate, diagnosis=(TANH,)).new
    # The listed release fails this case too, but only at the infinite input.
    found = held_to(nan_for_infinity, approximate, diagnosis=(TANH,), wrong_values=("Y",))
    assert found.new and found.result.regression.startswith("listed gets 2 of the wrong elements")


@pytest.mark.parametrize(("spoilt_row", "is_new"), [(1, False), (0, True)])
def test_an_element_that_a_fault_leaves_to_chance_is_not_held_to_the_listed_releases_luck(spoilt_row, is_new):
    """The second index is out of range, and the listed release happens to find some zeros in that row's memory."""
    inputs = Input("data", np.full((2, 16), 3, np.uint8), True), Input("indices", np.int64([0, 5]))
    inputs += (Input("scales", np.ones((2, 1), np.float32), True),)
    case = Case("GatherBlockQuantized", {"bits": 8, "block_size": 16}, inputs, ("output",))
    defects = ("an index out of range does not give zeros", "differs from run to run")
    symptom = {"diagnosis": defects, "wrong_values": ("output",), "of_listed_release": True}
    entry = KnownFinding("fault", "planted", (case.op,), "", Path(), SpecifierSet(), [{}], **symptom)
    turns = itertools.count(1)

    def stale(case, *where):
        (output,) = (one.copy() for one in right(case))
        output[1, :4] = output[where] = next(turns)
        return [output]

    backend = Planted(lambda case: stale(case, spoilt_row))
    backend.listed = Planted(lambda case: stale(case, 1, 0), "listed")
    assert bool(Classifier(backend, [entry]).classify([case], confirm=True).new) == is_new


@pytest.mark.parametrize(("always_right", "is_new"), [([], False), ([7], True)])
def test_garbage_that_is_right_by_luck_is_no_right_element(always_right, is_new):
    """Each start of the listed release has its own lucky element, which its forks share."""
    case = Case("Gelu", {}, (Input("X", np.linspace(1, 2, 8, dtype=np.float32)),), ("Y",))
    symptom = {"diagnosis": ("differs from run to run",), "wrong_values": ("Y",), "of_listed_release": True}
    entry = KnownFinding("fault", "planted", ("Gelu",), "", Path(), SpecifierSet(), [{}], **symptom)

    def garbage_but_for(places):
        return [np.where(np.isin(np.arange(8), places), right(case)[0], np.float32(-77))]

    backend = Planted(lambda _: garbage_but_for([]))
    backend.listed = Planted(lambda _: garbage_but_for([backend.listed.starts, *always_right]), "listed")
    assert bool(Classifier(backend, [entry]).classify([case], confirm=True).new) == is_new


def test_a_fault_that_comes_by_chance_gets_several_tries_on_the_listed_release():
    turns = iter(range(100))

    def seldom(case):
        return stops(Crash())(case) if next(turns) == 14 else right(case)

    assert not held_to(seldom, stops(Crash()), crash=True).new
    assert held_to(right, stops(Crash()), crash=True).new


def test_a_known_error_that_begins_to_corrupt_the_process_is_new(tmp_path):
    def build(corrupts):
        def compute(case):
            if case["X"].ndim == 4:
                raise RuntimeError("an illegal access")
            is_corrupt = corrupts and any(one.input_sets[0].get("X", np.ones(1)).ndim == 4 for one in backend.history)
            return [right(case)[0][None]] if is_corrupt else right(case)

        backend = Planted(compute)
        return backend

    known = drafted(judge(build(False), "QuickGelu"), tmp_path)
    for listed_corrupts, causes in (True, []), (False, [FLAKY.text]):
        backend = build(True)
        backend.listed = build(listed_corrupts)
        assert new_causes(judge(backend, "QuickGelu", known=known)) == causes


def unlucky(case):
    """A fault whose trigger is no trait."""
    return case["X"].size > 0 and case["X"].tobytes()[0] % 3 == 0


def with_fault(is_wrong):
    return Planted(lambda case: [right(case)[0][None]] if is_wrong(case) else right(case))


def test_a_drafted_entry_does_not_excuse_the_cases_that_passed_when_it_was_drafted(tmp_path):
    def on_first_set(case):
        return unlucky(case) and case["X"].tobytes() in firsts

    firsts = {case["X"].tobytes() for _, case in draw_cases("Gelu", 0, 30)}
    known = drafted(judge(with_fault(on_first_set), "Gelu", 30, shrink=False), tmp_path)
    before = judge(with_fault(on_first_set), "Gelu", 30, known).cell
    after = judge(with_fault(lambda case: True), "Gelu", 30, known, shrink=False).cell
    assert (before.new, after.new, after.known) == (0, before.passes, before.known)


def test_a_users_entry_about_the_listed_release_is_held_to_it(tmp_path):
    (entry,) = drafted(judge(with_fault(unlucky), "Gelu", 30, shrink=False), tmp_path)
    backend = with_fault(lambda case: True)
    for on_listed, is_new in (with_fault(unlucky), True), (Planted(), False):  # the second is the user's own fault
        backend.listed = on_listed
        assert bool(judge(backend, "Gelu", 30, [replace(entry, passed=())], shrink=False).cell.new) == is_new


@pytest.mark.parametrize(
    "refusal",
    [
        "raise RuntimeError('No Op registered for Gelu')",
        "if inputs and inputs[0].ndim == 2: raise RuntimeError('a rank of 2 is not supported')",
    ],
    ids=["an op", "a form"],
)
def test_a_release_that_loses_support_fails(refusal, tmp_path):
    configure(tmp_path, "ort", LATER["ort"], f"if b'Gelu' not in model: return\n{refusal}")
    status, results = run(tmp_path, "--backend=later", "--backend=ort", "--op=Gelu", "--examples=15")
    later, today = results.cells
    assert (status, later.new > 0) == (1, True)
    assert later.passes + later.inconclusive + later.new == today.passes + today.inconclusive
    (finding,) = results.findings
    assert "refuses what it claims to support" in finding.cause and finding.regression == "ort@1.32.0 passes this case"
    assert repro(tmp_path / "out" / finding.case) == 1
    assert opconform("replay", Path("out", finding.case), "--backend=later", cwd=tmp_path).returncode == 1


@pytest.mark.parametrize(
    ("version", "more"),
    [("1.20.0", ""), ("1.99.0", "refusals = 'rank of 2'"), ("1.99.0", "use_listed_release = false")],
)
def test_an_older_build_and_a_stated_refusal_lose_nothing(version, more, tmp_path):
    configure(tmp_path, "ort", version, "raise RuntimeError('a rank of 2 is not supported')", more)
    status, results = run(tmp_path, "--backend=later", "--op=Gelu", "--examples=3")
    assert (status, results.cells[0].unsupported) == (0, 3)


def test_without_its_listed_release_a_build_has_no_built_in_known_findings(tmp_path):
    configure(tmp_path, "ort", "", more="use_listed_release = false")
    done = opconform("run", "--backend=later", "--op=QLinearSoftmax", "--no-shrink", "--examples=20", cwd=tmp_path)
    assert (done.returncode, "the built-in known findings do not apply" in done.stdout) == (1, True)


def test_a_listed_release_that_cannot_be_fetched_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setenv("OPCONFORM_CACHE", str(tmp_path))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setattr(listed, "_installed_release", lambda package: None)  # as if one had built the wheel oneself
    with Backend(resolve("ort"), 30) as backend, pytest.raises(InputError, match=r"backends --install ort@1\.32\.0"):
        backend.listed  # noqa: B018


def test_a_build_on_the_path_of_the_whole_command_is_not_taken_for_the_listed_release(tmp_path):
    path = os.pathsep.join(map(str, [ROOT, patched(tmp_path, "ort", "", "raise RuntimeError('not supported')")]))
    done = support.opconform("replay", "Gelu:0:0", "--backend=ort", cwd=tmp_path, PYTHONPATH=path)
    assert (done.returncode, "refuses what it claims" in done.stdout) == (1, True)


def test_only_an_intact_wheel_from_an_index_is_a_published_release(tmp_path, monkeypatch):
    info = "fake-1.2.0.dist-info"
    files = {"fake/core.so": b"1234", f"{info}/METADATA": b"Name: fake\nVersion: 1.2.0\n"}
    write_files(tmp_path, files | {f"{info}/RECORD": b"fake/core.so,,4\n"})
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    for name, content in (
        ("", b""),
        ("fake/core.so", b"12345"),
        ("fake/core.so", b"1234"),
        (f"{info}/direct_url.json", b"{}"),
    ):
        write_files(tmp_path, {name: content} if name else {})
        seen.append(str(listed._installed_release.__wrapped__("fake")))
    assert seen == ["1.2.0", "None", "1.2.0", "None"]


def test_the_pinned_runtimes_are_the_listed_releases(runtimes):
    assert [(one.is_listed, one.listed) for one in runtimes.values()] == [(True, None)] * 2
    assert [metadata.version(KINDS[name].package) for name in runtimes] == [KINDS[name].listed for name in runtimes]
    for entry in load_known():
        release = listed.release_of(KINDS[entry.backend].listed_version)
        assert release in entry.versions or entry.backend == "ort", entry.id  # or it is only lent


def test_the_listed_release_gets_the_settings_of_the_build_but_not_its_files(tmp_path):
    own = replace(built_in("ort-wasm@1.99.0"), settings={"provider": "wasm", "wasm": "mine", "optimization": "all"})
    assert listed.listed_build(own).settings == built_in("ort-wasm").settings | {"optimization": "all"}
    assert listed.listed_build(replace(built_in("migraphx"), settings={"library": "mine"})) is None
    assert listed.listed_build(resolve(adapter(tmp_path, "ort"))) is None


def test_the_benchmark_hides_nothing():
    arguments = "--suite=fusions", "--op=MatMulIntegerToFloat", "--backend=ort-default", "--examples=25", "-n=1"
    command = [sys.executable, "-m", "benchmarks.later_release", *arguments]
    printed = subprocess.check_output(command, cwd=ROOT, text=True)
    (row,) = (line.split("|")[3:6] for line in printed.splitlines() if "like an entry" in line)
    cases, new, hidden_without_asking = map(json.loads, row)
    assert cases == new and hidden_without_asking > 0
