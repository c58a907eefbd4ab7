"""Reproduces a fault. Needs only NumPy and the runtime: run `python repro.py`.

It exits with a status other than 0 while the fault stands. `adapter.py` shows how the runtime is called.
"""

import os
import sys

# Python puts a script's folder first on its path, where a file could shadow a module that NumPy or the runtime needs.
if __name__ == "__main__":
    _FOLDER = os.path.dirname(os.path.realpath(__file__))  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != _FOLDER]

import contextlib
import faulthandler
import importlib
import json
import re
import signal
import subprocess
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

HERE = Path(__file__).resolve().parent


def with_objects(array: Any) -> Any:
    return array.astype(object) if array.dtype.kind == "U" else array


def problem_as_a_whole(arrays: Any, key: str, errors: Any) -> str:
    """What is wrong with an output whose errors do not average out as rounding does, though each one is allowed."""
    weights = arrays[f"{key}/spread_weights"]
    errors = np.nan_to_num(np.where(weights > 0, errors, 0), posinf=0, neginf=0)
    slope = np.sum(errors * arrays[f"{key}/slope_weights"])
    spread = np.sqrt(np.nansum(weights * np.maximum(np.abs(errors) - arrays[f"{key}/bias"], 0) ** 2))
    if abs(slope) > arrays[f"{key}/slope_limit"]:
        return f"it is scaled by 1{slope:+.2g}"
    return (
        f"its errors have {spread:.2g} times the spread of rounding" if spread > arrays[f"{key}/spread_limit"] else ""
    )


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
        return problem_as_a_whole(arrays, key, got - expected) if f"{key}/bias" in arrays else ""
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


def with_secrets(value: Any) -> Any:
    """The settings, with each variable that stands for a secret, such as `${API_KEY}`, filled in."""
    if isinstance(value, dict):
        return {key: with_secrets(one) for key, one in value.items()}
    if isinstance(value, str) and (variable := re.fullmatch(r"\$\{(\w+)\}", value)):
        return os.environ.get(variable[1], value)
    return value


def run_earlier_models(adapter: ModuleType, facts: Any, arrays: Any) -> None:
    """Run the models in `earlier`, for a fault that comes only after them."""
    for number, input_sets in enumerate(facts["earlier"]):
        with contextlib.suppress(Exception):  # some may be refused
            run = adapter.load((HERE / f"earlier/{number:04}/model.onnx").read_bytes())
            for n, names in enumerate(input_sets):
                run({name: with_objects(arrays[f"earlier/{number}/{n}/{i}"]) for i, name in enumerate(names)})


def check_without_kernels(adapter: Any, why: str) -> None:
    """Fail if the tool still writes a wrong model that ONNX Runtime cannot show to be wrong, as without a kernel."""
    rewritten, _ = adapter.rewritten((HERE / "model.onnx").read_bytes())
    if rewritten == (HERE / "rewritten.onnx").read_bytes():
        sys.exit(
            "The tool still writes rewritten.onnx, which by the definitions of its ops is invalid or computes "
            f"something else than model.onnx. ONNX Runtime cannot show that here ({why})."
        )
    print("The tool no longer writes rewritten.onnx. If a kernel fails below, `opconform replay` can judge without it.")


def reproduce(facts: Any, arrays: Any) -> None:
    package = sys.modules["opconform_adapters"] = ModuleType("opconform_adapters")  # the adapter and its helpers
    package.__path__ = [str(HERE)]
    adapter = importlib.import_module("opconform_adapters.adapter")
    if hasattr(adapter, "configure"):
        adapter.configure(with_secrets(facts["settings"]))
    if not hasattr(adapter, "load"):  # an offline optimiser, after which ONNX Runtime runs
        adapter = importlib.import_module("opconform_adapters._rewriting").Rewriting(adapter)
    faulthandler.enable()
    if facts["judged_by_oracle"]:
        check_without_kernels(adapter, facts["judged_by_oracle"])
    run_earlier_models(adapter, facts, arrays)
    try:
        for _ in range(facts["tries"]):
            faulthandler.dump_traceback_later(facts["timeout"], exit=True)
            run = adapter.load((HERE / "model.onnx").read_bytes())
            for number in [*range(len(facts["sets"])), 0]:  # the first again, in case it differs from run to run
                check(run, facts, arrays, number)
    except Exception as error:
        is_listed = any(re.search(pattern, str(error), re.IGNORECASE) for pattern in facts["refusals"])
        if not (is_listed or isinstance(error, NotImplementedError)):
            raise
        if facts["judged_by_oracle"]:
            sys.exit(f"ONNX Runtime cannot run what the tool writes now, so the fault may still stand: {error}")
        if facts["claimed"]:
            sys.exit(f"The runtime refuses a model that it should run: {error}")
        print(f"The runtime refuses the model cleanly: {error}")
    else:
        print("The outputs are right.")


def main() -> None:
    facts = json.loads((HERE / "repro.json").read_bytes())
    if sys.argv[1:] == ["--as-it-is"]:
        return reproduce(facts, np.load(HERE / "repro.npz"))
    if facts["note"]:
        print(facts["note"], flush=True)
    for name in re.findall(r'"\$\{?(\w+)\}?"', json.dumps(facts)):
        if name not in os.environ:
            print(f"The run had a value for {name}, which is not kept here. Set that variable.", file=sys.stderr)
    # In a new process, since some variables are read only as one starts.
    wanted = {key: os.path.expanduser(os.path.expandvars(value)) for key, value in facts["environment"].items()}  # noqa: PTH111
    command = [sys.executable, "-B", __file__, "--as-it-is"]
    status = subprocess.run(command, env={**os.environ, **wanted}, check=False).returncode
    sys.exit(status if status >= 0 else f"The process died of {signal.Signals(-status).name}.")


if __name__ == "__main__":
    main()
