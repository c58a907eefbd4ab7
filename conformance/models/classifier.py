"""Matches the failures of a subgraph of a user's model with known findings.

Such a case was not drawn, so it has no recipe. A known finding is named only where it reproduces the failure: a single
node must be within the finding's trigger, and a graph must show its very diagnosis or message. A finding whose witness
only shares the ops, the optimiser's pass and the symptom is reported as a look-alike.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import partial

from backends.oracle.core.context import Switch
from backends.oracle.driver.catalog import named
from conformance.check.causes import Cause
from conformance.check.diagnose import Hints
from conformance.check.verdict import CheckResult
from conformance.known.entries import KnownFinding, matching
from conformance.known.graphs import identifies, is_triggered_by, was_drafted_from, witness_has
from conformance.models.nodes import WRAPPERS
from conformance.triage.classify import Classified, Classifier, classified
from conformance.triage.witnesses import Witnesses
from generators.case import Case
from generators.graphs.case import GraphCase
from generators.traits import traits


def _computing_ops(case: GraphCase) -> list[str]:
    ops = [node.op_type for node in case.nodes]
    return [op for op in ops if op not in WRAPPERS] or ops


@dataclass(frozen=True, kw_only=True)
class PieceClassifier(Classifier):
    """Classifies subgraphs that are cut out of a model. They may have any op, so `known` has the findings of all."""

    witnesses: Witnesses
    # By op, the diagnoses of earlier nodes, which the next node of that op may have too.
    seen: dict[str, set[Switch]] = field(default_factory=lambda: defaultdict(set))

    def _hints(self, case: Case) -> Hints:
        """The diagnoses to try first: those of the known findings that the case triggers, and of earlier nodes.

        Others are not offered, since a wrong diagnosis may fit within a loose tolerance.
        """
        if isinstance(case, GraphCase):
            entries, seen = [entry for entry in self.known if is_triggered_by(entry, case)], set[Switch]()
        else:
            found, seen = traits(case), self.seen[case.op]
            entries = [entry for entry in self.known if entry.is_about(case.op) and entry.covers(found)]
        return Hints({*seen, *named(text for entry in entries for text in entry.diagnosis)}, brief=True)

    def _split(self, result: CheckResult) -> Classified:
        self.seen[result.case.op] |= {cause.diagnosis for cause in result.causes if cause.diagnosis}
        return classified(result, self.backend, partial(self._entries, result.case))

    def _entries(self, case: Case, cause: Cause) -> list[KnownFinding]:
        """The known findings whose trigger and symptom match. A look-alike is not enough to name one."""
        if not isinstance(case, GraphCase):
            of_op = (entry for entry in self.witnesses.of(case.op).known if entry.suite == "ops")
            return matching(of_op, cause, traits(case))

        def is_its_fault(entry: KnownFinding) -> bool:
            if was_drafted_from(entry, case):
                return entry.shows(cause)
            if is_triggered_by(entry, case):
                return identifies(entry, replace(cause, by=""))
            # A pass can match a pattern in several spellings. So a shared pass shows that the graph and the entry's
            # witness are alike, just as shared ops do.
            is_alike = bool(cause.by) or witness_has(entry, _computing_ops(case))
            return is_alike and identifies(entry, cause) and self.witnesses.reproduces(entry, cause)

        return [entry for entry in self.known if is_its_fault(entry)]

    def look_alikes(self, case: Case, cause: Cause) -> list[str]:
        """The entries whose witness has the graph's ops, and fails by the same pass with the same symptom."""
        if not isinstance(case, GraphCase) or not cause.by:
            return []
        return [one.id for one in self.known if one.shows(cause) and witness_has(one, _computing_ops(case))]
