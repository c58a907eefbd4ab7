"""From a recipe to its case and its input sets."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import Picker, Recipe
from generators.errors import InputError
from generators.graphs.patterns import build_graph
from generators.ops import GENERATORS
from generators.real import fill as fill_real
from generators.real_builder import RealBuilder
from generators.schema import schemas

Drawn: TypeAlias = tuple[Recipe, Case]

SPELLED_OUT = "c"  # begins a name that holds its case's choices
_SEED_BYTES = 4


def build_with(
    op: str,
    picker: Picker,
    seed: int,
    feature_rate: float = 1.0,
    input_set: int = 0,
    real: bool = False,
    crowded: bool = False,
) -> Drawn:
    if real:
        fill_real(real_node := RealBuilder(schemas()[op], picker, seed, input_set=input_set))
        node: NodeBuilder = real_node
    else:
        GENERATORS[op].fill(node := NodeBuilder(schemas()[op], picker, seed, feature_rate, input_set, crowded))
    case = node.finish()
    return node.recipe(op), case


def build(recipe: Recipe, input_set: int = 0) -> Drawn:
    """The case of a recipe, and the recipe without the picks that played no part."""

    def picker(name: str, edges: Sequence[float]) -> int:
        return min(recipe.picks[name], len(edges) - 1) if name in recipe.picks else 0

    if recipe.graph:
        return build_graph(recipe.op, picker, recipe.seed)
    built, case = build_with(recipe.op, picker, recipe.seed, input_set=input_set, real=recipe.real)
    return built if recipe.resizes else replace(built, resizes=False), case


def input_sets(recipe: Recipe, case: Case) -> list[Case]:
    """The case, and if its model takes them, other inputs: of other sizes too, where its shapes are symbolic."""
    if recipe.real or recipe.graph:
        return [case, *(build(recipe, input_set=step)[1] for step in range(1, recipe.steps))]
    variants = [recipe]
    is_symbolic = any(given and given.symbolic_axes and not given.constant for given in case.inputs)
    if recipe.lengths and recipe.resizes and is_symbolic:
        resized = {name: (recipe.picks.get(name, 0) + 1) % recipe.offered[name] for name in recipe.lengths}
        variants.insert(0, Recipe(recipe.op, recipe.seed, {**recipe.picks, **resized}))
    for variant in variants:
        _, other = build(variant, input_set=1)
        if other.has_model_of(case):
            return [case, other]
    return [case]


def complexity(recipe: Recipe) -> tuple[bool, int, int]:
    return recipe.real, len(recipe.picks), sum(recipe.picks.values())


def spelled_out(recipe: Recipe) -> Recipe:
    """With a name that holds all its choices, for a small case that no seed and number give."""
    picks = bytes([not recipe.resizes, *recipe.sequence]).rstrip(b"\0")
    code = base64.urlsafe_b64encode(recipe.seed.to_bytes(_SEED_BYTES) + picks).decode().rstrip("=")
    return replace(recipe, name=SPELLED_OUT + code)


def from_spelling(op: str, name: str) -> Drawn:
    try:
        data = base64.urlsafe_b64decode(name.removeprefix(SPELLED_OUT) + "==")
    except ValueError:
        raise InputError(f"{name} is not a whole name of a case") from None
    seed, keeps_sizes, picks = data[:_SEED_BYTES], data[_SEED_BYTES : _SEED_BYTES + 1], iter(data[_SEED_BYTES + 1 :])
    recipe, case = build_with(op, lambda _, edges: min(next(picks, 0), len(edges) - 1), int.from_bytes(seed))
    return replace(recipe, name=name, resizes=not any(keeps_sizes)), case
