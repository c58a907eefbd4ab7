"""Rewrite generators/schemas.json from the installed onnxruntime: `python tools/snapshot_schemas.py`.

The oracle and the generators import no runtime, so they read this snapshot of the schemas' facts.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import onnx

SNAPSHOT = Path(__file__).parents[1] / "generators" / "schemas.json"

# Contrib ops that ONNX Runtime keeps in the default domain and has a CPU kernel for.
DEFAULT_DOMAIN_OPS = {
    "Affine",
    "Crop",
    "DynamicSlice",
    "ImageScaler",
    "ParametricSoftplus",
    "Scale",
    "ScaledTanh",
    "SimplifiedLayerNormalization",
}
# Standard ops that probe integer widths, each in the version that holds in opset 17.
STANDARD_OPS = {"Add": 14, "Cast": 13, "Gather": 13, "Shape": 15}


def _default(attribute: Any) -> Any:
    proto = onnx.AttributeProto.FromString(attribute._default_value)
    if not proto.type:
        return None
    return json.loads(json.dumps(onnx.helper.get_attribute_value(proto), default=bytes.decode))


def _slots(parameters: Any) -> list[list[str]]:
    return [[slot.name, slot.typeStr, slot.option.name.lower()] for slot in parameters]


def _facts(schema: Any) -> dict[str, Any]:
    return {
        "domain": schema.domain,
        "version": schema.since_version,
        "attributes": {
            name: [attribute.type.name, attribute.required, _default(attribute)]
            for name, attribute in sorted(schema.attributes.items())
        },
        "inputs": _slots(schema.inputs),
        "outputs": _slots(schema.outputs),
        "types": {rule.type_param_str: list(rule.allowed_type_strs) for rule in schema.type_constraints},
    }


def snapshot() -> str:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    lines = [
        f"{json.dumps(schema.name)}: {json.dumps(_facts(schema))}"
        for schema in get_all_operator_schema()
        if schema.domain == "com.microsoft"
        or (schema.domain == "" and schema.name in DEFAULT_DOMAIN_OPS and not schema.deprecated)
        or (schema.domain == "" and STANDARD_OPS.get(schema.name) == schema.since_version)
    ]
    return "{\n" + ",\n".join(sorted(lines)) + "\n}\n"


if __name__ == "__main__":
    Path(sys.argv[1] if len(sys.argv) > 1 else SNAPSHOT).write_text(snapshot(), encoding="utf-8", newline="\n")
