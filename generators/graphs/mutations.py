"""The near misses of a pattern. Each mutation applies to any graph, and gives one with its own right answer.

A kind of mutation lists its changes: where, how, and the function that makes it. One that is invalid is passed over.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import permutations
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from generators.dtypes import integer_range, is_float, is_integer
from generators.errors import Invalid
from generators.graphs.builder import GraphBuilder
from generators.graphs.changes import Change, float_leaves, leaf_change, leaf_uses, retyped, spread, stating, with_rank
from generators.graphs.sketch import NEWEST_OPSET, Leaf, Node, Sketch, schema_at

Changes: TypeAlias = Iterator[Change]

KINDS: dict[str, tuple[Callable[[Sketch], Changes], float]] = {}
_TRIES, _MOST_CHANGES = 4, 250
_QUANTIZERS = "QuantizeLinear", "DequantizeLinear"


def mutation(name: str, share: float) -> Callable[[Callable[[Sketch], Changes]], Callable[[Sketch], Changes]]:
    def register(changes: Callable[[Sketch], Changes]) -> Callable[[Sketch], Changes]:
        KINDS[name] = changes, share
        return changes

    return register


def _with_known_divisors(sketch: Sketch) -> Sketch:
    for divisor in (node.inputs[1] for node in sketch.nodes if node.op == "Div"):
        if is_integer(sketch.tensors[divisor].dtype) and divisor not in sketch.leaves:
            raise Invalid("an integer divisor that is computed could be 0")
    return sketch


def mutated(graph: GraphBuilder, sketch: Sketch) -> Sketch:
    """Changes are listed for the pattern itself, so that dropping one mutation leaves the others as they are."""
    pattern = sketch
    for kind, (changes_of, share) in KINDS.items():
        if not graph.sometimes(kind, share) or not (changes := [*changes_of(pattern)][:_MOST_CHANGES]):
            continue
        first = graph.one_of(f"which {kind}", *range(len(changes)))
        for where, how, make in [*changes, *changes][first : first + min(_TRIES, len(changes))]:
            labels = {kind: where} | ({f"{kind}.how": how} if how else {})
            try:
                sketch = _with_known_divisors(replace(make(sketch), labels={**sketch.labels, **labels}).settled())
                break
            except (Invalid, LookupError):  # or an earlier mutation has taken its place away
                continue
    return sketch


def _is_scale(node: Node, position: int) -> bool:
    return node.op in _QUANTIZERS and position == 1


@mutation("constant", 0.22)
def _constants(sketch: Sketch) -> Changes:
    for node, position, leaf in leaf_uses(sketch):
        change = partial(leaf_change, node, position)
        if leaf.is_structure and leaf.value.size > 1:
            yield change("rolled", lambda value: np.roll(value, 1))
        elif (
            leaf.source != "fed" and is_float(leaf.value.dtype) and (leaf.value.size == 1 or _is_scale(node, position))
        ):
            for factor in (2, 0.5, 1.01, *([] if _is_scale(node, position) else [1.5, -1, 0])):
                yield change(f"times {factor}", partial(np.multiply, factor))
        elif leaf.source != "fed" and is_integer(leaf.value.dtype) and leaf.value.size == 1:
            low, high = integer_range(leaf.value.dtype)
            yield change("another", lambda value: value // 2 + 3)
            yield from (
                change(how, partial(np.full_like, fill_value=n))
                for how, n in (("least", low), ("most", high))
                if high < 256
            )
        elif leaf.source == "fed" and is_integer(leaf.value.dtype) and leaf.value.dtype.itemsize > 1:
            yield change("negated", np.negative)


@mutation("axis", 0.2)
def _axes(sketch: Sketch) -> Changes:
    for node in sketch.nodes:
        rank, schema = len(sketch.tensors[node.inputs[0]].shape), schema_at(node.op, sketch.opset)
        if "perm" in node.attributes:
            yield from (stating(node, "perm", perm) for perm in (*map(list, permutations(range(rank))), None))
        elif "axes" in node.attributes:
            several = [[-2, -1], list(range(1, rank)), [0, -1], None] * (rank > 1)
            yield from (
                stating(node, "axes", axes) for axes in (*([n] for n in range(-rank, rank)), *several) if axes != []
            )
        elif schema and "axis" in schema.attributes and node.op not in _QUANTIZERS:
            yield from (stating(node, "axis", axis) for axis in (*range(-rank, rank), None))


_OTHER_VALUES: dict[str, list[Any]] = {
    **{name: [0.3, 2.0, -1.0, 0.0] for name in ("alpha", "beta", "gamma")},
    **{name: [0, 1] for name in ("keepdims", "transA", "transB", "ceil_mode", "count_include_pad", "allowzero")},
    "epsilon": [0.5, 1e-12, 1e-3],
    "auto_pad": ["SAME_UPPER", "SAME_LOWER", "VALID"],
    "approximate": ["none", "tanh"],
    "storage_order": [1],
}


def _of_windows(rank: int) -> dict[str, list[list[int]]]:
    """The default comes first."""
    steps = [[1] * rank, [2] * rank, [1] * (rank - 1) + [2]]
    return {"strides": steps, "dilations": steps, "pads": [[0] * 2 * rank, [1] * 2 * rank, [0] * rank + [1] * rank]}


def _offered(sketch: Sketch) -> Iterator[tuple[Node, str, Any, list[Any]]]:
    """Each attribute that a node could have in some opset, with its default and its other values."""
    for node in sketch.nodes:
        schema, spatial = schema_at(node.op, NEWEST_OPSET), _of_windows(len(sketch.tensors[node.inputs[0]].shape) - 2)
        for name, stated in schema.attributes.items() if schema else ():
            default = helper.get_attribute_value(stated.default_value) if stated.default_value.name else None
            default = default.decode() if isinstance(default, bytes) else default
            yield (
                (node, name, spatial[name][0], spatial[name][1:])
                if name in spatial
                else (node, name, default, _OTHER_VALUES.get(name, []))
            )


@mutation("attribute", 0.25)
def _attributes(sketch: Sketch) -> Changes:
    for node, name, default, values in _offered(sketch):
        yield from (stating(node, name, value) for value in values if value != node.attributes.get(name, default))
        if name in node.attributes and default not in (None, node.attributes[name]) and name != "block_size":
            yield stating(node, name, None, "left out")


@mutation("default written out", 0.12)
def _defaults(sketch: Sketch) -> Changes:
    for node, name, default, _ in _offered(sketch):
        if default is not None and name not in node.attributes and name != "precision":
            yield stating(node, name, default)._replace(how="")


@mutation("rank", 0.15)
def _ranks(sketch: Sketch) -> Changes:
    for node, position, leaf in (
        use for use in leaf_uses(sketch) if not use[2].is_structure and use[0].op not in _QUANTIZERS
    ):
        rank = len(sketch.tensors[node.outputs[0]].shape)
        for how, more in (("one more", leaf.value.ndim + 1), ("the result's", rank), ("above the result's", rank + 1)):
            if more > leaf.value.ndim:
                yield leaf_change(node, position, how, partial(with_rank, more))
        if leaf.value.ndim:
            yield leaf_change(node, position, "one less", lambda value: value[0])


@mutation("broadcast", 0.2)
def _broadcasts(sketch: Sketch) -> Changes:
    for node, position, leaf in leaf_uses(sketch):
        if node.op not in ("Add", "Sub", "Mul", "Div", "Pow", "Where", "Sum", "Gemm", "LayerNormalization", "MatMul"):
            continue
        own, full = leaf.value.shape, sketch.tensors[node.outputs[0]].shape
        shapes = {f"axis {n - len(own)} is 1": (*own[:n], 1, *own[n + 1 :]) for n in range(len(own))}
        shapes |= {"scalar": (), "one element": (1,), "row": full[-1:], "whole": full, "wider": (2, *full)}
        shapes |= {"column": (*full[-2:-1], 1), "leading": (*full[:1], *[1] * (len(full) - 1))}
        for shape, how in {shape: how for how, shape in reversed(shapes.items()) if shape != own}.items():
            yield leaf_change(node, position, how, partial(spread, shape, True))
        if not own:
            yield leaf_change(node, position, "row of equal values", partial(spread, full[-1:], False))


@mutation("scales", 0.25)
def _scales(sketch: Sketch) -> Changes:
    def relaid(node: Node, axis: int | None, shape: tuple[int, ...], sketch: Sketch) -> Sketch:
        for position in range(1, len(sketch.node(node.label).inputs)):
            sketch = leaf_change(node, position, "", partial(spread, shape, True)).make(sketch)
        return stating(node, "axis", axis).make(stating(node, "block_size", None).make(sketch))

    for node in (node for node in sketch.nodes if node.op in _QUANTIZERS):
        shape = sketch.tensors[node.inputs[0]].shape
        forms: dict[str, tuple[int | None, tuple[int, ...]]] = {"scalar": (None, ()), "one element": (None, (1,))}
        forms |= {f"axis {axis}": (axis, (shape[axis],)) for axis in (*range(len(shape)), -1) if shape}
        yield from (Change(node.label, how, partial(relaid, node, *form)) for how, form in forms.items())


@mutation("operand order", 0.1)
def _orders(sketch: Sketch) -> Changes:
    def swapped(label: str, sketch: Sketch) -> Sketch:
        inputs = sketch.node(label).inputs
        return sketch.with_node(label, inputs=(*inputs[:-2], inputs[-1], inputs[-2]))

    for node in sketch.nodes:
        if node.op in ("Add", "Sub", "Mul", "Div", "MatMul", "Where", "Concat", "Sum") and len(set(node.inputs)) > 1:
            yield Change(node.label, "", partial(swapped, node.label))


_NEAR_OPS = {"Mul": ["Div", "Add"], "Div": ["Mul"], "Add": ["Sub", "Mul"], "Sub": ["Add"], "ReduceMean": ["ReduceSum"]}
_NEAR_OPS |= {"Erf": ["Tanh"], "Tanh": ["Erf"], "Sigmoid": ["HardSigmoid"], "AveragePool": ["MaxPool"]}


@mutation("op", 0.04)
def _ops(sketch: Sketch) -> Changes:
    for node in sketch.nodes:
        yield from (
            Change(node.label, op, partial(Sketch.with_node, label=node.label, op=op))
            for op in _NEAR_OPS.get(node.op, [])
        )


@mutation("optional", 0.12)
def _optionals(sketch: Sketch) -> Changes:
    def used(label: str, position: int, sketch: Sketch) -> Sketch:
        outputs = sketch.node(label).outputs
        name = f"{outputs[0]}_out{position}"
        wider = sketch.with_node(label, outputs=(outputs[0], *[""] * (position - 1), name))
        return replace(wider, outputs=(*sketch.outputs, name))

    for node in sketch.nodes:
        schema = schema_at(node.op, sketch.opset)
        assert schema
        for position, slot in enumerate(schema.inputs[: len(node.inputs)]):
            if slot.option == schema.FormalParameterOption.Optional and node.inputs[position]:
                yield Change(
                    f"{node.label}.{position}",
                    "left out",
                    partial(Sketch.with_input, label=node.label, position=position, name=""),
                )
        for position in range(len(node.outputs), len(schema.outputs)) if node.op != "BatchNormalization" else ():
            yield Change(f"{node.label} output {position}", "used", partial(used, node.label, position))


@mutation("type", 0.2)
def _types(sketch: Sketch) -> Changes:
    def all_floats(dtype: Any, sketch: Sketch) -> Sketch:
        for node in (node for node in sketch.nodes if node.attributes.get("to") == TensorProto.FLOAT):
            sketch = stating(node, "to", helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).make(sketch)
        return retyped(float_leaves(sketch, dtype), sketch)

    is_arithmetic = all(
        node.op in ("Add", "Sub", "Mul", "Div", "MatMul", "Transpose", "Relu", "Neg") for node in sketch.nodes
    )
    for dtype in ("float16", "float64", *["int32", "int64"] * is_arithmetic):
        yield Change("all floats", dtype, partial(all_floats, dtype))
    indices = [name for name, leaf in sketch.leaves.items() if leaf.source == "fed" and leaf.value.dtype == np.int64]
    if indices:
        yield Change("indices", "int32", partial(retyped, dict.fromkeys(indices, np.dtype(np.int32))))


@mutation("integer type", 0.25)
def _integer_types(sketch: Sketch) -> Changes:
    def codes_of(*nodes: Node) -> list[str]:
        """With their zero points."""
        names = (name for node in nodes for name in node.inputs if name in sketch.leaves)
        return [name for name in names if is_integer(dtype := sketch.leaves[name].value.dtype) and dtype.itemsize == 1]

    quantizers = [node for node in sketch.nodes if node.op in _QUANTIZERS]
    of_activations = [
        node for node in quantizers if sketch.leaves.get(node.inputs[0], Leaf(np.zeros(0), "fed")).source == "fed"
    ]
    groups = {node.label: codes_of(node) for node in quantizers}
    for where, names in (*groups.items(), *[("activations", codes_of(*of_activations))] * len(groups)):
        for dtype in map(
            np.dtype, ("int8", "uint8", "int16", "uint16", "int4", "uint4")[: 4 if where == "activations" else 6]
        ):
            if names and sketch.leaves[names[0]].value.dtype != dtype:
                yield Change(where, dtype.name, partial(retyped, dict.fromkeys(names, dtype)))


def _inner(sketch: Sketch) -> Iterator[tuple[Node, str]]:
    return ((node, name) for node in sketch.nodes for name in node.outputs if name not in sketch.outputs)


@mutation("cast", 0.15)
def _casts(sketch: Sketch) -> Changes:
    """All before a value is in another float type."""

    def cast(name: str, dtype: str, sketch: Sketch) -> Sketch:
        needed = {name}
        for node in reversed(sketch.nodes):
            needed |= set(node.inputs) if needed & set(node.outputs) else set()
        nodes = [
            replace(one, inputs=tuple(f"{n}_cast" if n == name else n for n in one.inputs)) for one in sketch.nodes
        ]
        users = [number for number, node in enumerate(sketch.nodes) if name in node.inputs]
        nodes.insert(users[0], Node("added Cast", "Cast", (name,), (f"{name}_cast",), {"to": TensorProto.FLOAT}))
        if not (earlier := {one: to for one, to in float_leaves(sketch, dtype).items() if one in needed}):
            raise Invalid("nothing before it is float32")
        return retyped(earlier, replace(sketch, nodes=tuple(nodes)))

    values = {name: name for name in sketch.leaves} | {name: node.label for node, name in _inner(sketch)}
    for name, where in values.items():
        if name in sketch.tensors and sketch.tensors[name].dtype == np.float32 and sketch.tensors[name].shape:
            yield from (Change(where, dtype, partial(cast, name, dtype)) for dtype in ("float16", "float16", "float64"))


@mutation("source", 0.12)
def _sources(sketch: Sketch) -> Changes:
    for node, position, leaf in leaf_uses(sketch):
        others = ["initializer"] if leaf.source == "fed" else ["fed", "Constant node"]
        others += ["initializer that is overridden"] * (leaf.source != "fed" and not leaf.is_structure)
        yield from (leaf_change(node, position, source, source=source) for source in others)


@mutation("second use", 0.15)
def _second_uses(sketch: Sketch) -> Changes:
    def consumed(name: str, sketch: Sketch) -> Sketch:
        op, stated = ("Neg", {}) if is_float(sketch.tensors[name].dtype) else ("Cast", {"to": TensorProto.FLOAT})
        node = Node(f"added {op} of {name}", op, (name,), (f"{name}_used",), stated)
        return replace(sketch, nodes=(*sketch.nodes, node), outputs=(*sketch.outputs, *node.outputs))

    def returned(name: str, sketch: Sketch) -> Sketch:
        return replace(sketch, outputs=tuple(dict.fromkeys((*sketch.outputs, name))))

    for node, name in _inner(sketch):
        yield Change(node.label, "an output", partial(returned, name))
        yield Change(node.label, "a consumer", partial(consumed, name))
    for name, leaf in sketch.leaves.items():
        if leaf.value.size > 1 and leaf.source != "fed" and not leaf.is_structure:
            yield Change(name, "a consumer", partial(consumed, name))


@mutation("sharing", 0.1)
def _sharing(sketch: Sketch) -> Changes:
    def twice(sketch: Sketch) -> Sketch:
        """The whole graph again on other inputs, with the same constants."""
        fed = {name: leaf for name, leaf in sketch.leaves.items() if leaf.source == "fed" and leaf.value.size > 1}
        own = {*fed, *(name for node in sketch.nodes for name in node.outputs if name)}

        def twins(names: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(f"{name}_twin" if name in own else name for name in names)

        nodes = [
            replace(n, label=f"{n.label} again", inputs=twins(n.inputs), outputs=twins(n.outputs)) for n in sketch.nodes
        ]
        leaves = {
            f"{name}_twin": leaf if leaf.is_structure else replace(leaf, value=np.array(np.flip(leaf.value)))
            for name, leaf in fed.items()
        }
        return replace(
            sketch,
            nodes=(*sketch.nodes, *nodes),
            leaves={**sketch.leaves, **leaves},
            outputs=(*sketch.outputs, *twins(sketch.outputs)),
        )

    aliases, earlier = (
        [],
        [name for name, leaf in sketch.leaves.items() if leaf.value.size > 1 and not leaf.is_structure],
    )
    for node in sketch.nodes:
        for position, name in enumerate(node.inputs):
            alike = (
                one
                for one in earlier
                if name and one != name and sketch.tensors.get(one, ())[:2] == sketch.tensors[name][:2]
            )
            for other in [*alike][:2] if not _is_scale(node, position) else ():
                make = partial(Sketch.with_input, label=node.label, position=position, name=other)
                aliases.append(Change(f"{node.label}.{position}", f"takes {other}", make))
        earlier += node.outputs
    yield from [Change("all constants", "the graph twice", twice)] * max(len(aliases) // 2, 1)
    yield from aliases


@mutation("opset", 0.2)
def _opsets(sketch: Sketch) -> Changes:
    yield from (
        Change(str(n), "", partial(replace, opset=n)) for n in (13, 11, 14, 18, 19, 20, 21, 22, 23, 12, 10, 9, 7)
    )


@mutation("symbolic", 0.25)
def _symbolic(sketch: Sketch) -> Changes:
    for count, where in (0, "no axis"), (1, "the first axis"), (2, "two axes"), (9, "all axes"):
        if count != sketch.symbolic_axes:
            yield Change(where, "", partial(replace, symbolic_axes=count))


@mutation("subgraph", 0.05)
def _subgraphs(sketch: Sketch) -> Changes:
    yield Change("with its constants", "", partial(replace, subgraph="with its constants"))
    yield Change("without its constants", "", partial(replace, subgraph="without its constants"))
