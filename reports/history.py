"""Several runs, reduced to what trends need, so that a year of them fits in little memory."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, date, datetime
from functools import cached_property, lru_cache
from pathlib import Path

from reports.changes import Change, Diff
from reports.circumstances import differences
from reports.diff import diff, news
from reports.lineage import by_cell, pair_backends, pair_findings
from reports.records import BackendInfo, Finding, Run
from reports.store import ResultsError, folder_of, read_run


@dataclass(frozen=True, slots=True)
class Point:
    """How one op did on one backend in one run."""

    state: str
    worst_use: float | None


@dataclass
class Night:
    """One run of a history."""

    place: Path
    label: str  # the date of a nightly job's run, and otherwise the time at which it started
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


def _label(place: Path, started: datetime | None) -> str:
    """The nightly job keeps each run in `history/DATE`, and may have begun it on another day."""
    folder = folder_of(place).resolve()
    with suppress(ValueError):
        if folder.parents[1:] and folder.parents[1].name == "history":
            return str(date.fromisoformat(folder.parent.name))
    return f"{started:%Y-%m-%d %H:%M} UTC" if started else folder.name


def _night(place: Path, run: Run) -> Night:
    started = _moment(run.started)
    slim = [
        Finding(one.op, one.backend, one.verdict, one.cause, one.known, "", trigger=one.trigger) for one in run.findings
    ]
    return Night(
        place,
        _label(place, started),
        started,
        run.seed,
        run.complete and run.shard is None,
        run.backends,
        {(cell.op, cell.backend): Point(cell.state, cell.worst_use) for cell in run.cells},
        by_cell(slim),
    )


@dataclass
class OpenRegression:
    """A regression that has been neither mended nor accepted."""

    changes: list[Change]  # of one kind and on one backend, as they are now
    since: Night  # the first that showed it
    release: str  # that the backend had then
    against: Night | None  # the one that it is measured against
    previous: Night | None  # the last one before `since`
    alarm: Night  # on which it came, or last grew
    seen: Night  # the last that showed it. A night on another processor may not
    alarming_size: float = 0.0

    @property
    def size(self) -> float:
        return sum(change.size for change in self.changes)

    @property
    def origin(self) -> str:
        against = f", against {self.against.label}" if self.against else ""
        release = f", with {self.release}" if self.release else ""
        grown = "" if self.alarm is self.since else f"; it last grew on {self.alarm.label}"
        return f"since {self.since.label}{release}{against}{grown}"


@dataclass(frozen=True)
class OtherRun:
    """Another run of the same night, such as that of the fusions, which has a report of its own."""

    title: str
    address: str
    headline: str
    regressions: int


@dataclass
class History:
    run: Run  # the newest
    nights: list[Night]  # oldest first, up to the newest
    diff: Diff
    baseline: Night | None = None  # what the diff is against
    open: list[OpenRegression] = field(default_factory=list)  # where the nightly job has followed them
    acceptances: list[str] = field(default_factory=list)
    other_runs: list[OtherRun] = field(default_factory=list)

    @property
    def regressions(self) -> list[OpenRegression]:
        """All that is wrong: what the nightly job has followed, or else what the diff shows."""
        if self.open:
            return sorted(self.open, key=lambda one: not self.is_alarm(one))
        groups: dict[object, list[Change]] = {}
        for number, change in enumerate(self.diff.regressions):
            # A run on its own counts new findings with one cause as one.
            cause = change.finding.shared if change.finding and not self.baseline else ""
            groups.setdefault((change.backend, cause or number), []).append(change)
        now, before = self.nights[-1], self.baseline
        return [
            OpenRegression(changes, now, now.version(changes[0].backend), before, before, now, now)
            for changes in groups.values()
        ]

    def is_alarm(self, regression: OpenRegression) -> bool:
        """Whether the regression came or grew in the newest run."""
        return regression.alarm is self.nights[-1]

    def causes(self, regression: OpenRegression) -> list[str]:
        """What changed for the regression's backend on the night on which it came. That is where its cause lies."""
        return self.differences(regression.previous, regression.since, regression.changes[0].backend)

    def differences(self, old: Night | None, new: Night, backend: str) -> list[str]:
        """What differs between two nights, apart from their results and from the other backends."""
        if old is None:
            return []
        return differences(self._run_of(old.place), self._run_of(new.place), new.names.get(backend, backend))

    @cached_property
    def _run_of(self) -> Callable[[Path], Run]:
        return lru_cache(maxsize=8)(read_run)

    def raise_alarms(self) -> None:
        """Replace the diff's regressions by those that came or grew tonight, whichever night they are held against."""
        alarms = [change for one in self.open if self.is_alarm(one) for change in one.changes]
        cells = {(change.op, change.backend) for change in alarms}
        others = (change for change in self.diff.changes if not change.regression)
        rest = [one for one in others if one.change != "drift" or (one.op, one.backend) not in cells]
        self.diff.changes = [*alarms, *rest]

    @property
    def folder(self) -> Path:
        return folder_of(self.nights[-1].place)

    def sightings(self) -> dict[int, list[Night]]:
        """The runs in which each of the newest run's findings shows, by the finding's `id`."""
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
    """Turn the garbage collector off. Records have no cycles, and it would walk all the nights again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_without_cycle_collection()
def read_history(places: Sequence[Path], unreadable: list[str] | None = None) -> History:
    """Read runs in the order in which they started. Given the list `unreadable`, bad runs go there and are skipped."""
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
