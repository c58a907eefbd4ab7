"""Valid models that today's runtimes get wrong, each stored with the right outputs."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from backends.cpu import processor
from backends.oracle.core.quantization import FLOAT_ACTIVATIONS
from backends.oracle.driver.evaluation import evaluate
from backends.process import Backend
from conformance.check.isolate import check_alone
from generators.folder import read_cases, read_outputs

every_case = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).with_name("cases").iterdir()), ids=lambda f: f.name
)
# OpenVINO raises an error for this one, except on a stream of one thread, where its `about.json` was measured.
SILENT_ON_A_STREAM = "GroupQueryAttention-static-growing-cache"


def about(folder):
    return json.loads((folder / "about.json").read_text(encoding="utf-8"))


@every_case
def test_the_oracle_gives_the_right_values(folder):
    (case,), (stored,) = read_cases(folder), read_outputs(folder)
    for ours, right in zip(evaluate(case, frozenset([FLOAT_ACTIVATIONS])).outputs, stored, strict=True):
        assert (ours.dtype, ours.value.shape) == (right.dtype, right.shape)
        if right.dtype.kind == "f":
            np.testing.assert_allclose(ours.value, right, rtol=8 * np.finfo(right.dtype).eps, atol=1e-5)
        else:
            np.testing.assert_array_equal(ours.rounded(), right)


@every_case
def test_replay_blames_one_runtime_and_passes_the_other(folder, runtimes):
    facts = about(folder)
    expected = {facts["fails_on"]: {"error", "unsupported"} if facts["how"] == "refused" else {facts["how"]}}
    features = processor()[1]
    if (
        "saturation" in folder.name
        and "u8s8" in folder.name
        and ("avx2" not in features or features & {"avx_vnni", "avx512_vnni"})
    ):
        expected = {facts["fails_on"]: {"pass"}}
    if folder.name == SILENT_ON_A_STREAM:
        expected = {facts["fails_on"]: {"error"}}
    if "passes_on" in facts:
        expected[facts["passes_on"]] = {"pass"}
    for spec, verdicts in expected.items():
        name, version = spec.split("@")
        if runtimes[name].version != version:
            pytest.skip(f"the case is about {spec}")
        assert check_alone(read_cases(folder), runtimes[name]).verdict in verdicts


def test_openvino_loses_the_error_on_a_stream_of_one_thread(runtimes):
    folder = Path(__file__).with_name("cases") / SILENT_ON_A_STREAM
    if about(folder)["fails_on"] != f"openvino@{runtimes['openvino'].version}":
        pytest.skip("the case is about another release")
    spec = runtimes["openvino"].spec
    with Backend(replace(spec, settings={"properties": {"NUM_STREAMS": 1}}), 60) as backend:
        assert check_alone(read_cases(folder), backend).verdict == about(folder)["how"]
