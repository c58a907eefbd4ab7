"""What every backend is compared with: a model's input sets and decoding steps, each with its reference outputs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import onnx

from backends.process import Backend
from conformance.compare.decoding import STEPS, Decoder
from conformance.compare.exposure import with_outputs
from conformance.compare.layout import Layout, is_random
from conformance.compare.own_values import OwnValues
from conformance.compare.reference import Log, Reference
from conformance.compare.right_outputs import RightOutputs
from conformance.compare.sensitivity import rounded_values
from conformance.model_file import ModelFile, nodes_within, tensors_within
from conformance.model_types import typed_nodes
from conformance.models.inputs import InputSet
from conformance.models.nodes import name_of_node
from conformance.models.progress import Progress
from conformance.models.symbolic import SymbolicAxes, probe_axes
from generators.dtypes import Array, is_float
from generators.errors import InputError

_MOST_DEPTHS = 24  # inner values whose error and sensitivity the report plots by their depth
# A model up to this size is also judged as one case, exactly as `replay` judges a case folder.
MOST_NODES_OF_A_CASE, MOST_ELEMENTS_OF_A_CASE = 96, 2 * 10**7


@dataclass(frozen=True, eq=False)
class Trial:
    """One call of the loaded model."""

    name: str
    right: RightOutputs
    step: int = 0  # the decoding step. From 1 on, a backend gets the caches that it made in the trial before


def _depths(model: onnx.ModelProto, layout: Layout, inputs: set[str]) -> dict[str, tuple[str, float]]:
    """The inner floats to plot, evenly spread, each with its node and the share of the nodes that come before it."""
    dtypes = next(reversed([dtypes for _, _, dtypes in typed_nodes(model)]), {})
    varying = rounded_values(layout.graph, inputs) - set(layout.outputs)
    found = {
        name: (name_of_node(node), number / len(layout.nodes))
        for number, node in enumerate(layout.nodes)
        for name in node.output
        if name in varying and name in layout.readers and name in dtypes and is_float(dtypes[name])
    }
    readers = Counter(name for node in layout.nodes if node.op_type != "Shape" for name in set(node.input))
    shared = [name for name in found if readers[name] > 1]  # such as residuals, which are alike from layer to layer
    names = shared if len(shared) >= 8 else list(found)
    return {name: found[name] for name in names[:: -(-len(names) // _MOST_DEPTHS) or 1]}


class CannotRun(InputError):
    """A node breaks the rules of its op on one of the input sets."""

    def __init__(self, inputs: str, log: Log) -> None:
        super().__init__(f"the model cannot run on {inputs}: {log.invalid}")
        self.inputs, self.log = inputs, log


class Baseline:
    def __init__(
        self,
        model: ModelFile,
        sets: Sequence[InputSet],
        ort: Backend,
        progress: Progress,
        tokens: Sequence[Array] | None = None,
    ) -> None:
        """Computes the reference outputs of every input set, and of a decoder's steps after the first set.

        A decoder goes on with `tokens`, one array for each step, or else with the tokens that the reference picks.
        """
        self.model, self._ort, self._progress, self._tokens = model, ort, progress, tokens
        self.reference = Reference(model, ort)
        self.own_values = OwnValues(self.reference)
        self.decoder = Decoder.of(model.proto.graph)
        for info in model.proto.graph.output:
            if info.type.WhichOneof("value") not in ("tensor_type", None):
                raise InputError(f"the model's output {info.name!r} is not a tensor, and only tensors can be compared")
        layout = Layout(model.proto.graph, sets[0].values)
        for name in sorted({*layout.readers, *layout.outputs} - {*layout.makers, *layout.weights, *sets[0].values}):
            raise InputError(f"the model is invalid: nothing in it gives the value {name!r}")
        self.depths = _depths(model.proto, layout, set(sets[0].values))
        self.trials: list[Trial] = []
        self.notes: list[str] = []
        self.caveats: list[str] = []  # notes that limit the verdict
        for number, one in enumerate(sets):
            progress.show("computing the reference", number, len(sets))
            self._add(one)
            if self.decoder and not number:
                self._decode(self.decoder, one.name)
        if all(one.made_up and len(one.made_up) == len(one.values) for one in sets):
            self.notes.insert(0, "The inputs were made up. Give real ones with --inputs for a verdict on your data.")
        elif made_up := sorted({name for one in sets for name in one.made_up}):
            self.notes.insert(0, f"These inputs were made up: {', '.join(made_up)}.")

    def _add(self, given: InputSet) -> None:
        right = RightOutputs(self.reference, given.values, self.depths)
        if given.optional and right.log.invalid:
            self.notes.append(f"The model cannot take the {given.name}, so they were left out.")
        elif given.optional and right.breakdown():
            self.notes.append(f"The {given.name} lead to a NaN or an overflow, so they were left out.")
        elif right.log.invalid:
            raise CannotRun(given.name, right.log)
        else:
            self.trials.append(Trial(given.name, right))

    def _decode(self, decoder: Decoder, prompt: str) -> None:
        for step in range(1, (STEPS if self._tokens is None else len(self._tokens)) + 1):
            before = self.trials[-1].right
            if not before.is_known[decoder.logits] or before.why_unknown():
                return
            self._progress.show("decoding on the reference", step, STEPS)
            inputs = decoder.next_inputs(before.inputs, before.values)
            if self._tokens is not None:
                inputs["input_ids"] = self._tokens[step - 1].astype(inputs["input_ids"].dtype)
            right = RightOutputs(self.reference, inputs, self.depths)
            if right.log.invalid and self._tokens is not None:
                raise CannotRun(f"{prompt}, decoding step {step}", right.log)
            if problem := right.log.invalid or right.why_unknown():
                self.notes.append(f"Decoding ends before step {step}: {problem}.")
                return
            self.trials.append(Trial(f"{prompt}, decoding step {step}", right, step))

    @cached_property
    def elements(self) -> int:
        """The number of elements in the weights and inner values of the largest trial: the cost of judging a trial."""
        weights = sum(math.prod(tensor.dims) for tensor in tensors_within(self.model.proto.graph))
        types = (trial.right.log.types.values() for trial in self.trials)
        return weights + max(sum(math.prod(known[1]) for known in own if known) for own in types)

    @cached_property
    def is_small(self) -> bool:
        """Whether the oracle can take the model as one case. Over many nodes, its tolerance would say nothing."""
        nodes = sum(1 for _ in nodes_within(self.model.proto.graph))
        return nodes <= MOST_NODES_OF_A_CASE and self.elements <= MOST_ELEMENTS_OF_A_CASE

    @cached_property
    def draws(self) -> list[str]:
        """The names of the outputs of the model's random nodes."""
        return [name for node in self.model.proto.graph.node if is_random(node) for name in node.output if name]

    @cached_property
    def with_draws(self) -> ModelFile:
        """A copy of the model that has the results of its random nodes as further outputs."""
        graph, path = self.model.proto.graph, self.model.path.with_name("draws.onnx")
        inner = [name for name in self.draws if name not in self.trials[0].right.names]
        path.write_bytes((proto := with_outputs(self.model, graph, inner, self.trials[0].right)).SerializeToString())
        return replace(self.model, path=path, proto=proto)

    @cached_property
    def symbolic(self) -> SymbolicAxes:
        self._progress.show("finding the symbolic axes")
        return probe_axes(self.model, self.trials[0].right.inputs, self._ort)
