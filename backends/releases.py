"""The releases between two backends, and the search for those at which a verdict changes."""

import re
from collections.abc import Callable, Iterator, Sequence

from packaging.version import InvalidVersion, Version

from backends.kinds import KINDS
from backends.listed import release_under_test
from backends.process import version_of
from backends.specs import resolve
from generators.errors import InputError


def releases_between(one: str, other: str) -> list[str]:
    """SPECs from the older to the newer, both included. A name without a release stands for its own version."""
    (kind, first), (other_kind, second) = _release_of(one), _release_of(other)
    if kind != other_kind:
        raise InputError(f"{one} and {other} are not releases of one runtime; name two that differ only after the @")
    if first == second:
        raise InputError(f"{one} and {other} are the same release, so there is nothing between them to search")
    (oldest, older), (newest, newer) = sorted([(first, one), (second, other)])
    between = KINDS[kind].list_releases(KINDS[kind].package, str(oldest), str(newest))
    return [older, *(f"{kind}@{release}" for release in between), newer]


def _release_of(name: str) -> tuple[str, Version]:
    spec = resolve(name)
    kind, _, release = name.partition("@")
    if kind not in KINDS or not KINDS[kind].package:
        raise InputError(f"{name} has no releases to search; name a published release, such as ort@1.26.0")
    if not release:
        version = version_of(spec)
        # A tool also names the runtime that follows it, and an emulated runtime its processor.
        release = str(release_under_test(spec, version)) if KINDS[kind].is_plugin else re.split(", | with ", version)[0]
    try:
        return kind, Version(release)
    except InvalidVersion:
        raise InputError(f"{name}: {release} is not a version number") from None


def changes(releases: Sequence[str], verdict_of: Callable[[str], str | None]) -> Iterator[tuple[str, str]]:
    """Each (last before, first after) that halving finds, oldest first.

    `verdict_of` gives None for a release that cannot tell, which is stepped over. It is asked repeatedly.
    """
    older = next((index for index, each in enumerate(releases) if verdict_of(each)), None)
    if older is None:
        return
    newer = next(index for index in reversed(range(len(releases))) if verdict_of(releases[index]))
    if verdict_of(releases[older]) == verdict_of(releases[newer]):
        return
    from_the_middle = sorted(range(older + 1, newer), key=lambda index: abs(2 * index - older - newer))
    middle = next((index for index in from_the_middle if verdict_of(releases[index])), None)
    if middle is None:
        yield releases[older], releases[newer]
    else:
        yield from changes(releases[older : middle + 1], verdict_of)
        yield from changes(releases[middle : newer + 1], verdict_of)
