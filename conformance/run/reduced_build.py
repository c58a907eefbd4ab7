"""A run with `--ops-config`: draws the ops and types that a reduced build promises, and checks that it has them."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx

from backends.kinds import BackendSpec
from backends.oracle.driver.evaluation import evaluate
from backends.process import Backend, Outcome
from backends.specs import resolve
from conformance.ops_config import Entry, OpsConfig, cpp_name
from generators.conditions import Conditions
from generators.drawing import draw_profile
from generators.dtypes import Array
from generators.ops import GENERATORS
from generators.recipes import Drawn
from generators.schema import schemas

_MOST_DRAWS = 100  # for each case that is wanted


def _is_covered(domain: str, op: str) -> bool:
    """Whether the suite can check that a build has this op.

    It cannot for standard ops, since a build has them by opset and the suite's models have only one opset.
    """
    return op in GENERATORS and schemas()[op].domain == domain and not onnx.defs.has(op, domain)


def covered_ops(config: OpsConfig) -> list[str]:
    if config.has_every_op:
        return [op for op in GENERATORS if _is_covered(schemas()[op].domain, op)]
    return sorted({entry.op for entry in config.entries if _is_covered(entry.domain, entry.op)})


def uncovered_ops(config: OpsConfig) -> list[str]:
    names = {f"{e.domain}::{e.op}" if e.domain else e.op for e in config.entries if not _is_covered(e.domain, e.op)}
    return sorted(names, key=lambda name: ("::" not in name, name))


def promised_cases(
    config: OpsConfig, op: str, seed: int, count: int, subsets: Sequence[Conditions] = ((),)
) -> Iterator[Drawn]:
    """The first cases of the seed whose types the build has."""
    entries: list[Entry] = [entry for entry in config.entries if entry.op == op and _is_covered(entry.domain, op)]
    limits = config.type_limits(entries)
    most = count * (_MOST_DRAWS if limits or config.global_types else 1)
    for recipe, case in draw_profile("small", op, seed, most, subsets):
        types = {("inputs", n): given.value.dtype for n, given in enumerate(case.inputs) if given}
        if any(side == "outputs" for side, _ in limits):
            types |= {("outputs", n): out.dtype for n, out in zip(case.output_positions, evaluate(case).outputs)}
        # The global list limits the types that an op can have several of.
        free = [
            types["inputs", n] for side, n in types if side == "inputs" and len(case.schema.input_slot(n).dtypes) > 1
        ]
        if config.global_types is not None and not set(map(cpp_name, free)) <= config.global_types:
            continue
        if all(cpp_name(types[slot]) in names for slot, names in limits.items() if slot in types):
            yield recipe, case
            if not (count := count - 1):
                return


class PromisedBackend(Backend):
    """A reduced build, on which a missing kernel is an error, unless it is for a type that the full build lacks too."""

    def __init__(self, spec: BackendSpec, timeout: float) -> None:
        super().__init__(spec, timeout)
        self._ort = Backend(resolve("ort"), timeout)

    def fetch_full_build(self) -> Backend:
        """A full build of ONNX Runtime. It is a published release, since the installed one may be the reduced build."""
        return self._ort.listed or self._ort

    def run(
        self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = math.inf, **how: Any
    ) -> Outcome:
        outcome = super().run(model, input_sets, timeout, **how)
        if outcome.status != "unsupported" or not (outcome.lacks_op or self._may_lack_a_kernel(outcome)):
            return outcome
        if outcome.lacks_op or self._full_build_has_a_kernel(model, input_sets):
            message = f"a listed kernel is missing: {outcome.message}"
            return Outcome("error", outcome.outputs, outcome.stage, message, stated_refusal=True)
        return replace(outcome, stated_refusal=True)

    def _may_lack_a_kernel(self, refusal: Outcome) -> bool:
        """Whether a refusal may mean that a kernel is missing.

        The built-in runtimes also refuse options, which their message tells. An adapter file's messages are unknown.
        """
        return not self.spec.is_built_in or bool(re.search(r"find (an implementation|kernel) for", refusal.message))

    def _full_build_has_a_kernel(self, model: bytes, input_sets: Sequence[dict[str, Array]]) -> bool:
        full = self.fetch_full_build().run(model, input_sets[:1])
        return full.status == "ran" and full.execution == "kernel"

    def close(self) -> None:
        super().close()
        self._ort.close()
