"""What a case can be chosen for, without any defect being tried on it: its options, and the classes of its sizes."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import combinations

from benchmarks.defects import conditions_of
from generators.case import Input
from generators.coverage import parts_used
from generators.traits import is_relation
from tools.choose_corpus.candidates import Candidate

PLAINEST = "no option"  # where a port begins
EMPTY = frozenset({"empty=yes"})  # such a case shows nothing of its other options
# Of the generators' choices, some are only of the model's style, and of others one unusual value stands for all.
_OF_STYLE = re.compile(r"broadcast axis|empty| is 0|spelled out|source")
_OF_SIZE = re.compile(r"heads|head.size|dropped axes")
_TRAITS_OF_STYLE = ("shapes", "consumer", "sizes", "empty initializer")
_TENSORS_WITH_SIZES = 3  # the axes of the later inputs mostly follow from these
_conditions = cache(conditions_of)


def _options(one: Candidate) -> set[str]:
    """The parts of the schema, the generator's choices, and the op's own traits, such as `cache=grows`."""
    case = one.drawn
    own = (key for key in one.traits if "." not in key and key not in (*case.schema.attributes, *_TRAITS_OF_STYLE))
    traits = (f"{key}={one.traits[key]}" for key in own if not is_relation(key))
    features = (feature for feature in one.features if not _OF_STYLE.search(feature))
    choices = (feature.rpartition("=")[0] if _OF_SIZE.search(feature) else feature for feature in features)
    return {*parts_used(case, ()), *choices, *traits}


def _sizes(tensor: Input) -> Iterator[str]:
    yield f"{tensor.name} has {tensor.value.ndim} axes"
    for axis, size in enumerate(tensor.value.shape, -tensor.value.ndim):
        classes = {
            "one element": size == 1 and axis >= -2,
            "many elements": size > 1,
            "whole vectors": size >= 16 and not size % 8 and axis == -1,
            "a tail": size > 16 and size % 8 and axis >= -3,
            "a tail past a tile": size > 128 and size % 8 and axis >= -2,
        }
        yield from (f"axis {axis} of {tensor.name} has {name}" for name, holds in classes.items() if holds)


def goals_of(one: Candidate) -> frozenset[str]:
    if one.traits["empty"] == "yes":
        return EMPTY
    case, goals = one.drawn, _options(one)
    met = [name for name, condition in _conditions(case.op).items() if condition(case)]
    goals |= {" with ".join(pair) for pair in combinations(met, 2)}
    first, *others = (given for given in case.inputs if given)
    tensors = [first, *(given for given in others if not re.search("scale|zero_point", given.name))]
    for tensor in tensors[:_TENSORS_WITH_SIZES]:
        goals.update(_sizes(tensor))
    # Kernels pack constant weights in advance, on a path of its own.
    goals |= {
        f"{tensor.name} is {'constant' if tensor.constant else 'fed'}" for tensor in tensors[1:_TENSORS_WITH_SIZES]
    }
    if one.traits.get(f"{first.name}.values") == "large":
        goals.add("large values")
    if not one.features and all(size > 1 for size in first.value.shape[-2:]):
        goals.add(PLAINEST)
    return frozenset(goals)
