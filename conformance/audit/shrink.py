"""Makes a real node's failing case smaller. It has no recipe to shrink, so parts are dropped and axes are cut."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, combinations
from typing import TypeAlias

import numpy as np

from backends.oracle.core.evaluation import evaluate
from generators.case import Case
from generators.dtypes import is_float

Member: TypeAlias = tuple[int, int] | str  # an input's position and axis, or an attribute that is a size
Group: TypeAlias = tuple[Member, ...]
Shapes: TypeAlias = list[tuple[int, ...]]
Keep: TypeAlias = Callable[[int], range]  # the positions to keep of so many

_MOST_CANDIDATES = 3000
_SIZE_ATTRIBUTE = re.compile(r"[KN]\w?|(?!block)\w*(size|heads|groups?|dim)")
_PARTS = r"groups?$|heads$"  # attributes that split a width
_LONE_INPUT = re.compile(r"bias|^B$|mask")  # no other input goes with it
_CUTS: tuple[Keep, ...] = (lambda n: range(1), lambda n: range((n + 1) // 2), lambda n: range(n // 2, n))


def _without_parts(case: Case, is_refereed: bool) -> Iterator[Case]:
    for position, given in reversed(list(enumerate(case.inputs))):
        slot = case.schema.input_slot(position)
        if given and slot.optional and (is_refereed or _LONE_INPUT.search(slot.name)):
            inputs = [*case.inputs[:position], None, *case.inputs[position + 1 :]]
            if any(one and not one.constant for one in inputs):
                while inputs[-1] is None:
                    inputs.pop()
                yield replace(case, inputs=tuple(inputs))
    if is_refereed and any(case.outputs[:-1]) and case.schema.outputs[len(case.outputs) - 1].optional:
        yield replace(case, outputs=case.outputs[:-1])
    for name, given_value in case.attributes.items():
        stated = case.schema.attributes[name]
        is_safe = is_refereed or isinstance(given_value, float) or given_value == stated.default
        if is_safe and stated.default is not None and not stated.required:
            yield replace(case, attributes={key: value for key, value in case.attributes.items() if key != name})


def _by_size(case: Case) -> list[list[Member]]:
    """What has one size is likely to be one dimension. The largest come first."""
    members: dict[int, list[Member]] = defaultdict(list)
    for position, given in enumerate(case.inputs):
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
    return replace(case, inputs=tuple(inputs), attributes=attributes)


def _output_shapes(case: Case) -> Shapes:
    """Empty if the oracle can make no sense of the case."""
    try:
        return [output.value.shape for output in evaluate(case).outputs]
    except Exception:  # a formula stumbles in its own way over inputs that do not fit together
        return []


def _divides(case: Case, attributes: str, width: int) -> bool:
    return all(0 < n <= width and width % n == 0 for name, n in case.attributes.items() if re.search(attributes, name))


def _are_rows(case: Case, axes: set[tuple[int, int]]) -> bool:
    inputs = {position: given for position, given in enumerate(case.inputs) if given}
    shapes = {position: given.value.shape for position, given in inputs.items()}
    names = " ".join(map(case.schema.input_name, inputs))
    sizes = {shapes[n][axis] for n, axis in axes}
    for n, axis in axes:
        is_feature = axis == len(shapes[n]) - 1 and (n == 0 or is_float(inputs[n].value.dtype))
        if is_feature or inputs[n].constant:
            return False
    # Lengths, offsets and windows would no longer fit.
    has_window = any(isinstance(value, list) for value in case.attributes.values())
    if re.search("cu_|cumulative|pads", names) or (("len" in names or has_window) and any(axis for _, axis in axes)):
        return False
    uncut = (shapes[n] for n, given in inputs.items() if not given.constant and n not in dict(axes))
    return len(sizes) == 1 and not any(shape[0] in sizes for shape in uncut if len(shape) > 1)


def _is_plainly_valid(case: Case, group: Group, smaller: Case, before: Shapes, after: Shapes) -> bool:
    """A formula takes its inputs for valid: it overlooks an axis that is too long, and broadcasts one of size 1.

    So only three kinds of dimension are cut: rows, output features, and the features of an elementwise op.
    """
    inputs = {position: given for position, given in enumerate(case.inputs) if given}
    axes = {member for member in group if isinstance(member, tuple)}
    features = {(position, given.value.ndim - 1) for position, given in inputs.items()}
    if not any(position == 0 for position, _ in axes):
        cut, sizes = {n for n, _ in axes}, {inputs[n].value.shape[axis] for n, axis in axes}
        left_behind = any(sizes & set(given.value.shape) for n, given in inputs.items() if n and n not in cut)
        is_safe = before[0] != after[0] and all(inputs[n].constant for n in cut) and not inputs[0].constant
        widths = [new for old, new in zip(before[0], after[0]) if new != old]
        is_safe &= not left_behind and all(_divides(smaller, _PARTS, width) for width in widths)
    elif axes == features:
        is_safe = before[0] == inputs[0].value.shape and _divides(smaller, _PARTS + "|block_size", after[0][-1])
    else:
        is_safe = len(axes) == len(group) and _are_rows(case, axes)
    # If the group leaves a member behind, doubling it makes that one too short, which a formula does notice.
    return is_safe and bool(_output_shapes(_resized(case, group, lambda n: range(2 * n))))


def _candidates(case: Case, is_refereed: bool) -> Iterator[Case | None]:
    """None stands for one that is invalid, since the search for it took time too."""
    before = _output_shapes(case)

    def fit(after: Shapes) -> bool:
        """A cut that empties an output or makes it grow, as a shorter kernel does, has changed the node."""
        return bool(after) and all(0 in old or 0 < math.prod(new) <= math.prod(old) for old, new in zip(before, after))

    for smaller in _without_parts(case, is_refereed):
        yield smaller if fit(_output_shapes(smaller)) else None
    for group in _groups(case):
        for keep in _CUTS:
            after = _output_shapes(smaller := _resized(case, group, keep))
            is_valid = fit(after) and (is_refereed or _is_plainly_valid(case, group, smaller, before, after))
            yield smaller if is_valid else None


def form_of(case: Case) -> object:
    """All but its sizes and values."""
    return tuple(given and str(given.value.dtype) for given in case.inputs), case.outputs, frozenset(case.attributes)


def shrink_node(case: Case, still_fails: Callable[[Case], bool], budget: int, is_refereed: bool) -> Case:
    """The smallest form found in at most `budget` calls of `still_fails`.

    `is_refereed` says that `still_fails` rejects invalid cases. Otherwise only safe cuts are made.
    """
    tried = 0
    needed: set[object] = set()  # forms without a part that the failure needs, which are not tried again
    while True:
        for candidate in _candidates(case, is_refereed):
            tried += 1
            if budget <= 0 or tried > _MOST_CANDIDATES:
                return case
            if candidate and form_of(candidate) not in needed:
                budget -= 1
                if still_fails(candidate):
                    case = candidate
                    break
                needed |= {form_of(candidate)} - {form_of(case)}
        else:
            return case
