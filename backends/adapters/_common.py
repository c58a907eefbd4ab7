"""What several adapters need."""

import math
import platform
import re
import sys
from collections.abc import Iterable, Sequence

import numpy as np

# Of this Python. On Windows for Arm, `platform` would say so of an emulated x86 one too.
ON_ARM = "(ARM64)" in sys.version if sys.platform == "win32" else platform.machine() in ("arm64", "aarch64")
# A model of one Identity node.
IDENTITY = bytes.fromhex(
    "08083a370a100a017812017922084964656e746974791201675a0f0a0178120a0a08080112040a02"
    "0801620f0a0179120a0a08080112040a02080142040a001011"
)
COMMON_REFUSALS = [
    r"not (yet |currently )?(supported|implemented)",
    r"unsupported|unimplemented",
    r"(does not|doesn't|do not|don't) (yet |currently )?support",
    r"only .{0,80}support|supports? only|supported only",
]
# These read like refusals, but name a type that ONNX does not have: the runtime has read memory that it never wrote.
COMMON_INTERNAL_ERRORS = [r"(type|precision)( of| is|:| =)? *(0|-\d+|[5-9]\d|\d{3,})(?![\w.-]*\w)"]
# What an adapter's `_trades()` gives for a runtime that computes a float16 model in float16, as GPUs do.
IN_FLOAT16 = {"*": ["float16 arithmetic"]}
# ONNX Runtime's CPU code expands these into float16 nodes, or computes them in that type.
ORT_IN_FLOAT16 = {
    **{op: ["float16 between the steps"] for op in ("Gelu", "FastGelu", "QuickGelu", "MatMulIntegerToFloat", "QMoE")},
    "Inverse": ["float16 arithmetic"],
}
# On an Arm processor with float16 arithmetic, the kernels of these sum in it, or take a polynomial in it.
_ARITHMETIC_ON_ARM = {
    op: [*ORT_IN_FLOAT16.get(op, ()), "float16 arithmetic"]
    for op in (
        *("FusedConv", "NhwcFusedConv", "Gelu", "MatMulNBits", "GroupQueryAttention", "SparseAttention"),
        *(f"{name} in a graph" for name in ("Conv", "Gemm", "MatMul", "Attention", "Erf", "Gelu", "*AveragePool")),
    )
}
# A standard op that it expands, such as Softmax, becomes nodes with such kernels.
ORT_IN_FLOAT16_ON_ARM = ORT_IN_FLOAT16 | _ARITHMETIC_ON_ARM | {"* in a graph": ["float16 between the steps"]}


class MissingOp(NotImplementedError):
    lacks_op = True


def matches(patterns: Iterable[str], message: str) -> bool:
    return any(re.search(pattern, message, re.IGNORECASE) for pattern in patterns)


def is_library_path(plugin: str) -> bool:
    """Anything else is the name of a module."""
    return bool(re.search(r"[/\\~$]|\.(dll|dylib|so(\.\d+)*)$", plugin, re.IGNORECASE))


def nibbles(data: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    return unpacked(data, shape, bits=4)


def unpacked(data: np.ndarray, shape: Sequence[int], bits: int) -> np.ndarray:
    """Elements of 4 or 2 bits, one to a byte. The low bits come first; shifting int8 to the right extends the sign."""
    at_the_top = np.stack([data << shift for shift in range(8 - bits, -1, -bits)], axis=-1)
    return np.reshape(at_the_top.ravel()[: math.prod(shape)] >> (8 - bits), shape)


def packed(array: np.ndarray, bits: int) -> np.ndarray:
    """The bytes that hold elements of 4 or 2 bits, as ONNX packs them. It undoes `unpacked`."""
    codes = array.ravel().astype(np.uint8) & np.uint8((1 << bits) - 1)
    groups = np.pad(codes, (0, -codes.size % (8 // bits))).reshape(-1, 8 // bits)
    return np.asarray(np.bitwise_or.reduce(groups << np.arange(0, 8, bits, dtype=np.uint8), axis=1))
