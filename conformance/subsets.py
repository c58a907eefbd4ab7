"""The subset of each op's cases that `--where` and `--like` select."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import onnx

from conformance.model_file import ModelFile, is_contrib, open_model, tensors_within
from conformance.model_types import declared_ranks, typed_nodes
from generators.conditions import Condition, Conditions, as_text, from_text
from generators.drawing import draw_profile
from generators.dtypes import DType, name_of
from generators.errors import InputError
from generators.model import attributes_of, schema_of
from generators.ops import GENERATORS
from generators.real import forms_of
from generators.steering import steering
from generators.trait_values import can_meet, check_condition, drawn_values
from generators.traits import ABSENT, attribute_key, attribute_trait

_MOST_OPTIONS = 8  # an integer attribute that is drawn with more values is a size


def _form(
    node: onnx.NodeProto, dtypes: Mapping[str, DType], ranks: Mapping[str, int], constants: set[str]
) -> Iterator[Condition]:
    """The conditions on traits that give a case the form of this node, as far as the model file tells it.

    Of an attribute that is a size, they keep only that it is above 0, since 0 and -1 often mean none.
    """
    schema, attributes = schema_of(node), attributes_of(node)
    for name, stated in schema.attributes.items():
        key = attribute_key(schema, name)
        value, drawn = attribute_trait(attributes.get(name), stated), drawn_values(schema.op)[key]
        is_size = len(drawn) > _MOST_OPTIONS or "heads" in name or value not in drawn
        if stated.type == "INT" and is_size and attributes.get(name, 0) > 0:
            yield key, tuple(f"not {one}" for one in sorted({ABSENT, *drawn}) if not one.isdecimal() or one == "0")
        else:
            yield key, (value,)
    for prefix, slots, names in (("", schema.inputs, node.input), ("output ", schema.outputs, node.output)):
        filled = {slot.name for slot, name in zip(slots, names) if name}
        yield from ((prefix + s.name, ("present" if s.name in filled else ABSENT,)) for s in slots if s.optional)
    for name, tensor in ((schema.input_name(position), one) for position, one in enumerate(node.input) if one):
        yield f"{name}.source", ("initializer" if tensor in constants else "fed",)
        if tensor in dtypes:
            yield f"{name}.dtype", (name_of(dtypes[tensor]),)
        if tensor in ranks:
            yield f"{name}.rank", (str(ranks[tensor]),)


def node_forms(file: ModelFile, ops: Collection[str]) -> dict[str, list[Conditions]]:
    """The distinct forms of a model's contrib nodes, by op."""
    path, model = file.path, file.proto
    nodes, ranks = list(typed_nodes(model)), declared_ranks(model.graph)
    constants = {tensor.name for tensor in tensors_within(model.graph)}
    constants |= {node.output[0] for node, _, _ in nodes if node.op_type == "Constant"}
    forms: dict[str, dict[Conditions, None]] = defaultdict(dict)
    for node, _, dtypes in nodes:
        if is_contrib(node) and node.op_type in GENERATORS and node.op_type in ops:
            try:
                forms[node.op_type][tuple(_form(node, dtypes, ranks, constants))] = None
            except InputError as error:
                raise InputError(f"{path}, node {node.name or node.op_type}: {error}") from None
    return {op: list(forms[op]) for op in sorted(forms)}


def within_reach(op: str, form: Conditions) -> Conditions:
    """The form without those of its conditions that the op's generator cannot meet."""
    lacking = steering(op, form).out_of_reach
    return tuple(condition for condition in form if condition not in lacking)


class Subsets:
    def __init__(self, ops: Sequence[str], where: Sequence[str], like: str | None = None, real: bool = False) -> None:
        """With `real`, cases are filtered and not steered, so what small cases can reach does not restrict them."""
        self._real = real
        self._where = tuple(map(from_text, where))
        self._forms = node_forms(open_model(Path(like)), ops) if like else {}
        if like and not self._forms:
            raise InputError(
                f"{like} has no contrib node of the selected ops; optimise the model first, which adds such nodes"
            )
        candidates = list(self._forms or ops)
        for condition in self._where:
            check_condition(candidates, condition)
        self.ops = [op for op in candidates if all(can_meet(op, condition) for condition in self._where)]
        self._left_out = len(candidates) - len(self.ops)

    def of(self, op: str) -> list[Conditions]:
        """The alternative sets of conditions for an op's cases.

        A node's form gives up the traits that cannot be drawn.
        """
        if self._real:
            return [(*form, *self._where) for form in self._forms.get(op, [()])]
        if not self._forms:
            return [] if self._where and steering(op, self._where).out_of_reach else [self._where]
        found = [(*within_reach(op, form), *self._where) for form in self._forms[op]]
        return [conditions for conditions in dict.fromkeys(found) if not steering(op, conditions).out_of_reach]

    def _has_cases(self, op: str) -> bool:
        return any(draw_profile("real", op, 0, 1, self.of(op)) if self._real else self.of(op))

    def check(self) -> None:
        """Raises InputError if no case of any selected op lies within the subset."""
        if (self._where or self._forms) and not any(map(self._has_cases, self.ops)):
            subject = self.ops[0] if len(self.ops) == 1 else "the selected ops"
            message = f"no real case of {subject}" if self._real else f"no case of {subject}"
            if self._forms:
                message += " with a form of the model"
            message += " could be drawn"
            if self._where:
                message += f" where {as_text(self._where)}"
            if not self._real and any(map(forms_of, self.ops)):
                message += "; real sizes need --profile real"
            raise InputError(message)

    def notes(self) -> list[str]:
        notes = []
        if self._left_out:
            notes.append(f"--where leaves out {self._left_out} of the ops, since none of their cases can meet it")
        for op in self.ops if self._forms and not self._real else ():
            if lacking := dict.fromkeys(one for form in self._forms[op] for one in steering(op, form).out_of_reach):
                notes.append(
                    f"--like: no generated case of {op} matches the model's node in {as_text(lacking)}, "
                    "so its cases are drawn without that condition"
                )
        return notes
