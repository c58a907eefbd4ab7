"""Minimises a failing node or graph of a model, by dropping optional parts and cutting axes.

Such a case was not drawn, so it has no recipe that Hypothesis could minimise.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, combinations
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from backends.oracle.core.expected import OracleError
from backends.oracle.driver.validation import checked_evaluation
from generators.case import Case
from generators.errors import InputError
from generators.graphs.case import GraphCase
from generators.model import from_model

Member: TypeAlias = tuple[int, int] | str  # an input's position and axis, or an attribute that is a size
Group: TypeAlias = tuple[Member, ...]
Shapes: TypeAlias = list[tuple[int, ...]]
Keep: TypeAlias = Callable[[int], range]  # given an axis's length, the positions to keep

_MOST_CANDIDATES, _MOST_OF_A_GRAPH = 3000, 60  # fewer for a graph, whose model is rebuilt for each candidate
_SIZE_ATTRIBUTE = re.compile(r"[KN]\w?|(?!block)\w*(size|heads|groups?|dim)")
_CUTS: tuple[Keep, ...] = (lambda n: range(1), lambda n: range((n + 1) // 2), lambda n: range(n // 2, n))


def _without_parts(case: Case) -> Iterator[Case]:
    if isinstance(case, GraphCase):
        return
    for position, given in reversed(list(enumerate(case.inputs))):
        slot = case.schema.input_slot(position)
        if given and slot.optional:
            inputs = [*case.inputs[:position], None, *case.inputs[position + 1 :]]
            if any(one and not one.constant for one in inputs):
                while inputs[-1] is None:
                    inputs.pop()
                yield replace(case, inputs=tuple(inputs))
    if any(case.outputs[:-1]) and case.schema.outputs[len(case.outputs) - 1].optional:
        yield replace(case, outputs=case.outputs[:-1])
    for name in case.attributes:
        stated = case.schema.attributes[name]
        if stated.default is not None and not stated.required:
            yield replace(case, attributes={key: value for key, value in case.attributes.items() if key != name})


def _by_size(case: Case) -> list[list[Member]]:
    """The axes and size attributes, grouped by size, largest first. Equal sizes are likely to be one dimension."""
    members: dict[int, list[Member]] = defaultdict(list)
    for position, given in enumerate(case.inputs):
        if given and isinstance(case, GraphCase) and given.constant and given.value.dtype == np.int64:
            continue  # this constant holds a shape, or axes
        for axis, size in enumerate(given.value.shape if given else ()):
            if not position or size not in case.attributes.get("kernel_shape", ()):
                members[size].append((position, axis))
    for name, value in case.attributes.items():
        if isinstance(value, int) and value in members and _SIZE_ATTRIBUTE.fullmatch(name):
            members[value].append(name)
    return [members[size] for size in sorted(members, reverse=True) if size > 1]


def _groups(case: Case) -> Iterator[Group]:
    classes = _by_size(case)
    whole = (tuple(members) for members in classes)
    # Two dimensions may have one size by chance, and one dimension two sizes: features, and blocks of them.
    parts = (part for n in (1, 2, 3, 4) for members in classes if n < len(members) for part in combinations(members, n))
    unions = (tuple(chain(*several)) for n in (2, 3) for several in combinations(classes, n))
    return (group for group in chain(whole, parts, unions) if not all(isinstance(member, str) for member in group))


def _resized(case: Case, group: Group, keep: Keep) -> Case:
    inputs, attributes = list(case.inputs), dict(case.attributes)
    for member in group:
        if isinstance(member, str):
            attributes[member] = len(keep(attributes[member]))
        elif given := inputs[member[0]]:
            positions = np.array(keep(given.value.shape[member[1]]))
            inputs[member[0]] = replace(given, value=given.value.take(positions, member[1], mode="wrap"))
    resized = replace(case, inputs=tuple(inputs), attributes=attributes)
    return _written_anew(resized) if isinstance(resized, GraphCase) else resized


def _written_anew(case: GraphCase) -> Case:
    """The graph case with its model rebuilt for the input values and shapes that the case has now."""
    proto, values = onnx.load_model_from_string(case.model or b""), {one.name: one.value for one in case.inputs if one}
    del proto.graph.value_info[:]
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    for info in proto.graph.input:
        for dim, size in zip(info.type.tensor_type.shape.dim, values[info.name].shape):
            if dim.HasField("dim_value"):
                dim.dim_value = size
    return from_model(proto, case.fed())


def _output_shapes(case: Case) -> Shapes:
    """The shapes of the oracle's outputs, or an empty list if the case is invalid."""
    try:
        return [output.value.shape for output in checked_evaluation(case).outputs]
    except (InputError, OracleError):
        return []


def _candidates(case: Case) -> Iterator[Case | None]:
    """Smaller variants of the case. An invalid variant is yielded as None, so that it counts towards the limit."""
    before = _output_shapes(case)

    def fit(after: Shapes) -> bool:
        """Whether a variant is valid, and neither empties an output nor makes it grow, as a shorter kernel does."""
        return bool(after) and all(0 in old or 0 < math.prod(new) <= math.prod(old) for old, new in zip(before, after))

    for smaller in _without_parts(case):
        yield smaller if fit(_output_shapes(smaller)) else None
    for group in _groups(case):
        for keep in _CUTS:
            smaller = _resized(case, group, keep)
            yield smaller if fit(_output_shapes(smaller)) else None


def form_of(case: Case) -> object:
    """What identifies a case apart from its sizes and values: its input types, outputs and attribute names."""
    return tuple(given and str(given.value.dtype) for given in case.inputs), case.outputs, frozenset(case.attributes)


def shrink_node(case: Case, still_fails: Callable[[Case], bool], budget: int) -> Case:
    """The smallest failing case found in `budget` calls of `still_fails`. Every case tried obeys its op's rules."""
    tried = 0
    needed: set[object] = set()  # forms without a part that the failure needs, which are not tried again
    while True:
        for candidate in _candidates(case):
            tried += 1
            if budget <= 0 or tried > (_MOST_OF_A_GRAPH if isinstance(case, GraphCase) else _MOST_CANDIDATES):
                return case
            if candidate and form_of(candidate) not in needed:
                budget -= 1
                if still_fails(candidate):
                    case = candidate
                    break
                needed |= {form_of(candidate)} - {form_of(case)}
        else:
            return case
