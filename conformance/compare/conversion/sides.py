"""The two models on one input set, each with the values of its run on the reference.

The large inner values of both models wait in the scratch folder, beside the weights of both.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from conformance.compare.conversion.coarseness import Disturbance
from conformance.compare.conversion.codes import codings_of
from conformance.compare.layout import Layout, Stretch
from conformance.compare.right_outputs import RightOutputs
from conformance.compare.shelf import Shelf
from conformance.models.segments import Shape
from generators.dtypes import Array, is_float

_SAMPLE = 512  # elements by which values are searched
_LARGEST = 9000.0  # of a sample's numbers, so that one kind of mask looks like another


class Side:
    def __init__(self, right: RightOutputs) -> None:
        self.right, self.layout = right, Layout(right.reference.model.proto.graph, right.inputs)
        self.codings = codings_of(self.layout, right.reference.model, right.dtypes)
        self.values = Shelf(right.reference.model.path.parent)

    def is_inner(self, name: str, value: Any) -> bool:
        """Whether the value is a tensor that a node of the main graph computes from the inputs."""
        return isinstance(value, np.ndarray) and name in self.layout.makers and name not in self.layout.constants

    def result(self, stretch: Stretch, fed: Mapping[str, Any], disturbance: Disturbance | None = None) -> Any:
        """Runs the stretch on the reference, with the disturbance if there is one, and returns its one output."""
        reference, (name,) = self.right.reference, stretch.leaving
        if not disturbance:
            return reference.run(fed, [name], stretch.graph)[0]
        (value,) = replace(reference, operands=disturbance.operands).run(fed, [name], stretch.graph)
        return disturbance.result(value, name in self.codings) if isinstance(value, np.ndarray) else value


def _sample(value: Array) -> Array:
    places = np.random.default_rng(0).integers(0, value.size, _SAMPLE) if value.size > _SAMPLE else slice(None)
    return np.nan_to_num(value.reshape(-1)[places].astype(np.float64)).clip(-_LARGEST, None)


class Original(Side):
    """The original model. It keeps all its values, so that each can be looked up by its name or by its elements."""

    def __init__(self, right: RightOutputs) -> None:
        super().__init__(right)
        self._samples: dict[Shape, dict[str, Array]] = defaultdict(dict)

        def keep(name: str, value: Any) -> Any:
            if name in right.inputs or self.is_inner(name, value):
                self.values.put(name, value)
                if is_float(value.dtype) and value.size:
                    self._samples[value.shape][name] = _sample(value)
            return value

        right.reference.run(right.inputs, self.layout.outputs, self.layout.whole().graph, keep)

    def most_like(self, value: Array, limits: tuple[float, float], taken: Collection[str]) -> list[tuple[str, float]]:
        """The original's floats of this shape, each with its rough distance from `value` once clipped to `limits`.

        The nearest comes first, and of several equal ones the first that is not `taken`.
        """
        if not value.size or not (candidates := self._samples.get(value.shape)):
            return []
        is_finite = _sample(np.isfinite(value)) > 0  # what has overflowed is recognised by its other elements
        own, samples = _sample(value)[is_finite], np.stack(list(candidates.values()))[:, is_finite]

        def distances(others: Array) -> Array:
            with np.errstate(all="ignore"):
                sizes = np.maximum(np.linalg.norm(others, axis=1), np.linalg.norm(own))
                return np.asarray(np.nan_to_num(np.linalg.norm(others - own, axis=1) / sizes, nan=math.inf))

        # A value and its Relu are the same once they are clipped at zero. The one that needs less clipping is meant.
        clipped = distances(samples.clip(*limits))
        ranks, names = clipped + 0.1 * distances(samples), list(candidates)
        order = sorted(range(len(names)), key=lambda n: (ranks[n], names[n] in taken))
        return [(names[n], float(clipped[n])) for n in order]
