import pytest

from conformance.check.describe import describe_node, describe_worst
from generators.conditions import from_text
from tests.compositions import COMPOSITIONS, judge_composition
from tests.evidence import is_telling

RARE_METRICS = """braycurtis canberra chebyshev cityblock correlation cosine dice hamming jaccard jensenshannon
kulsinski mahalanobis matching minkowski rogerstanimoto russellrao seuclidean sokalmichener sokalsneath yule"""


@pytest.mark.parametrize("op", COMPOSITIONS)
def test_the_oracle_agrees_with_the_composition(op):
    results = judge_composition(op, 40)
    failures = [f"{describe_node(one.case)}: {describe_worst(one.comparison)}" for one in results if one.causes]
    assert not failures
    assert sum(map(is_telling, results)) >= 25


@pytest.mark.parametrize(
    ("op", "condition"),
    [
        *(("CDist", f"metric={metric}") for metric in RARE_METRICS.split()),
        *(("CausalConvWithState", f"ndim={ndim}") for ndim in (2, 3)),
    ],
)
def test_so_it_does_on_rare_forms_that_no_kernel_has(op, condition):
    results = judge_composition(op, 8, where=(from_text(condition),))
    assert not [f"{describe_node(one.case)}: {describe_worst(one.comparison)}" for one in results if one.causes]
    assert sum(map(is_telling, results)) >= 5
