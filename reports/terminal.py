"""The end of a run in the terminal, on one screen however many ops and findings it has."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from reports.records import LACKS, Finding, Lack, Limit, Run, by_cause
from reports.text import counted, one_line, trigger_text

MOST_ROWS = 12  # ops that each get a row of a table
MOST_IN_FULL = 3  # findings, or ops in the run, for which each finding is explained in full
_MOST_FINDINGS, _MOST_LIMITS = 12, 4
_PLACE = re.compile(r" \(in (?!.* \(in ).* of \S+\)$")
_WORD = re.compile(r" [a-z]{2,}(?= )")
_KINDS = {"mismatch": "wrong result", "crash": "crash", "timeout": "timeout", "error": "error"}  # the worst first
_STATES = {
    "pass": "pass",
    "loose": "pass only loosely",
    "unconfirmed": "agree with an unconfirmed oracle",
    "new": "have new findings",
    "known": "have known findings",
    "inconclusive": "are inconclusive",
    "unsupported": "are unsupported",
}


def _clipped(text: str, width: int) -> str:
    text, width = one_line(text), max(width, 20)
    return text if len(text) <= width else text[: width - 3] + "..."


def _clipped_message(text: str, width: int) -> str:
    """The start or the end of a long message, whichever has more words: it ends in its cause, or in a node's dump."""
    text, width = one_line(text), max(width, 20)
    if len(text) > width:
        text = _PLACE.sub("", text)
    if len(text) <= width:
        return text
    start, end = _clipped(text, width), "..." + re.sub(r"^\S{0,15} ", "", text[3 - width :])
    return start if len(_WORD.findall(start)) >= 2 * len(_WORD.findall(end)) else end


def _ops(ops: Sequence[str]) -> str:
    first, *others = dict.fromkeys(ops)
    return f"{first} and {counted(len(others), 'more op')}" if len(others) > 1 else " and ".join([first, *others])


def _on(run: Run, backend: str) -> str:
    return f" on {backend}" if len(run.backends) > 1 else ""


def ops_by_state(run: Run) -> Iterator[str]:
    """A line for each backend that counts its ops by state, where a table would be too long."""
    for name, info in run.backends.items():
        states = Counter(cell.state for cell in run.cells if cell.backend == name)
        said = [f"{states[state]} {words}" for state, words in _STATES.items() if states[state]]
        yield one_line(f"{name} {info.version}".strip() + f": of {counted(states.total(), 'op')}, {', '.join(said)}")


def _finding_line(run: Run, group: Sequence[Finding], width: int) -> str:
    first = group[0]
    head = f"  {_KINDS.get(first.verdict, first.verdict):<13}{_ops([one.op for one in group])}{_on(run, first.backend)}"
    if first.shared.startswith(LACKS):
        head += f", as in any op with {first.shared.removeprefix(LACKS)}"
    elif first.trigger and first.exact_trigger and len(group) == 1:
        head += f" with {_clipped(trigger_text(first.trigger), width // 3)}"
    cause = first.cause.removeprefix(f"{first.verdict} ")
    clipped = _clipped_message if first.verdict == "error" else _clipped
    return f"{head}: {clipped(cause, width - len(head) - 2)}"


def new_findings(run: Run, width: int) -> Iterator[str]:
    """A line for each cause of new findings. Wrong results come first, and then those that most cases show."""
    groups = by_cause(finding for finding in run.findings if not finding.known)
    kinds = [*_KINDS, *(group[0].verdict for group in groups)]
    groups.sort(key=lambda group: (kinds.index(group[0].verdict), -sum(one.count for one in group)))
    if groups:
        yield "New findings, the most serious first:"
    yield from (_finding_line(run, group, width) for group in groups[:_MOST_FINDINGS])
    if rest := Counter(_KINDS.get(group[0].verdict, group[0].verdict) for group in groups[_MOST_FINDINGS:]):
        counts = (counted(count, kind, "es" if kind == "crash" else "s") for kind, count in rest.items())
        yield f"  The report has {', '.join(counts)} more, and each finding's smallest case."


def stated_limits(run: Run, backend: str) -> list[list[tuple[str, Limit]]]:
    """Each limit that the backend's errors state, with the ops that met it. The one with most cases comes first."""
    groups: dict[str, list[tuple[str, Limit]]] = {}
    for cell in (cell for cell in run.cells if cell.backend == backend):
        for limit in (limit for limit in cell.limits if limit.pattern):
            groups.setdefault(limit.pattern, []).append((cell.op, limit))
    return sorted(groups.values(), key=lambda group: -sum(limit.count for _, limit in group))


def lacks_text(lacks: Sequence[Lack]) -> str:
    """Lists missing features, and marks those that end in more than an error. The float8 types are named as one."""
    ends = {"mismatch": " (wrong results)", "crash": " (a crash)", "timeout": " (a timeout)"}
    names = (re.sub(r"^(float8)_.*", r"\1", lack.feature) + ends.get(lack.verdict, "") for lack in lacks)
    return ", ".join(dict.fromkeys(names))


def limits(run: Run, width: int) -> Iterator[str]:
    for name, info in run.backends.items():
        cells = [cell for cell in run.cells if cell.backend == name]
        if info.lacks:
            met = sum(limit.count for cell in cells for limit in cell.limits if limit.lack)
            instead = f". That leaves {counted(met, 'case')} unsupported" if met else ""
            yield one_line(f"{name} does not support these, even in a standard op: {lacks_text(info.lacks)}{instead}")
        if ops := [cell.op for cell in cells if any(limit.trade for limit in cell.new_limits)]:
            yield one_line(f"{name} computes 16-bit models in 16 bits, and needs a wider tolerance in {_ops(ops)}")
        groups = [group for group in stated_limits(run, name) if not all(limit.accepted for _, limit in group)]
        if groups:
            more = f"; the report has {len(groups) - _MOST_LIMITS} more" if len(groups) > _MOST_LIMITS else ""
            yield one_line(f"Limits that {name} states in its errors, which count as unsupported{more}:")
        for group in groups[:_MOST_LIMITS]:
            head = f"  {_ops([op for op, _ in group])}"
            yield f"{head}: {_clipped_message(group[0][1].message, width - len(head) - 2)}"
