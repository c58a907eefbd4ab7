"""Pairs a value that is wrong and has lost its name too with one of the original's, by the nodes around the two."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from conformance.compare.conversion.regions import RegionJudge
from conformance.compare.conversion.sides import Original, Side
from conformance.compare.layout import Layout
from conformance.model_file import is_contrib
from conformance.models.nodes import WRAPPERS
from generators.dtypes import is_float

_NEAR = 0.9  # the relative distance up to which a wrong value still resembles the right one
_MOST_NEAREST = 32  # values whose nodes are looked at


def _have_an_op_in_common(own: Iterable[str], theirs: Sequence[str]) -> bool:
    """Whether an op of `theirs` is part of the name of an op of `own`, as Conv is of QLinearConv."""
    return any(op in other for other in own for op in theirs)


def _ops_that_read(layout: Layout, name: str) -> list[str]:
    return [layout.nodes[number].op_type for number in layout.readers.get(name, ())]


def _count_of_weights(layout: Layout, names: Iterable[str]) -> int:
    """The elements in these weights. Shapes and single numbers do not count, since a fusion makes them attributes."""
    tensors = (layout.weights[name] for name in names if name in layout.weights)
    sizes = (math.prod(one.dims) for one in tensors if one.data_type != TensorProto.INT64)
    return sum(size for size in sizes if size > 1)


@dataclass(frozen=True)
class Guesser:
    model: Side
    original: Original
    pairs: Mapping[str, str]
    judge: RegionJudge

    def _floats(self, original_names: Iterable[str]) -> set[str]:
        dtypes = self.original.right.dtypes
        return {name for name in original_names if name in dtypes and is_float(dtypes[name])}

    def _are_twins(self, name: str, original_name: str, is_near: bool) -> bool:
        """Whether the two values come from the same activations, and by the same op or by a fusion."""
        stretch, replaced = self.judge.stretches(name, original_name, self.pairs.__contains__)
        if self._floats(self.pairs.get(one, "") for one in stretch.fed) != self._floats(replaced.fed):
            return False
        maker = self.model.layout.nodes[self.model.layout.makers[name]]
        own = [node.op_type for node in (stretch.varying_nodes if is_near else [maker])]
        theirs = [node.op_type for node in replaced.varying_nodes if node.op_type not in WRAPPERS]
        return (is_near and is_contrib(maker)) or _have_an_op_in_common(own, theirs[:1])

    def _likeness(self, name: str, original_name: str) -> tuple[bool, bool]:
        """How alike two values are, as a key for choosing among guesses.

        The first part says whether the model's node has as many weights as the nodes that it would replace, and the
        second whether similar ops read both values.
        """
        own, theirs = self.model.layout, self.original.layout
        _, replaced = self.judge.stretches(name, original_name, self.pairs.__contains__)
        weights = _count_of_weights(own, own.reads[own.makers[name]])
        are_read_alike = _have_an_op_in_common(_ops_that_read(own, name), _ops_that_read(theirs, original_name))
        return 0 < weights == _count_of_weights(theirs, replaced.weights), are_read_alike

    def guess(self, name: str, candidates: Sequence[tuple[str, float]], is_lost: bool) -> str | None:
        """The original's value that `name` most likely stands for, among `candidates`, which come nearest first.

        If the model `is_lost`, it has had no pair for several nodes, and the nearest candidate will do if it is near.
        """
        layout, taken = self.original.layout, set(self.pairs.values())
        is_near = {one: distance < _NEAR for one, distance in candidates if one not in taken and one in layout.makers}
        nearest = list(is_near)[:_MOST_NEAREST]
        next_ones = [one for one in is_near if not taken.isdisjoint(layout.reads[layout.makers[one]])]
        guesses = [one for one in dict.fromkeys([*nearest, *next_ones]) if self._are_twins(name, one, is_near[one])]
        if is_lost:
            guesses += [one for one in nearest[:1] if is_near[one]]
        return max(guesses, key=lambda one: self._likeness(name, one), default=None)
