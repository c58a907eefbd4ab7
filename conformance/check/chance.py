"""Experiments on an intermittent fault, such as a race, where a single right run does not show that a change helps."""

from collections.abc import Callable

from conformance.check.causes import FLAKY, STALE, UNSTABLE

COMES_AND_GOES = FLAKY, UNSTABLE, STALE
# A change that does nothing is taken for a cure in at most one of 2**10 experiments, however rare the fault is.
_TIMES_SHOWN = 10
_MOST_TRIES = 30  # runs in which the fault has to show once more, or it is too rare


class TooRare(Exception):
    """The fault does not come often enough for an experiment."""


def is_a_cure(is_right_with_it: Callable[[], bool], is_right_without: Callable[[], bool]) -> bool:
    """Whether a change removes an intermittent fault.

    Runs with and without the change take turns. Every run with the change must be right, until the runs without it have
    failed `_TIMES_SHOWN` times.
    """
    for _ in range(_TIMES_SHOWN):
        for _ in range(_MOST_TRIES):
            if not is_right_with_it():
                return False
            if not is_right_without():
                break
        else:
            raise TooRare
    return True
