"""Recognises a backend and a finding again in another run."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache

from reports.records import BackendInfo, Finding


def pair_backends(old: Mapping[str, BackendInfo], new: Mapping[str, BackendInfo]) -> dict[str, str]:
    """The old name of each new backend: its own, or else that of the only other release of its runtime."""
    pairs = {name: name for name in new if name in old}
    gone, come = ([name for name in side if name not in pairs] for side in (old, new))
    for name in come:
        before = [other for other in gone if old[other].kind == new[name].kind]
        if len(before) == 1 and sum(new[other].kind == new[name].kind for other in come) == 1:
            pairs[name] = before[0]
    return pairs


@lru_cache(maxsize=4096)
def _gist(verdict: str, cause: str) -> str:
    """A cause without what varies from case to case, or from build to build."""
    if verdict in ("crash", "timeout"):
        return verdict  # the signal and the stage are a matter of luck
    if verdict == "error":
        return re.sub(r"[\[{(][-\d?.,\s]*[\]})]|0x[\da-f]+|-?\d+(\.\d+)?(e[-+]?\d+)?", "#", cause)
    return cause


def symptom_of(finding: Finding) -> str:
    return _gist(finding.verdict, finding.cause)


# The surest sign first. The trigger is learned from the cases, so it can vary while the fault stays.
_SIGNS: list[Callable[[Finding], Hashable]] = [
    lambda finding: finding.known,
    lambda finding: (symptom_of(finding), frozenset(finding.trigger.items())),
    lambda finding: (symptom_of(finding), bool(finding.known)),
    symptom_of,
]


def pair_findings(old: Sequence[Finding], new: Sequence[Finding]) -> dict[int, int]:
    """Maps the position of each new finding of one op and backend to that of the same finding in `old`, if any."""
    pairs: dict[int, int] = {}
    for sign in _SIGNS:
        if len(pairs) == min(len(old), len(new)):
            break
        free: dict[Hashable, list[int]] = {}
        for position, finding in enumerate(old):
            if position not in pairs.values() and (key := sign(finding)):
                free.setdefault(key, []).append(position)
        for position, finding in enumerate(new):
            if position not in pairs and (candidates := free.get(sign(finding))):
                pairs[position] = candidates.pop(0)
    return pairs


def by_cell(findings: Sequence[Finding]) -> dict[tuple[str, str], list[Finding]]:
    grouped: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        grouped.setdefault((finding.op, finding.backend), []).append(finding)
    return grouped
