"""A later release, or a user's own build, made of today's runtime: a `sitecustomize.py` changes its answers."""

import textwrap

# `spoil(model, inputs, outputs, options)` may change the outputs in place, or raise.
_ORT = """
import onnxruntime as ort
ort.__version__ = VERSION or ort.__version__

class Session(ort.InferenceSession):
    def __init__(self, model, options=None, *more, **how):
        super().__init__(model, options, *more, **how)
        self.model, self.options = model, how
        self.options["fuses"] = options.graph_optimization_level != ort.GraphOptimizationLevel.ORT_DISABLE_ALL

    def run(self, names, inputs):
        outputs = super().run(names, inputs)
        spoil(self.model, list(inputs.values()), outputs, self.options)
        return outputs

ort.InferenceSession = Session
"""
_OPENVINO = """
import sys
sys.modules["openvino.tools.ovc"] = None
import openvino as ov
if VERSION:
    ov.get_version = lambda: VERSION
real_infer = ov.InferRequest.infer

def infer(self, *arguments, **how):
    real_infer(self, *arguments, **how)
    spoil(b"", [one.data for one in self.input_tensors], [one.data for one in self.output_tensors], {})

ov.InferRequest.infer = infer
"""


def patched(folder, runtime, version, body="pass"):
    """Returns the folder to put on PYTHONPATH. Without a version, it is a build that has the listed release's."""
    (patches := folder / "patches").mkdir(exist_ok=True)
    spoil = f"def spoil(model, inputs, outputs, options):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    source = f"import numpy as np\nVERSION = {version!r}\n{spoil}{_ORT if runtime == 'ort' else _OPENVINO}"
    (patches / "sitecustomize.py").write_text(source)
    return patches


def configure(folder, kind, version, body="pass", more=""):
    """Writes an opconform.toml in which that build is the backend `later`."""
    patches = patched(folder, kind.partition("-")[0], version, body)
    (folder / "opconform.toml").write_text(f"[backends.later]\nkind = '{kind}'\nenv.PYTHONPATH = '{patches}'\n{more}")
