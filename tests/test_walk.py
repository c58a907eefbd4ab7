"""The walk through a pattern's single mutations, and the pairs after it."""

import zlib
from dataclasses import replace

import onnx
import pytest

from conformance.cli import main
from conformance.known.load import load_known
from generators.drawing import draw_graphs, draw_named, fingerprint
from generators.graphs.mutations import KINDS, applied
from generators.graphs.patterns import PATTERNS
from generators.graphs.walk import covered, forms_of, walk
from generators.trait_values import graph_traits
from generators.traits import traits
from reports.records import installed_version
from tests.command import opconform, results


def mutations(case):
    return [(kind, case.labels[kind], case.labels.get(f"{kind}.how", "")) for kind in KINDS if kind in case.labels]


@pytest.mark.parametrize("op", ["DivMul", "QLinearSigmoid"])
def test_each_valid_mutation_comes_once_before_any_pair(op):
    steps = walk(op, 5)
    cases = [case for _, case in draw_graphs(op, 5, len(steps) + 20)]
    walked, later = cases[: len(steps)], cases[len(steps) :]
    assert [mutations(case) for case in walked] == [
        [(one.kind, one.where, one.how)] if one.kind else [] for one in steps
    ]
    mutated = [sorted(case.labels.items()) for case in walked if mutations(case)]
    assert len(set(map(tuple, mutated))) == len(mutated) == covered(op, 5, len(steps))[0] == covered(op, 5, 0)[1]
    for _, _, sketch in forms_of(op):
        for name, kind in KINDS.items():
            valid = {(name, one.where, one.how) for one in kind.changes(sketch) if applied(sketch, name, one)}
            assert valid <= {(step.kind, step.where, step.how) for step in steps}
    assert sum(len(mutations(case)) > 1 for case in later) >= 15
    for case in cases:
        onnx.checker.check_model(case.proto, full_check=True)


def test_a_short_run_changes_each_constant_before_it_changes_one_again():
    places = [step.where for step in walk("Gelu", 0) if step.kind == "constant" and not step.picks]
    assert set(places[:3]) == {"Div.1", "Add.1", "Mul#2.1"}
    assert len({step.kind for step in walk("Gelu", 0)[:50]}) >= 10


def test_a_seed_settles_each_graph_and_its_name_replays_it():
    last = len(walk("NotWhere", 3)) + 2
    drawn = list(draw_graphs("NotWhere", 3, last + 1))
    for number in (0, 7, last):
        recipe, case = draw_named("NotWhere", 3, f"graph{number}")
        assert (recipe.name, case.model) == (drawn[number][0].name, drawn[number][1].model)
        assert fingerprint(case) == fingerprint(drawn[number][1])
    assert walk("NotWhere", 3) != walk("NotWhere", 4)
    assert main(["replay", f"NotWhere:3:graph{last}", "--backend=ort"]) == 0


def test_a_version_keeps_its_graphs():
    """Their names are stored. If this fails, raise the version in pyproject.toml, and then put the new digest here."""
    sample = "Gelu", "QGemm", "TransposedMove"  # walking through all patterns would take too long
    drawn = [(recipe.seed, case.labels) for op in sample for recipe, case in draw_graphs(op, 0, 10, start=45)]
    drawn += [(len(sketch.nodes), sketch.labels) for op in PATTERNS for _, _, sketch in forms_of(op)]
    assert (installed_version("opconform"), zlib.crc32(repr(drawn).encode())) == ("0.5.0", 2220868320)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--op=DivMul"], "DivMul is a fusion pattern and not an op, so it needs --suite fusions"),
        (["run", "--suite=fusions", "--op=DivMull"], "did you mean DivMul"),
        (["replay", "DivMul:0:3"], "its cases have names such as DivMul:0:graph0"),
    ],
)
def test_a_pattern_is_not_taken_for_an_op(arguments, message, tmp_path):
    done = opconform(*arguments, "--backend=ort", cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr


def test_shards_merge_and_show_the_share_that_was_tried(tmp_path):
    run = "run", "--suite=fusions", "--op=NotWhere", "--op=Gelu", "--backend=ort-default", "--examples=20", "-n0"
    said = [opconform(*run, f"--shard={n}/2", f"--out={n}", cwd=tmp_path).stdout for n in (1, 2)]
    assert opconform("merge", "1", "2", "--out=whole", cwd=tmp_path).returncode == 0
    page = (tmp_path / "whole/index.html").read_text(encoding="utf-8")
    for cell, summary in zip(results(tmp_path / "whole")["cells"], said, strict=True):
        tried = sum(bool(mutations(case)) for _, case in draw_graphs(cell["op"], 0, 20))
        total = sum(bool(step.kind) for step in walk(cell["op"], 0))
        assert cell["near_misses"] == {"tried": tried, "total": total} and 0 < tried < total
        words = f"{tried} of {total} near misses ({100 * tried // total}%)"
        assert f"tried {words}" in summary and words in page


@pytest.mark.parametrize("op", ["Attention", "DistilBertAttention", "MultiHeadAttention", "GroupQueryAttention"])
def test_masks_are_padded_on_either_side(op):
    masks = (one.leaves["attention_mask"].value for _, _, one in forms_of(op) if "attention_mask" in one.leaves)
    assert {(mask[0, 0], mask[0, -1]) for mask in masks} == {(1, 0), (0, 1), (1, 1)}


@pytest.mark.parametrize("op", [op for op, one in PATTERNS.items() if one.variant_of])
def test_a_known_finding_of_a_pattern_holds_for_its_variants_and_not_the_other_way(op):
    base, entry = PATTERNS[op].variant_of, next(one for one in load_known() if one.suite == "fusions")
    assert replace(entry, op=(base,)).is_about(op) and not replace(entry, op=(op,)).is_about(base)
    assert not replace(entry, op=(base,), suite="ops").is_about(op)


def test_the_traits_that_stored_known_findings_may_name_stay():
    released = {"Gelu": "halves first", "BiasGelu": "halves first", "FastGelu": "has Pow", "MatMulNBits": "biased"}
    assert all(trait in graph_traits([op]) for op, trait in released.items())


def test_an_empty_initializer_is_told_from_an_empty_input():
    cases = [case for _, case in draw_graphs("DivMul", 0, len(walk("DivMul", 0))) if "emptied" in case.labels]
    told = {case.labels["emptied"]: (traits(case)["empty"], traits(case)["empty initializer"]) for case in cases}
    assert (told["one constant"], told["all tensors"]) == (("yes", "yes"), ("yes", "no"))


def test_a_contrib_node_keeps_the_operands_that_it_was_written_with():
    _, _, sketch = forms_of("FusedMatMulNeighbours")[0]
    valid = {one.how for one in KINDS["type"].changes(sketch) if applied(sketch, "type", one)}
    orders = [one for one in KINDS["axis"].changes(sketch) if applied(sketch, "axis", one)]
    assert not valid and orders
