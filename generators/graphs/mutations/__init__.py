"""The near misses of a pattern. Each mutation applies to any graph, and gives one with its own right answer.

A kind of mutation lists its changes: where, how, and the function that makes it. For each place, the change that is
most likely to slip through a fusion's checks comes first. One that is invalid is passed over.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from generators.errors import Invalid
from generators.graphs.builder import GraphBuilder
from generators.graphs.mutations.changes import Change, Changes
from generators.graphs.sketch import Sketch
from generators.registry import Registry

Lister: TypeAlias = Callable[[Sketch], Changes]

_TRIES = 4


@dataclass(frozen=True)
class Kind:
    changes: Lister
    weight: float  # a kind with twice the weight gets twice as far down the list of each place, in the same budget


KINDS: Registry[Kind] = Registry(__name__)


def mutation(name: str, weight: float) -> Callable[[Lister], Lister]:
    """Registers a kind of mutation. Its name becomes a trait that says where, and `NAME.how` one that says how.

    The weights follow how many distinct failures each kind gave in the whole walks on ONNX Runtime 1.22, 1.26 and 1.32.
    So a changed attribute or type gets further in the same budget than a swapped op.
    """

    def register(changes: Lister) -> Lister:
        KINDS.add(name, Kind(changes, weight))
        return changes

    return register


def applied(sketch: Sketch, kind: str, change: Change) -> Sketch | None:
    """None if the result is invalid."""
    labels = {kind: change.where} | ({f"{kind}.how": change.how} if change.how else {})
    try:
        return replace(change.make(sketch), labels={**sketch.labels, **labels}).settled()
    except (Invalid, LookupError):  # or an earlier mutation has taken its place away
        return None


def which(kind: str) -> str:
    """The name of the choice among a kind's changes. Whether to make one is a choice with the kind's own name."""
    return f"which {kind}"


def mutated(graph: GraphBuilder, sketch: Sketch) -> Sketch:
    """Changes are listed for the pattern itself, so that dropping one mutation leaves the others as they are."""
    pattern = sketch
    for name, kind in KINDS.items():
        if graph.sometimes(name) and (changes := list(kind.changes(pattern))):
            first = graph.one_of(which(name), *range(len(changes)))
            tried = [*changes, *changes][first : first + min(_TRIES, len(changes))]
            sketch = next(filter(None, (applied(sketch, name, change) for change in tried)), sketch)
    return sketch
