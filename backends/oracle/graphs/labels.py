"""The ops of `ai.onnx.ml` that have a formula."""

from typing import Any

import numpy as np
from onnx import numpy_helper

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.graphs.standard import Values, exact, require, value_of
from generators.dtypes import Array

_DTYPES = {"int64": np.int64, "float": np.float32, "string": object}
_DEFAULTS = {"i": -1, "f": -0.0, "O": "_Unused"}  # by the kind of the values' dtype


def _stated(attributes: dict[str, Any], part: str) -> Array | None:
    """`keys`, `values` or `default`, from whichever of its attributes the node has."""
    if f"{part}_tensor" in attributes:
        return numpy_helper.to_array(attributes[f"{part}_tensor"]).ravel()
    names = {f"{part}_{kind}{'s' * (part != 'default')}": dtype for kind, dtype in _DTYPES.items()}
    return next(
        (np.array(attributes[name], dtype).ravel() for name, dtype in names.items() if name in attributes), None
    )


@exact
def LabelEncoder(x: Values, *, opset: int, **attributes: Any) -> Output:
    """Of two equal keys the last counts, which the spec says only from opset 4 of its domain on."""
    keys, values = _stated(attributes, "keys"), _stated(attributes, "values")
    require(keys is not None and values is not None, "LabelEncoder without keys and values")
    assert keys is not None and values is not None
    require(all(keys == keys), "LabelEncoder with NaN as a key")
    table = dict(zip(keys.tolist(), values.tolist(), strict=True))
    require(opset >= 4 or len(table) == len(keys), "LabelEncoder with a key that comes twice")
    own_kind = next((kind for kind, dtype in _DTYPES.items() if values.dtype == dtype), "tensor")
    of_its_type = {name: one for name, one in attributes.items() if name in ("default_tensor", f"default_{own_kind}")}
    default = _stated(of_its_type, "default")
    missing = _DEFAULTS[values.dtype.kind] if default is None else default.item()
    labels = [table.get(key, missing) for key in value_of(x).ravel().tolist()]
    could_be_a_key = np.zeros(x.shape, bool)
    if isinstance(x, Bounded):  # a float that was rounded is open if a key lies within its radius
        could_be_a_key = (x.radius > 0) & (np.abs(x.value[..., None] - keys).min(-1, initial=np.inf) <= x.radius)
    return Output(np.array(labels, values.dtype).reshape(x.shape), could_be_a_key, values.dtype)
