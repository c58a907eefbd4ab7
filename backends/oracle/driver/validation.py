"""Holds a case against its op's rules of validity and the oracle's limits, before a formula sees it."""

import math

import onnx

from backends.oracle.core.expected import OracleError
from backends.oracle.core.validity import Validity
from backends.oracle.driver.catalog import FORMULAS, VALIDITY
from backends.oracle.driver.evaluation import Evaluation, evaluate
from generators.case import Case
from generators.dtypes import name_of
from generators.errors import InputError, Invalid, nearest
from generators.graphs.case import GraphCase
from generators.graphs.validity import validate_graph
from generators.model import declared_outputs

MOST_BYTES = 8 << 30  # that the oracle may need for one case
_BYTES_PER_VALUE = 64  # of a tensor in a graph, with its radius and the steps between


def _check_types(case: Case) -> None:
    first: dict[str, tuple[str, str]] = {}  # by type parameter
    for position, given in enumerate(case.inputs):
        if given:
            slot, name, dtype = case.schema.input_slot(position), case.schema.input_name(position), given.value.dtype
            if dtype not in slot.dtypes and not case.schema.domain and onnx.defs.has(case.op):  # a later opset may
                raise InputError(f"the suite's {case.op} does not take {name_of(dtype)} for `{name}`")
            if dtype not in slot.dtypes:
                raise Invalid(f"{case.op} does not take {name_of(dtype)} for `{name}`")
            other, its_dtype = first.setdefault(slot.type, (name, name_of(dtype)))
            if its_dtype != name_of(dtype) and not slot.variadic:
                raise Invalid(f"`{other}` and `{name}` must have one type, and are {its_dtype} and {name_of(dtype)}")


def validate(case: Case) -> None:
    """Raises Invalid for the first rule that the case breaks, and InputError if it is too large to judge."""
    if isinstance(case, GraphCase):
        known = validate_graph(case.proto, {given.name: given.value for given in case.inputs if given})
        return _check_size(_BYTES_PER_VALUE * sum(math.prod(one.shape) for one in known.values()))
    for name in case.attributes.keys() - case.schema.attributes.keys():
        raise Invalid(f"{case.op} has no attribute `{name}`{nearest(name, case.schema.attributes)}")
    _check_types(case)
    if case.op not in FORMULAS:
        raise InputError(f"the oracle has no formula for {case.op}")
    node = Validity(case, FORMULAS[case.op])
    VALIDITY[case.op](node)
    return _check_size(node.bytes)


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        needs = f"about {size / 2**30:.3g} GB, and its limit is {MOST_BYTES >> 30} GB"
        raise InputError(f"the case is too large to judge: the oracle would need {needs}")


def checked_evaluation(case: Case) -> Evaluation:
    """Of a case from elsewhere, which may be invalid."""
    validate(case)
    try:
        expected = evaluate(case)
    except (InputError, OracleError):
        raise
    except MemoryError:
        raise InputError("the oracle ran out of memory") from None
    except Exception as error:  # a rule is missing, or the formula lacks a valid form
        raise InputError(
            f"the oracle can make no sense of these inputs and attributes of {case.op}: {error}"
        ) from error
    for output, declared in zip(expected.outputs, declared_outputs(case.model) if case.model else ()):
        if declared is not None and declared != output.dtype:
            raise Invalid(f"`{output.name}` must be declared as {name_of(output.dtype)}, not {name_of(declared)}")
    return expected
