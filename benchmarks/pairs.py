"""How many pairs of options a run meets: `python -m benchmarks.pairs [OP]...`. It needs no runtime.

The pairs are those of choices other than sizes that 3,000 cases of another seed have, however rarely. Empty cases
show few faults, and do not count.
"""

import sys
from collections.abc import Iterable
from itertools import combinations

from generators.drawing import draw_cases, draw_profile
from generators.recipes import Drawn

OPS = "MatMulNBits Attention MultiHeadAttention GroupQueryAttention RotaryEmbedding DynamicQuantizeLSTM QLinearConv"


def pairs_of(drawn: Iterable[Drawn]) -> set[object]:
    found: set[object] = set()
    for recipe, case in drawn:
        if all(given.value.size for given in case.inputs if given):
            found |= {
                *combinations(sorted(pick for pick in recipe.picks.items() if pick[0] not in recipe.stretches), 2)
            }
    return found


if __name__ == "__main__":
    for op in sys.argv[1:] or OPS.split():
        there = pairs_of(draw_cases(op, 1, 3000))
        plain, aimed = (
            pairs_of(drawn) & there for drawn in (draw_cases(op, 0, 1000), draw_profile("small", op, 0, 1000))
        )
        print(
            f"{op}: of {len(there)} pairs, 1,000 cases miss {len(there - plain)} by chance, {len(there - aimed)} aimed"
        )
