"""What a case can be chosen for, beside the defects that it catches: its options, its sizes, and pairs of those."""

import re
from collections.abc import Collection, Iterator
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from benchmarks.defects import conditions_of
from generators.case import Input
from generators.coverage import parts_used
from generators.dtypes import is_float
from generators.traits import is_relation
from tools.choose_corpus.candidates import Candidate
from tools.choose_corpus.defects import catches, ignoring


class Goal(NamedTuple):
    worth: int  # the bytes that the corpus may spend on it
    terms: tuple[str, ...]  # such as `bias` or `bits=2`


_OPTION, _SIZE_OR_PAIR, _MINOR_PAIR = 50_000, 7_000, 2_000
_EMPTY = frozenset({Goal(_OPTION, ("empty",))})  # such a case shows nothing of its other options
# Of the generators' choices, some are only of the model's style, and of others one unusual value stands for all.
_OF_STYLE = re.compile(r"broadcast axis|empty| is 0|spelled out|source")
_OF_SIZE = re.compile(r"heads|head.size|dropped axes")
_TRAITS_OF_STYLE = ("shapes", "consumer", "sizes", "empty", "empty initializer")
_TENSORS_WITH_SIZES = 3  # the axes of the later inputs mostly follow from these
_conditions = cache(conditions_of)


def _name(term: str) -> str:
    return term.partition("=")[0].removeprefix("has ")


def _choices(one: Candidate) -> list[str]:
    features = sorted(feature for feature in one.features if not _OF_STYLE.search(feature))
    return [_name(feature) if _OF_SIZE.search(feature) else feature for feature in features]


def _own_traits(one: Candidate) -> dict[str, str]:
    """The traits that only this op has, such as `cache=grows`."""
    schema = one.drawn.schema
    others = {*schema.attributes, *(slot.name for slot in schema.inputs), *_TRAITS_OF_STYLE}
    return {key: value for key, value in one.traits.items() if not ("." in key or key in others or is_relation(key))}


def _sizes(tensor: Input) -> Iterator[str]:
    yield f"{tensor.name} has {tensor.value.ndim} axes"
    for axis, size in enumerate(tensor.value.shape, -tensor.value.ndim):
        classes = {
            "one element": size == 1 and axis >= -2,
            "many elements": size > 1,
            "whole vectors": size >= 16 and not size % 8 and axis == -1,
            "a tail": size > 16 and size % 8 and axis >= -3,
            "a tail past a tile": size > 128 and size % 8 and axis >= -2,
            "more than a byte counts": size > 256,
        }
        yield from (f"axis {axis} of {tensor.name} has {name}" for name, holds in classes.items() if holds)


def _values(first: Input) -> Iterator[str]:
    value = first.value
    if is_float(value.dtype) and value.size > 3:
        low, high = float(value.astype(np.float64).min()), float(value.astype(np.float64).max())
        classes = {
            "positive": low > 0,
            "negative": high < 0,
            "large": max(-low, high) > 15,
            "huge": max(-low, high) > 256,
        }
        yield from (f"{name} values" for name, holds in classes.items() if holds)
        if value.dtype == np.float16:  # whose squares and cubes overflow
            yield from (f"{name} values in float16" for name in ("large", "huge") if classes[name])


def _shapes_and_values(one: Candidate) -> Iterator[str]:
    first, *others = (given for given in one.drawn.inputs if given)
    tensors = [first, *(given for given in others if not re.search("scale|zero_point", given.name))]
    for tensor in tensors[:_TENSORS_WITH_SIZES]:
        yield from _sizes(tensor)
    for tensor in tensors[1:_TENSORS_WITH_SIZES]:  # kernels pack constant weights in advance, on a path of its own
        yield f"{tensor.name} is {'constant' if tensor.constant else 'fed'}"
    yield from _values(first)
    yield from (f"{name} is large" for name, share in one.sizes.items() if share > 0.7)
    if not one.features and all(size > 1 for size in first.value.shape[-2:]):
        yield "no option"  # where a port begins


@cache
def goals_of(one: Candidate) -> frozenset[Goal]:
    """The goals that a case has the form for, whether or not its outputs depend on them."""
    if one.traits["empty"] == "yes":
        return _EMPTY
    choices, own = _choices(one), [f"{key}={value}" for key, value in _own_traits(one).items()]
    conditions = [name for name, holds in _conditions(one.drawn.op).items() if holds(one.drawn)]
    unusual = {*conditions, *map(_name, choices), *(trait for trait in own if trait.endswith("=yes"))}
    # An option shows little where an axis has one element: one block has no stride, and one key no mask.
    with_room = product(choices, (f"{name} above its least" for name, share in one.sizes.items() if share))
    return frozenset(
        {
            *(Goal(_OPTION, (term,)) for term in (*parts_used(one.drawn, ()), *choices, *own)),
            *(Goal(_SIZE_OR_PAIR, (term,)) for term in _shapes_and_values(one)),
            *(Goal(_SIZE_OR_PAIR, pair) for pair in combinations(conditions, 2)),
            *(Goal(_MINOR_PAIR, pair) for pair in (*combinations(sorted(unusual), 2), *with_room)),
        }
    )


def goals_met(one: Candidate, potent: Collection[str]) -> frozenset[Goal]:
    """The goals that a case really meets.

    A pair is not met if the outputs stay the same without one of the two, though that one is `potent` in other cases.
    """
    if not one.fit or not (one.is_telling or goals_of(one) == _EMPTY):
        return frozenset()
    idle = {part for part in potent if catches(one, ignoring(part)) is False}
    return frozenset(goal for goal in goals_of(one) if len(goal.terms) == 1 or idle.isdisjoint(map(_name, goal.terms)))
