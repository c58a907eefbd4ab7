"""Makes a real node's failing case smaller. It has no recipe to shrink, so parts are dropped and axes are cut."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, combinations
from typing import TypeAlias

import numpy as np

from backends.oracle.core.evaluation import evaluate
from generators.case import Case

Member: TypeAlias = tuple[int, int] | str  # an input's position and axis, or an attribute that may be a size

_MOST_CANDIDATES = 3000


def _without_parts(case: Case) -> Iterator[Case]:
    for position, given in enumerate(case.inputs):
        if given and case.schema.input_slot(position).optional:
            inputs = [*case.inputs[:position], None, *case.inputs[position + 1 :]]
            while inputs[-1] is None:
                inputs.pop()
            if any(one and not one.constant for one in inputs):
                yield replace(case, inputs=tuple(inputs))
    if len(case.outputs) > 1 and case.schema.outputs[len(case.outputs) - 1].optional and any(case.outputs[:-1]):
        yield replace(case, outputs=case.outputs[:-1])


def _by_size(case: Case) -> list[list[Member]]:
    """What has one size is likely to be one dimension. The largest come first."""
    members: dict[int, list[Member]] = defaultdict(list)
    for position, given in enumerate(case.inputs):
        for axis, size in enumerate(given.value.shape if given else ()):
            members[size].append((position, axis))
    for name, value in case.attributes.items():
        if isinstance(value, int) and value in members and "block" not in name and "bits" not in name:
            members[value].append(name)
    return [members[size] for size in sorted(members, reverse=True) if size > 1]


def _cut(case: Case, group: tuple[Member, ...], keep: Callable[[int], slice]) -> Case:
    inputs, attributes = list(case.inputs), dict(case.attributes)
    for member in group:
        if isinstance(member, str):
            attributes[member] = len(range(attributes[member])[keep(attributes[member])])
        elif given := inputs[member[0]]:
            index = (*[slice(None)] * member[1], keep(given.value.shape[member[1]]))
            inputs[member[0]] = replace(given, value=np.ascontiguousarray(given.value[index]))
    return replace(case, inputs=tuple(inputs), attributes=attributes)


def _with_shorter_axes(case: Case) -> Iterator[Case]:
    classes = _by_size(case)
    whole = (tuple(members) for members in classes)
    # Two dimensions may have one size by chance, and one dimension two sizes: features, and blocks of them.
    parts = (part for n in (1, 2, 3, 4) for members in classes if n < len(members) for part in combinations(members, n))
    unions = (tuple(chain(*several)) for n in (2, 3) for several in combinations(classes, n))
    for group in chain(whole, parts, unions):
        if not all(isinstance(member, str) for member in group):
            yield _cut(case, group, lambda size: slice(1))
            yield _cut(case, group, lambda size: slice((size + 1) // 2))
            yield _cut(case, group, lambda size: slice(size // 2, None))


def _makes_sense(case: Case) -> bool:
    try:
        evaluate(case)
    except Exception:  # a formula stumbles in its own way over inputs that do not fit together
        return False
    return True


def cut_down(case: Case, still_fails: Callable[[Case], bool], budget: int) -> Case:
    """The smallest form found in at most `budget` calls of `still_fails`."""
    tried = 0
    while True:
        for candidate in chain(_with_shorter_axes(case), _without_parts(case)):
            tried += 1
            if budget <= 0 or tried > _MOST_CANDIDATES:
                return case
            if _makes_sense(candidate):
                budget -= 1
                if still_fails(candidate):
                    case = candidate
                    break
        else:
            return case
