"""Mutations of the values of constants and inputs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from generators.dtypes import Array, integer_range, is_float, is_integer
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import (
    Changes,
    is_scale,
    leaf_change,
    leaf_uses,
    own_leaves,
    shared_change,
    with_together,
)
from generators.graphs.sketch import Leaf, Sketch

_NORMALIZING = "ReduceMean", "LayerNormalization", "InstanceNormalization"
_LONGEST_SHAPE = 8
_OPEN_END = 2**31 - 1  # of a Slice


def _with_element(index: int, element: float, value: Array) -> Array:
    changed = value.copy()
    changed.flat[index] = element
    return changed


def other_structures(value: Array) -> Iterator[tuple[str, Callable[[Array], Any]]]:
    for index in range(value.size) if value.size <= _LONGEST_SHAPE else (value.size - 1,):
        own, prefix = value.flat[index].item(), f"element {index} " if value.size > 1 else ""
        others = {"plus 1": own + 1, "minus 1": own - 1} if abs(own) < _OPEN_END else {"is 2": 2}
        others |= {
            how: other for how, other in {"is -1": -1, "is 0": 0}.items() if other not in (own, own + 1, own - 1)
        }
        yield from ((prefix + how, partial(_with_element, index, other)) for how, other in others.items())
    if (np.roll(value, 1) != value).any():
        yield "rolled", partial(np.roll, shift=1)
    if value.size > 2 and value.flat[-1] != value.flat[-2]:
        yield "last two swapped", lambda own: own.ravel()[[*range(own.size - 2), -1, -2]].reshape(own.shape)
    if value.ndim == 1 and value.size > 2 and min(value[:2]) > 0 and max(value[:2]) < _OPEN_END:
        yield "first two merged", lambda own: [1, own[0] * own[1], *own[2:]]  # of a shape, which keeps its size


def _of_a_constant(leaf: Leaf, of_quantizer: bool) -> Iterator[tuple[str, Callable[[Array], Any]]]:
    value = leaf.value
    if leaf.is_structure:
        yield from other_structures(value)
    elif leaf.source == "fed":
        if is_integer(value.dtype) and value.dtype.itemsize > 1:
            yield "negated", np.negative
    elif is_float(value.dtype) and not value.any():
        yield from ((f"plus {term}", partial(np.add, term)) for term in (1, -1, 0.001))
    elif is_float(value.dtype) and np.isinf(value).all():
        yield "finite", partial(np.full_like, fill_value=-2)
    elif is_float(value.dtype) and (value.size == 1 or of_quantizer):
        factors = (-1, 2, 1e-9, 0.5, 1000, 1.01) if of_quantizer else (2, -1, 0, 1.01, 0.5)
        with np.errstate(over="ignore"):
            changed = {factor: value * value.dtype.type(factor) for factor in factors}
        for factor, product in changed.items():
            underflows = factor and not product.all()
            if np.isfinite(product).all() and not underflows:
                yield f"times {factor}", partial(np.multiply, factor)
    elif is_float(value.dtype) and (value == value.flat[0]).all():
        yield "times 2", partial(np.multiply, 2)
    elif is_integer(value.dtype) and (value.size == 1 or (value == value.flat[0]).all()):
        yield "another", lambda own: own // 2 + 3
        low, high = integer_range(value.dtype)
        if high < 256:
            yield "least", partial(np.full_like, fill_value=low)
            yield "most", partial(np.full_like, fill_value=high)
    elif value.dtype == np.bool_:
        yield "negated", np.logical_not
    if leaf.source != "fed" and not leaf.is_structure and value.size > 1 and (value == value.flat[0]).all():
        yield "the last differs", partial(_with_element, -1, value.flat[0] + 1)


@mutation("constant", 1.5)
def _constants(sketch: Sketch) -> Changes:
    """Changes one value of a constant."""
    changes = (
        leaf_change(node, position, how, change)
        for node, position, leaf in leaf_uses(sketch)
        if leaf.value.size
        for how, change in _of_a_constant(leaf, is_scale(node, position))
    )
    yield from with_together(changes, sketch)
    for name, leaf in own_leaves(sketch).items():
        if len(uses := [(node, n) for node, n, _ in leaf_uses(sketch) if node.inputs[n] == name]) > 1:
            yield from (shared_change(name, *way) for way in _of_a_constant(leaf, is_scale(*uses[0])))


@mutation("values", 1.5)
def _values(sketch: Sketch) -> Changes:
    """Makes an input 20 times as large or 100 times as small, or adds 1000 to it.

    A rewrite may hold only for ordinary values: it drops a limit that they do not reach, or an epsilon, or takes a
    variance as the difference of two large numbers.
    """
    for name, leaf in own_leaves(sketch).items():
        if leaf.source == "fed" and is_float(leaf.value.dtype) and leaf.value.size > 1:
            for factor in (20, 0.01):
                yield shared_change(name, f"times {factor}", partial(np.multiply, factor))
            if any(node.op in _NORMALIZING for node in sketch.own_nodes):
                yield shared_change(name, "plus 1000", partial(np.add, 1000))
