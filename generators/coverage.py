"""The parts of an op's schema, such as `alpha=default`, `bias=present` or `T=float16`, and those that a case uses."""

from collections.abc import Sequence

from generators.case import Case
from generators.dtypes import DType, name_of
from generators.schema import Schema, Slot
from generators.traits import attribute_key


def _types(slot: Slot, dtypes: Sequence[DType]) -> list[str]:
    return [f"{slot.type}={name_of(dtype)}" for dtype in dtypes] if len(slot.dtypes) > 1 else []


def schema_parts(schema: Schema) -> list[str]:
    parts = []
    for name, attribute in schema.attributes.items():
        states = [] if attribute.required else ["omitted"]
        states += ["given"] if attribute.default is None else ["default", "other"]
        parts += [f"{attribute_key(schema, name)}={state}" for state in states]
    for prefix, slots in (("", schema.inputs), ("output ", schema.outputs)):
        parts += [f"{prefix}{slot.name}={state}" for slot in slots if slot.optional for state in ("present", "absent")]
    parts += [part for slot in (*schema.inputs, *schema.outputs) for part in _types(slot, slot.dtypes)]
    return list(dict.fromkeys(parts))


def parts_used(case: Case, output_dtypes: Sequence[DType]) -> set[str]:
    schema = case.schema
    parts = set()
    for name, attribute in schema.attributes.items():
        value = case.attributes.get(name)
        state = "given" if attribute.default is None else "default" if value == attribute.default else "other"
        parts.add(f"{attribute_key(schema, name)}={'omitted' if value is None else state}")
    for prefix, slots, filled in (("", schema.inputs, case.inputs), ("output ", schema.outputs, case.outputs)):
        for position, slot in enumerate(slots):
            if slot.optional:
                parts.add(f"{prefix}{slot.name}={'present' if any(filled[position : position + 1]) else 'absent'}")
    for position, given in enumerate(case.inputs):
        if given:
            parts.update(_types(schema.input_slot(position), [given.value.dtype]))
    for position, dtype in zip(case.output_positions, output_dtypes):
        parts.update(_types(schema.outputs[position], [dtype]))
    return parts
