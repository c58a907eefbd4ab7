"""One module for each family of fusions. A pattern is a function that writes the graph which an optimiser looks for."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from generators.choices import Picker, Recipe
from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.case import GraphCase
from generators.graphs.mutations import mutated
from generators.graphs.writing import case_of
from generators.registry import Registry

Writer: TypeAlias = Callable[[GraphBuilder], Tensor]


@dataclass(frozen=True)
class Pattern:
    write: Writer
    becomes: tuple[str, ...]  # a graph was fused if it has gained a node of one of these ops,
    loses: tuple[str, ...]  # or lost one of these
    fused_by: str  # a backend that does so
    variant_of: str  # a pattern whose known findings hold for this one too

    def shows_in(self, before: Counter[str], after: Counter[str]) -> bool:
        """Whether a graph with these ops was fused, if it became one with those."""
        return any(after[op] > before[op] for op in self.becomes) or any(after[op] < before[op] for op in self.loses)

    @property
    def family(self) -> str:
        return self.write.__module__.rpartition(".")[2]


PATTERNS: Registry[Pattern] = Registry(__name__)


def pattern(
    becomes: str = "", loses: str = "", fused_by: str = "ort-default", variant_of: str = ""
) -> Callable[[Writer], Writer]:
    """Registers a pattern, which is named after the op that it fuses to, or else after what it holds.

    `becomes` names the ops that a fused graph gains, and `loses` those that go where no new node comes. Ops are
    separated by commas. Without any, a pattern becomes the op that it or its `variant_of` is named after. A test holds
    the first form to being fused by the backend `fused_by`.

    A variant is one form of another pattern that takes a path of its own through an optimiser. As a pattern, that form
    gets all the near misses. Write it by calling the other pattern on `graph.only(...)`.
    """

    def register(write: Writer) -> Writer:
        gained, lost = (tuple(filter(None, ops.split(", "))) for ops in (becomes, loses))
        gained = gained if gained or lost else (variant_of or write.__name__,)
        PATTERNS.add(write.__name__, Pattern(write, gained, lost, fused_by, variant_of))
        return write

    return register


def build_graph(op: str, picker: Picker, seed: int) -> tuple[Recipe, GraphCase]:
    graph = GraphBuilder(picker, seed)
    case = case_of(mutated(graph, graph.finish(PATTERNS[op].write(graph))), op)
    return replace(graph.recipe(op), graph=True), case
