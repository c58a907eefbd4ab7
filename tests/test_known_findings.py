from dataclasses import replace
from pathlib import Path

import pytest

from backends.oracle.driver.catalog import switches_by_text
from conformance.check.causes import WRONG_DTYPE, Cause
from conformance.known.entries import DRAFT_MARK, name_in_passed
from conformance.known.graphs import was_drafted_from
from conformance.known.load import BUILT_IN, check_against_witness, load_known, read_known, read_limits
from generators.errors import InputError
from generators.folder import read_cases
from generators.graphs.patterns import PATTERNS
from generators.ops import GENERATORS
from generators.traits import traits

SAMPLE = Path(__file__).with_name("samples") / "known-format-1.toml"
BUILT_IN_FINDINGS = load_known()


@pytest.mark.parametrize("entry", BUILT_IN_FINDINGS, ids=lambda entry: entry.id)
def test_a_built_in_entry_has_a_reason_and_a_witness_within_its_traits(entry):
    assert DRAFT_MARK not in entry.reason
    assert entry.versions
    cases = read_cases(entry.witness)
    check_against_witness(entry)
    assert any(entry.covers(traits(case)) for case in cases)


def test_no_witness_is_left_over():
    assert set(BUILT_IN.glob("*/witnesses/*")) == {entry.witness for entry in BUILT_IN_FINDINGS}


@pytest.mark.parametrize("path", sorted(BUILT_IN.rglob("*.toml")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_built_in_entries_are_filed_by_backend_and_family(path):
    """`general` is for the faults of a runtime that are not those of one family."""
    for entry in read_known(path):
        assert entry.backend == path.parent.name
        owner = GENERATORS[entry.op[0]] if entry.op[0] in GENERATORS else PATTERNS[entry.op[0]]
        assert path.stem in ("general", owner.family.replace(" ", "_"))


def test_the_sample_of_drafts_means_what_it_meant():
    with_passes, of_a_graph = read_known(SAMPLE.with_name("known-format-1-drafts.toml"))
    right, wrong = (
        read_cases(one)[0] for one in (with_passes.witness.with_name("Attention-no-bias"), with_passes.witness)
    )
    assert [name_in_passed(case) in with_passes.passed for case in (right, wrong)] == [True, False]
    assert was_drafted_from(of_a_graph, read_cases(of_a_graph.witness)[0])


def test_the_sample_of_limits_means_what_it_meant():
    (stated,) = read_limits(SAMPLE.with_name("known-format-1-limits.toml"))
    assert (stated.backend, stated.lacks) == ("mine", ("symbolic sizes", "bfloat16"))
    assert (stated.trades, stated.refusals) == (("float16 between the steps",), ("expected.*inputs",))
    static = (("dtype", ("float16", "float32")), ("shapes", ("static",)))
    assert stated.claims == {"Gelu": [static, (("X.rank", ("1",)),)]}


def test_the_sample_of_format_1_means_what_it_meant():
    diagnosed, stopped = read_known(SAMPLE)
    assert [diagnosed.applies_to(version, {"avx2"}) for version in ("1.25.1", "1.27.0-dev", "")] == [False, True, False]
    assert not diagnosed.applies_to("1.27.0", {"avx2", "avx512_vnni"})
    assert diagnosed.covers({"scale": "set", "input.rank": "3", "dtype": "float16"})
    assert not diagnosed.covers({"input.rank": "3", "dtype": "float16"})
    assert not diagnosed.covers({"scale": "set", "input.rank": "3", "dtype": "bfloat16"})
    assert diagnosed.shows(Cause("diagnosis", "`scale` is ignored"))
    assert not diagnosed.shows(Cause("wrong_values", "", ("output",)))

    assert stopped.is_about("QAttention")
    assert [stopped.covers({"bias": bias, "empty": "no"}) for bias in ("absent", "present")] == [True, False]
    assert stopped.covers({"bias": "present", "empty": "yes"})
    assert stopped.shows(Cause("error", "Add: input 2 is a NullNode", stage="load"))
    assert not stopped.shows(Cause("error", "Add: input 2 is a NullNode", stage="run"))
    assert not stopped.shows(Cause("timeout", "", stage="load"))
    assert stopped.shows(Cause("wrong_values", "", ("present",)))
    assert not stopped.shows(Cause("wrong_values", "", ("output", "present")))
    assert (diagnosed.broad, stopped.broad) == (False, True)


def edited(tmp_path, old, new):
    text = SAMPLE.read_text(encoding="utf-8").replace("../cases", SAMPLE.parent.with_name("cases").as_posix())
    assert old in text
    path = tmp_path / "known.toml"
    path.write_bytes(text.replace(old, new).encode())
    return path


def test_a_bom_and_crlf_are_fine(tmp_path):
    path = edited(tmp_path, "\n", "\r\n")
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes())
    assert [entry.id for entry in read_known(path)] == ["scale", "no-bias"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 1", "format = 2", "newer opconform"),
        ("diagnosis =", "diagnose =", "finding scale: unknown key `diagnose`; did you mean diagnosis"),
        ('diagnosis = "`scale` is ignored"', "", "needs a symptom"),
        ('op = "Attention"', 'op = "Atention"', "did you mean Attention"),
        ('">=1.26,<1.28"', '"1.26"', "must be a range"),
        ("Attention-scale-ignored", "gone", "is not a case folder"),
        ('"input # is a NullNode"', '""', "not empty"),
        ("crash = true", 'crash = "yes"', "true or false"),
        ('id = "no-bias"', 'id = "scale"', "another known finding has the id"),
        ("[[finding]]", "[finding", "is not TOML"),
        ('scale = "not absent"', 'scael = "not absent"', "no trait `scael`; did you mean scale"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        load_known([edited(tmp_path, old, new)])


def test_each_built_in_diagnosis_is_one_that_the_suite_can_make():
    texts = {text for entry in BUILT_IN_FINDINGS for text in entry.diagnosis}
    assert {text for text in texts if not text.startswith(f"{WRONG_DTYPE.text} of `")} <= set(switches_by_text())


def test_an_entry_that_names_a_transformer_takes_the_faults_of_its_rules():
    entry = replace(BUILT_IN_FINDINGS[0], by=("Level1_RuleBasedTransformer",), crash=True, stage="")
    passes = ("Level1_RuleBasedTransformer", "DivMulFusion", "ClipQuantRewrite", "")
    assert [entry.shows(Cause("crash", "SIGSEGV", by=name)) for name in passes] == [True, True, False, False]
