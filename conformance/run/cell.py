"""Judges a cell, which is one op on one backend, from drawing its cases to its record and findings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from backends.process import Backend
from conformance.check.describe import describe_node
from conformance.check.verdict import CheckResult
from conformance.findings.build import build_finding
from conformance.known.entries import KnownFinding
from conformance.limits.lacks import features_of
from conformance.run.cell_limits import CellLimits
from conformance.run.cross_backend import Sample
from conformance.run.kept_outputs import KeptOutputs
from conformance.run.snapshots import CellWatch
from conformance.run.tally import Tally
from conformance.triage.classify import Classified, Classifier
from conformance.triage.group import Grouper
from conformance.triage.shared import shared_causes
from conformance.triage.single_fault import likely_alone, shows_it_alone
from conformance.triage.witnesses import Witnessed, Witnesses
from generators.case import Case
from generators.choices import Recipe
from generators.conditions import Conditions, within
from generators.drawing import draw_cases, draw_further
from generators.real import architecture_of, forms_of
from generators.recipes import Drawn, build
from generators.traits import traits
from reports.records import Cell, Finding

# Further cases are drawn if known findings with a trigger excuse more than this share of a cell's cases.
_MOST_EXCUSED = 0.2
_TRIES = 12  # draws for each further case


def _is_avoidable(entry: KnownFinding) -> bool:
    """Whether further cases can be drawn outside the entry's trigger.

    A draft does not count. It must change no case, so that the run from which it was made can be repeated with it.
    """
    return all(entry.traits) and not entry.is_draft


@dataclass
class CellResult:
    cell: Cell
    findings: list[Finding]
    files: dict[str, bytes]  # by path relative to the run's folder
    sample: Sample


class CellJudge:
    def __init__(
        self,
        op: str,
        backend: Backend,
        witnesses: Witnesses | None = None,
        subsets: Sequence[Conditions] = ((),),
        announce: Callable[[str], None] = lambda text: None,
        watch: CellWatch | None = None,
    ) -> None:
        """`witnesses` has the backend's known findings and limits. `announce` hears of each new symptom at once."""
        self._watch = watch
        self.op, self._backend, self._subsets, self._announce = op, backend, subsets, announce
        self._tally = Tally(op, backend.spec, getattr(backend, "optimiser", None))
        self._witnessed = witnesses.of(op) if witnesses else Witnessed()
        limits = witnesses.limits if witnesses else None
        self._classifier = Classifier(backend, self._witnessed.known, limits=limits)
        self._limits = CellLimits(self._tally.cell, backend, limits)
        self.grouper = Grouper(self._classifier, subsets)
        self._excused: Counter[KnownFinding] = Counter()
        self._touched: dict[KnownFinding, set[str]] = defaultdict(set)  # by entry, the architectures that showed it
        self._avoidable = 0  # cases that were excused by entries with a trigger
        # For each entry, a case that shows another fault too.
        self._mixed: dict[KnownFinding, tuple[Recipe, CheckResult]] = {}
        self.kept = KeptOutputs()
        self.disproved = self._witnessed.disproved
        self.missing_op = ""  # the backend's message, once it is seen not to support the op at all

    def judge(self, drawn: Iterable[Drawn]) -> Classified | None:
        """Judges and records the drawn cases, and returns how the last one ended."""
        classified = None
        for recipe, case, classified in self._classifier.classify_drawn(drawn):
            architecture = architecture_of(recipe)
            if recipe.cut:
                left_out = not within(self._subsets, traits(case))
                architecture = self._tally.add_cut(recipe, classified, left_out)
                if left_out:
                    continue
            self._tally.add(case, classified, recipe.name, architecture)
            self._note(recipe, case, classified)
            if classified.known and all(map(_is_avoidable, classified.known)):
                self._avoidable += 1
            if classified.result.verdict == "pass":
                self.kept.add(recipe.name, classified.result)
            if classified.result.outcome.lacks_op:
                self.missing_op = classified.result.outcome.message
                break
        return classified

    def _note(self, recipe: Recipe, case: Case, classified: Classified) -> None:
        first_seen = self.grouper.note(recipe, classified)
        if self._watch:
            self._watch.note(self._tally.cell, self.grouper.so_far() if classified.new else [])
        for cause in first_seen:
            self._announce(f"{self.op} on {self._backend.spec.name}: {cause}, in {describe_node(case)}")
        self._limits.note(recipe.name, classified)
        self._excused.update(list(classified.known))
        for entry in classified.known:
            self._keep_the_clearest(entry, recipe, classified.result)
            self._touched[entry] |= {architecture_of(recipe)} - {""}

    def _keep_the_clearest(self, entry: KnownFinding, recipe: Recipe, result: CheckResult) -> None:
        """Of the failures that show a known fault, keep the first of those with the fewest other faults."""

        def other_faults(failure: CheckResult) -> int:
            return sum(not entry.shows(cause) for cause in failure.causes)

        shown = self._witnessed.shown.setdefault(entry, result)
        if other_faults(result) < other_faults(shown):
            self._witnessed.shown[entry] = shown = result
        mixed = self._mixed.get(entry)
        if other_faults(shown) and not recipe.real and not (mixed and other_faults(mixed[1]) <= other_faults(result)):
            self._mixed[entry] = recipe, result

    def further_cases(self, seed: int) -> Iterable[Drawn]:
        """Extra cases in place of those that tested little of the op itself.

        Each case that met a missing feature of the backend is replaced by one without such features. An excused case
        tests little else either. Where over `_MOST_EXCUSED` of the cases are excused, as many more are drawn outside
        the known findings' triggers, as far as `_TRIES` draws for each can find them.

        Further cases are counted and named apart, so that the `--examples` cases stay the same on all backends.
        """
        is_mostly_judged = self._avoidable <= _MOST_EXCUSED * sum(self._tally.cell.counts.values())
        for_excused = 0 if is_mostly_judged else self._avoidable
        for_lacks, lacked = self._limits.to_draw_around()

        def is_clear(drawn: Drawn) -> bool:
            found = traits(drawn[1])
            return not any(entry.covers(found) for entry in self._excused if _is_avoidable(entry))

        drawn = draw_further(self.op, seed, _TRIES * (for_lacks + for_excused), self._subsets)
        candidates = (one for one in drawn if lacked.isdisjoint(features_of(one[1])))
        return chain(islice(candidates, for_lacks), islice(filter(is_clear, candidates), for_excused))

    def judge_further(self, seed: int) -> None:
        for recipe, case, classified in self._classifier.classify_drawn(self.further_cases(seed)):
            if recipe.cut:
                self._tally.add_cut(recipe, classified, left_out=False)
            self._tally.add_further(case, classified)
            self._note(recipe, case, classified)

    def retry(self, cases: Sequence[Case]) -> None:
        """Runs the case of an earlier run's finding.

        Like a witness, it counts only if it fails in a way that is new.
        """
        if (found := self._classifier.classify(cases, confirm=True)).new:
            self._witnessed.new.append(found)

    def _cell(self, examples: int) -> Cell:
        cell = self._tally.cell
        cell.fixed, cell.claims = self._witnessed.fixed, self._limits.claims()
        if self.missing_op:
            cell.counts["unsupported"] += max(examples - sum(cell.counts.values()), 0)
            cell.refusals[self.missing_op] = cell.counts["unsupported"]
            for _, architecture in forms_of(self.op):
                cell.architectures.setdefault(architecture.name, {"unsupported": 1})
            cell.digest = ""  # a digest of only some of the cases would look as if other cases had been drawn
            if cell.unsupported == sum(cell.counts.values()):
                cell.coverage = {}
        if not any(cell.matched):
            cell.matched = []
        if cell.names == [str(number) for number in range(len(cell.names))]:
            cell.names = []
        return cell

    def _with_one_fault(self, entry: KnownFinding, result: CheckResult) -> CheckResult:
        """A failure that shows the entry's fault and no other, if one can be found, and otherwise `result`."""
        if entry in self._mixed and not shows_it_alone(result, entry.shows):
            for recipe in likely_alone(*self._mixed[entry], entry.shows):
                found = self._classifier.classify([build(recipe)[1]])
                if entry in found.known and shows_it_alone(found.result, entry.shows):
                    return found.result
        return result

    def result(self, others: Sequence[Backend] = (), shrink: bool = True, examples: int = 0) -> CellResult:
        """The cell's record and findings. The `others` are backends that also judge each finding's smallest case.

        A backend that does not support the op counts as having refused all its `examples`.
        """
        backend, built = self._backend, []
        faults = self.grouper.faults() if shrink else self.grouper.symptoms()
        for fault, shared in zip(faults, shared_causes(faults, self._tally.cell, self._classifier.limits)):
            passing = fault.nearest_pass.result if fault.nearest_pass else None
            learned: dict[str, Any] = {
                "count": fault.count,
                "trigger": fault.trigger,
                "triggers": fault.triggers if fault.other_triggers else [],
                "exact_trigger": fault.exact,
                "onset": fault.onset,
                "passed": self.grouper.passes_within(fault),
                "architectures": sorted({architecture_of(seen.recipe) for seen in fault.cases} - {""}),
                "shared": shared,
                "also": fault.also,
            }
            result, rare = fault.classified.result, not fault.comes_each_time
            built.append(build_finding(result, fault.cause, backend, others, None, passing, rare=rare, **learned))
        for found in (found for found in self._witnessed.new if within(self._subsets, found.traits)):
            unseen = (cause for cause in found.new if all(finding.cause != str(cause) for finding, _ in built))
            built += [build_finding(found.result, cause, backend, others) for cause in unseen]
        for entry, first in self._witnessed.shown.items():
            result = self._with_one_fault(entry, first) if shrink else first
            if self._excused[entry] or within(self._subsets, traits(result.case)):
                cause, count = next(filter(entry.shows, result.causes)), self._excused[entry]
                touched = sorted(self._touched[entry])
                built.append(build_finding(result, cause, backend, others, entry, count=count, architectures=touched))
                self._tally.cell.witnessed += not count
        files = {name: content for _, files in built for name, content in files.items()}
        return CellResult(self._cell(examples), [finding for finding, _ in built], files, self._tally.sample)


def judge_cell(
    op: str,
    backend: Backend,
    *,
    seed: int,
    examples: int,
    witnesses: Witnesses | None = None,
    others: Sequence[Backend] = (),
    draw: Callable[[str, int, int], Iterable[Drawn]] = draw_cases,
    shrink: bool = True,
) -> CellResult:
    judge = CellJudge(op, backend, witnesses)
    judge.judge(draw(op, seed, examples))
    return judge.result(others, shrink, examples)
