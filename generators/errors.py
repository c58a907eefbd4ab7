"""The error for a user's mistake, which the command shows as one line with exit status 2."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """Bad usage or input. The message names the cause and, where it can, the cure."""


class Invalid(InputError):
    """A model or its inputs break a rule of their op, which the message names. That is no runtime's fault."""


def nearest(word: str, candidates: Iterable[str]) -> str:
    """A hint to append to a message about an unknown name; empty if nothing is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word.lower(), by_lower_case, n=1, cutoff=0.5)
    return f"; did you mean {by_lower_case[matches[0]]}?" if matches else ""
