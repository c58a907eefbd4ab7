"""The types and shapes of a sketch's tensors, node by node. Near misses share most nodes, so results are cached."""

import math
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from generators.dtypes import Array, DType
from generators.errors import Invalid
from generators.graphs.validity import Known, check_rules

_Key: TypeAlias = tuple[DType, tuple[int, ...], bytes | None]


class TensorAttribute(NamedTuple):
    """A vector, which unlike an array can be a key of the cache."""

    dtype: str
    values: tuple[Any, ...]


def domain_of(op: str) -> str:
    return onnx.defs.ONNX_ML_DOMAIN if onnx.defs.has(op, onnx.defs.ONNX_ML_DOMAIN) else ""


def _version_of(domain: str, opset: int) -> int:
    """Of any domain, in a model with this standard opset."""
    return {"": opset, onnx.defs.ONNX_ML_DOMAIN: 4 if opset >= 20 else 2}.get(domain, 1)


def opset_imports(opset: int, domains: Collection[str]) -> list[onnx.OperatorSetIdProto]:
    return [helper.make_opsetid(domain, _version_of(domain, opset)) for domain in sorted({"", *domains})]


@cache
def schema_at(op: str, opset: int) -> onnx.defs.OpSchema | None:
    where = _version_of(domain := domain_of(op), opset), domain
    return onnx.defs.get_schema(op, *where) if onnx.defs.has(op, *where) else None


def node_proto(op: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Mapping[str, Any]) -> onnx.NodeProto:
    stated: dict[str, Any] = {
        name: numpy_helper.from_array(np.array(one.values, one.dtype)) if isinstance(one, TensorAttribute) else one
        for name, one in attributes.items()
    }
    domain, _, name = op.rpartition(".")
    return helper.make_node(name, inputs, outputs, domain=domain or domain_of(op) or None, **stated)


def _sliced(x: Array, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Array:
    cuts = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts, ends)):
        cuts[n if axes is None else axes[n]] = slice(start, end, None if steps is None else steps[n])
    return x[tuple(cuts)]


# ONNX infers shapes only from constants, so the integers that exporters compute from shapes are worked out here.
# Each result is then given the shape and type that ONNX has inferred for it.
_FOLDS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten"), lambda x, *_, **__: x),
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Equal": operator.eq,
    "Div": lambda a, b: np.sign(a) * np.sign(b) * (abs(a) // abs(b)),
    "Where": np.where,
    "Range": np.arange,
    "Slice": lambda x, *given, **stated: _sliced(x, *given, **stated),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda x, shape: x * np.ones(shape, x.dtype),
}


def _folded(op: str, attributes: Mapping[str, Any], inputs: Sequence[Known | None], result: Known) -> Array | None:
    if op == "Shape" and inputs[0]:
        return np.array(inputs[0].shape[attributes.get("start") : attributes.get("end")], np.int64)
    if op == "Size" and inputs[0]:
        return np.array(math.prod(inputs[0].shape), np.int64)
    if op not in _FOLDS or result.dtype.kind not in "ib" or any(one and one.value is None for one in inputs):
        return None
    value = _FOLDS[op](*(one and one.value for one in inputs), **attributes)
    return np.asarray(value).astype(result.dtype).reshape(result.shape)


def _known(declared: onnx.TypeProto | None) -> Known:
    tensor = declared.tensor_type if declared else None
    if not tensor or not tensor.HasField("shape") or not all(dim.HasField("dim_value") for dim in tensor.shape.dim):
        raise Invalid("the shape of an output cannot be inferred")
    return Known(helper.tensor_dtype_to_np_dtype(tensor.elem_type), tuple(dim.dim_value for dim in tensor.shape.dim))


def _inferred(
    op: str, opset: int, attributes: Mapping[str, Any], inputs: Sequence[Known | None], outputs: Sequence[bool]
) -> list[Known | None]:
    given = {f"input {n}": one for n, one in enumerate(inputs) if one}
    names = [f"input {n}" if one else "" for n, one in enumerate(inputs)]
    node = node_proto(op, names, [f"output {n}" if used else "" for n, used in enumerate(outputs)], attributes)
    types = {
        name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(one.dtype), one.shape)
        for name, one in given.items()
    }
    data = {name: numpy_helper.from_array(one.value, name) for name, one in given.items() if one.value is not None}
    if not (schema := schema_at(op, opset)):
        raise Invalid(f"opset {opset} has no {op}")
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, node, types | {"": onnx.TypeProto()}, data, opset_imports=opset_imports(opset, [node.domain])
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise Invalid(" ".join(str(error).split())) from None
    first, *others = (_known(found.get(name)) if name else None for name in node.output)
    assert first
    check_rules(node, inputs, first, opset)
    return [first._replace(value=_folded(op, attributes, inputs, first)), *others]


@lru_cache(maxsize=20_000)
def _outcome(
    op: str, opset: int, attributes: tuple[tuple[str, Any], ...], inputs: tuple[_Key | None, ...], outputs: tuple[bool]
) -> list[Known | None] | str:
    """The outputs, or why the node is invalid."""

    def restored(dtype: DType, shape: tuple[int, ...], data: bytes | None) -> Known:
        return Known(dtype, shape, None if data is None else np.frombuffer(data, dtype).reshape(shape))

    try:
        return _inferred(op, opset, dict(attributes), [key and restored(*key) for key in inputs], outputs)
    except Invalid as error:
        return str(error)


def outputs_of(
    op: str, opset: int, attributes: Mapping[str, Any], inputs: Sequence[Known | None], outputs: Sequence[str]
) -> list[Known | None]:
    """None stands for an empty name. Raises Invalid."""
    stated = tuple((name, tuple(one) if isinstance(one, list) else one) for name, one in attributes.items())
    keys = tuple(one and (one.dtype, one.shape, None if one.value is None else one.value.tobytes()) for one in inputs)
    outcome = _outcome(op, opset, stated, keys, tuple(map(bool, outputs)))
    if isinstance(outcome, str):
        raise Invalid(outcome)
    return outcome
