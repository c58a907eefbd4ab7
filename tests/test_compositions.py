import pytest

from conformance.check.describe import describe_node, describe_worst
from tests.compositions import COMPOSITIONS, judge_composition


@pytest.mark.parametrize("op", COMPOSITIONS)
def test_the_oracle_agrees_with_the_composition(op):
    results = judge_composition(op, 40)
    failures = [f"{describe_node(one.case)}: {describe_worst(one.comparison)}" for one in results if one.causes]
    assert not failures
    assert sum(one.verdict == "pass" and not one.loose for one in results) >= 10
