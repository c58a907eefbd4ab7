"""The oracle against other projects' tests."""

from operator import attrgetter

import pytest

from backends.oracle.driver.validation import checked_evaluation
from generators.errors import Invalid
from generators.folder import read_cases
from tests.published import BY_TOLERANCE, NOT_AT_ALL, PEER_TESTS, REJECTED, SHARED, VECTORS, agreement

pytestmark = pytest.mark.skipif(not SHARED, reason="OPCONFORM_SHARED does not name a folder with published vectors")


def each_of(tests):
    return pytest.mark.parametrize("test", tests, ids=list(map(attrgetter("name"), tests)))


def test_the_folder_has_each_kind():
    assert VECTORS and PEER_TESTS and REJECTED


@each_of(VECTORS)
def test_the_oracle_reproduces_the_vector(test):
    assert agreement(test) == BY_TOLERANCE


@each_of(PEER_TESTS)
def test_the_oracle_agrees_unless_the_peer_test_is_wrong(test):
    """One that is marked as wrong must fail, or the oracle would share its fault."""
    if test.expect == "agrees within the derived bound":
        assert agreement(test) != NOT_AT_ALL
    else:
        assert agreement(test) == (NOT_AT_ALL if test.is_wrong else BY_TOLERANCE)


@each_of(REJECTED)
def test_what_onnx_runtime_rejects_is_invalid(test):
    with pytest.raises(Invalid):
        checked_evaluation(read_cases(test.folder)[0])
