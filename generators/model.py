"""A case as an ONNX model, and back."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import AttributeProto, helper, numpy_helper

from generators.case import Case, Input
from generators.dtypes import Array, DType, from_adapter, name_of
from generators.errors import InputError, Invalid, nearest
from generators.graphs.case import GRAPH, PATTERN, GraphCase
from generators.graphs.patterns import PATTERNS
from generators.schema import CONTRIB_DOMAIN, Schema, schemas

# Old releases reject new versions, so a model gets the lowest that its types need: (IR version, opset).
_BASE_VERSIONS = (8, 17)
_VERSIONS_BY_TYPE_PREFIX = {
    "float8": (9, 19),
    "int4": (10, 21),
    "uint4": (10, 21),
    "float4": (11, 23),
    "float8_e8m0": (12, 24),
}
CONSUMED = "consumed"
STANDARD_DOMAINS = ("", "ai.onnx")
# Apart from this op, the contrib ops of the default domain are deprecated from opset 10 on.
_STILL_CURRENT = "SimplifiedLayerNormalization"
_LAST_OPSET_OF_THE_DEPRECATED = 9


def versions_for(dtypes: set[DType]) -> tuple[int, int]:
    needed = [
        versions
        for prefix, versions in _VERSIONS_BY_TYPE_PREFIX.items()
        if any(name_of(dtype).startswith(prefix) for dtype in dtypes)
    ]
    return max([_BASE_VERSIONS, *needed])


def _versions(schema: Schema, dtypes: set[DType]) -> tuple[int, int]:
    ir_version, opset = versions_for(dtypes)
    deprecated = schema.domain == "" and schema.version == 1 and schema.op != _STILL_CURRENT
    return ir_version, _LAST_OPSET_OF_THE_DEPRECATED if deprecated else opset


def _declare(
    info: onnx.ValueInfoProto, name: str, dtype: DType, shape: Sequence[int | str], sparse: bool = False
) -> None:
    info.name = name
    declared = info.type.sparse_tensor_type if sparse else info.type.tensor_type
    declared.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
    declared.shape.SetInParent()
    for size in shape:
        if isinstance(size, str):
            declared.shape.dim.add(dim_param=size)
        else:
            declared.shape.dim.add(dim_value=size)


def _symbol(tensor: str, axis: int) -> str:
    """ONNX wants an identifier, and some runtimes parse it as an expression. `inputs[2]` becomes `inputs_2`."""
    return f"{tensor.replace('[', '_').removesuffix(']')}_{axis}"


def add_consumer(graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
    output, node.output[0] = node.output[0], CONSUMED
    graph.node.append(helper.make_node("Shape", [CONSUMED], [f"{CONSUMED}_shape"]))
    graph.node.append(helper.make_node("Reshape", [CONSUMED, f"{CONSUMED}_shape"], [output], allowzero=1))


def _is_consumer(nodes: Sequence[onnx.NodeProto]) -> bool:
    if [(node.op_type, node.domain) for node in nodes[1:]] != [("Shape", ""), ("Reshape", "")]:
        return False
    node, shape, reshape = nodes
    is_plain = not shape.attribute and attributes_of(reshape) == {"allowzero": 1}
    return is_plain and shape.input == node.output[:1] and reshape.input == [*shape.input, *shape.output]


def to_model(case: Case, output_types: Sequence[tuple[DType, Sequence[int | None]]]) -> bytes:
    """`output_types` has the dtype and the sizes of each graph output. A size of None is left to the runtime."""
    if case.model is not None:
        return case.model
    schema = case.schema
    inputs = {given.name: given for given in case.inputs if given}
    dtypes = {given.value.dtype for given in inputs.values()} | {dtype for dtype, _ in output_types}
    ir_version, opset = _versions(schema, dtypes)
    model = onnx.ModelProto(ir_version=ir_version, producer_name="opconform")
    model.opset_import.add(domain="", version=opset)
    model.opset_import.add(domain=CONTRIB_DOMAIN, version=1)

    graph = model.graph
    graph.name = case.op
    node = graph.node.add(op_type=case.op, domain=schema.domain, name=case.name, output=case.outputs)
    node.input.extend(given.name if given else "" for given in case.inputs)
    for name, value in sorted(case.attributes.items()):
        kind = getattr(AttributeProto, schema.attributes[name].type)
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    if case.consumer:
        add_consumer(graph, node)
    sparse = [name for slot, name in zip(schema.inputs, node.input) if slot.sparse]
    for name, given in inputs.items():
        if given.constant:
            graph.initializer.append(numpy_helper.from_array(given.value, name))
        else:
            sizes = enumerate(given.value.shape)
            shape = [_symbol(name, axis) if axis in given.symbolic_axes else size for axis, size in sizes]
            _declare(graph.input.add(), name, given.value.dtype, shape, name in sparse)
    for position, (dtype, settled) in zip(case.output_positions, output_types, strict=True):
        name = case.outputs[position]
        shape = [_symbol(name, axis) if size is None else size for axis, size in enumerate(settled)]
        _declare(graph.output.add(), name, dtype, shape)
    serialized: bytes = model.SerializeToString()
    return serialized


def _attribute_value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRING:
        return value.decode()
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode() for text in value]
    return value


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: _attribute_value(attribute) for attribute in node.attribute}


def schema_of(node: onnx.NodeProto) -> Schema:
    """The schema of a node, once the node is seen to fit it."""
    schema = schemas().get(node.op_type)
    if schema is None:
        raise InputError(f"the suite has no op {node.op_type}{nearest(node.op_type, schemas())}")
    if schema.domain != node.domain.removeprefix("ai.onnx"):
        raise InputError(
            f"the suite has {node.op_type} of {schema.domain or 'ai.onnx'}, not of {node.domain or 'ai.onnx'}"
        )
    if len(node.output) > len(schema.outputs) or (
        len(node.input) > len(schema.inputs) and not schema.inputs[-1].variadic
    ):
        raise Invalid(f"the node has more inputs or outputs than {node.op_type} takes")
    given = {slot.name for slot, name in zip(schema.inputs, node.input) if name}
    given |= {attribute.name for attribute in node.attribute}
    required = [slot.name for slot in schema.inputs if not slot.optional]
    required += [name for name, attribute in schema.attributes.items() if attribute.required]
    if missing := [name for name in required if name not in given]:
        raise Invalid(f"the node lacks `{missing[0]}`, which {node.op_type} requires")
    for attribute in node.attribute:
        kind, stated = AttributeProto.AttributeType.Name(attribute.type), schema.attributes.get(attribute.name)
        if stated and kind != stated.type:
            raise Invalid(f"`{attribute.name}` must be of the type {stated.type}, not {kind}")
    return schema


def declared_outputs(model: bytes) -> list[DType | None]:
    numbers = (info.type.tensor_type.elem_type for info in onnx.load_model_from_string(model).graph.output)
    return [helper.tensor_dtype_to_np_dtype(number) if number else None for number in numbers]


def fed_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    initializers = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in initializers]


def _fed(info: onnx.ValueInfoProto, value: Array) -> Input:
    declared = info.type.sparse_tensor_type if info.type.HasField("sparse_tensor_type") else info.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(declared.elem_type)
    value = from_adapter(value, dtype)
    if value.dtype != dtype:
        raise InputError(f"input `{info.name}` is {name_of(value.dtype)}, but the model declares {name_of(dtype)}")
    sizes = [dim.dim_value if dim.HasField("dim_value") else None for dim in declared.shape.dim]
    if not declared.HasField("shape"):
        sizes = [None] * value.ndim
    if len(sizes) != value.ndim or any(size not in (None, actual) for size, actual in zip(sizes, value.shape)):
        raise InputError(f"input `{info.name}` has shape {list(value.shape)}, but the model declares {sizes}")
    return Input(info.name, value, symbolic_axes=tuple(axis for axis, size in enumerate(sizes) if size is None))


def graph_case(model: onnx.ModelProto, feeds: Mapping[str, Array], op: str) -> GraphCase:
    graph = model.graph
    if lacking := [info.name for info in fed_inputs(graph) if info.name not in feeds]:
        raise InputError(f"there is no value for input `{lacking[0]}`")
    inputs = {one.name: Input(one.name, numpy_helper.to_array(one), constant=True) for one in graph.initializer}
    inputs |= {info.name: _fed(info, feeds[info.name]) for info in graph.input if info.name in feeds}
    return GraphCase(op, {}, tuple(inputs.values()), tuple(one.name for one in graph.output), model.SerializeToString())


def _is_judged_as_a_graph(node: onnx.NodeProto) -> bool:
    """A standard node is, unless it is a form of one of the few standard ops that the suite has as its own."""
    if node.domain not in STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
        return False
    own = schemas().get(node.op_type)
    if own is None or own.domain:
        return True
    added_later = onnx.defs.get_schema(node.op_type).attributes.keys() - own.attributes.keys()
    return any(attribute.name in added_later for attribute in node.attribute)


def from_model(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> Case:
    """The case of a model, whoever made it."""
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        if node.op_type == "Constant" and [attribute.name for attribute in node.attribute] == ["value"]:
            constants[node.output[0]] = node.attribute[0].t
        else:
            nodes.append(node)
    consumer = _is_consumer(nodes)
    if not nodes:
        raise InputError("the model has no node")
    stated = {entry.key: entry.value for entry in model.metadata_props}
    if PATTERN in stated or _is_judged_as_a_graph(nodes[0]) or (len(nodes) > 1 and not consumer):
        is_drawn = PATTERN in stated and stated[PATTERN] in PATTERNS
        return graph_case(model, feeds, stated[PATTERN] if is_drawn else GRAPH)
    node = nodes[0]
    schema_of(node)
    outputs = (*nodes[-1].output[:1], *node.output[1:])

    inputs = {name: Input(name, numpy_helper.to_array(tensor), constant=True) for name, tensor in constants.items()}
    inputs |= {info.name: _fed(info, feeds[info.name]) for info in graph.input if info.name in feeds}
    for name in node.input:
        if name and name not in inputs:
            raise InputError(f"there is no value for input `{name}`")
    if not graph.output or any(not info.name or info.name not in outputs for info in graph.output):
        raise InputError("the graph's outputs must be outputs of its node")
    return Case(
        node.op_type,
        attributes_of(node),
        tuple(inputs[name] if name else None for name in node.input),
        outputs,
        model.SerializeToString(),
        tuple(info.name for info in graph.output),
        consumer=consumer,
    )


def consumer_alone(value: Array) -> bytes:
    """A model in which the consumer takes a fed tensor like this one, of symbolic shape."""
    ir_version, opset = versions_for({value.dtype})
    model = onnx.ModelProto(ir_version=ir_version, opset_import=[helper.make_opsetid("", opset)])
    model.graph.name = "consumer"
    add_consumer(model.graph, onnx.NodeProto(output=["same"]))
    for infos, name in ((model.graph.input, CONSUMED), (model.graph.output, "same")):
        _declare(infos.add(), name, value.dtype, [f"{name}_{axis}" for axis in range(value.ndim)])
    serialized: bytes = model.SerializeToString()
    return serialized
