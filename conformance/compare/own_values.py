"""Judges a stretch on the values that a backend has given it, with the same checker as any case of the suite.

No error of an earlier node counts, and none of this stretch travels further. Nothing runs on the backend here.
"""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from backends.oracle.core.context import Switch
from backends.oracle.driver.evaluation import remembering
from backends.process import Backend
from conformance.check.describe import describe_worst
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker, CheckResult
from conformance.compare.layout import Stretch
from conformance.compare.parts import case_of, parts
from conformance.compare.reference import Reference
from conformance.model_file import is_contrib
from conformance.replay.replay import Recorded
from generators.dtypes import Array


@dataclass(frozen=True)
class Seen:
    """The checker's verdict on the values that a backend has given one subgraph."""

    verdict: Literal["pass", "mismatch", "inconclusive", "no formula"]
    worst: str = ""  # of a mismatch, the element that is furthest off
    readings: frozenset[Switch] = frozenset()  # the readings that a pass needs, besides the spec's own
    loose: bool = False  # the tolerance is so wide that a pass proves little
    is_open: bool = False  # the spec leaves all of its elements open, so no reference can say what is right


def _seen(result: CheckResult, names: Sequence[str]) -> Seen:
    """A check's result as a verdict on a subgraph.

    `names` are the model's own names for the outputs, where a case has those of its op's schema.
    """
    if not (comparison := result.comparison):
        return Seen("mismatch", result.why)
    outputs = [replace(one, expected=replace(one.expected, name=name)) for one, name in zip(comparison.outputs, names)]
    if result.causes:
        return Seen("mismatch", describe_worst(replace(comparison, outputs=outputs)))
    if all(one.expected.open is not None and one.expected.open.all() for one in outputs):
        return Seen("inconclusive", loose=True, is_open=not comparison.evaluation.asked.undefined)
    return Seen("pass" if result.verdict == "pass" else "inconclusive", "", comparison.switches, comparison.loose)


@dataclass
class OwnValues:
    """Judges subgraphs and caches the verdicts. All backends share it, since they often give the very same values."""

    reference: Reference
    _seen: dict[bytes, Seen] = field(default_factory=dict)

    def judge(
        self, stretch: Stretch, values: Mapping[str, Array], backend: Backend, inexact: Collection[str] = ()
    ) -> Seen:
        """The verdict on a stretch. `values` has the backend's values that go into the stretch and that leave it."""
        facts = backend.spec.grants, backend.spec.precision, backend.trades, sorted(inexact), stretch.fed
        digest = hashlib.blake2b(repr((facts, [list(node.output) for node in stretch.nodes], stretch.leaving)).encode())
        for value in (values[name] for name in (*stretch.fed, *stretch.leaving)):
            digest.update(repr((value.dtype, value.shape)).encode())
            digest.update(repr(value.tolist()).encode() if value.dtype.kind == "O" else value.tobytes())
        if (key := digest.digest()) not in self._seen:
            try:
                self._seen[key] = self._judged(stretch, values, backend, inexact)
            except Exception:  # a user's model can have any op, attribute and type
                self._seen[key] = Seen("no formula")
        return self._seen[key]

    def _judged(
        self, stretch: Stretch, values: Mapping[str, Array], backend: Backend, inexact: Collection[str]
    ) -> Seen:
        model, nodes, operands = self.reference.model, stretch.nodes, {name: values[name] for name in stretch.fed}
        if len(nodes) > 1 and len(stretch.varying_nodes) == 1 and is_contrib(nodes[-1]):
            # By itself, a contrib node gets the rules of its op.
            nodes, made = nodes[-1:], [name for name in nodes[-1].input if name in stretch.layout.constants]
            operands |= zip(made, self.reference.run({}, made, stretch.layout.stretch_of_constants(made).graph))
        else:
            operands |= {name: model.array(stretch.layout.weights[name]) for name in stretch.weights}
        found = []
        for part in parts(nodes, operands):
            got = [np.asarray(part.of(values[name])) for name in stretch.leaving]
            checker = Checker(Recorded(got, backend.spec, backend.trades), lambda _: Hints(evaluations=0))
            with remembering(case := case_of(part, stretch.leaving, model.proto, inexact)):
                found.append(_seen(checker.check([case]), stretch.leaving))
            if found[-1].verdict == "mismatch":
                return Seen("mismatch", found[-1].worst + part.place())
        return Seen(
            "pass" if all(one.verdict == "pass" for one in found) else "inconclusive",
            readings=frozenset().union(*(one.readings for one in found)),
            loose=any(one.loose for one in found),
            is_open=all(one.is_open for one in found),
        )
