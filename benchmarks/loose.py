"""The share of each op's float32 cases whose bound proves little: `python -m benchmarks.loose`.

It needs no runtime, so it also covers the ops that none has.
"""

import argparse

from backends.oracle.driver.evaluation import evaluate
from conformance.check.compare import compare
from conformance.ops import select_ops
from conformance.options import add_options
from generators.case import Case
from generators.drawing import draw_cases
from generators.dtypes import is_float
from generators.recipes import input_sets


def _is_float32(case: Case) -> bool:
    """Ops on integers count too, since their scales are float32."""
    dtypes = (given.value.dtype for given in case.inputs if given)
    return not any(is_float(dtype) and dtype.itemsize in (2, 8) for dtype in dtypes)


def _is_loose(case: Case) -> bool:
    """On right outputs, which a recurrence restarts from."""
    spec = evaluate(case)
    right = [output.rounded() for output in spec.outputs]
    if spec.asked.observes:
        spec = evaluate(case, backend_outputs=dict(zip(case.output_positions, right)))
    return any(output.loose for output in compare(spec.outputs, right))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument, "--op", "--seed", "--examples")
    options = parser.parse_args()
    shares = []
    for op in select_ops(options.op):
        drawn = (pair for pair in draw_cases(op, options.seed, options.examples) if _is_float32(pair[1]))
        if loose := [any(map(_is_loose, input_sets(*pair))) for pair in drawn]:
            shares.append((sum(loose) / len(loose), op, len(loose)))
    for share, op, count in sorted(shares, reverse=True):
        print(f"{share:6.1%} of {count:5} {op}")


if __name__ == "__main__":
    main()
