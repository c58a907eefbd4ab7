"""Makes a backend of an adapter that defines `rewrite`: its tool, and then ONNX Runtime without its own optimiser."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ._common import matches
from ._interface import INVALID, Interface
from ._protobuf import find, op_names
from .ort import Run, _load, _trades, configure

# With these ONNX Runtime rejects a model before it looks for any kernel.
_BREAKS_THE_SCHEMAS = [
    r"Type Error|Type '\S+' of input parameter .* is invalid|Unrecognized attribute|Required attribute .* is missing",
    r"Mismatched attribute type|has (in|out)put size \d+ not in (range|allowed)",
    r"is marked single but has an empty string",
    r"is not a registered function/op|No Op registered for|No opset (import|registered) for domain|Missing opset",
    r"is not a graph input, initializer, or output of a previous node|does not exist in the graph",
    r"Duplicate definition|two nodes with same node name|is not acyclic|must be in single static assignment",
    r"must be topologically sorted|is an outer scope value being returned directly",
]


def _breaks_the_schemas(model: bytes) -> bool:
    try:
        _load(model, whole=True)
    except Exception as error:
        return matches(_BREAKS_THE_SCHEMAS, str(error))
    return False


class Rewriting:
    """It has the functions of an adapter, and `rewritten` and `load_rewritten`, which are the two halves of `load`."""

    def __init__(self, tool: Any) -> None:
        """`tool` is the adapter's module, once it is configured."""
        configure({})
        self._tool, self._trades = tool, _trades
        self.version, self._survives_fork = getattr(tool, "version", str), getattr(tool, "_survives_fork", bool)

    def optimiser(self) -> dict[str, Any]:
        """A built-in adapter adds the fusions that it can turn off."""
        plain = {"passes": [], "switch": "", "off": "without the rewrite", "is_offline": True}
        return plain | getattr(self._tool, "_fusions", dict)()

    def rewritten(self, model: bytes, off: bool = False, without: Sequence[str] = ()) -> tuple[bytes, list[str]]:
        """The tool's model, with the ops of its nodes."""
        if off:
            result = model
        elif without:
            result = self._tool._rewrite_without(model, without)
        else:
            result = self._tool.rewrite(model)
        if not isinstance(result, (bytes, bytearray)):
            kind = "None" if result is None else f"a value of type {type(result).__name__}"
            raise RuntimeError(f"rewrite() returned {kind}, not the bytes of a model")
        try:
            return bytes(result), [op for op in op_names(find(result, 7)[0]) if op != "Constant"]
        except (LookupError, TypeError, ValueError):
            raise RuntimeError("rewrite() returned bytes that are not an ONNX model") from None

    def load_rewritten(self, model: bytes, rewritten: bytes) -> Run:
        interface = Interface(model, rewritten)
        try:
            run_rewritten = _load(rewritten, whole=True)
        except Exception as error:
            if matches(_BREAKS_THE_SCHEMAS, str(error)) and not _breaks_the_schemas(model):
                raise RuntimeError(f"{INVALID}: {error}") from None
            raise

        def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
            return interface.outputs(run_rewritten(interface.feeds(inputs)))

        return run

    def load(self, model: bytes) -> Run:
        return self.load_rewritten(model, self.rewritten(model)[0])
