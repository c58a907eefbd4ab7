"""Replaces each call of a model's local functions by the function's nodes.

onnx's own inliner will not do: it drops the defaults of attributes, and skips a function that imports another opset.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from graphlib import CycleError, TopologicalSorter
from itertools import count

import onnx
from onnx import helper, version_converter

from generators.errors import InputError

MOST_NODES = 1_000_000  # after inlining
MOST_DEPTH = 100  # of calls within calls
_CAST_LIKE_OPSET = 15

Opsets = Mapping[str, int]
Key = tuple[str, str, str]  # a function's domain, name and overload


def _graphs_of(attribute: onnx.AttributeProto) -> Sequence[onnx.GraphProto]:
    return [attribute.g] if attribute.HasField("g") else attribute.graphs


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (graph for attribute in node.attribute for graph in _graphs_of(attribute))


def _within(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from _within(graph.node)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(one.domain): one.version for one in owner.opset_import}


def _callee(node: onnx.NodeProto) -> Key:
    return _domain(node.domain), node.op_type, node.overload


def _defined(graph: onnx.GraphProto) -> list[str]:
    """The values that a graph itself gives a name."""
    names = [one.name for one in (*graph.input, *graph.initializer, *(t.values for t in graph.sparse_initializer))]
    return [name for name in (*names, *(name for node in graph.node for name in node.output)) if name]


def _set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Adding a node copies it, weights and all, so a graph whose nodes are the same is left alone."""
    old = len(graph.node)
    if len(nodes) == old and all(new is node for new, node in zip(nodes, graph.node)):
        return
    graph.node.extend(nodes)
    del graph.node[:old]


class _Names:
    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._numbers: dict[str, Iterator[int]] = {}

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            name = f"{wish}_{next(self._numbers.setdefault(wish, count(2)))}"
        self._taken.add(name)
        return name


@dataclass(frozen=True)
class _Scope:
    """The inside of one call. The main graph has no prefix, and keeps its names."""

    prefix: str
    opsets: Opsets
    values: Mapping[str, str]
    attributes: Mapping[str, onnx.AttributeProto]


class _Inliner:
    def __init__(self, model: onnx.ModelProto, functions: Mapping[Key, onnx.FunctionProto]) -> None:
        nodes = list(_within(model.graph.node))
        graphs = [model.graph, *(graph for node in nodes for graph in _subgraphs(node))]
        self._functions = functions
        self.node_names = _Names(node.name for node in nodes)
        self.value_names = _Names(name for graph in graphs for name in _defined(graph))
        self.versions: dict[str, int] = {}  # by the name of each inlined node, the opset that it was written for

    def expand_graph(self, graph: onnx.GraphProto, scope: _Scope) -> None:
        if scope.prefix:
            own = {name: self.value_names.fresh(scope.prefix + name) for name in dict.fromkeys(_defined(graph))}
            scope = replace(scope, values={**scope.values, **own})
            sparse = (tensor.values for tensor in graph.sparse_initializer)
            for named in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
                named.name = scope.values.get(named.name, named.name)
        _set_nodes(graph, [new for node in graph.node for new in self._expand(node, scope)])

    def _expand(self, node: onnx.NodeProto, scope: _Scope) -> Iterator[onnx.NodeProto]:
        """Changes the node, and gives either it or, for a call, the nodes that replace it."""
        for names in (node.input, node.output):
            names[:] = [scope.values.get(name, name) for name in names]
        for number, attribute in reversed(list(enumerate(node.attribute))):
            if not attribute.ref_attr_name:
                for graph in _graphs_of(attribute):
                    self.expand_graph(graph, scope)
            elif attribute.ref_attr_name in scope.attributes:
                name = attribute.name
                attribute.CopyFrom(scope.attributes[attribute.ref_attr_name])
                attribute.name = name
            else:
                del node.attribute[number]
        if scope.prefix:
            node.name = self.node_names.fresh(scope.prefix + (node.name or node.op_type))
        if _callee(node) in self._functions:
            yield from self._body(node, scope)
            return
        if scope.prefix:
            if _domain(node.domain) not in scope.opsets:
                raise InputError(f"node {node.name!r} is of the domain {node.domain!r}, which is not imported")
            self.versions[node.name] = scope.opsets[_domain(node.domain)]
        yield node

    def _body(self, call: onnx.NodeProto, outer: _Scope) -> Iterator[onnx.NodeProto]:
        function = self._functions[_callee(call)]
        prefix = f"{call.name or self.node_names.fresh(call.op_type)}/"
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise InputError(f"node {prefix[:-1]!r} has more inputs or outputs than the function {function.name}")
        values = dict.fromkeys(function.input, "") | dict(zip(function.input, call.input))
        repeated = []  # outputs that are also inputs, or that are listed twice
        for formal, actual in zip(function.output, call.output):
            if actual and values.setdefault(formal, actual) != actual:
                repeated.append((values[formal], actual))
        for name in (name for node in function.node for name in node.output):
            if name and name not in values:
                values[name] = self.value_names.fresh(prefix + name)

        scope = _Scope(prefix, {**outer.opsets, **_opsets(function)}, values, {})
        attributes = {one.name: one for one in call.attribute}
        for default in (one for one in function.attribute_proto if one.name not in attributes):
            attributes[default.name] = deepcopy(default)
            for graph in _graphs_of(attributes[default.name]):
                self.expand_graph(graph, scope)
        for node in function.node:
            yield from self._expand(deepcopy(node), replace(scope, attributes=attributes))
        for source, target in repeated:
            yield helper.make_node("Identity", [source], [target], self.node_names.fresh(f"{prefix}Identity"))


def _check_calls(model: onnx.ModelProto, functions: Mapping[Key, onnx.FunctionProto]) -> None:
    """Refuses recursion, and a model that would grow past the limits, before any work is done."""
    bodies = {key: [_callee(node) for node in _within(function.node)] for key, function in functions.items()}
    sizes: dict[Key, int] = {}
    depths: dict[Key, int] = {}
    try:
        for key in filter(bodies.__contains__, TopologicalSorter(bodies).static_order()):
            sizes[key] = 1 + sum(sizes.get(callee, 1) for callee in bodies[key])
            depths[key] = 1 + max((depths.get(callee, 0) for callee in bodies[key]), default=0)
    except CycleError as error:
        raise InputError(f"the function {error.args[1][0][1]} calls itself") from None
    if max(depths.values()) > MOST_DEPTH:
        raise InputError(f"calls are nested deeper than the limit of {MOST_DEPTH}")
    if sum(sizes.get(_callee(node), 1) for node in _within(model.graph.node)) > MOST_NODES:
        raise InputError(f"the model would pass the limit of {MOST_NODES:,} nodes")


@cache
def _schema(op: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, version, domain) if onnx.defs.has(op, version, domain) else None


def _signature(schema: onnx.defs.OpSchema) -> object:
    """What a node must agree with. Most new versions of an op only add types, and keep this as it is."""
    defaults = {name: (one.required, one.default_value.SerializeToString()) for name, one in schema.attributes.items()}
    return schema.deprecated, defaults, len(schema.inputs), len(schema.outputs)


def _needs_its_opset(node: onnx.NodeProto, version: int, earlier: int) -> bool:
    """Whether the earlier opset lacks the version of the op that the node was written for."""
    schema = _schema(node.op_type, _domain(node.domain), version)
    return schema is not None and schema.since_version > earlier


def _needs_converting(node: onnx.NodeProto, old: int, new: int) -> bool:
    domain = _domain(node.domain)
    if old == new or (domain, node.op_type) == ("", "Constant"):  # which has only gained forms
        return False
    if domain not in ("", "ai.onnx.ml"):  # nothing says that a custom op has stayed the same
        return True
    before, after = _schema(node.op_type, domain, old), _schema(node.op_type, domain, new)
    return before is not None and after is not None and _signature(before) != _signature(after)


@cache  # the converter takes some 25 ms to start, and a model repeats its nodes
def _upgraded_alone(serialized: bytes, old: int, new: int) -> list[onnx.NodeProto]:
    """The nodes that do in the new opset what this one does in the old."""
    node = onnx.NodeProto.FromString(serialized)
    if node.domain or list(_subgraphs(node)):
        raise RuntimeError("onnx has no converter for it")
    if node.op_type == "GroupNormalization":  # the converter would leave it as it is
        raise RuntimeError("its scale and bias were by group, and are now by channel")
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names if name] for names in (node.input, node.output)
    )
    alone = helper.make_model(helper.make_graph([node], "node", inputs, outputs))
    alone.opset_import[0].version = old
    graph = version_converter.convert_version(alone, new).graph
    nodes = [helper.make_node("Constant", [], [one.name], value=one) for one in graph.initializer] + list(graph.node)
    # Before opset 13, Hardmax works on all axes from `axis` on, which takes further nodes to keep.
    is_last_axis = any(one.name == "axis" and one.i == -1 for one in node.attribute)
    if node.op_type == "Hardmax" and old < 13 <= new and len(nodes) == 1 and not is_last_axis:
        raise RuntimeError("that needs onnx 1.24 or later")
    if node.op_type in ("Clip", "Pad") and old < 11:  # their attributes become inputs, which must have the data's type
        *nodes, last = nodes
        for position in range(1 if node.op_type == "Clip" else 2, len(last.input)):
            if constant := last.input[position]:
                if new < _CAST_LIKE_OPSET:
                    raise RuntimeError("the type of its input is not known")
                nodes.append(helper.make_node("CastLike", [constant, last.input[0]], [f"{constant}_cast"]))
                last.input[position] = f"{constant}_cast"
        nodes.append(last)
    return nodes


def _upgraded(node: onnx.NodeProto, old: int, new: int, inliner: _Inliner) -> Iterator[onnx.NodeProto]:
    inputs = [f"input{n}" if name else "" for n, name in enumerate(node.input)]
    outputs = [f"output{n}" if name else "" for n, name in enumerate(node.output)]
    plain = helper.make_node(node.op_type, inputs, outputs, domain=_domain(node.domain))
    plain.attribute.extend(node.attribute)
    subject = node.name or node.op_type
    try:
        parts = _upgraded_alone(plain.SerializeToString(), old, new)
    except (RuntimeError, ValueError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"node {subject!r} ({node.op_type}) cannot be converted from opset {old} to {new}: "
            f"{str(error).rpartition('failed: ')[2]}; export the model and its functions with one opset"
        ) from None
    values = dict(zip([*inputs, *outputs], [*node.input, *node.output]))
    main = next((part for part in parts if part.op_type == node.op_type), parts[-1])
    for part in parts:
        values |= {name: inliner.value_names.fresh(f"{subject}/{name}") for name in part.output if name not in values}
        copy = deepcopy(part)
        copy.name = node.name if part is main else inliner.node_names.fresh(f"{subject}/{part.op_type}")
        for names in (copy.input, copy.output):
            names[:] = [values.get(name, name) for name in names]
        yield copy


def _rewrite(graph: onnx.GraphProto, rewritten: Callable[[onnx.NodeProto], Iterable[onnx.NodeProto]]) -> None:
    for node in graph.node:
        for subgraph in _subgraphs(node):
            _rewrite(subgraph, rewritten)
    _set_nodes(graph, [new for node in graph.node for new in rewritten(node)])


def inline_functions(model: onnx.ModelProto) -> None:
    """A node `gelu` in the call `layer1` is then called `layer1/gelu`.

    The model keeps its opset, unless a function uses an op as a later one has it. Then the model is brought to that
    opset, since ops convert well only upwards.
    """
    functions = {(_domain(one.domain), one.name, one.overload): one for one in model.functions}
    _check_calls(model, functions)
    own, inliner = _opsets(model), _Inliner(model, functions)
    own.setdefault("", max(_opsets(function).get("", 1) for function in functions.values()))
    inliner.expand_graph(model.graph, _Scope("", own, {}, {}))

    def written_for(node: onnx.NodeProto) -> int:
        return inliner.versions.get(node.name) or own.get(_domain(node.domain), 1)

    opsets = dict(own)
    for node in _within(model.graph.node):
        domain, version = _domain(node.domain), written_for(node)
        if _needs_its_opset(node, version, opsets.setdefault(domain, version)):
            opsets[domain] = version

    def converted(node: onnx.NodeProto) -> Iterable[onnx.NodeProto]:
        old, new = written_for(node), opsets[_domain(node.domain)]
        return _upgraded(node, old, new, inliner) if _needs_converting(node, old, new) else [node]

    _rewrite(model.graph, converted)
    del model.functions[:]
    del model.opset_import[:]
    model.opset_import.extend(helper.make_opsetid(domain, version) for domain, version in opsets.items())
