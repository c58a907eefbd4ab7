"""For tests that start the command: a right Gelu adapter with room for a defect."""

import json
import subprocess
import sys

OPCONFORM = [sys.executable, "-P", "-c", "import sys; from conformance.cli import main; sys.exit(main())"]

GELU = """
import math, os, time
import numpy as np

def load(model):
    def run(inputs):
        x = inputs["X"]
        if x.dtype != np.float32:
            raise NotImplementedError("float32 only")
        y = np.asarray(x * 0.5 * (1 + np.vectorize(math.erf, otypes=[float])(x / np.float64(2) ** 0.5)), np.float32)
        {}
        return [y]
    return run
"""


def adapter(folder, name, defect="pass"):
    path = folder / f"{name}.py"
    path.write_text(GELU.format(defect))
    return str(path)


def opconform(*arguments, cwd):
    return subprocess.run([*OPCONFORM, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)


def results(folder):
    return json.loads((folder / "results.json").read_bytes())
