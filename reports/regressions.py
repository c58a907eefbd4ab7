"""Follows regressions through a history of nights, from the night that brings one to its end.

Each op on each backend is compared with its last night and with its baseline, so no error creeps up in small steps.
All of it follows from the runs and the acceptances, so a night can be run again, and a history needs no upgrade.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec

from reports.changes import TOLERANCE_REGRESSION, Change, model_name
from reports.diff import diff, news, processor_of
from reports.history import History, Night, OpenRegression
from reports.lineage import by_cell, symptom_of
from reports.records import FLAKY, Run
from reports.store import ResultsError, read_run, write_atomically

ACCEPTED, FORMAT = "accepted.json", 1
_GROWTH = 1.25  # an open regression raises the alarm again once it is this much larger than at its last alarm
_OF_ERRORS = (TOLERANCE_REGRESSION, "reading changed")

Key: TypeAlias = tuple[str, str]  # an op or a model, and a backend


class Kind(NamedTuple):
    """What makes the regressions of two nights the same one."""

    change: str
    symptom: str = ""  # only a fault has one

    @property
    def is_fault(self) -> bool:
        return bool(self.symptom)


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
        """Whether the errors can be compared, which needs the same cases and the same tolerances."""
        facts = [([cell.digest for cell in one.run.cells], one.run.versions.get("bounds")) for one in (self, other)]
        return facts[0] == facts[1]

    def regressions(self, before: "_Part") -> list[Change]:
        return diff(before.run, self.run).regressions

    @cached_property
    def faults(self) -> dict[Kind, list[Change]]:
        """What is wrong whatever came before: new findings, and a model that does not agree."""
        return _by_kind(news(self.run).regressions, _kind_of_fault)


def _kind_of_fault(change: Change) -> Kind:
    return Kind(change.change, symptom_of(change.finding) if change.finding else "the model")


def _by_kind(changes: Iterable[Change], kind_of: Callable[[Change], Kind]) -> dict[Kind, list[Change]]:
    grouped: dict[Kind, list[Change]] = {}
    for change in changes:
        grouped.setdefault(kind_of(change), []).append(change)
    return grouped


def _parts(night: Night, run: Run, known: Iterable[Key]) -> dict[Key, _Part]:
    """Split a night by op and by the newest run's name for the backend. A `known` pair that it lacks is empty."""
    newest, findings = {own: name for name, own in night.names.items()}, by_cell(run.findings)
    empty = replace(run, cells=[], findings=[], comparisons=[], settings={"model": run.settings.get("model")})
    runs = dict.fromkeys(known if night.whole else (), empty)
    for cell in (cell for cell in run.cells if night.whole or any(cell.counts.values())):  # or it was not reached
        own = findings.get((cell.op, cell.backend), [])
        runs[cell.op, newest.get(cell.backend, cell.backend)] = replace(empty, cells=[cell], findings=own)
    for one in run.comparisons:
        runs[model_name(run), newest.get(one.backend, one.backend)] = replace(empty, comparisons=[one])
    return {key: _Part(night, part) for key, part in runs.items()}


@dataclass
class _Open:
    regression: OpenRegression
    # By each processor that has shown it, the night that it is held against. A fault needs none.
    against: dict[str, _Part | None]


@dataclass
class _Watch:
    """One cell over the nights. Runtimes pick their kernels by the processor, so each has a baseline of its own, and
    only one that has shown a regression can show that it is mended.
    """

    backend: str
    same_cases: bool  # or only faults can be followed
    latest: _Part | None = None
    last: dict[str, _Part] = field(default_factory=dict)  # by processor
    baselines: dict[str, _Part] = field(default_factory=dict)
    open: dict[Kind, _Open] = field(default_factory=dict)
    accepted: dict[Kind, set[str]] = field(default_factory=dict)  # faults, with the processors that have shown them
    # By each processor that has not run since an acceptance: its release, and the kinds of change that it accepted.
    awaited: dict[str, tuple[str, set[str]]] = field(default_factory=dict)

    def see(self, part: _Part) -> None:
        latest = self.latest
        if latest and part.processor == latest.processor and part.is_like(latest):
            for one in self.open.values():
                if one.regression.seen is latest.night:
                    one.regression.seen = part.night
        else:
            self._follow_faults(part)
            if self.same_cases:
                self._follow_open_changes(part)
                self._find_changes(part)
        self.latest = self.last[part.processor] = part

    def _show(self, kind: Kind, changes: list[Change], part: _Part, before: _Part | None) -> None:
        """Note that tonight shows the regression, which opens it or may raise its alarm again."""
        night = part.night
        if kind not in self.open:
            last = self.last.get(part.processor, self.latest)
            previous = last.night if last else None
            against, release = before.night if before else previous, night.version(self.backend)
            self.open[kind] = _Open(OpenRegression(changes, night, release, against, previous, night, night), {})
        self.open[kind].against.setdefault(part.processor, before)
        one = self.open[kind].regression
        one.changes, one.seen = changes, night
        if one.size > _GROWTH * one.alarming_size:
            one.alarm, one.alarming_size = night, one.size

    def _follow_faults(self, part: _Part) -> None:
        faults = part.faults
        for kind, one in list(self.open.items()):
            if kind.is_fault and kind not in faults and part.processor in one.against:
                del self.open[kind]
        for kind, processors in list(self.accepted.items()):
            # One that is mended raises the alarm if it comes back. Other cases, or chance, do not show it mended.
            if self.same_cases and kind not in faults and part.processor in processors and FLAKY not in kind.symptom:
                del self.accepted[kind]
        for kind, changes in faults.items():
            if kind in self.accepted:
                self.accepted[kind].add(part.processor)
            else:
                self._show(kind, changes, part, None)

    def _changes(self, part: _Part, before: _Part) -> dict[Kind, list[Change]]:
        """The regressions that are not followed as faults. An accepted fault can still spread."""

        def is_followed_as_a_fault(change: Change) -> bool:
            is_a_fault = _kind_of_fault(change) in part.faults
            return is_a_fault and (_kind_of_fault(change) in self.open or before.processor != part.processor)

        changes = (change for change in part.regressions(before) if not is_followed_as_a_fault(change))
        return _by_kind(changes, lambda change: Kind(change.change))

    def _follow_open_changes(self, part: _Part) -> None:
        for kind, one in list(self.open.items()):
            if (before := one.against.get(part.processor)) is None:
                continue
            if kind.change in _OF_ERRORS and not (part.has_errors_like(before) and part.processor == before.processor):
                continue  # nothing shows that it is mended
            if changes := self._changes(part, before).get(kind):
                self._show(kind, changes, part, before)
            else:
                del self.open[kind]

    def _find_changes(self, part: _Part) -> None:
        baseline, last = self.baselines.get(part.processor), self.last.get(part.processor, self.latest)
        release, accepted = self.awaited.pop(part.processor, ("", set()))
        accepted = accepted if release == part.night.version(self.backend) else set()
        for before in filter(None, [baseline, last]):
            for kind, changes in self._changes(part, before).items():
                if kind.change in accepted:
                    baseline = None
                elif kind not in self.open or part.processor not in self.open[kind].against:
                    self._show(kind, changes, part, before)
                elif before is last:
                    self.open[kind].regression.alarm = part.night
        has_run = bool(part.run.cells or part.run.comparisons)
        if part.night.whole and has_run and not (baseline and part.has_errors_like(baseline)):
            self.baselines[part.processor] = part
        elif baseline is None:
            self.baselines.pop(part.processor, None)

    def accept(self) -> None:
        """Make the latest night the baseline. What is accepted raises no alarm when another processor comes back."""
        if self.latest is None:
            return
        release, kinds = self.latest.night.version(self.backend), {kind.change for kind in self.open}
        for processor in self.last.keys() - {self.latest.processor}:
            self.awaited[processor] = release, kinds | self.awaited.get(processor, ("", set()))[1]
        self.accepted |= {kind: set(one.against) for kind, one in self.open.items() if kind.is_fault}
        self.open.clear()
        self.baselines = dict(self.last)


def follow(history: History, acceptances: Sequence[Acceptance], same_cases: bool = True) -> set[Path]:
    """Gives the history its open regressions. Returns the runs whose outputs are still needed.

    Nights with `same_cases` are those of the newest one's seed. Without, all count, and only their faults.
    """
    watches: dict[Key, _Watch] = {}
    for night in (night for night in history.nights if night.seed == history.run.seed or not same_cases):
        run = history.run if night is history.nights[-1] else read_run(night.place)
        for key, part in _parts(night, run, list(watches)).items():
            watches.setdefault(key, _Watch(key[1], same_cases)).see(part)
        for acceptance in (one for one in acceptances if one.night == night.place.parent.name):
            for watch in (watch for (op, _), watch in watches.items() if op in (acceptance.ops or [op])):
                watch.accept()
    history.open = [one.regression for watch in watches.values() for one in watch.open.values()]
    history.acceptances = [f"{one.night}, {', '.join(one.ops) or 'all'}: {one.why}" for one in acceptances]
    parts = [part for watch in watches.values() for part in (*watch.baselines.values(), *watch.last.values())]
    nights = [*(part.night for part in parts), *(night for one in history.open for night in (one.against, one.seen))]
    return {night.place for night in nights if night}
