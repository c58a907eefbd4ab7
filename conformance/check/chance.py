"""Experiments on a fault that comes and goes, such as a race. One right run shows nothing there."""

from collections.abc import Callable

from conformance.check.causes import FLAKY, STALE, UNSTABLE

COMES_AND_GOES = FLAKY, UNSTABLE, STALE
# A change that does nothing is taken for a cure in at most one of 2**10 experiments, however rare the fault is.
_TIMES_SHOWN = 10
_MOST_TRIES = 30  # for the fault to show once more


class TooRare(Exception):
    """The fault does not come often enough for an experiment."""


def is_a_cure(is_right_with_it: Callable[[], bool], is_right_without: Callable[[], bool]) -> bool:
    """Whether every run with a change is right, for as long as it takes the fault to show ten times without it."""
    for _ in range(_TIMES_SHOWN):
        for _ in range(_MOST_TRIES):
            if not is_right_with_it():
                return False
            if not is_right_without():
                break
        else:
            raise TooRare
    return True
