"""Follows regressions through a history of nights with one seed, from the night that brings one to its end.

Each cell is compared with its last night and with its baseline, so an error cannot creep up on it in small steps.
All of it follows from the runs and the acceptances, so a night can be run again, and a history needs no upgrade.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeAlias

import msgspec

from reports.changes import Change, model_name
from reports.diff import diff, news, processor_of
from reports.history import History, Night, OpenRegression
from reports.lineage import by_cell
from reports.records import Run
from reports.store import ResultsError, read_run, write_atomically

ACCEPTED, FORMAT = "accepted.json", 1
_GROWTH = 1.25  # beyond its size at the last alarm
_OF_ERRORS = ("tolerance regression", "reading changed")

Key: TypeAlias = tuple[str, str]  # an op or a model, and a backend


@dataclass(frozen=True)
class Acceptance:
    night: str  # its folder's name. That night becomes the baseline
    ops: list[str]  # empty for all
    why: str


@dataclass
class _File:
    format: int
    accepted: list[Acceptance]


def read_acceptances(history: Path) -> list[Acceptance]:
    path = history / ACCEPTED
    try:
        found = msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=_File)
    except FileNotFoundError:
        return []
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ResultsError(f"cannot read {path}: {error}") from None
    if found.format != FORMAT:
        raise ResultsError(f"{path} has format {found.format}, which needs a newer opconform")
    return found.accepted


def accept(history: Path, acceptance: Acceptance) -> None:
    content = msgspec.json.encode(_File(FORMAT, [*read_acceptances(history), acceptance]))
    write_atomically(history / ACCEPTED, msgspec.json.format(content) + b"\n")


@dataclass(frozen=True)
class _Part:
    """One cell of one night, as a run of its own."""

    night: Night
    run: Run

    @property
    def processor(self) -> str:
        return processor_of(self.run, next(iter(self.run.cells), None))

    def is_like(self, other: "_Part") -> bool:
        mine, theirs = ((one.run.cells, one.run.findings, one.run.comparisons) for one in (self, other))
        return mine == theirs

    def has_errors_like(self, other: "_Part") -> bool:
        """Under other cases or bounds, errors cannot be compared."""
        facts = [([cell.digest for cell in one.run.cells], one.run.versions.get("bounds")) for one in (self, other)]
        return facts[0] == facts[1]

    def regressions(self, before: "_Part | None") -> list[Change]:
        return (diff(before.run, self.run) if before else news(self.run)).regressions


def _parts(night: Night, run: Run, known: Iterable[Key]) -> dict[Key, _Part]:
    """By the newest run's names for the backends. A cell that has vanished is an empty run."""
    newest, findings = {own: name for name, own in night.names.items()}, by_cell(run.findings)
    empty = replace(run, cells=[], findings=[], comparisons=[], settings={"model": run.settings.get("model")})
    runs = dict.fromkeys(known if night.whole else (), empty)
    for cell in run.cells:
        own = findings.get((cell.op, cell.backend), [])
        runs[cell.op, newest.get(cell.backend, cell.backend)] = replace(empty, cells=[cell], findings=own)
    for one in run.comparisons:
        runs[model_name(run), newest.get(one.backend, one.backend)] = replace(empty, comparisons=[one])
    return {key: _Part(night, part) for key, part in runs.items()}


@dataclass
class _Watch:
    """One cell over the nights. Each processor has a baseline of its own."""

    last: _Part | None = None
    baselines: dict[str, _Part] = field(default_factory=dict)
    open: dict[str, tuple[OpenRegression, _Part | None]] = field(default_factory=dict)  # by kind, with its `before`

    def see(self, part: _Part, backend: str) -> None:
        night, last = part.night, self.last
        if last and part.is_like(last) and part.processor == last.processor:
            self.last = part
            return
        for kind, (one, before) in list(self.open.items()):
            if (
                before
                and kind in _OF_ERRORS
                and not (part.has_errors_like(before) and part.processor == before.processor)
            ):
                continue  # nothing shows that it is mended
            one.changes = [change for change in part.regressions(before) if change.change == kind]
            if not one.changes:
                del self.open[kind]
            elif one.size > _GROWTH * one.alarming_size:
                one.alarm, one.alarming_size = night, one.size
        baseline = self.baselines.get(part.processor)
        for before in [baseline, last] if baseline and last else [last]:
            changes = part.regressions(before)
            for kind in dict.fromkeys(change.change for change in changes):
                if kind not in self.open:
                    alike = [change for change in changes if change.change == kind]
                    one = OpenRegression(alike, night, night.version(backend), before.night if before else None, night)
                    one.alarming_size, self.open[kind] = one.size, (one, before)
                elif before is last:
                    self.open[kind][0].alarm = night
        if (
            night.whole
            and (part.run.cells or part.run.comparisons)
            and not (baseline and part.has_errors_like(baseline))
        ):
            self.baselines[part.processor] = part
        self.last = part

    def accept(self) -> None:
        self.open.clear()
        self.baselines = {self.last.processor: self.last} if self.last else {}


def follow(history: History, acceptances: Sequence[Acceptance]) -> set[Path]:
    """Gives the history its open regressions, and tonight's alarms as its diff's. Returns the runs still needed."""
    watches: dict[Key, _Watch] = {}
    for night in (night for night in history.nights if night.seed == history.run.seed):
        run = history.run if night is history.nights[-1] else read_run(night.place)
        for key, part in _parts(night, run, list(watches)).items():
            watches.setdefault(key, _Watch()).see(part, key[1])
        for acceptance in (one for one in acceptances if one.night == night.place.parent.name):
            for watch in (watch for (op, _), watch in watches.items() if op in (acceptance.ops or [op])):
                watch.accept()
    history.open = [one for watch in watches.values() for one, _ in watch.open.values()]
    history.acceptances = [f"{one.night}, {', '.join(one.ops) or 'all'}: {one.why}" for one in acceptances]
    parts = [part for watch in watches.values() for part in (*watch.baselines.values(), watch.last) if part]
    return {part.night.place for part in parts} | {one.against.place for one in history.open if one.against}
