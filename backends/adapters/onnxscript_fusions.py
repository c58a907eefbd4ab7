"""ONNX Script's offline optimiser for ONNX Runtime, `onnxscript.rewriter.ort_fusions.optimize_for_ort`."""

import os
from collections.abc import Sequence
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
import onnxscript
from onnxscript import ir
from onnxscript.rewriter import pattern
from onnxscript.rewriter.ort_fusions import optimize_for_ort

from ._common import IDENTITY
from ._steps import Steps, turned_off

# The passes that can be turned off. The others hold further passes, or are needed for a valid model.
_PASSES = (
    "FoldConstantsPass",
    "LiftConstantsToInitializersPass",
    "LiftSubgraphInitializersToMainGraphPass",
    "DeduplicateInitializersPass",
    "CommonSubexpressionEliminationPass",
    "RemoveInitializersFromInputsPass",
)
_LOWERS_SDPA = "sdpa_via_mha"  # it has to stay on, since no runtime has the op that the rules of `sdpa` write
_AFTER_MHA = ["mha_bias", "attention"]  # these rules run only once a MultiHeadAttention has been fused


def version() -> str:
    return f"{onnxscript.__version__} with ONNX Runtime {onnxruntime.__version__}"


def rewrite(model: bytes) -> bytes:
    try:
        optimized, _ = optimize_for_ort(ir.serde.deserialize_model(onnx.load_model_from_string(model)))
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # the outer ones only say in which pass it was
            cause = cause.__cause__
        raise RuntimeError(f"{type(cause).__name__}: {cause}") from error
    return bytes(ir.serde.serialize_model(optimized).SerializeToString())


def _name_of_rule(rule: Any) -> str:
    """Many rules have no name, so each goes by that of its source file, such as `rms_normalization`."""
    function = getattr(getattr(rule, "_replacement_pattern", None), "_function", None)
    name = str(getattr(function, "__module__", "")).rpartition(".")[2].lstrip("_")
    return "" if name == _LOWERS_SDPA else name


def _name_of_pass(one: Any) -> str:
    return type(one).__name__ if type(one).__name__ in _PASSES else ""


def _unchanged(_: Any, given: Any) -> Any:
    """A pass takes a model, or the result of the pass before it."""
    return ir.passes.PassResult(getattr(given, "model", given), modified=False)


_STEPS = [
    Steps(pattern.RewriteRule, "try_rewrite", _name_of_rule),
    Steps(ir.passes.PassBase, "__call__", _name_of_pass, _unchanged),
]


def _rewrite_without(model: bytes, steps: Sequence[str]) -> bytes:
    with turned_off(_STEPS, steps):
        return rewrite(model)


def _fusions() -> dict[str, Any]:
    with turned_off(_STEPS, ()) as met:
        rewrite(IDENTITY)
    position = met.index("gelu") if "gelu" in met else len(met)
    return {"passes": [*met[:position], *_AFTER_MHA, *met[position:]], "makes_contrib_ops": True}


def _survives_fork() -> bool:
    return True
