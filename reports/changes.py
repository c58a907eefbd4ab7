"""What has changed between two runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from reports.drift import highest_unmarked_use
from reports.records import Finding, Run
from reports.text import command_line

_GAINS = ("fixed", "support gained", "passes gained", "cell added")
TOLERANCE_REGRESSION = "tolerance regression"


@dataclass(frozen=True)
class GrownError:
    """A case that passed in both runs, with its error in each as a share of its tolerance."""

    case: str  # as OP:SEED:NUMBER; empty for an audit's node
    reading: str
    before: float
    after: float

    @property
    def max_use(self) -> float:
        """The regression stands for as long as the case's error is above this."""
        return highest_unmarked_use(self.before)


@dataclass(frozen=True)
class Change:
    op: str
    backend: str
    change: str
    regression: bool
    detail: str
    numbered: str = ""  # the worst case as OP:SEED:NUMBER, which `replay` draws again
    finding: Finding | None = None  # of the new run
    saved: str = ""  # the folder of another case, relative to the new run's
    spec: str = ""  # the backend, as a command names it anywhere
    size: float = 1.0  # by which a later night tells that it has grown
    grown: tuple[GrownError, ...] = ()  # the case that `numbered` or `saved` stands for comes first

    @property
    def gain(self) -> bool:
        return self.change in _GAINS

    @property
    def folder(self) -> str:
        return self.finding.case if self.finding else self.saved

    @property
    def options(self) -> list[str]:
        """What `replay` needs to fail for as long as the regression stands, where a pass or a refusal would not."""
        if self.change == TOLERANCE_REGRESSION and self.grown and not self.saved:  # a saved case states this itself
            return ["--max-use", f"{self.grown[0].max_use:g}"]
        return ["--strict"] if self.change == "support lost" else []

    def case(self, folder: Path) -> str:
        """What `replay` takes for the worst case. `folder` is that of the new run."""
        return str(folder / self.folder) if self.folder else self.numbered

    def replay(self, folder: Path) -> str:
        """The command that runs the worst case again. Empty if the change has no case."""
        words = ["opconform", "replay", self.case(folder), "--backend", self.spec or self.backend, *self.options]
        return command_line(words) if self.case(folder) else ""

    def as_json(self, folder: Path) -> dict[str, Any]:
        plain = {key: getattr(self, key) for key in ("op", "backend", "change", "regression", "detail")}
        return plain | {"case": self.case(folder) or None, "replay": self.replay(folder) or None}


@dataclass
class Diff:
    changes: list[Change] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)  # between the circumstances of the runs

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.regression]


def model_name(run: Run) -> str:
    return Path(str(run.settings.get("model", "")).replace("\\", "/")).name


def model_changes(old: Run, new: Run, names: Mapping[str, str]) -> Iterator[Change]:
    """How the verdicts on a whole model have changed. `names` has the old name of each backend."""
    before = {one.backend: one for one in old.comparisons}
    for now in new.comparisons:
        was = before.get(names.get(now.backend, ""))
        fresh = [node for node in now.nodes if not was or all(node.name != one.name for one in was.nodes)]
        if now.verdict == "agrees":
            if was and was.verdict != "agrees":
                yield Change(model_name(new), now.backend, "fixed", False, "the model agrees again")
        elif not was or was.verdict != now.verdict or fresh:
            detail = next((f"{node.name}: {node.cause}" for node in fresh), "; ".join(now.notes))
            case, size = fresh[0].case if fresh else "", max(len(now.nodes), 1)
            yield Change(model_name(new), now.backend, f"model {now.verdict}", True, detail, saved=case, size=size)
