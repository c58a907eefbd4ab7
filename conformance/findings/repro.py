"""Reproduces a fault. Needs only NumPy and the runtime: run `python repro.py`.

It exits with a status other than 0 while the fault stands. `adapter.py` shows how the runtime is called.
"""

import faulthandler
import importlib
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent


def with_objects(array: Any) -> Any:
    return array.astype(object) if array.dtype.kind == "U" else array


def problem(arrays: Any, key: str, dtype: str, got: Any) -> str:
    """What is wrong with one output, if anything. Elements that the spec leaves open are not looked at."""
    expected, got = with_objects(arrays[f"{key}/expected"]), with_objects(np.asarray(got))
    if f"{key}/spare_from" in arrays and got.ndim == expected.ndim:  # a cache may have any amount of spare room
        axis, needed = arrays[f"{key}/spare_from"]
        if got.shape[axis] >= needed > 0:
            got = got.take(range(expected.shape[axis]), axis, mode="clip")
    if (str(got.dtype), got.shape) != (dtype, expected.shape):
        return f"expected {dtype}{list(expected.shape)}, got {got.dtype}{list(got.shape)}"
    if f"{key}/bits" in arrays:  # bfloat16 and float8 come as raw bits
        got = arrays[f"{key}/bits"][got]
    right = np.asarray(got == expected) | arrays[f"{key}/open"]
    if f"{key}/allowed" in arrays:
        with np.errstate(all="ignore"):
            right |= np.abs(got - expected) <= arrays[f"{key}/allowed"]
            right |= (np.isnan(got) & np.isnan(expected)) | (got == expected.astype(got.dtype))
    if right.all():
        return ""
    index = tuple(int(n) for n in np.argwhere(~right)[0])
    return f"{(~right).sum()} of {right.size} are wrong; at {list(index)} expected {expected[index]}, got {got[index]}"


def check(run: Any, facts: Any, arrays: Any, number: int) -> None:
    outputs = run({name: with_objects(arrays[f"{number}/input/{n}"]) for n, name in enumerate(facts["inputs"])})
    if len(outputs) != len(facts["outputs"]):
        sys.exit(f"expected {len(facts['outputs'])} outputs, got {len(outputs)}")
    report = []
    for r, reading in enumerate(facts["sets"][number]):  # each is a right way to compute the op, and one must match
        found = [problem(arrays, f"{number}/{r}/{n}", o["dtype"], outputs[n]) for n, o in enumerate(facts["outputs"])]
        if not any(found):
            return
        report += [f"{output['name']} ({reading}): {text}" for output, text in zip(facts["outputs"], found) if text]
    sys.exit("\n".join(report))


def main() -> None:
    facts, arrays = json.loads((HERE / "repro.json").read_bytes()), np.load(HERE / "repro.npz")
    os.environ.update(facts["environment"])
    package = sys.modules["opconform_adapters"] = ModuleType("opconform_adapters")  # the adapter and its helpers
    package.__path__ = [str(HERE)]
    sys.dont_write_bytecode = True
    adapter = importlib.import_module("opconform_adapters.adapter")
    if hasattr(adapter, "configure"):
        adapter.configure(facts["settings"])
    faulthandler.enable()
    faulthandler.dump_traceback_later(facts["timeout"], exit=True)
    try:
        run = adapter.load((HERE / "model.onnx").read_bytes())
        for number in [*range(len(facts["sets"])), 0]:  # the first again, in case it differs from run to run
            check(run, facts, arrays, number)
    except NotImplementedError as refusal:
        print(f"The runtime refuses the model cleanly: {refusal}")
    else:
        print("The outputs are right.")


if __name__ == "__main__":
    main()
