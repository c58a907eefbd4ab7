"""Several runs, reduced to what trends need, so that a year of them fits in little memory."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from reports.changes import Change, Diff
from reports.diff import diff, news
from reports.lineage import by_cell, pair_backends, pair_findings
from reports.records import BackendInfo, Finding, Run
from reports.store import ResultsError, folder_of, read_run


@dataclass(frozen=True, slots=True)
class Point:
    """One cell in one run."""

    state: str
    worst_use: float | None


@dataclass
class Night:
    place: Path
    label: str
    started: datetime | None
    seed: int
    whole: bool  # neither cut short nor a shard
    backends: dict[str, BackendInfo]
    points: dict[tuple[str, str], Point]
    findings: dict[tuple[str, str], list[Finding]]
    names: dict[str, str] = field(default_factory=dict)  # what it calls the newest run's backends

    def point(self, op: str, backend: str) -> Point | None:
        return self.points.get((op, self.names.get(backend, "")))

    def version(self, backend: str) -> str:
        return self.backends[self.names[backend]].version if backend in self.names else ""


def _moment(text: str) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text)
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        return None


def _night(place: Path, run: Run) -> Night:
    started = _moment(run.started)
    slim = [
        Finding(one.op, one.backend, one.verdict, one.cause, one.known, "", trigger=one.trigger) for one in run.findings
    ]
    return Night(
        place,
        f"{started:%Y-%m-%d %H:%M}" if started else folder_of(place).resolve().name,
        started,
        run.seed,
        run.complete and run.shard is None,
        run.backends,
        {(cell.op, cell.backend): Point(cell.state, cell.worst_use) for cell in run.cells},
        by_cell(slim),
    )


@dataclass
class OpenRegression:
    changes: list[Change]  # of one kind in one cell, as they are now
    since: Night
    release: str  # that the backend had then
    against: Night | None
    alarm: Night  # on which it came, or last grew
    seen: Night  # the last that showed it. A night on another processor may not
    alarming_size: float = 0.0

    @property
    def size(self) -> float:
        return sum(change.size for change in self.changes)

    @property
    def origin(self) -> str:
        against = f", against {self.against.label}" if self.against else ""
        grown = f"; it last grew on {self.alarm.label}" * (self.alarm is not self.since)
        return f"since {self.since.label}{f', with {self.release}' * bool(self.release)}{against}{grown}"


@dataclass
class History:
    run: Run  # the newest
    nights: list[Night]  # oldest first, up to the newest
    diff: Diff
    baseline: Night | None = None  # what the diff is against
    open: list[OpenRegression] = field(default_factory=list)  # where the nightly job has followed them
    acceptances: list[str] = field(default_factory=list)

    def raise_alarms(self) -> None:
        """The diff's regressions become those that came or grew tonight, whichever night they are held against."""
        alarms = [change for one in self.open if one.alarm is self.nights[-1] for change in one.changes]
        cells = {(change.op, change.backend) for change in alarms}
        others = (change for change in self.diff.changes if not change.regression)
        rest = [one for one in others if one.change != "drift" or (one.op, one.backend) not in cells]
        self.diff.changes = [*alarms, *rest]

    @property
    def folder(self) -> Path:
        return folder_of(self.nights[-1].place)

    def sightings(self) -> dict[int, list[Night]]:
        """By the `id` of each of the newest run's findings, the runs that have it."""
        seen: dict[int, list[Night]] = {id(finding): [] for finding in self.run.findings}
        for (op, backend), findings in by_cell(self.run.findings).items():
            for night in self.nights:
                for position in pair_findings(night.findings.get((op, night.names.get(backend, "")), []), findings):
                    seen[id(findings[position])].append(night)
        return seen


def _joined(run: Run, nights: list[Night]) -> History:
    for night in nights:
        night.names = pair_backends(night.backends, run.backends)
    # The latest earlier run that is fit to compare with: first with the same cases, then with all its cells.
    baseline = max(reversed(nights[:-1]), key=lambda night: (night.seed == run.seed, night.whole), default=None)
    return History(run, nights, diff(read_run(baseline.place), run) if baseline else news(run), baseline)


def single_run(run: Run, folder: Path) -> History:
    return _joined(run, [_night(folder, run)])


@contextmanager
def _without_cycle_collection() -> Iterator[None]:
    """Records have no cycles, and the collector would walk all the nights so far again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_cycle_collection()
def read_history(places: Sequence[Path], unreadable: list[str] | None = None) -> History:
    """In the order in which they started, or else as given. With a list for them, bad runs are stepped over."""
    nights = []
    for place in {place.resolve(): place for place in places}.values():
        try:
            nights.append(_night(place, read_run(place)))
        except ResultsError as error:
            if unreadable is None:
                raise
            unreadable.append(str(error))
    if not nights:
        raise ResultsError("no run can be read")
    if all(night.started for night in nights):
        nights.sort(key=lambda night: night.started or datetime.min)
    return _joined(read_run(nights[-1].place), nights)
