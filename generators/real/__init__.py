"""Nodes of published architectures, at their real sizes. `architectures.toml` has the sizes and their sources.

A form is a function that writes a node as an exporter or a quantizer does, for one kind of architecture.

Runtimes choose other kernels by size, so widths are the published ones. To keep a case within seconds, only the tokens
and pixels, the rows of a vocabulary and the number of experts are cut. A form must pass each size through
`RealBuilder.extent`, or shrinking cannot lower it.
"""

import tomllib
from collections import Counter
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import TypeAlias

from generators.choices import Recipe
from generators.real_builder import RealBuilder
from generators.registry import discover

Architecture: TypeAlias = SimpleNamespace
Form: TypeAlias = Callable[[RealBuilder, Architecture], None]

# What one case may cost the oracle. Forms keep their widths, and take as many tokens or pixels as these allow.
ELEMENTS, SCORES, MULTIPLY_ADDS = 1_000_000, 2_000_000, 300_000_000

ARCHITECTURE = "architecture"  # the name of the choice among an op's forms

_FORMS: dict[str, list[tuple[Form, str]]] = {}


@cache
def architectures() -> dict[str, Architecture]:
    tables = tomllib.loads(Path(__file__).with_name("architectures.toml").read_text(encoding="utf-8"))
    return {name: Architecture(name=name, **table) for name, table in tables.items()}


def form(op: str, *needs: str) -> Callable[[Form], Form]:
    """Register a form of an op, for each architecture that has one of these words in its `has`."""

    def register(function: Form) -> Form:
        _FORMS.setdefault(op, []).extend((function, word) for word in needs)
        return function

    return register


@cache
def forms_of(op: str) -> list[tuple[Form, Architecture]]:
    discover(__name__)
    pairs = (
        (function, one) for one in architectures().values() for function, word in _FORMS.get(op, []) if word in one.has
    )
    return list({(function, one.name): (function, one) for function, one in pairs}.values())


def nodes_by_architecture() -> dict[str, dict[str, int]]:
    """How many forms of each op an architecture has."""
    discover(__name__)
    nodes: dict[str, Counter[str]] = {name: Counter() for name in architectures()}
    for op in sorted(_FORMS):
        for _, architecture in forms_of(op):
            nodes[architecture.name][op] += 1
    return {name: dict(counts) for name, counts in nodes.items()}


def fill(node: RealBuilder) -> None:
    function, architecture = node.one_of(ARCHITECTURE, *forms_of(node.schema.op))
    function(node, architecture)


def architecture_of(recipe: Recipe) -> str:
    """Empty for a small case."""
    return str(forms_of(recipe.op)[recipe.picks.get(ARCHITECTURE, 0)][1].name) if recipe.real else ""
