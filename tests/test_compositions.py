import pytest

from conformance.describing import describe_node, describe_worst
from tests.compositions import COMPOSITIONS, judge_composition


@pytest.mark.parametrize("op", COMPOSITIONS)
def test_the_oracle_agrees_with_the_composition(op):
    judgements = judge_composition(op, 40)
    failures = [f"{describe_node(one.case)}: {describe_worst(one.attempt)}" for one in judgements if one.causes]
    assert not failures
    assert sum(one.verdict == "pass" and not one.loose for one in judgements) >= 10
