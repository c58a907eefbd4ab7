"""The config of a reduced build, and runs that hold a backend to it."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.ops_config import Entry, read_ops_config
from conformance.run.reduced_build import covered_ops, promised_cases
from generators.errors import InputError
from generators.ops import GENERATORS
from reports.store import read_run
from tests.command import opconform

ROOT = Path(__file__).parents[1]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "ops.config"

    def read(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return read_ops_config(path)

    return read


types = st.sets(st.sampled_from(["float", "MLFloat16", "int8_t", "std::string"]), min_size=1)
limits = st.dictionaries(st.tuples(st.sampled_from(["inputs", "outputs"]), st.integers(0, 3)), types, max_size=3)
ops = st.lists(st.tuples(st.sampled_from(["Gelu", "Cast", "Op_2"]), limits), min_size=1, max_size=3)
lines = st.tuples(st.sampled_from(["ai.onnx", "com.microsoft"]), st.lists(st.integers(1, 25), min_size=1), ops)


def written(op, limits, space):
    document = {}
    for (side, position), names in limits.items():
        document.setdefault(side, {})[position] = sorted(names)
    return op + (space + json.dumps(document) if document else "")


@seeded
@given(
    st.lists(lines, max_size=4),
    st.sampled_from(["", " ", "\t "]),
    st.sampled_from(["", ","]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n  # a; comment, ü\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_config_reads_the_same_however_it_is_saved(read, lines, space, trailing, newline, encoding):
    comma, semicolon = f"{space},{space}", f"{space};{space}"
    text = newline.join(
        space
        + semicolon.join([domain, comma.join(map(str, opsets)), comma.join(written(*op, space) for op in ops)])
        + trailing
        + space
        for domain, opsets, ops in lines
    )
    assert read(text, encoding).entries == [
        Entry("" if domain == "ai.onnx" else domain, opset, op, limits)
        for domain, opsets, ops in lines
        for op, limits in ops
        for opset in opsets
    ]


@seeded
@given(
    st.lists(st.sampled_from([*';,{}[]":# !\n1x\0²', "ai.onnx;1;", '{"inputs":', '{"0":', "!globally_allowed_types"]))
)
def test_any_text_is_read_or_refused_with_its_line(read, pieces):
    try:
        assert all(entry.op.isidentifier() for entry in read("".join(pieces)).entries)
    except InputError as error:
        assert ", line " in str(error)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("com.microsoft;Gelu", "expected `domain;opset"),
        ("com.microsoft;one;Gelu", "whole numbers"),
        ("com.microsoft;1;Gelu # why", "a line of its own"),
        ("com.microsoft;1;Gelu BiasGelu", "expected a comma"),
        ('com.microsoft;1;Gelu{"inputs": ', "not JSON"),
        ('com.microsoft;1;Gelu{"inputs": {"0": ["flaot"]}}', "did you mean float"),
        ("!globaly_allowed_types;float", "expected `!globally"),
    ],
)
def test_a_mistake_has_its_line(read, line, message):
    with pytest.raises(InputError, match=f"line 3: .*{message}"):
        read(f"# first\r\nai.onnx;13;Cast\r\n{line}")


def test_the_directives(read):
    assert covered_ops(read("")) == []
    every_op = covered_ops(read("!no_ops_specified_means_all_ops_are_required"))
    assert set(GENERATORS) - set(every_op) == {"Add", "Cast", "Gather", "Shape"}
    config = read("!no_ops_specified_means_all_ops_are_required\n!globally_allowed_types;double\ncom.microsoft;1;Gelu")
    assert covered_ops(config) == ["Gelu"]
    assert [case["X"].dtype for _, case in promised_cases(config, "Gelu", 0, 5)] == ["float64"] * 5


def test_a_missing_kernel_is_a_failure_only_where_the_build_promised_it(tmp_path):
    source = (ROOT / "backends/adapters/ort.py").read_text(encoding="utf-8")
    reduced = """
def load(model, load=load):
    if b"DynamicQuantizeMatMul" in model:
        raise NotImplementedError("Could not find an implementation for DynamicQuantizeMatMul(1)")
    return load(model)
"""
    (tmp_path / "reduced.py").write_text(source + reduced, encoding="utf-8")
    (tmp_path / "ops.config").write_text(
        'ai.onnx;14;Relu\ncom.microsoft;1;BiasGelu,DynamicQuantizeMatMul,Novelty,Gelu{"inputs": {"0": ["float"]}}'
    )
    done = opconform("run", "-n0", "--ops-config=ops.config", "--backend=reduced.py", "--examples=20", cwd=tmp_path)
    run = read_run(tmp_path / "opconform-out")
    assert done.returncode == 1
    assert "does not cover: com.microsoft::Novelty, Relu" in done.stdout
    assert [(finding.op, finding.verdict) for finding in run.findings] == [("DynamicQuantizeMatMul", "error")]
    bias_gelu, _, gelu = run.cells
    assert bias_gelu.unsupported > 0  # float64, which a full build lacks too
    assert (gelu.passes, gelu.inconclusive) == (19, 1)  # one is of a single -inf
