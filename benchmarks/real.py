"""The cost and the sharpness of a verdict on four nodes of a 7B language model: `python -m benchmarks.real`."""

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from backends.oracle.driver.evaluation import evaluate, remembering
from benchmarks.command import OPCONFORM, measured
from conformance.case_folders import plain_case
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker
from conformance.replay.replay import RECORDED_SPEC, Recorded
from generators.case import Case, Input
from generators.dtypes import Array, to_adapter
from reports.store import write_files

_HEADS, _KV_HEADS, _HEAD_SIZE = 32, 8, 128


def matmul_nbits(dtype: str, M: int, K: int, N: int, outliers: bool = False) -> Case:
    rng = np.random.default_rng(0)
    A = rng.standard_normal((M, K), np.float32) * np.where(outliers & (rng.random(K) < 0.002), 100, 1)
    B, scales = rng.integers(0, 256, (N, K // 32, 16), np.uint8), rng.uniform(0.002, 0.008, (N, K // 32))
    inputs = Input("A", A.astype(dtype)), Input("B", B, True), Input("scales", scales.astype(dtype), True)
    return Case("MatMulNBits", {"K": K, "N": N, "block_size": 32}, inputs, ("Y",))


def attention(dtype: str, past: int, tokens: int) -> Case:
    rng = np.random.default_rng(0)
    shapes: dict[str, tuple[int, ...]] = {
        "query": (1, tokens, _HEADS * _HEAD_SIZE),
        **dict.fromkeys(("key", "value"), (1, tokens, _KV_HEADS * _HEAD_SIZE)),
    }
    shapes |= dict.fromkeys(("past_key", "past_value"), (1, _KV_HEADS, past, _HEAD_SIZE))
    inputs = [Input(name, rng.standard_normal(shape, np.float32).astype(dtype)) for name, shape in shapes.items()]
    inputs += [
        Input("seqlens_k", np.array([past + tokens - 1], np.int32)),
        Input("total", np.array([past + tokens], np.int32)),
    ]
    attributes = {"num_heads": _HEADS, "kv_num_heads": _KV_HEADS, "scale": float(np.float32(_HEAD_SIZE**-0.5))}
    return Case("GroupQueryAttention", attributes, tuple(inputs), ("output", "present_key", "present_value"))


# Each with a factor on the size that is meant to grow.
NODES: dict[str, Callable[[float], Case]] = {
    "MatMulNBits, float32, 1 x 4096 x 11008": lambda n: matmul_nbits("float32", 1, 4096, int(11008 * n)),
    "MatMulNBits, float16, 8 x 11008 x 4096": lambda n: matmul_nbits("float16", 8, 11008, int(4096 * n)),
    "GroupQueryAttention, float32, 1 token after 4,095": lambda n: attention("float32", int(4096 * n) - 1, 1),
    "GroupQueryAttention, float32, a prompt of 512": lambda n: attention("float32", 0, int(512 * n)),
}


def verdict(case: Case, outputs: Sequence[Array], precision: str | None = None) -> str:
    recorded = Recorded([to_adapter(output) for output in outputs], replace(RECORDED_SPEC, precision=precision))
    return Checker(recorded, lambda _: Hints(evaluations=0)).check([case]).verdict


def planted(case: Case) -> dict[str, str]:
    """The verdict on the right outputs, and on each defect."""
    first, *rest = (output.rounded() for output in evaluate(case).outputs)
    error = 1e-4 if first.dtype == np.float32 else 1e-2

    def scaled(factor: float, array: Array = first) -> Array:
        return np.asarray(array.astype(np.float64) * factor).astype(array.dtype)

    last_column = first.copy()
    last_column[..., -1] = first[..., -2]
    if case.op == "MatMulNBits":
        other = case.with_value("scales", scaled(1 + error, case["scales"]))
    else:
        other = replace(case, attributes={**case.attributes, "scale": case.attributes["scale"] * (1 + error)})
    tries = {
        "right": (first, None),
        "the result's scale": (scaled(1 + error), None),
        "the node's scale": (evaluate(other).outputs[0].rounded(), None),
        "the last column": (last_column, None),
        "zeros": (np.zeros_like(first), None),
        "zeros, float16 sums stated": (np.zeros_like(first), "float16"),
    }
    if case.op == "MatMulNBits":
        tries |= {
            "right, float16 sums stated": (first, "float16"),
            "5% off, float16 sums stated": (scaled(1.05), "float16"),
        }
    with remembering(case):
        return {name: verdict(case, [output, *rest], precision) for name, (output, precision) in tries.items()}


def cost(case: Case) -> tuple[float, float]:
    """The processor seconds and the peak megabytes of a replay on ONNX Runtime, all processes together."""
    with tempfile.TemporaryDirectory() as folder:
        write_files(Path(folder), plain_case([case], [evaluate(case)]))
        before = os.times()
        subprocess.run([*OPCONFORM, "replay", folder, "--backend=ort"], check=True, stdout=subprocess.DEVNULL)
        after = os.times()
        _, megabytes = measured("replay", folder, "--backend=ort")
    return after.children_user + after.children_system - before.children_user - before.children_system, max(megabytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cost-only", action="store_true")
    cost_only = parser.parse_args().cost_only
    print("| Node | Processor s | Peak MB | At twice the size | |\n|---|--:|--:|--:|--:|")
    for name, node in NODES.items():
        print(
            f"| {name} |",
            *(f"{seconds:.1f} | {peak:.0f} |" for seconds, peak in (cost(node(1)), cost(node(2)))),
            flush=True,
        )
    further = {
        "the first, with outliers": lambda _: matmul_nbits("float32", 1, 4096, 11008, outliers=True),
        "the second, with outliers": lambda _: matmul_nbits("float16", 8, 11008, 4096, outliers=True),
        "the third, in float16": lambda _: attention("float16", 4095, 1),
        "the fourth, in float16": lambda _: attention("float16", 0, 512),
    }
    for name, node in {}.items() if cost_only else (NODES | further).items():
        print(f"{name}: {planted(node(1))}", flush=True)


if __name__ == "__main__":
    main()
