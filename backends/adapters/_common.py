"""What several adapters need."""

import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

COMMON_REFUSALS = [
    r"not (yet |currently )?(supported|implemented)",
    r"unsupported|unimplemented",
    r"(does not|doesn't|do not|don't) (yet |currently )?support",
    r"only .{0,80}support|supports? only|supported only",
]


class MissingOp(NotImplementedError):
    lacks_op = True


def matches(patterns: Iterable[str], message: str) -> bool:
    return any(re.search(pattern, message, re.IGNORECASE) for pattern in patterns)


def nibbles(packed: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """4-bit integers, one to a byte. The low half comes first; shifting int8 to the right extends the sign."""
    return np.reshape(np.stack([packed << 4, packed], axis=-1).ravel()[: math.prod(shape)] >> 4, shape)
