"""What changed between two runs, and which of it is a regression."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from reports.changes import TOLERANCE_REGRESSION, Change, Diff, GrownError, model_changes
from reports.circumstances import differences
from reports.drift import drift
from reports.lineage import by_cell, pair_backends, pair_findings
from reports.records import Cell, Finding, Run, processor_text
from reports.text import counted, percent

# On other cases, a reading has changed only if it went from nearly all of this many passes to nearly none.
_FEWEST_PASSES, _NEARLY_ALL = 10, 0.8


class _CellPair:
    """One op on one backend, in the old run and in the new."""

    def __init__(self, old: Cell, new: Cell, old_run: Run, new_run: Run) -> None:
        self.old, self.new, self._run = old, new, new_run
        # An audit's cases are a model's nodes, which `replay` cannot draw.
        self._nodes = [node.name for node in new_run.nodes if node.op == new.op and not node.skipped]
        same_plan = old_run.seed == new_run.seed and sum(old.counts.values()) == sum(new.counts.values())
        self.same_cases = old.digest == new.digest if old.digest and new.digest else same_plan
        self.same_bounds = old_run.versions.get("bounds") == new_run.versions.get("bounds")
        self.uses_known = not new_run.settings.get("no_known")
        self._random = new.op in new_run.rules and new_run.rules[new.op].random

    def _change(self, change: str, regression: bool, detail: str, number: int | None = None, size: float = 1) -> Change:
        numbered = "" if number is None else self._run.case_name(self.new, number)
        if number is not None and number < len(self._nodes):
            detail += f" (node {self._nodes[number]})"
        return Change(self.new.op, self.new.backend, change, regression, detail, numbered, size=size)

    def turned(self, before: str, after: str) -> list[int]:
        """The cases whose verdict was one of the letters `before`, and is one of `after`."""
        pairs = zip(self.old.verdicts, self.new.verdicts) if self.same_cases else ()
        return [n for n, (old, new) in enumerate(pairs) if old in before and new in after]

    def support(self) -> Iterator[Change]:
        old, new = self.old, self.new
        lost, gained = self.turned("p", "u"), self.turned("u", "p")
        net_loss = min(old.passes - new.passes, new.unsupported - old.unsupported)
        net_gain = min(new.passes - old.passes, old.unsupported - new.unsupported)
        if not self.same_cases:  # only all or nothing tells, and only if it is no matter of which cases were drawn
            if new.judged or (new.digest and old.passes < _FEWEST_PASSES):
                net_loss = 0
            if old.judged or (old.digest and new.passes < _FEWEST_PASSES):
                net_gain = 0
        if (count := max(len(lost), net_loss)) > 0:
            fresh = [message for message in new.refusals if message not in old.refusals] or list(new.refusals)
            number = lost[0] if lost else max(0, old.verdicts.find("p")) if self.same_cases else 0
            detail = ": ".join([f"it now refuses {counted(count, 'case')} that used to pass", *fresh[:1]])
            yield self._change("support lost", True, detail, number, count)
        if (count := max(len(gained), net_gain)) > 0:
            yield self._change(
                "support gained", False, f"it now passes {counted(count, 'case')} that it used to refuse"
            )

    def broken(self) -> int:
        """How many cases passed before and fail now."""
        net = min(self.old.passes - self.new.passes, self.new.failures - self.old.failures) if self.same_cases else 0
        return max(len(self.turned("p", "kmect")), net)

    def mended(self) -> int:
        """How many cases failed before and pass now."""
        net = min(self.new.passes - self.old.passes, self.old.failures - self.new.failures) if self.same_cases else 0
        return max(len(self.turned("kmect", "p")), net)

    def spread(self) -> Iterator[Change]:
        """The passes that were lost or gained, where both runs have the same findings."""
        if count := self.broken():
            detail = f"an earlier fault has spread to {counted(count, 'case')} that used to pass"
            yield self._change("passes lost", True, detail, next(iter(self.turned("p", "kmect")), None), count)
        if count := self.mended():
            yield self._change("passes gained", False, f"it now passes {counted(count, 'case')} that used to fail")

    def inconclusive(self) -> Iterator[Change]:
        """The passes that have turned inconclusive, since they need a relaxed tolerance. Loose ones are no loss."""
        if turned := self.turned("p", "i"):
            were_tight = len(turned) > self.old.loose
            detail = f"nothing can be proved now of {counted(len(turned), 'case')} that used to pass"
            yield self._change("passes lost" if were_tight else "drift", were_tight, detail, turned[0], len(turned))

    def _both_passed(self) -> dict[int, tuple[float, float]]:
        pairs = enumerate(zip(self.old.uses, self.new.uses))
        return {n: (old, new) for n, (old, new) in pairs if old is not None and new is not None}

    def readings(self) -> Iterator[Change]:
        old, new = self.old, self.new
        if not (old.readings and new.readings):
            return
        common = self._both_passed() if self.same_cases else {}
        if changed := [n for n in common if _reading(old, n) != _reading(new, n)]:
            # Older results name a case that fits two readings after the one that an earlier case needed.
            certain = old.passes == new.passes or len(changed) >= len(common) / 4
            first = changed[0]
            detail = f'{len(changed)} of {len(common)} cases, from "{_reading(old, first)}" to "{_reading(new, first)}"'
            yield self._change("reading changed", certain, detail, first, len(changed))
        elif min(old.passes, new.passes) >= _FEWEST_PASSES:
            before, after = (max(cell.readings, key=cell.readings.__getitem__) for cell in (old, new))
            was, now = old.readings[before] / old.passes, new.readings.get(before, 0) / new.passes
            if was >= _NEARLY_ALL and now <= 1 - _NEARLY_ALL:
                number = next((n for n, use in enumerate(new.uses) if use and _reading(new, n) == after), None)
                yield self._change("reading changed", True, f'from "{before}" to "{after}"', number)

    def errors(self) -> Iterator[Change]:
        old, new = self.old, self.new
        if not self.same_cases or self._random:
            return
        uses = {n: pair for n, pair in self._both_passed().items() if _reading(old, n) == _reading(new, n)}
        if found := drift(uses):
            detail = f"the error grew in {len(found.grown)} of {counted(len(uses), 'case')}"
            if found.shrunk:
                detail += f", and shrank in {found.shrunk}"
            grown = tuple(self._grown(n, *uses[n]) for n in found.grown)
            worst = next(iter(found.grown), None)
            if worst is not None:
                detail += f"; in case {worst} it went {_from_to(*uses[worst])}"
            change, size = TOLERANCE_REGRESSION if found.marked else "drift", sum(use for _, use in uses.values())
            yield replace(self._change(change, found.marked, detail, worst, size), grown=grown)
            return
        # Beyond the cases that are recorded one by one, there is only the worst.
        if old.worst_use is None or new.worst_use is None or (old.passes, old.readings) != (new.passes, new.readings):
            return
        if found := drift({0: (old.worst_use, new.worst_use)}):
            detail = f"the error of the worst case went {_from_to(old.worst_use, new.worst_use)}"
            change, worst = TOLERANCE_REGRESSION if found.marked else "drift", new.worst_case if found.grown else None
            grown = () if worst is None else (self._grown(worst, old.worst_use, new.worst_use),)
            yield replace(self._change(change, found.marked, detail, worst, new.worst_use), grown=grown)

    def _grown(self, number: int, before: float, after: float) -> GrownError:
        return GrownError(self._run.case_name(self.new, number), _reading(self.new, number), before, after)


def _from_to(before: float, after: float) -> str:
    return f"from {percent(before, 3)} to {percent(after, 3)} of its tolerance"


def _reading(cell: Cell, number: int) -> str:
    return list(cell.readings)[cell.matched[number] if number < len(cell.matched) else 0] if cell.readings else ""


def _appeared(finding: Finding, broke_passes: bool = False) -> Change:
    change, regression = ("known finding appeared", broke_passes) if finding.known else ("new finding", True)
    detail = "; ".join(filter(None, [finding.cause, finding.regression]))
    return Change(finding.op, finding.backend, change, regression, detail, finding=finding)


def _finding_changes(pair: _CellPair, old: Sequence[Finding], new: Sequence[Finding]) -> Iterator[Change]:
    def is_unexcused_now(before: Finding, finding: Finding) -> bool:
        """Whether a known finding no longer accounts for the same symptom, which is then another fault."""
        return bool(before.known) and not finding.known and pair.uses_known

    cell = pair.new
    pairs = {n: before for n, before in pair_findings(old, new).items() if not is_unexcused_now(old[before], new[n])}
    changes, gone = [], [one for n, one in enumerate(old) if n not in pairs.values() and not one.intermittent]
    for finding in (one for position, one in enumerate(new) if position not in pairs and not one.intermittent):
        # The same cases fail in the same way, and only the words or the known finding are others.
        alike = (one for one in gone if one.verdict == finding.verdict and not is_unexcused_now(one, finding))
        before = next(alike, None)
        if before and pair.same_cases and not pair.broken() and (before.count > 0) == (finding.count > 0):
            gone.remove(before)
            detail = f"{before.known or before.cause} is now {finding.known or finding.cause}"
            changes.append(Change(cell.op, cell.backend, "finding renamed", False, detail, finding=finding))
        else:
            changes.append(_appeared(finding, finding.count > 0 and pair.broken() > 0))
    for finding in gone:
        # A fault that now hides behind another one, or behind a refusal, is not fixed.
        fixed = finding.known in cell.fixed or pair.mended() > 0
        detail = finding.cause if fixed or pair.same_cases else f"{finding.cause} (the cases are not the same)"
        changes.append(Change(cell.op, cell.backend, "fixed" if fixed else "finding not seen", False, detail))
    yield from changes
    if not any(finding.intermittent for finding in (*old, *new)):
        explained = {change.regression for change in changes if change.regression or change.gain}
        yield from (change for change in pair.spread() if change.regression not in explained)


def processor_of(run: Run, cell: Cell | None = None) -> str:
    return (cell.processor if cell else "") or processor_text(run.processor)


def _on_another_processor(change: Change, is_same_release: bool) -> Change:
    """Marks a change that another processor may explain. With the same release, only a new finding counts."""
    if not change.regression:
        return change
    is_regression = change.change == "new finding" or not is_same_release
    return replace(change, regression=is_regression, detail=f"{change.detail} (on another processor)")


def _with_specs(changes: Iterable[Change], run: Run) -> list[Change]:
    return [replace(change, spec=run.spec_of(change.backend)) for change in changes]


def diff(old: Run, new: Run) -> Diff:
    pairs = pair_backends(old.backends, new.backends)
    result = Diff(differences=differences(old, new))
    old_cells = {(cell.op, cell.backend): cell for cell in old.cells}
    old_findings, new_findings = by_cell(old.findings), by_cell(new.findings)
    changes = result.changes
    for cell in new.cells:
        old_key = (cell.op, pairs.get(cell.backend, ""))
        findings = new_findings.pop((cell.op, cell.backend), [])
        if (before := old_cells.pop(old_key, None)) is None:
            if old.complete and old.shard in (None, new.shard):
                changes.append(Change(cell.op, cell.backend, "cell added", False, counted(cell.passes, "pass", "es")))
            changes += [_appeared(finding) for finding in findings if not finding.known]
            continue
        pair = _CellPair(before, cell, old, new)
        found = [*_finding_changes(pair, old_findings.get(old_key, []), findings), *pair.support()]
        found += [*pair.readings(), *pair.errors(), *pair.inconclusive()] if pair.same_bounds else []
        if processor_of(old, before) != processor_of(new, cell):
            is_same_release = old.backends[before.backend].version == new.backends[cell.backend].version
            found = [_on_another_processor(change, is_same_release) for change in found]
        changes += found
        if not pair.same_cases and before.passes and cell.passes:
            detail = "the cases are not the same, so their errors are not compared"
            changes.append(Change(cell.op, cell.backend, "other cases", False, detail))
    if new.complete and new.shard in (None, old.shard):
        for op, backend in old_cells:
            vanished = Change(op, backend, "cell vanished", True, "the new run is complete, but did not run it")
            number = old_cells[op, backend].verdicts.find("p")
            changes.append(replace(vanished, numbered=old.case_name(old_cells[op, backend], max(0, number))))
    if other := len({change.op for change in changes if change.change == "other cases"}):
        result.differences.append(f"{counted(other, 'op')} got other cases, so the errors there are not compared")
    changes += model_changes(old, new, pairs)
    changes[:] = _with_specs(changes, new)
    changes.sort(key=lambda change: (not change.regression, not change.gain, change.op))
    return result


def news(run: Run) -> Diff:
    """What one run tells without another: what is wrong, and the known findings that no longer show."""
    changes = list(model_changes(Run(), replace(run, comparisons=run.failing_comparisons), {}))
    if run.is_comparison:
        return Diff(_with_specs(changes, run))
    changes = [one for one in changes if all(one.saved != finding.case for finding in run.failing_findings)]
    for finding in run.failing_findings:
        change = _appeared(finding)
        changes.append(replace(change, change="known fault", regression=True) if finding.known else change)
    for cell in run.cells:
        changes += [Change(cell.op, cell.backend, "fixed", False, f"{name} no longer shows") for name in cell.fixed]
    return Diff(_with_specs(changes, run))
