"""Compares a converted model with its original. Both run on the reference, so no backend has a say.

1. `pairing` looks each value of the model up among the original's, by its name or else by its elements.
2. `regions` judges each region, which is the subgraph that leads from paired values to the next paired value. Its
   tolerance comes from its types and scales (`coarseness`).
3. `false_pairs` drops the pairs whose values mean something else in the two models, and the pairing is made anew.
4. `faults` keeps the differences that reach the outputs, and `causes` puts them into words.
5. `costs` ranks the nodes to leave unconverted.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace

from backends.process import Outcome
from conformance.compare.baseline import Baseline
from conformance.compare.conversion.causes import fault_of, named
from conformance.compare.conversion.costs import ranked
from conformance.compare.conversion.false_pairs import false_pairs
from conformance.compare.conversion.faults import Fault, faults_among
from conformance.compare.conversion.interface import unrelated
from conformance.compare.conversion.kinship import share_weights
from conformance.compare.conversion.pairing import Pairing
from conformance.compare.conversion.sides import Original, Side
from conformance.compare.conversion.yardstick import Yardstick
from conformance.compare.distance import FLOAT32_STEP, floor_of
from conformance.compare.exposure import Call
from conformance.compare.layout import Stretch
from conformance.compare.right_outputs import RightOutputs
from conformance.compare.whole_run import Offset, WholeRun
from conformance.models.nodes import name_of_node
from conformance.models.progress import Progress
from reports.comparisons import listed_nodes, size_text
from reports.records import MODEL_VERDICTS, BlamedNode, Exclusion
from reports.text import counted

_MOST_ROUNDS = 6  # how often the values are paired, each time without the pairs that have turned out to be false
_COSTLIEST = 3  # nodes that are named for an imprecise conversion
_FAR = 0.5  # an error at which the outputs no longer show that two models belong together
_LOOSE = 1.0  # a region that may be this far off would pass with zeros


class Conversion:
    """What a conversion has changed and lost. It is the same for every backend."""

    def __init__(self, yardstick: Yardstick, progress: Progress, max_error: float | None) -> None:
        self.yardstick, self._progress, self._decoder = yardstick, progress, yardstick.original.decoder
        self.verdict, self.notes = "agrees", list[str]()
        self.faults: list[BlamedNode] = []
        self.costliest: list[BlamedNode] = []  # the nodes without a fault that lose the most accuracy
        self.exclusions: list[Exclusion] = []
        self._harmless: dict[str, None] = {}  # the names of nodes that part from the original without being at fault
        self._banned: set[str] = set()  # values of the model whose pairs have turned out to be false

        own = _on_the_reference(yardstick.model)
        ran = yardstick.applied_to(own)
        unknown = next(filter(None, (call.right.why_unknown() for call in own.calls)), "")
        worst = ran.offsets[0] if ran.offsets and not unknown else None
        self.error = worst.error if worst else None
        self.is_past_the_limit = bool(worst and ran.past_the_limit(self._decoder, max_error))
        if unknown:
            self.notes.append(f"A part of the model could not be compared with its original, since {unknown}.")
        self._check_the_names_of_outputs()
        self._check_the_original(ran)
        self._inspect(own, ran, worst)
        self._check_for_a_breakdown(own, ran)

    def _inspect(self, own: WholeRun, ran: WholeRun, worst: Offset | None) -> None:
        """Judges the model region by region, first on the call that is furthest off and then on others.

        `own` is the model's run on the reference, and `ran` is the same run against the original's outputs.
        """
        telling = ran.most_telling(self.yardstick.model.elements + self.yardstick.original.elements)
        calls = list(dict.fromkeys([worst.call, *telling] if worst else telling))
        for number, call in enumerate(calls):
            self._progress.show("comparing the model with its original", number, len(calls))
            with self._pairing(own.calls[ran.calls.index(call)].right, call.right) as pairing:
                if not number:
                    self._check_kinship(pairing)
                    self._describe(pairing)
                had_faults, faults = bool(self.faults), self._find_faults(pairing, call)
                self._check_outputs_without_a_node(pairing, call)
                if worst and (not number or (faults and not had_faults)):
                    self._rank(pairing, faults, self._decoder.logits if self._decoder else worst.output)
        self.faults.sort(key=lambda node: -(node.effect or 0))
        self.notes += ran.notes_on_the_rest(calls)
        if harmless := listed_nodes([name for name in self._harmless if all(name != one.name for one in self.faults)]):
            self.notes.append(f"These nodes clip or change some elements, with little or no effect: {harmless}.")

    def _conclude(self, verdict: str, note: str = "") -> None:
        self.verdict = min(self.verdict, verdict, key=MODEL_VERDICTS.index)
        if note:
            self.notes.append(note)

    @contextmanager
    def _pairing(self, own: RightOutputs, theirs: RightOutputs) -> Iterator[Pairing]:
        interface, original = self.yardstick.interface, Original(theirs)
        with closing(original.values):
            for rounds_left in reversed(range(_MOST_ROUNDS)):
                pairing = Pairing(Side(own), original, interface.inputs, interface.outputs, self._banned)
                with closing(pairing):
                    if not rounds_left or not (names := false_pairs(pairing) - self._banned):
                        yield pairing
                        return
                self._banned |= names

    def _check_the_names_of_outputs(self) -> None:
        outputs = self.yardstick.interface.outputs
        own, theirs = (one.trials[0].right.names for one in (self.yardstick.model, self.yardstick.original))
        if lost := listed_nodes([f"`{name}`" for name in theirs if name not in outputs.values()]):
            self._conclude("differs", f"The model lacks these outputs of the original: {lost}.")
        if added := listed_nodes([f"`{name}`" for name in own if name not in outputs]):
            self.notes.append(f"The original lacks these outputs, so only the backend is judged on them: {added}.")

    def _check_outputs_without_a_node(self, pairing: Pairing, call: Call) -> None:
        """Checks each output that is a weight or an input, as after wrong constant folding. No region ends there."""
        model, gaps = pairing.model, dict(zip(call.right.names, call.right.gaps(call.outputs)))
        for name, value in zip(model.right.names, model.right.values):
            has_no_region = name in pairing.outputs and name not in model.layout.makers
            if has_no_region and gaps[pairing.outputs[name]].relative > floor_of(value.dtype, FLOAT32_STEP):
                self._conclude("differs", f"No node computes the output `{name}`, and it is not the original's value.")

    def _check_the_original(self, ran: WholeRun) -> None:
        """Makes the verdict `inconclusive` if the original's outputs give nothing to compare the model with."""
        for call in ran.calls:
            if reason := call.right.why_unknown():
                return self._conclude("inconclusive", f"The original's outputs are unknown, since {reason}.")
            if breakdown := call.right.breakdown():
                output, origin = breakdown
                begins = f"It begins at {name_of_node(origin.node)} ({origin.node.op_type}): {origin.words}."
                note = f"On {call.name}, even the original's `{output}` has a NaN or an infinity. {begins}"
                return self._conclude("inconclusive", note)
        if not ran.offsets:
            self._conclude("inconclusive", "The spec leaves all the outputs open, so they show nothing.")
        return None

    def _check_kinship(self, pairing: Pairing) -> None:
        """Raises InputError if the outputs are far apart and nothing else shows that the two models belong together."""
        if (self.error or 0) <= _FAR:
            return
        yardstick, interface = self.yardstick, self.yardstick.interface
        right = [one for one in pairing.regions if not one.is_wrong and one.allowed.relative < _FAR]
        weights = share_weights(yardstick.model.model, yardstick.original.model)
        if weights is None:
            keeps_a_name = any(own == name for own, name in interface.outputs.items())
            if not right and not keeps_a_name:
                raise unrelated("they have no output and no inner value in common")
        elif not weights and not any(_has_a_matrix(one.stretch) for one in right):
            raise unrelated("they have no weight in common, and their outputs are far apart")

    def _find_faults(self, pairing: Pairing, call: Call) -> list[Fault]:
        """Records and returns the faults that no earlier input set has shown, the largest effect first."""
        faults, harmless = faults_among(pairing)
        self._harmless |= dict.fromkeys(fault_of(pairing, one).name for one in harmless)
        new = []
        for fault in sorted(faults, key=lambda one: -(one.effect or 0)):
            node = fault_of(pairing, fault.region)
            if all((node.name, node.op) != (one.name, one.op) for one in self.faults):
                self.faults.append(replace(node, effect=fault.effect, worst_input=call.name))
                self._conclude("differs")
                new.append(fault)
        return new

    def _describe(self, pairing: Pairing) -> None:
        regions = pairing.regions
        largest = max((len(one.stretch.varying_nodes) for one in regions), default=0)
        judged = f"{counted(len(regions), 'subgraph')} of up to {counted(largest, 'node')}"
        self.notes.append(f"The converted model was cut into {judged}, and each was compared with the original.")
        if loose := [named(pairing, one, "", "").name for one in regions if one.allowed.relative >= _LOOSE]:
            self.notes.append(f"These nodes are so coarse that a fault in them would not show: {listed_nodes(loose)}.")

    def _rank(self, pairing: Pairing, faults: Sequence[Fault], output: int) -> None:
        if not pairing.original.right.is_known[output]:
            return
        self._progress.show("measuring what each node costs")
        costs, self.exclusions = ranked(pairing, faults, output)
        nameless = {name_of_node(node) for node in pairing.original.layout.nodes if not node.name}
        if any(one.name in nameless for one in self.exclusions):
            self.notes.append(
                "Some nodes of the original have no name, and are listed by their output. "
                "Name each such node after that output before you exclude it."
            )
        self.costliest = []
        for cost in costs[:_COSTLIEST]:
            region = cost.region
            own = size_text(max(region.found.relative, region.clipped.relative))
            how = "clips some elements" if region.is_saturated else "is converted correctly, but too coarsely"
            node = named(pairing, region, f"it {how}, which leaves it {own} off the original", "imprecise")
            self.costliest.append(replace(node, effect=cost.effect))

    def _check_for_a_breakdown(self, own: WholeRun, ran: WholeRun) -> None:
        """Blames the node at which a NaN or an overflow begins that the original lacks, if no region was at fault.

        Each region can be right on the original's values, while their small errors together end in a NaN.
        """
        for mine, theirs in zip(own.calls, ran.calls):
            if (breakdown := mine.right.breakdown()) and not theirs.right.breakdown() and not self.faults:
                node, cause = breakdown[1].node, f"{breakdown[1].words}, and the original has no NaN or infinity"
                self.faults.append(BlamedNode(name_of_node(node), node.op_type, cause, worst_input=mine.name))
                self._conclude("differs")


def _has_a_matrix(stretch: Stretch) -> bool:
    return any(sum(size > 1 for size in stretch.layout.weights[name].dims) > 1 for name in stretch.weights)


def _on_the_reference(baseline: Baseline) -> WholeRun:
    """The reference's outputs in the form of a backend's run. One draw of the random nodes serves both models."""
    calls = []
    for trial in baseline.trials:
        right = trial.right
        if baseline.draws:
            right = right.choosing(draws=dict(zip(baseline.draws, right.reference.run(right.inputs, baseline.draws))))
        calls.append(Call(trial.name, right.inputs, right, right.values, trial.step))
    return WholeRun(Outcome("ran", [], "run"), calls, [])
