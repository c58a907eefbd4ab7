"""The walk through a pattern: each form as it is, and each single mutation once, the most telling first.

A near miss is a change to one place, and a place is a node with the kinds of its operands and readers. So a node that
is the same in two forms of a pattern is changed in only one of them, and one with other neighbours is changed in both.

A fault that needs both a later form and a change to a node that an earlier form has too is left to the graphs after the
walk.
"""

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import TypeAlias

from generators.choices import Recipe
from generators.graphs.builder import GOES_ON, ONE_SIZE, GraphBuilder
from generators.graphs.mutations import KINDS, applied, which
from generators.graphs.mutations.changes import Change
from generators.graphs.patterns import PATTERNS
from generators.graphs.sketch import Node, Sketch

Picks: TypeAlias = Mapping[str, int]

# Near misses are listed where all axes have the size 3, since taking one axis for another is then valid.
_ALL_3 = {ONE_SIZE: 2}
_CONFUSING_AXES = "axis", "broadcast", "chain", "operand order", "scales", "sharing"  # so these keep one size
_OF_WINDOWS = "attribute", "two attributes"  # and these keep 3, over which the last of two-wide strides hangs
# A change comes the later, the more changes of its place come before it, the more nodes before its own are just like
# it, and the more often the same change has come up in earlier forms. These are the delays for each, before its kind's
# weight divides them. Only those for earlier forms grow ever more slowly, or a pattern's last forms would never come.
_FOR_A_CHANGE, _FOR_A_TWIN, _FOR_A_FORM = 0.6, 0.3, 0.8
# Changes to a whole model that are made in each form, as those of its types are. Opset 10 is the first with quantizers,
# and 21 changed most ops.
_IN_EACH_FORM = {"10", "21", "all shapes stated", "of unknown rank"}
# Unchanged graphs are what exporters really write. Each form comes early; later come forms that differ from the first
# in several choices, and those with an axis of 1.
_FORMS_AT, _MIXED_FORMS_AT, _SIZE_1_AT = 0.15, 0.7, 0.7
_MOST_MIXED_FORMS = 30


@dataclass(frozen=True)
class Step:
    picks: Picks | None  # of the form; without them, the seed picks any
    lateness: float  # its place in the order, to which a seed adds up to `spread`
    spread: float
    kind: str = ""  # of its mutation, if it has one
    where: str = ""
    how: str = ""


def _written(op: str, picks: Picks, seed: int = 0) -> tuple[GraphBuilder, Sketch]:
    graph = GraphBuilder(lambda name, edges: min(picks.get(name, 0), len(edges) - 1), seed)
    return graph, graph.finish(PATTERNS[op].write(graph))


@cache
def forms_of(op: str) -> list[tuple[Picks, GraphBuilder, Sketch]]:
    """The first form, and one for each other option of each choice, also of those that only some options lead to."""
    found: list[tuple[Picks, GraphBuilder, Sketch]] = []
    waiting, seen = [dict[str, int]()], {GOES_ON}
    while waiting:
        picks = waiting.pop(0)
        graph, sketch = _written(op, picks | _ALL_3)
        found.append((picks, graph, sketch))
        for name, options in graph.forms.items():
            if name not in seen:
                waiting += [picks | {name: options.index(one)} for one in list(dict.fromkeys(options))[1:]]
                seen.add(name)
    return found


def _places(sketch: Sketch) -> dict[str, tuple[Hashable, int]]:
    """By label, what makes each node a place of its own, and how many nodes before it in the graph are just like it."""
    makers = {name: node for node in sketch.nodes for name in node.outputs}

    def operand(name: str) -> Hashable:
        if leaf := sketch.leaves.get(name):
            return leaf.source, leaf.value.dtype.name, leaf.value.size > 1
        return name and (makers[name].op, *sorted(makers[name].attributes))

    def kind_of(node: Node) -> Hashable:
        is_of_a_vector = len(sketch.tensors[node.inputs[0]].shape) == 1  # which has the rank of a bias or a scale
        readers = sorted({one.op for one in sketch.own_nodes if node.outputs[0] in one.inputs})
        return node.op, is_of_a_vector, tuple(readers), *sorted(node.attributes), *map(operand, node.inputs)

    places, counts = {}, Counter[Hashable]()
    for node in sketch.nodes:
        places[node.label] = kind_of(node), counts[kind_of(node)]
        counts[kind_of(node)] += 1
    return places


def _identity(
    kind: str, change: Change, sketch: Sketch, places: Mapping[str, tuple[Hashable, int]]
) -> tuple[Hashable, Hashable, int]:
    """What the change does, the place at which it does that, and how many twins of that place come before it."""
    label = re.split("[. ]", change.where)[0]
    if label in places:
        return (kind, sketch.node(label).op, change.where.removeprefix(label), change.how), *places[label]
    # What another type or opset does to a whole graph depends on the ops that it has.
    depends_on_ops = kind in ("type", "integer type", "neighbour", "chain") or not _IN_EACH_FORM.isdisjoint(change[:2])
    ops = tuple(sorted(node.op for node in sketch.nodes))
    return (kind, change.where, change.how), ops if depends_on_ops else None, int(label == "every")


def _near_misses(op: str) -> Iterator[Step]:
    seen, forms_with = set[Hashable](), Counter[Hashable]()
    for picks, _graph, sketch in forms_of(op):
        places, made = _places(sketch), set[Hashable]()
        for name, kind in KINDS.items():
            earlier = Counter[str]()  # the valid changes of each place so far
            for change in kind.changes(sketch):
                deed, _, twins = identity = _identity(name, change, sketch, places)
                listed_with = "" if name == "opset" else change.where
                if identity not in seen:
                    if not applied(sketch, name, change):
                        continue
                    delay = _FOR_A_CHANGE * earlier[listed_with] + _FOR_A_TWIN * twins
                    delay += _FOR_A_FORM * math.sqrt(forms_with[deed])
                    yield Step(picks, delay / kind.weight, _FOR_A_CHANGE / kind.weight, name, change.where, change.how)
                    seen.add(identity)
                    made.add(deed)
                earlier[listed_with] += 1
        forms_with.update(made)


def _choices(op: str) -> dict[str, tuple[object, ...]]:
    return {name: options for _, graph, _ in forms_of(op) for name, options in graph.forms.items()}


def _unchanged(op: str) -> Iterator[Step]:
    combinations = math.prod(len(set(options)) for options in _choices(op).values())
    yield from [Step(None, _FORMS_AT, _MIXED_FORMS_AT)] * min(combinations // 2, _MOST_MIXED_FORMS)
    seen = set[str]()
    for picks, graph, _ in forms_of(op):
        yield Step(picks, 0, _FORMS_AT) if picks else Step(picks, -1, 0)
        if GOES_ON in graph.forms:
            yield Step({**picks, GOES_ON: graph.forms[GOES_ON].index(False)}, 0, 2 * _FORMS_AT)
        for name, sizes in graph.sizes.items():
            if 1 in sizes and name not in seen:
                yield Step({**picks, name: sizes.index(1)}, 0, _SIZE_1_AT)
                seen.add(name)


@cache
def _steps(op: str) -> list[Step]:
    return [*_unchanged(op), *_near_misses(op)]


def walk(op: str, seed: int) -> list[Step]:
    """Seeds differ in the order of steps that are about equally telling, and in each step's sizes and values."""
    random = Random(f"{seed} {op} walk")
    return sorted(_steps(op), key=lambda step: step.lateness + step.spread * random.random())


def _one_of_each(options: Mapping[str, Sequence[int]], random: Random) -> dict[str, int]:
    """Of Random's methods, only random() is promised to give the same sequence in every Python."""
    return {name: some[int(random.random() * len(some))] for name, some in options.items()}


def _sizes_above_1(sizes: Mapping[str, Sequence[int]], random: Random) -> dict[str, int]:
    """An axis of 1 would hide most faults."""
    options = {name: [n for n, size in enumerate(some) if size != 1] or [0] for name, some in sizes.items()}
    return _one_of_each(options, random)


def recipe_of(op: str, step: Step, random: Random) -> Recipe:
    """With sizes of its own, if its mutation is valid there."""
    seed = int(random.random() * 2**30)
    sizes = {name: some for _, graph, _ in forms_of(op) for name, some in graph.sizes.items()}
    own = {ONE_SIZE: 1 + int(3 * random.random())} if step.kind in _CONFUSING_AXES else _sizes_above_1(sizes, random)
    own = _ALL_3 if step.kind in _OF_WINDOWS else own
    if step.picks is None:
        options = {name: [some.index(one) for one in dict.fromkeys(some)] for name, some in _choices(op).items()}
        return Recipe(op, seed, {**own, **_one_of_each(options, random)}, graph=True)
    if not step.kind:
        return Recipe(op, seed, {**own, **step.picks}, graph=True)
    for tried, values in ((own, seed), (_ALL_3, seed), (_ALL_3, 0)):
        _, sketch = _written(op, {**tried, **step.picks}, values)
        for number, change in enumerate(KINDS[step.kind].changes(sketch)):
            if change[:2] == (step.where, step.how) and applied(sketch, step.kind, change):
                return Recipe(op, values, {**tried, **step.picks, step.kind: 1, which(step.kind): number}, graph=True)
    raise AssertionError(f"{step} was listed with the last of these")


def covered(op: str, seed: int, count: int) -> tuple[int, int]:
    """How many near misses the first `count` graphs of a seed have, and how many there are."""
    steps = walk(op, seed)
    return sum(bool(step.kind) for step in steps[:count]), sum(bool(step.kind) for step in steps)
