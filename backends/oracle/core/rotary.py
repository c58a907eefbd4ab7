"""Rotary position embedding, which several attention ops apply."""

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.functions import stored


def rotate(x: Bounded, cos: Bounded, sin: Bounded, interleaved: int = 0) -> Bounded:
    """Turn pairs among the first `2 * cos.shape[-1]` elements of the last axis, and keep the rest.

    A pair is two neighbours if `interleaved`, else one element of each half. `cos` and `sin` have one entry per
    pair, and broadcast over the other axes of `x`.
    """
    pairs = cos.shape[-1]
    first = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    real, imaginary = x[..., first], x[..., second]
    rotated = x.copy()
    rotated[..., first] = stored(real * cos) - stored(imaginary * sin)
    rotated[..., second] = stored(real * sin) + stored(imaginary * cos)
    return rotated
