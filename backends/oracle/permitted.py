"""Where an op only permits a lower precision, all results within that precision of the exact one are right.

A kernel may use more bits, shorter blocks or another rounding than the op names. So each activation is widened by
the most that the permitted precision can move it, and the formula carries that to the outputs.

For example, MatMulNBits at `accuracy_level=3` may cast its activations to bfloat16, but a kernel that holds them in
int16 is right too. By level, each activation may be off by this much, though never by more than its own size, so that
zeros stay exact:

- At level 2, by float16's rounding plus half a step of int16 over its row.
- At level 3, by the same, or by bfloat16's rounding if that is more.
- At level 4, by as much as at level 2, plus half a step of int8 over its block. This level also serves QMoE, and a
  graph whose MatMul has quantized weights.

A pass within such an envelope proves less than a tight one. At level 4, a result that is scaled by 1.01 passes most
cases, and so does a kernel that truncates to int8. A run catches them on the few cases whose errors add up.
"""

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Envelope, arithmetic_of, envelope, values_only
from backends.oracle.core.quantization import ANY_QUANTIZATION, half_int8_steps, moved_by_rounding
from generators.dtypes import Array

WITHIN_FLOAT16 = Envelope("activations within the precision of float16")
WITHIN_BFLOAT16 = Envelope("activations within the precision of bfloat16")
_BANDS = {2: WITHIN_FLOAT16, 3: WITHIN_BFLOAT16, 4: ANY_QUANTIZATION}  # by `accuracy_level`
_INT16_STEPS = 2**15 - 1


def _error_of_16_bits(sizes: Array) -> Array:
    """That of float16, plus that of int16 with one scale for a row. Neither is more exact for every element."""
    float16 = arithmetic_of("float16")
    largest = sizes.max(-1, keepdims=True, initial=0, where=np.isfinite(sizes))
    return np.asarray(np.maximum(float16.unit * sizes, float16.smallest / 2) + largest / _INT16_STEPS / 2)


def within_level(A: Bounded, accuracy_level: int, block_size: int) -> Bounded | None:
    """The activations as any kernel of this level or a more exact one may hold them. None while that band is off."""
    if accuracy_level not in _BANDS or not envelope(_BANDS[accuracy_level]):
        return None
    if values_only():
        return A
    sizes = np.abs(A.value) + A.radius
    error = _error_of_16_bits(sizes)
    if accuracy_level == 3:
        error = np.maximum(error, arithmetic_of("bfloat16").unit * sizes)
    elif accuracy_level == 4:  # The two add up, since a block's scale may be kept in float16.
        error = error + half_int8_steps(A, block_size)
    return moved_by_rounding(A, error)
