"""Each op's rules of validity let every valid case through, and nothing that its formula cannot take."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest

from backends.oracle.driver.catalog import VALIDITY
from backends.oracle.driver.validation import validate
from benchmarks.invalid import survey
from conformance.case_folders import valid_cases
from conformance.known.load import BUILT_IN
from generators.case import Case, Input
from generators.drawing import draw_cases
from generators.errors import Invalid
from generators.folder import read_cases
from generators.ops import GENERATORS
from generators.recipes import input_sets
from tests.reports.support import ROOT

every_op = pytest.mark.parametrize("op", GENERATORS)


@every_op
def test_every_generated_case_is_valid(op):
    assert op in VALIDITY
    for drawn in draw_cases(op, 0, 80, start=160):
        for case in input_sets(*drawn):
            validate(case)


@every_op
def test_a_changed_case_is_invalid_or_makes_sense(op):
    found = list(islice(survey(op, 0, 4, None), 400))
    assert [(change, message) for change, standing, message, _ in found if standing == "stumbles"] == []


def test_the_stored_cases_are_valid():
    for folder in (*BUILT_IN.glob("*/witnesses"), ROOT / "tests/cases", ROOT / "tests/backends/past"):
        for path in folder.iterdir():
            for case in read_cases(path):
                validate(case)


def test_other_peoples_valid_cases_are_valid(shared):
    invalid = {}
    for path in (*shared.glob("vectors/*/"), *shared.glob("peer-tests/valid/*/")):
        try:
            for case in read_cases(path):
                validate(case)
        except Invalid as error:
            invalid[path.name] = str(error)
    assert invalid == {}


def bias_gelu(a, b, dtype=np.float32):
    return Case("BiasGelu", {}, (Input("A", np.ones(a, np.float32)), Input("B", np.ones(b, dtype))), ("C",))


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        (bias_gelu((2, 3), 1), "`B` must have the shape [hidden], not [1], with hidden=3"),
        (bias_gelu((), 1), "`A` must have the shape [..., hidden], not []"),
        (bias_gelu(3, 3, np.float16), "`A` and `B` must have one type, and are float32 and float16"),
        (bias_gelu(3, 3, np.int8), "BiasGelu does not take int8 for `B`"),
        (replace(bias_gelu(3, 3), attributes={"alpha": 1}), "BiasGelu has no attribute `alpha`"),
    ],
)
def test_the_broken_rule_is_named(case, rule):
    with pytest.raises(Invalid) as raised:
        validate(case)
    assert str(raised.value) == rule


def test_the_samples_of_invalid_models_are_invalid(shared):
    for folder in (*shared.glob("cases/invalid/*/"), *shared.glob("peer-tests/rejected/*/")):
        with pytest.raises(Invalid):
            valid_cases(folder)
