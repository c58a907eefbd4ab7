"""One module for each family of fusions. A pattern is a function named after the op that it fuses to."""

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from generators.choices import Picker, Recipe
from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.case import GraphCase
from generators.graphs.mutations import mutated
from generators.registry import Registry

Pattern: TypeAlias = Callable[[GraphBuilder], Tensor]

PATTERNS: Registry[Pattern] = Registry(__name__)


def pattern(write: Pattern) -> Pattern:
    PATTERNS.add(write.__name__, write)
    return write


def build_graph(op: str, picker: Picker, seed: int, feature_rate: float) -> tuple[Recipe, GraphCase]:
    graph = GraphBuilder(picker, seed, feature_rate)
    case = mutated(graph, graph.finish(PATTERNS[op](graph))).case(op)
    return replace(graph.recipe(op), graph=True), case
