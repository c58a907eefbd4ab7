"""A model's input sets: the user's own, and made-up values for whatever is not given.

Without any given inputs there are up to three sets, each of which can show other faults:

1. The usual sizes (`USUAL`).
2. Other sizes (`OTHER`), with padding at the end of a row. This shows a lost mask, or a size that is kept from the
   first run.
3. The first sizes with other values. This shows a result that is kept from the first run.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from conformance.models.given import checked, read_set, sets_at, stored_bytes
from conformance.models.input_sizes import (
    OTHER,
    USUAL,
    continues_one_sequence,
    declared_dtype,
    declared_sizes,
    declared_type,
    head_sizes,
    is_total,
    settle_sizes,
)
from conformance.models.made_up import Maker
from generators.dtypes import Array, is_float
from generators.errors import InputError, nearest
from generators.model import fed_inputs

MOST_MADE_UP_BYTES = 256 << 20  # in one set
MOST_BYTES = 4 << 30  # of all sets together, since they are all kept in memory
MOST_SETS = 10_000


@dataclass(frozen=True)
class InputSet:
    name: str  # for the user, such as "inputs/b.npz"
    values: dict[str, Array]  # may also override an initializer that is listed among the graph's inputs
    made_up: tuple[str, ...]  # the inputs that were made up
    optional: bool = False  # a made-up set after the first, which is dropped if the model cannot take it
    padded: bool = False  # it is made up, and a mask or a length marks some of its positions as padding


def _make_up(maker: Maker) -> dict[str, Array]:
    """Values for the inputs that are not given."""
    lacking, total = [info for info in fed_inputs(maker.graph) if info.name not in maker.given], 0
    for info in lacking:
        if not declared_type(info).HasField("shape"):
            raise InputError(f"input {info.name!r} has no declared shape; give its value with --inputs")
        shape = maker.sizes.shape(info)
        total += math.prod(shape) * declared_dtype(info).itemsize
        if total > MOST_MADE_UP_BYTES:
            raise InputError(
                f"with {info.name!r} of shape {shape}, made-up inputs pass their limit of "
                f"{MOST_MADE_UP_BYTES >> 20} MB; set smaller sizes with --dim, or give values with --inputs"
            )
    return {info.name: maker.value(info) for info in lacking}


def _symbolic_sizes(graph: onnx.GraphProto, values: Mapping[str, Array]) -> dict[str, int]:
    """The size of each symbolic axis in `values`. Where axes of one name differ in size, the first counts."""
    found: dict[str, int] = {}
    for info in graph.input:
        if info.name in values:
            for size, length in zip(declared_sizes(info), values[info.name].shape):
                if isinstance(size, str):
                    found.setdefault(size, length)
    return found


def _completed(
    graph: onnx.GraphProto, name: str, given: Mapping[str, object], set_dims: Mapping[str, int], seed: int
) -> InputSet:
    infos, fed = {info.name: info for info in graph.input}, fed_inputs(graph)
    try:
        for unknown in [key for key in given if key not in infos]:
            hint = nearest(str(unknown), infos) or f", only {[info.name for info in fed]}"
            raise InputError(f"the model has no input {unknown!r}{hint}")
        values = {key: checked(infos[key], value, set_dims) for key, value in given.items()}
        sizes = settle_sizes(graph, fed, _symbolic_sizes(graph, values) | dict(set_dims), USUAL)
        made_up = _make_up(Maker(graph, sizes, seed, values))
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    values |= made_up
    return InputSet(name, {key: values[key] for key in infos if key in values}, tuple(made_up))


def _check_total(size: int, name: object) -> None:
    if size > MOST_BYTES:
        raise InputError(f"with {name}, the inputs pass their limit of {MOST_BYTES >> 30} GB in all; give fewer sets")


def _given_sets(
    graph: onnx.GraphProto, given: Sequence[Path | Mapping[str, Array]], set_dims: Mapping[str, int], seed: int
) -> list[InputSet]:
    sources: list[Path | Mapping[str, Array]] = []
    for argument in given:
        sources += [argument] if isinstance(argument, Mapping) else sets_at(argument)
    if len(sources) > MOST_SETS:
        raise InputError(f"there are {len(sources):,} input sets, and the limit is {MOST_SETS:,}; give fewer sets")
    stored = 0
    for path in (source for source in sources if isinstance(source, Path)):
        stored += stored_bytes(path)
        _check_total(stored, path)

    fed = [info.name for info in fed_inputs(graph)]
    with_defaults = [info.name for info in graph.input if info.name not in fed]
    sets, total = [], 0
    for number, source in enumerate(sources, 1):
        if isinstance(source, Path):
            one = _completed(graph, str(source), read_set(source, fed, with_defaults), set_dims, seed)
        else:
            name = f"given inputs {number} of {len(sources)}" if len(sources) > 1 else "given inputs"
            one = _completed(graph, name, source, set_dims, seed)
        total += sum(value.nbytes for value in one.values.values())
        _check_total(total, one.name)
        sets.append(one)
    return sets


def _are_equal(values: Mapping[str, Array], others: Mapping[str, Array]) -> bool:
    return all(np.array_equal(value, others[name]) for name, value in values.items())


def _made_up_set(maker: Maker) -> InputSet:
    values = _make_up(maker)
    facts = [f"{name}={size}" for name, size in maker.sizes.dims.items() if size and not is_total(name)]
    if len(facts) > 4:  # a decoder whose axes have no names has hundreds
        facts[4:] = ["..."]
    is_padded = maker.padded and not _are_equal(values, _make_up(replace(maker, padded=False)))
    if is_padded:
        facts.append("padded")
    elif maker.varied:
        facts.append("second set")
    name = f"made-up inputs ({', '.join(facts)})" if facts else "made-up inputs"
    return InputSet(name if values else "no inputs", values, tuple(values), optional=maker.varied, padded=is_padded)


def _made_up_sets(graph: onnx.GraphProto, set_dims: Mapping[str, int], seed: int) -> list[InputSet]:
    fed = fed_inputs(graph)
    first = _made_up_set(Maker(graph, settle_sizes(graph, fed, set_dims, USUAL), seed, {}))
    sizes = settle_sizes(graph, fed, set_dims, OTHER)
    padded = not continues_one_sequence(graph, sizes)
    if not padded:
        sizes = settle_sizes(graph, fed, set_dims, replace(OTHER, batch=1))
    try:
        second = _made_up_set(Maker(graph, sizes, seed, {}, varied=True, padded=padded))
    except InputError:  # the second set would be too large
        return [first]
    return [first] if _are_equal(first.values, second.values) else [first, second]


def with_the_first_sizes_again(
    graph: onnx.GraphProto, made_up: list[InputSet], set_dims: Mapping[str, int], seed: int
) -> list[InputSet]:
    """The made-up sets, and a further one with the first set's sizes and other values, unless all have one size.

    A runtime that keeps a result for each shape is wrong only where one shape gets two different values.
    """
    first = made_up[0]
    if len({repr([value.shape for value in one.values.values()]) for one in made_up}) == 1:
        return made_up
    again = _made_up_sets(graph, set_dims, abs(seed) + 1)[0]
    name = f"{first.name}, drawn a second time"
    return made_up if _are_equal(first.values, again.values) else [*made_up, replace(again, name=name, optional=True)]


def input_sets(
    graph: onnx.GraphProto, given: Sequence[Path | Mapping[str, Array]], set_dims: Mapping[str, int], seed: int
) -> list[InputSet]:
    """The given sets, with made-up values for the inputs that they lack.

    If none is given, there is a made-up set, and a second one of other sizes and with padding.
    """
    fed = fed_inputs(graph)
    for info in fed:
        if not declared_type(info).elem_type:
            raise InputError(f"input {info.name!r} is not a tensor, and only tensors can be fed")
    symbols = {size for info in fed for size in declared_sizes(info) if isinstance(size, str)}
    for name in sorted(set_dims.keys() - symbols):
        raise InputError(f"no input has the dimension {name!r}{nearest(name, symbols) or f', only {sorted(symbols)}'}")
    return _given_sets(graph, given, set_dims, seed) if given else _made_up_sets(graph, set_dims, seed)


def other_inputs(graph: onnx.GraphProto, inputs: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """Variants of `inputs` with other symbolic sizes, for finding out which inner axes follow them.

    The first variant changes all sizes, and halves the long ones since that is cheap. Each later variant doubles one
    size alone.
    """
    fed, heads = fed_inputs(graph), head_sizes(graph)
    own = _symbolic_sizes(graph, {info.name: inputs[info.name] for info in fed})
    sizes = {name: length for name, length in own.items() if not is_total(name)}
    free = {name: length for name, length in sizes.items() if length and name not in heads}
    changes = [{name: 2 * length} for name, length in free.items()]
    if free:
        changes.insert(0, {name: length // 2 if length >= 8 else 2 * length for name, length in free.items()})
    for change in changes:
        with suppress(InputError):  # the inputs would be too large, or have no declared shape
            made_up = _make_up(Maker(graph, settle_sizes(graph, fed, sizes | change, USUAL), 0, {}))
            # Integers are always made up anew, since they may be lengths that must match the new sizes.
            yield dict(inputs) | {
                name: value
                for name, value in made_up.items()
                if not is_float(value.dtype) or value.shape != inputs[name].shape
            }
